"""The memory of the pool's processes and of its container. Workers measure themselves; this adds the rest."""

import math
from collections.abc import Collection
from contextlib import suppress

from .._core.log import escape_text, log_warning
from .._core.units import MIB, format_size
from .._pool.pool_state import PoolState
from .._pool.store import PoolStore
from .._pool.worker_record import PoolPolicy, WorkerRecord
from .._system import container, memory, processes
from .attribution import ConsumerTracker, log_growth
from .container_growth import ContainerGrowth

CPU_BUDGET = 0.0002  # the fraction of a core for measuring the pool's other processes
MAX_SIZE_AGE = 0.1  # seconds; with older sizes, the pool's limit could blame a burst on another worker
ORPHAN_GRACE_PERIOD = 3.0  # seconds that a process has to exit after its worker
NOTABLE_GROWTH_FRACTION = 0.1  # of the limit
MAX_UNREPORTED_GROWTH = 256 * MIB


class MemoryAccounting:
    def __init__(self, master_pid: int) -> None:
        self._master_pid = master_pid
        self._other_processes = memory.Group(self._find_other_processes)
        self._worker_pids: set[int] = set()
        self._orphan_pids: set[int] = set()
        self._other_children: set[int] = set()
        self._is_replacing = False
        self._sizes_updated_at = -math.inf
        self._growth = ContainerGrowth()
        self._orphan_first_seen_at: dict[str, float] = {}
        self._consumers = ConsumerTracker(master_pid)
        self.other_usage = 0
        """The PSS of the master, of its descendants that belong to no worker, and of orphan processes."""

    def measure(
        self, now: float, state: PoolState, records: list[WorkerRecord], pids: Collection[int], policy: PoolPolicy
    ) -> container.ContainerMemory:
        """Return the container's usage and growth, and update those in `state`. `pids` includes starting workers."""
        worker_pids = {*pids, *(record.pid for record in records)}
        self._worker_pids, self._is_replacing = worker_pids, state.is_replacing
        orphan_pids = set(map(int, state.orphans))
        if orphan_pids != self._orphan_pids or not worker_pids.isdisjoint(self._other_processes.probes):
            self._orphan_pids = orphan_pids
            self._other_processes.pids.expire()
        with suppress(OSError):  # no file descriptor is available
            self.other_usage = self._other_processes.read_usage(CPU_BUDGET, sharers=len(worker_pids) + 1).pss
        is_sample_due = self._growth.is_sample_due(now)
        if is_sample_due or (policy.has_pool_limit and now - self._sizes_updated_at >= MAX_SIZE_AGE):
            self._sizes_updated_at = now
            _update_sizes(records)
        state.total_pss = self.other_usage + sum(record.pss or record.rss for record in records)
        state.buffer_size = sum(record.buffer_size for record in records)
        usage = container.read_memory(policy.container_memory, lambda: state.total_pss, state.buffer_size)
        if abs(usage.tmpfs_size + usage.kernel_size - state.container_buffer_size) >= MIB:
            state.container_buffer_size = usage.tmpfs_size + usage.kernel_size
        if is_sample_due:
            self._growth.add_sample(now, records, usage.used, process_count=max(state.size, len(worker_pids)))
            self._consumers.update(now, state, records, self._other_processes.probes, usage)
        state.container_growth = self._growth.rate
        return usage._replace(growth=self._growth.rate)

    def _find_other_processes(self) -> set[int]:
        tree = processes.get_process_tree()
        children = set(tree.get(self._master_pid, ())) - self._worker_pids
        # During a replacement, a new child without a record is probably a worker that is still importing the app.
        self._other_children = children & self._other_children if self._is_replacing else children
        roots = self._other_children | self._orphan_pids
        descendants = [pid for root in roots for pid in processes.get_descendants(tree, root)]
        return {self._master_pid, *roots, *descendants} - self._worker_pids

    def log_outside_growth(self, store: PoolStore, state: PoolState, usage: container.ContainerMemory) -> None:
        """Name each consumer that has grown by a notable part of the limit."""
        min_growth = min((state.pool_limit or usage.limit) * NOTABLE_GROWTH_FRACTION, MAX_UNREPORTED_GROWTH)
        for consumer in state.consumers:
            if consumer.growth >= min_growth:
                log_growth(store, consumer)

    def track_orphans(self, now: float, store: PoolStore, state: PoolState) -> None:
        """Drop the orphan processes that have exited, and log the largest one that stays, once for each pool."""
        state.orphans = {
            pid: entry
            for pid, entry in state.orphans.items()
            if pid.isdecimal() and len(entry) == 2 and processes.get_start_ticks(int(pid)) == entry[0]
        }
        self._orphan_first_seen_at = {pid: self._orphan_first_seen_at.get(pid, now) for pid in state.orphans}
        pids = [int(pid) for pid, seen_at in self._orphan_first_seen_at.items() if now - seen_at > ORPHAN_GRACE_PERIOD]
        if pids and store.is_first_occurrence("orphan_process"):
            pid = max(pids, key=memory.read_rss)
            worker_pid = state.orphans[str(pid)][1]
            log_warning(
                "orphan_process",
                "worker pid %d exited and left pid %d (%s) running with rss=%s (orphan processes so far: %d)."
                " No recycle frees that memory: have the app stop its child processes at shutdown",
                *(worker_pid, pid, escape_text(processes.get_command_line(pid)), format_size(memory.read_rss(pid))),
                len(state.orphans),
                worker_pid=worker_pid,
            )


def _update_sizes(records: list[WorkerRecord]) -> None:
    """Add to each record what its RSS has gained since it was written, so that all sizes date from one moment."""
    for record in records:
        growth = max(0, memory.read_rss(record.pid) - record.rss) if record.pss else 0
        record.rss += growth
        record.pss += growth
        record.reclaimable += growth
