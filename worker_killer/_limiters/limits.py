"""One worker's limits, built from its settings and lowered by its own jitter."""

import logging
import math
import random
from collections.abc import Callable

from .._coordinator.pool_limit import get_pool_limit
from .._core.callbacks import CallbackRunner
from .._core.events import Sample
from .._core.log import escape_text, log_exceptions
from .._core.settings import Settings
from .._core.units import MemoryFraction, format_size
from .._pool.worker_record import PoolPolicy, RecycleReason
from .base import Limit, get_lowest_limit
from .descriptors import OutOfDescriptors
from .sampler import MemorySampler
from .simple import CustomLimiters, MaxAge, MaxCount
from .worker_memory import TRIM_TARGET, WARMUP_REQUESTS, Heap, MaxGrowth, MaxMemory


def create_pool_policy(settings: Settings) -> PoolPolicy:
    """Return the part of `settings` that the coordinator applies."""
    pool_limits = settings.pool_memory or ()
    return PoolPolicy(
        settings.start_timeout,
        settings.drain_timeout,
        settings.check_interval,
        settings.container_memory,
        uses_default_limit=settings.uses_default_limit,
        pool_memory_bytes=min(
            (int(limit) for limit in pool_limits if not isinstance(limit, MemoryFraction)), default=None
        ),
        pool_memory_fraction=min((limit for limit in pool_limits if isinstance(limit, MemoryFraction)), default=None),
    )


class Limits:
    def __init__(
        self,
        settings: Settings,
        sampler: MemorySampler,
        unit: str,
        log_once: Callable[..., None],
        server_limit: int | None = None,
    ) -> None:
        """`server_limit` is the server's own request limit, which the library has taken over."""
        # Not the random module's own generator: the app may have seeded it, in a master that forks this worker.
        scale = 1 - settings.jitter * random.SystemRandom().random()
        baseline_rss = sampler.record.baseline_rss
        self._sampler = sampler
        self._heap = Heap(sampler)
        self.count: MaxCount | None = None
        self.memory: MaxMemory | None = None
        self.growth: MaxGrowth | None = None
        if settings.max_requests or server_limit:
            self.count = MaxCount(get_lowest_limit((*settings.max_requests, server_limit or math.inf)) * scale, unit)
        if settings.max_memory:
            self.memory = MaxMemory(self._heap, get_lowest_limit(settings.max_memory), scale, baseline_rss)
        if settings.max_growth:
            self.growth = MaxGrowth(self._heap, settings.max_growth, scale)
        self._age = MaxAge(get_lowest_limit(settings.max_age) * scale) if settings.max_age else None
        # The thread stays from one sample to the next, and with it any connection that a limiter keeps there.
        linger = 2 * settings.check_interval
        runner = CallbackRunner("a limiter", lambda: sampler.read_container_memory().is_nearly_full, linger)
        self._custom = CustomLimiters(settings.limiters, runner) if settings.limiters else None
        self._configured = list(filter(None, (self.count, self.memory, self._age, self.growth, self._custom)))
        self._has_pool_limit = sampler.record.policy.has_pool_limit
        self._descriptors = OutOfDescriptors() if self._configured or self._has_pool_limit else None
        if self.memory and self.memory.is_raised:
            log_once(
                logging.ERROR,
                "max_memory_too_low",
                "a new worker has rss=%s, which already exceeds max_memory=%s. Using %s instead; raise max_memory",
                *map(format_size, (baseline_rss, min(settings.max_memory), self.memory.limit)),
            )

    def __str__(self) -> str:
        parts = list(map(str, self._configured))
        if self._has_pool_limit:
            record, memory = self._sampler.record, self._sampler.read_container_memory()._replace(growth=0)
            parts.append(f"pool_memory={format_size(get_pool_limit(record, memory))}")
            if record.policy.uses_default_limit or record.policy.pool_memory_fraction:
                parts.append(f"(of {format_size(memory.limit)}, from {memory.source})")
        return " ".join(parts) or "no limits"

    @property
    def has_memory_limit(self) -> bool:
        return bool(self.memory or self.growth or self._has_pool_limit)

    @property
    def next_count(self) -> float:
        """The request count at which `check_count` next has something to do."""
        count = self.count.limit if self.count else math.inf
        if self.growth and not self.growth.warm_usage:
            return min(count, WARMUP_REQUESTS)
        return count

    def check_count(self, sample: Sample) -> RecycleReason | None:
        """Check what depends on the number of requests, and so need not wait for `check_interval`."""
        if self.growth:
            self.growth.track_warmup(sample)
        return _check_limit(self.count, sample)

    def check_timed(self, sample: Sample) -> RecycleReason | None:
        """Check the other limits, once per `check_interval`. Memory comes first, as it sets the queue position."""
        self._heap.record_size()
        for limit in (self.memory, self.growth, self._age, self._custom, self._descriptors):
            if reason := _check_limit(limit, sample):
                return reason
        return None

    def check_request(self, request: str, sample: Sample) -> RecycleReason | None:
        """Return the reason for the recycle `request`, or None if a heap trim satisfies a coordinator's request."""
        cause, _, detail = escape_text(request).partition(": ")
        if cause != "pool_memory":
            return RecycleReason("command", detail)
        if self._heap.trim(sample) and self._heap.probe.read_usage(exact=True).rss < sample.memory * TRIM_TARGET:
            return None
        return RecycleReason(cause, detail, self._heap.has_plateaued(sample))


def _check_limit(limit: Limit | None, sample: Sample) -> RecycleReason | None:
    if limit:
        with log_exceptions(f"checking {limit.cause}"):
            if detail := limit(sample):
                return RecycleReason(limit.cause, detail, limit.is_early_recycle(sample))
    return None
