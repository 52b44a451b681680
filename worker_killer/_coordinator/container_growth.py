"""How fast the container fills, excluding the memory that workers take as they start and free as they exit."""

import math

from .._core.growth import MIN_SAMPLE_INTERVAL, GrowthEstimator
from .._pool.worker_record import State, WorkerRecord

WARMUP_DURATION = 2.0  # seconds of serving in which a worker's growth may be its working set
OUTSIDE_GROWTH_MAX_AGE = 10.0  # seconds, as it cannot be measured while a worker starts
MIN_OUTSIDE_GROWTH = 256 * 1024  # bytes per second; less is noise


class ContainerGrowth:
    """The workers share one estimate, as under a fast leak most are too young for one of their own."""

    def __init__(self) -> None:
        self.rate = 0.0
        """Bytes per second."""
        self._sampled_at = -math.inf
        self._sizes: dict[int, int] = {}
        self._total_worker_growth = 0
        self._worker_estimator = GrowthEstimator()
        self._outside_estimator = GrowthEstimator()
        self._outside_measured_at = 0.0

    def is_sample_due(self, now: float) -> bool:
        return now - self._sampled_at >= MIN_SAMPLE_INTERVAL

    def add_sample(self, now: float, records: list[WorkerRecord], used: int, process_count: int) -> None:
        """Update `rate`. `used` is the container's usage, and `process_count` includes workers that are starting."""
        active = [record for record in records if record.is_serving or record.state is State.DRAINING]
        self._total_worker_growth += self._sum_worker_growth(now, active)
        self._worker_estimator.add_sample(now, self._total_worker_growth)

        sizes = {record.pid: record.reclaimable for record in active}
        is_complete = len(active) >= process_count
        if not is_complete or sizes.keys() != self._sizes.keys():
            self._outside_estimator.reset_baseline()
        if is_complete:
            self._outside_estimator.add_sample(now, used - sum(record.pss for record in active))
            self._outside_measured_at = now
        outside_rate = self._outside_estimator.median_rate
        if outside_rate < MIN_OUTSIDE_GROWTH or now - self._outside_measured_at >= OUTSIDE_GROWTH_MAX_AGE:
            outside_rate = 0.0
        self.rate = self._worker_estimator.median_rate + outside_rate
        self._sampled_at, self._sizes = now, sizes

    def _sum_worker_growth(self, now: float, records: list[WorkerRecord]) -> int:
        """Return the bytes gained since the last sample. A new worker's count only as far as the others leak too."""
        new_growths, old_growths = list[int](), list[int]()
        for record in records:
            growths = new_growths if now - record.started_at < WARMUP_DURATION else old_growths
            growths.append(record.reclaimable - self._sizes.get(record.pid, 0))
        serving_count = max(1, sum(record.is_serving for record in records))
        max_growth = max([int(self._worker_estimator.median_rate / serving_count), *old_growths])
        return sum(old_growths) + sum(min(growth, max_growth) for growth in new_growths)
