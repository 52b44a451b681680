"""Estimation of memory growth rates."""

from collections import deque
from itertools import pairwise

MIN_SAMPLE_INTERVAL = 0.9  # seconds
RATE_COUNT = 3  # The median of this many rates ignores a single large allocation.
MIN_HISTORY_SPAN = 5.0  # seconds; a rate over a shorter span is noise
HISTORY_AGE_RATIO = 1.2  # Retained samples are spaced geometrically by age, so the history stays small.


class GrowthEstimator:
    """Estimates a short-term rate (`add_sample`) and, independently, a long-term rate (`update_hourly_rate`)."""

    def __init__(self) -> None:
        self._sizes: deque[tuple[float, int]] = deque(maxlen=2)
        self._rates: deque[float] = deque([0.0] * RATE_COUNT, maxlen=RATE_COUNT)
        self._history: deque[tuple[float, int]] = deque()
        self._hourly_rate: int | None = None

    def add_sample(self, now: float, size: int) -> None:
        if self._sizes and now - self._sizes[-1][0] < MIN_SAMPLE_INTERVAL:
            return
        self._sizes.append((now, size))
        self._rates.extend((after - before) / (end - start) for (start, before), (end, after) in pairwise(self._sizes))

    def reset_baseline(self) -> None:
        """Exclude any size change before the next `add_sample` call from the short-term rate."""
        self._sizes.clear()

    @property
    def median_rate(self) -> float:
        """Median of the recent rates in bytes per second, clamped at zero."""
        return max(0.0, sorted(self._rates)[RATE_COUNT // 2])

    @property
    def latest_rate(self) -> float:
        return max(0.0, self._rates[-1])

    def update_hourly_rate(self, age: float, size: int) -> int | None:
        """Record `size`; return bytes per hour since `age / 2`, which excludes warmup, or None if not yet known."""
        if not self._history or age > self._history[-1][0] * HISTORY_AGE_RATIO:
            self._history.append((age, size))
        while self._history[0][0] < age / 2:
            self._history.popleft()
        first_age, first_size = self._history[0]
        if (span := age - first_age) >= MIN_HISTORY_SPAN:  # The span shrinks whenever a sample is dropped.
            self._hourly_rate = int((size - first_size) / span * 3600)
        return self._hourly_rate
