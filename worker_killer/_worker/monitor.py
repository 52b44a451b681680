"""Sampling one worker, and checking its limits."""

import math
import time

from .._core.counter import RequestCounter
from .._core.events import Sample
from .._core.growth import GrowthEstimator
from .._core.settings import Settings
from .._limiters.limits import Limits
from .._limiters.sampler import MemorySampler
from .._pool.worker_record import RecycleReason
from .leak_tracker import LeakTracker
from .pool_client import PoolClient
from .reporter import Reporter

HISTORY_LENGTH = 20  # points in a worker's memory history
HISTORY_INTERVAL = 3.0


class Monitor:
    def __init__(
        self,
        settings: Settings,
        client: PoolClient,
        sampler: MemorySampler,
        counter: RequestCounter,
        reporter: Reporter,
        server_limit: int | None,
    ) -> None:
        self._client = client
        self._record = client.own_record
        self._sampler = sampler
        self._counter = counter
        self._check_interval = settings.check_interval
        self.limits = Limits(settings, sampler, counter.unit, client.log_once, server_limit)
        is_reporting_leaks = settings.leak_report and self.limits.has_memory_limit
        self.leaks = LeakTracker(client.shared_store if is_reporting_leaks else None, sampler, counter, reporter)
        self.next_check_at = time.monotonic() + settings.check_interval
        self._next_history_at = 0.0
        self._growth_estimator = GrowthEstimator()
        self._record.max_requests = self.limits.count.limit if self.limits.count else None
        self._record.max_memory = int(self.limits.memory.limit) if self.limits.memory else None

    def check_limits(self) -> RecycleReason | None:
        """Take a sample, and return why the worker should be recycled, if it should."""
        sample = self.take_sample()
        count_reason = self.limits.check_count(sample)
        self.leaks.update(sample)
        self._record.growth_per_hour = self._growth_estimator.update_hourly_rate(sample.age, sample.memory)
        timed_reason = self._check_timed_limits(sample)
        request = self._client.pop_recycle_request()
        requested_reason = self.limits.check_request(request, sample) if request else None
        self._set_wake_count()
        return requested_reason or timed_reason or count_reason

    def take_sample(self) -> Sample:
        """Measure the worker, and update its record."""
        record, now = self._record, time.monotonic()
        record.requests = self._counter.requests
        self._sampler.measure()
        if now >= self._next_history_at:
            self._next_history_at = now + HISTORY_INTERVAL
            record.rss_history = [*record.rss_history, record.rss // 1024][-HISTORY_LENGTH:]
        return Sample(record.requests, now - record.started_at, record.rss)

    def _check_timed_limits(self, sample: Sample) -> RecycleReason | None:
        now = time.monotonic()
        if now < self.next_check_at:
            return None
        self.next_check_at = max(self.next_check_at + self._check_interval, now)
        return self.limits.check_timed(sample)

    def _set_wake_count(self) -> None:
        """Have the request path wake the lifecycle at the next request count that matters."""
        count = min(self.limits.next_count, self.leaks.next_count)
        if self._counter.has_first_call:
            self._counter.wake_at = count if count > self._record.requests else math.inf
