"""Measuring one worker and its descendants. Each worker does so itself, as under `--user` none may read another."""

import time
from collections.abc import Callable
from contextlib import suppress

from .._core.gil import SwitchIntervalBooster
from .._core.growth import GrowthEstimator
from .._pool.pool_state import PoolState
from .._pool.worker_record import NEGLIGIBLE_GROWTH, WorkerRecord
from .._system import buffers, container, memory, processes

DESCENDANTS_CPU_BUDGET = 0.0005  # a fraction of a core
BUFFERS_TIME_BUDGET = 0.01  # the fraction of the time for scanning descriptors, while the container's buffers change


class MemorySampler:
    def __init__(self, record: WorkerRecord, probe: memory.Probe, get_pool_state: Callable[[], PoolState]) -> None:
        self.record = record
        self.probe = probe
        self.private_size = 0
        """The USS and the buffers of this worker and its descendants, at the last `measure`."""
        self._get_pool_state = get_pool_state
        self._growth = GrowthEstimator()
        self._booster = SwitchIntervalBooster()
        self._descendants = memory.Group(self._find_descendants)
        self._buffer_scanner = buffers.BufferScanner(probe.pid)
        # Measured in wall time, as each system call of a scan may wait for the GIL.
        self._buffers = memory.ThrottledReader(self._scan_buffers, time.monotonic)
        self._container_buffers_at_scan = 0

    def measure_start(self) -> None:
        """Record what one more worker would cost. A request may already have leaked, which is subtracted."""
        record, usage = self.record, self.probe.read_usage(exact=True)
        baseline_uss = max(0, usage.uss - max(0, usage.rss - record.baseline_rss))
        record.replacement_size = baseline_uss + self._measure_descendants().uss + sum(self._measure_buffers())
        record.start_duration = max(processes.get_age(record.start_ticks) if record.start_ticks else 0.0, 0.001)

    def measure(self) -> None:
        """Update the measurements in the worker's record."""
        record = self.record
        is_near_limit = record.policy.has_pool_limit and not self._get_pool_state().has_headroom
        own = self.probe.read_usage(memory.NEAR_LIMIT_CPU_BUDGET if is_near_limit else memory.IDLE_CPU_BUDGET)
        descendants = self._measure_descendants()
        record.unlinked_size, record.buffer_size = buffer_sizes = self._measure_buffers()
        self.private_size = own.uss + descendants.uss + sum(buffer_sizes)
        self._growth.add_sample(time.monotonic(), self.private_size)
        record.rss = own.rss
        record.pss = own.pss + descendants.pss + sum(buffer_sizes)
        record.reclaimable = max(0, self.private_size - record.replacement_size)
        # What a draining worker leaked while it served does not predict its growth.
        median_rate = self._growth.median_rate
        record.growth = min(median_rate, self._growth.latest_rate) if record.is_terminating else median_rate
        is_urgent = self._growth.latest_rate > NEGLIGIBLE_GROWTH or record.exceeds_memory_limit
        self._booster.update(time.monotonic(), is_urgent=is_urgent and not record.disabled_reason)

    def read_container_memory(self) -> container.ContainerMemory:
        """Return the container's present usage, with the growth that the coordinator last published."""
        state = self._get_pool_state()
        declared_limit = self.record.policy.container_memory
        usage = container.read_memory(declared_limit, lambda: state.total_pss or self.record.pss, state.buffer_size)
        return usage._replace(growth=state.container_growth)

    def _measure_descendants(self) -> memory.Usage:
        with suppress(OSError):  # no file descriptor is available
            usage = self._descendants.read_usage(DESCENDANTS_CPU_BUDGET)
            if not self.record.is_terminating:  # the exit records them itself
                self._record_descendants()
            return usage
        return memory.Usage(0, 0, 0)

    def _record_descendants(self) -> None:
        """Publish the descendants' pids, so that the coordinator finds them if this worker is killed."""
        known = self.record.child_start_ticks
        children = {str(pid): known.get(str(pid)) or processes.get_start_ticks(pid) for pid in self._descendants.probes}
        self.record.child_start_ticks = {pid: ticks for pid, ticks in children.items() if ticks}

    def _measure_buffers(self) -> buffers.BufferSizes:
        has_changed = self._get_pool_state().container_buffer_size != self._container_buffers_at_scan
        return self._buffers(BUFFERS_TIME_BUDGET if has_changed else memory.IDLE_CPU_BUDGET)

    def _scan_buffers(self) -> buffers.BufferSizes:
        self._container_buffers_at_scan = self._get_pool_state().container_buffer_size
        return self._buffer_scanner.scan(self._descendants.probes)

    def _find_descendants(self) -> list[int]:
        if self.probe.includes_descendants:
            return []
        if self.record.reason:  # a new child of a single uvicorn is its replacement
            return list(self._descendants.probes)
        return processes.get_children(self.record.pid, recursive=True)
