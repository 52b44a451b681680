"""Splits one worker's traffic into windows while its memory grows, within a CPU time budget."""

import os
import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from .._core.events import Sample
from .._core.log import log_exceptions
from .._system import memory
from . import heap, routes
from .collector import Collector
from .window_store import Run, Window

MIN_RSS_RISE = 512 * 1024  # An RSS this far above the previous peak means that memory is growing.
WARMUP_RSS = 3 * 1024 * 1024  # Growth up to this much over the baseline is not measured.
FLAT_REQUESTS, FLAT_SECONDS = 10_000, 600.0  # Measuring stops after this long without an RSS rise.
WINDOW_SECONDS, WINDOW_REQUESTS = 0.05, (8, 56)  # a window ends at whichever comes first
SLOW_REQUESTS, SLOW_SECONDS = 5, 1.0  # in light traffic it may still take this many requests, within this time
REQUEST_COST = 1e-5  # seconds per recorded request on a real server, which is too short to measure each time
BURST_REQUESTS = 10_000  # recorded before the budget applies
MAX_KEYS = 2000


class Budget:
    """A token bucket that limits CPU time to `fraction` of one core, with a burst of `burst_seconds` of CPU time."""

    def __init__(self, fraction: float, burst_seconds: float) -> None:
        self._fraction = fraction
        self._max_debt = burst_seconds / fraction
        self._paid_until = time.monotonic()

    def spend(self, seconds: float) -> None:
        self._paid_until = max(self._paid_until, time.monotonic()) + seconds / self._fraction

    @property
    def has_remaining(self) -> bool:
        return self._paid_until - time.monotonic() < self._max_debt


class _Reading(NamedTuple):
    time: float
    heap: int
    rss: int
    in_flight: Counter[str]


class Recorder:
    """`begin` and `end` are for the request path; the rest runs on the lifecycle's thread."""

    def __init__(self, baseline_rss: int, store: Callable[[Run], None]) -> None:
        self._in_flight: dict[int, tuple[Callable[[Any], routes.Key], Any]] = {}
        """For each in-flight request: the function that finds its route, and that function's argument."""
        self._requests_remaining = 0
        """Requests until the window ends."""
        self._finished: dict[routes.Key, int] = {}
        self._store = store
        self._names = routes.Names()
        self._random = random.Random()
        self._collector = Collector()
        self._finished_before_collection: dict[routes.Key, int] = {}
        """The part of `_finished` that finished before the latest collection."""
        self._lock = threading.Lock()
        self._reading_budget = Budget(0.006, burst_seconds=0.005)
        self._counting_budget = Budget(0.004, burst_seconds=BURST_REQUESTS * REQUEST_COST)
        self._last_reading: _Reading | None = None
        self._seen_routes: set[str] = set()
        self._windows: list[Window] = []
        """The windows that are not yet stored."""
        self._peak_rss = baseline_rss + WARMUP_RSS
        self._growth_start = self._last_rise = self._previous = Sample(0, 0, baseline_rss)
        self._is_active = self._is_growing = False

    def begin(self, request_id: int, find_route: Callable[[Any], routes.Key], request: Any) -> None:
        if self._requests_remaining <= 0:
            self._try_end_window()
        self._in_flight[request_id] = find_route, request

    def end(self, request_id: int) -> None:
        if not (entry := self._in_flight.pop(request_id, None)):
            return
        try:  # A context manager would double the cost of this method.
            key = entry[0](entry[1])
            if self._collector.has_run():
                self._record_collection(key)
            finished = self._finished
            finished[key] = finished.get(key, 0) + 1
            self._requests_remaining -= 1
        except Exception:
            with log_exceptions("the leak report"):
                raise

    def _record_collection(self, finished_key: routes.Key) -> None:
        if self._lock.acquire(blocking=False):
            started_at = time.thread_time()
            try:
                self._finished_before_collection = self._finished.copy()
                self._collector.record_collections([self._names(finished_key), *self._get_running_routes()])
            finally:
                self._lock.release()
            self._counting_budget.spend(time.thread_time() - started_at)

    def _get_running_routes(self) -> list[str]:
        return [self._names(find_route(request)) for find_route, request in list(self._in_flight.values())]

    def _try_end_window(self) -> None:
        """End a window, if the budget allows. Called before a request, when a sync worker has none in flight."""
        self._requests_remaining = WINDOW_REQUESTS[0]
        if len(self._finished) > MAX_KEYS:
            self._discard_window()
        if self._reading_budget.has_remaining and self._lock.acquire(blocking=False):
            started_at = time.thread_time()
            try:
                with log_exceptions("the leak report"):
                    self._end_window()
            finally:
                self._lock.release()
            self._reading_budget.spend(time.thread_time() - started_at)

    def _discard_window(self) -> None:
        self._finished = {}
        self._finished_before_collection = {}
        self._last_reading = None

    def _end_window(self) -> None:
        # Nothing in between lets another thread run for long, so the counts and the heap belong together.
        keys = self._finished
        self._finished = {}
        in_flight = Counter(self._get_running_routes())
        # RSS cannot replace the heap size: its growth is attributed to whichever route next needs new pages.
        heap_size = heap.get_used_bytes() if heap.is_visible() else 0
        now = _Reading(time.monotonic(), heap_size, memory.read_rss(os.getpid()), in_flight)
        finished = self._count_by_name(keys)
        self._collector.record_finished(finished - self._count_by_name(self._finished_before_collection))
        self._finished_before_collection = {}
        freed = self._collector.take_freed()
        last = self._last_reading
        self._last_reading = now
        first_use = not self._seen_routes.issuperset(finished)  # A route's first request imports and initializes.
        self._seen_routes.update(finished)
        if last and not first_use:
            change = {name: in_flight[name] - last.in_flight[name] for name in in_flight | last.in_flight}
            if finished:  # Otherwise, the zeros distinguish a window of slow requests from an idle one.
                change = {name: count for name, count in change.items() if count}
            changes = (now.time - last.time, now.heap - last.heap, now.rss - last.rss)
            self._windows.append(Window(*changes, dict(finished), change, freed))
        rate = finished.total() / max(now.time - last.time, 1e-6) if last else 0
        self._requests_remaining = self._choose_window_length(rate) if last else 1

    def _count_by_name(self, keys: dict[routes.Key, int]) -> Counter[str]:
        counts: Counter[str] = Counter()
        for key, count in list(keys.items()):
            counts[self._names(key)] += count
        return counts

    def _choose_window_length(self, rate: float) -> int:
        """Return a random request count for `rate`, so that routes requested in a fixed order can be distinguished."""
        normal_length = min(self._random.randint(*WINDOW_REQUESTS), int(rate * WINDOW_SECONDS))
        slow = min(self._random.randint(1, SLOW_REQUESTS), int(rate * SLOW_SECONDS))
        return max(1, normal_length, slow)

    def tick(self, sample: Sample, *, paused: bool = False) -> bool:
        """Store the recorded windows. Return True if requests should be recorded until the next `sample`."""
        if sample.memory > self._peak_rss + MIN_RSS_RISE:
            if not self._is_growing:
                self._growth_start = self._previous
            self._peak_rss = sample.memory
            self._last_rise = sample
            self._is_growing = True
        # Measuring continues into a plateau, so that a bounded cache is ruled out.
        flat = max(FLAT_REQUESTS, self._last_rise.requests - self._growth_start.requests)
        flat_requests, flat_seconds = sample.requests - self._last_rise.requests, sample.age - self._last_rise.age
        self._is_growing &= flat_requests < flat and flat_seconds < FLAT_SECONDS
        if self._is_active:
            self._counting_budget.spend((sample.requests - self._previous.requests) * REQUEST_COST)
            if sample.requests == self._previous.requests:
                self._try_end_window()
            self.flush(sample)
        was_active = self._is_active
        self._is_active = self._is_growing and self._counting_budget.has_remaining and not paused
        self._previous = sample
        if self._is_active and not was_active:
            routes.track_django_routes()
            heap.is_visible()  # These two fill their caches outside the request path.
            routes.find_source_segments()
            self._discard_window()
            self._requests_remaining = 0
            self._in_flight.clear()
        return self._is_active

    def flush(self, sample: Sample) -> None:
        started_at = time.thread_time()
        windows, self._windows = self._windows, []
        if windows:
            uncollected = self._collector.get_uncollected_counts()
            self._store(Run(sample.requests, heap.is_visible(), windows, os.getpid(), uncollected))
        self._reading_budget.spend(time.thread_time() - started_at)
