"""The limits on one worker's memory, and the rules that keep them from firing needlessly."""

import math
from collections import deque

from .._coordinator.pool_limit import REQUIRED_SAMPLES
from .._core.events import Sample
from .._core.units import MemoryFraction, format_size
from .._pool.worker_record import GROWTH_FACTOR
from .._system.memory import Usage
from .base import Limit, get_lowest_limit
from .sampler import MemorySampler

WARMUP_REQUESTS = 100  # `max_growth` counts from this request, or from WARMUP_DURATION if that comes first
WARMUP_DURATION = 60.0
TRIM_TARGET = 0.85  # the fraction of its limit under which a trim must bring a worker, to spare it a recycle
TRIM_INTERVAL = 30.0
EARLY_AGE = 60.0


class Heap:
    """What a worker's memory limits share: its recent sizes, and the trim that is tried before a recycle."""

    def __init__(self, sampler: MemorySampler) -> None:
        self.sampler = sampler
        self.probe = sampler.probe
        self._recent_sizes: deque[int] = deque(maxlen=REQUIRED_SAMPLES)
        self._trimmed_at_age = -math.inf

    def record_size(self) -> None:
        self._recent_sizes.append(self.sampler.private_size)

    def has_plateaued(self, sample: Sample) -> bool:
        """Return True if a young worker has stopped growing, so that its size is what the app needs and no leak."""
        if sample.age >= EARLY_AGE or len(self._recent_sizes) < 2:
            return False
        return self.sampler.private_size - min(self._recent_sizes) < sample.memory * 0.01

    def trim(self, sample: Sample) -> bool:
        """Return the C heap's free pages to the system. Return False if that was done within TRIM_INTERVAL."""
        if sample.age - self._trimmed_at_age < TRIM_INTERVAL:
            return False
        self._trimmed_at_age = sample.age
        self.probe.trim()
        return True


class MemoryLimit(Limit):
    """Reached after REQUIRED_SAMPLES above `limit`, or one in a nearly full container, unless a trim frees enough."""

    limit = math.inf
    quantity: str

    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        self._samples_over_limit = 0

    def __call__(self, sample: Sample, /) -> str | None:
        size = self._measure_size(sample.memory) - self._heap.sampler.record.diagnosis_size
        self._samples_over_limit = self._samples_over_limit + 1 if size > self.limit else 0
        if not self._samples_over_limit:
            return None
        heap = self._heap
        if self._samples_over_limit < REQUIRED_SAMPLES and not heap.sampler.read_container_memory().is_nearly_full:
            return None
        if heap.trim(sample) and self._measure_size(heap.probe.read_rss(), exact=True) <= self.limit * TRIM_TARGET:
            self._samples_over_limit = 0
            return None
        return f"{self.quantity} {format_size(size)} exceeds the limit of {format_size(self.limit)}"

    def is_early_recycle(self, sample: Sample) -> bool:
        return self._heap.has_plateaued(sample)

    def _measure_size(self, rss: int, *, exact: bool = False) -> int:
        """Return the bytes to compare with `limit`."""
        raise NotImplementedError


class MaxMemory(MemoryLimit):
    cause = "max_memory"
    quantity = "RSS"

    def __init__(self, heap: Heap, configured_limit: float, scale: float, baseline_rss: int) -> None:
        super().__init__(heap)
        min_limit = baseline_rss * GROWTH_FACTOR
        self.is_raised = baseline_rss >= configured_limit
        """A new worker already exceeds `configured_limit`, so a higher one applies."""
        if self.is_raised:
            self.limit = min_limit
        else:  # jitter alone must not lower the limit to a new worker's size
            self.limit = max(configured_limit * scale, min(configured_limit, min_limit))

    def __str__(self) -> str:
        return f"max_memory={format_size(self.limit)}"

    def _measure_size(self, rss: int, *, exact: bool = False) -> int:
        return rss + self._heap.probe.get_swapped_size()


class MaxGrowth(MemoryLimit):
    """Measures private memory, so that it sees the pages of a preloaded heap being copied."""

    cause = "max_growth"
    quantity = "growth"

    def __init__(self, heap: Heap, configured_limits: tuple[int | MemoryFraction, ...], scale: float) -> None:
        super().__init__(heap)
        self._configured_limits = configured_limits
        self._scale = scale
        self.warm_usage: Usage | None = None
        """The worker's memory at the end of its warmup."""

    def __str__(self) -> str:
        return " ".join(f"max_growth={self._format_limit(limit)}" for limit in self._configured_limits)

    def _format_limit(self, limit: int | MemoryFraction) -> str:
        return f"{limit * self._scale:.0%}" if isinstance(limit, MemoryFraction) else format_size(limit * self._scale)

    def track_warmup(self, sample: Sample) -> None:
        """Set `warm_usage` and `limit` at the first `sample` after the warmup."""
        if not self.warm_usage and (sample.requests >= WARMUP_REQUESTS or sample.age >= WARMUP_DURATION):
            self.warm_usage = self._heap.probe.read_usage(exact=True)
            self.limit = get_lowest_limit(self._configured_limits, self.warm_usage.rss) * self._scale

    def _measure_size(self, rss: int, *, exact: bool = False) -> int:
        if not self.warm_usage:
            return 0
        upper_bound = self._heap.probe.get_unreclaimable_size() - self.warm_usage.uss
        if upper_bound <= self.limit and not exact:  # skip the expensive reading
            return upper_bound
        return self._heap.probe.read_usage(exact=exact).uss - self.warm_usage.uss
