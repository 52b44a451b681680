"""As the container fills, draining workers are commanded to abandon what they have open, one level at a time."""

import math
from collections import deque
from dataclasses import dataclass

from .._core.units import format_size
from .._pool.commands import ShedLevel
from .._pool.worker_record import WorkerRecord
from .._system.container import NEARLY_FULL, ContainerMemory

RECONNECT_LEAD = 15.0  # seconds before the container is nearly full at which idle connections and streams close
# Each level gets this fraction of the time until the container is full, within these bounds, before the next applies.
STEP_FRACTION = 0.2
MIN_STEP_DURATION = 0.15
MAX_STEP_DURATION = 2.0
RATE_WINDOW = 1.0  # seconds of readings from which the container's own growth is computed
RECENT_WINDOW = 0.5  # the same, for whether it still grows
MIN_GROWTH_FRACTION = 0.25  # A drain with this fraction of the container's growth is aborted before an older one.


@dataclass
class Shedding:
    level: ShedLevel = ShedLevel.NOTHING
    reason: str = ""
    raised_at: float = -math.inf
    aborted_at: float = -math.inf


class LoadShedder:
    def __init__(self) -> None:
        self.by_pid: dict[int, Shedding] = {}
        self._readings: deque[tuple[float, int]] = deque()

    def update(self, now: float, records: list[WorkerRecord], memory: ContainerMemory) -> None:
        """Raise the level of each draining worker among `records` whose next step is due."""
        memory = memory.use_hard_limit()
        self._readings.append((now, memory.used))
        while now - self._readings[0][0] > RATE_WINDOW:
            self._readings.popleft()
        draining = [record for record in records if record.drain_started_at and record.is_terminating]
        self.by_pid = {record.pid: self.by_pid.get(record.pid) or Shedding() for record in draining}
        step_duration = self._get_step_duration(memory)
        for record in draining:
            shedding = self.by_pid[record.pid]
            if now - shedding.raised_at >= step_duration and self._needs_next_level(now, record, draining, memory):
                shedding.level = ShedLevel(shedding.level + 1)
                shedding.raised_at = now
                usage = f"{format_size(memory.used)} of {format_size(memory.limit)}"
                shedding.reason = f"the container is filling, with {usage} in use"
                if shedding.level is ShedLevel.REQUESTS:
                    shedding.aborted_at = now

    def _get_step_duration(self, memory: ContainerMemory) -> float:
        """Return the time between two levels. Usage may rise faster than the workers do, if something else grows."""
        (first_time, first_usage), (last_time, last_usage) = self._readings[0], self._readings[-1]
        growth = max(memory.growth, (last_usage - first_usage) / max(last_time - first_time, RATE_WINDOW / 2), 1.0)
        return min(max(memory.free / growth * STEP_FRACTION, MIN_STEP_DURATION), MAX_STEP_DURATION)

    def _get_recent_growth(self) -> float:
        last_time, last_usage = self._readings[-1]
        first_time, first_usage = next(reading for reading in self._readings if last_time - reading[0] <= RECENT_WINDOW)
        return max(0.0, (last_usage - first_usage) / (last_time - first_time)) if last_time > first_time else math.inf

    def _needs_next_level(
        self, now: float, record: WorkerRecord, draining: list[WorkerRecord], memory: ContainerMemory
    ) -> bool:
        level = self.by_pid[record.pid].level
        if level < ShedLevel.STREAMS:
            return memory.will_exceed(NEARLY_FULL, within=RECONNECT_LEAD)
        # The workers' rates lag by seconds, so a burst that has ended would still seem to fill the container.
        recent_growth = min(memory.growth, self._get_recent_growth())
        if level is ShedLevel.SHUTDOWN or not memory._replace(growth=recent_growth).is_about_to_fill:
            return False
        if level is not ShedLevel.BACKGROUND:
            return True
        # Requests are aborted in one worker at a time: the oldest drain, unless a drain is what fills the container.
        exit_duration = min(2 * self._get_step_duration(memory), MAX_STEP_DURATION)
        if any(now - shedding.aborted_at < exit_duration for shedding in self.by_pid.values()):
            return False
        current = [other for other in draining if other.is_current(now)]
        candidates = [other for other in current if self.by_pid[other.pid].level < ShedLevel.REQUESTS]
        growing = [one for one in candidates if one.growth > memory.growth * MIN_GROWTH_FRACTION]
        return record is min(growing or candidates, key=lambda one: one.drain_started_at, default=None)
