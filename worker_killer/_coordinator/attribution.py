"""The memory that belongs to no worker: which process or kind of memory it is, and how much each has grown."""

import os
from collections import deque
from collections.abc import Mapping

from .._core.log import escape_text, log_warning
from .._core.units import MIB, format_size
from .._pool.pool_state import Consumer, PoolState
from .._pool.store import PoolStore
from .._pool.worker_record import WorkerRecord
from .._system import container, memory, processes

SAMPLE_COUNT = 10  # Growth is the minimum of this many samples, as the workers' records lag behind the container.
MAX_CONSUMERS = 10  # in the pool's state, which every worker reads
MIN_GROWTH = 5 * MIB  # that the commands show
_DESCRIPTIONS = {
    "master": "the master",
    "helper": "a non-worker process",
    "orphan": "an orphan process",
    "tmpfs": "tmpfs files (such as in /dev/shm)",
    "kernel": "kernel memory (such as socket and pipe buffers)",
    "other": "processes outside the pool",
}

type _Key = tuple[str, int | None]


class ConsumerTracker:
    def __init__(self, master_pid: int) -> None:
        self._master_pid = master_pid
        self._samples: dict[_Key, deque[int]] = {}
        self._baselines: dict[_Key, int] = {}

    def update(
        self,
        now: float,
        state: PoolState,
        records: list[WorkerRecord],
        probes: Mapping[int, memory.Probe],
        usage: container.ContainerMemory,
    ) -> None:
        """Set `state.consumers`, once a second. `probes` are those of the pool's processes that belong to no worker."""
        # Not PSS, which rises in a master as its workers copy the pages that they shared with it.
        sizes: dict[_Key, int] = {
            (self._get_kind(pid, state), pid): probe.get_unreclaimable_size() for pid, probe in probes.items()
        }
        if usage.source != container.MACHINE:
            is_complete = len(records) >= state.size and all(record.is_current(now) for record in records)
            for kind, size in _split_remainder(state, records, usage).items():
                samples = self._samples.get((kind, None), [0])
                sizes[kind, None] = size if is_complete and not state.is_replacing else min(size, samples[-1])
        self._samples = {key: self._samples.get(key) or deque(maxlen=SAMPLE_COUNT) for key in sizes}
        self._baselines = {key: size for key, size in self._baselines.items() if key in sizes}
        consumers = [Consumer(*key, size, self._add_sample(key, size)) for key, size in sizes.items()]
        consumers.sort(key=lambda consumer: -consumer.size)
        state.consumers = [consumer for consumer in consumers if consumer.size >= MIB][:MAX_CONSUMERS]

    def _get_kind(self, pid: int, state: PoolState) -> str:
        return "master" if pid == self._master_pid else "orphan" if str(pid) in state.orphans else "helper"

    def _add_sample(self, key: _Key, size: int) -> int:
        """Return the growth of the consumer `key`, which excludes its first SAMPLE_COUNT samples, as it may start."""
        samples = self._samples[key]
        samples.append(size)
        if len(samples) < SAMPLE_COUNT:
            return 0
        self._baselines[key] = min(self._baselines.get(key, size), max(samples))
        return max(0, min(samples) - self._baselines[key])


def _split_remainder(state: PoolState, records: list[WorkerRecord], usage: container.ContainerMemory) -> dict[str, int]:
    """Return the container's usage that is in none of the pool's processes, by kind."""
    remainder = max(0, usage.used - state.total_pss)
    tmpfs = min(remainder, max(0, usage.tmpfs_size - sum(record.unlinked_size for record in records)))
    kernel = min(remainder - tmpfs, max(0, usage.kernel_size - state.buffer_size))
    return {"tmpfs": tmpfs, "kernel": kernel, "other": remainder - tmpfs - kernel}


def find_growing_consumers(state: PoolState) -> list[Consumer]:
    return [consumer for consumer in state.consumers if consumer.growth >= MIN_GROWTH]


def describe_consumer(consumer: Consumer) -> str:
    description = _DESCRIPTIONS.get(consumer.kind, "unknown")
    if not consumer.pid:
        return description
    return f"{description}, pid {consumer.pid} ({escape_text(processes.get_command_line(consumer.pid), 100)})"


def format_consumers(consumers: list[Consumer]) -> str:
    """Return the sizes and descriptions of the first three `consumers`."""
    parts = [f"{format_size(consumer.size)} in {describe_consumer(consumer)}" for consumer in consumers[:3]]
    return "; ".join(parts) or "nothing"


def format_growth(consumer: Consumer) -> str:
    sizes = f"by {format_size(consumer.growth)} to {format_size(consumer.size)}"
    return f"memory outside the workers has grown {sizes} in {describe_consumer(consumer)}. No recycle frees it"


def log_growth(store: PoolStore, consumer: Consumer) -> None:
    """Log the growth of `consumer`, once for each pool and kind."""
    if store.is_first_occurrence(f"growth_outside_workers {consumer.kind}"):
        log_warning("growth_outside_workers", "%s", format_growth(consumer), worker_pid=consumer.pid or os.getpid())
