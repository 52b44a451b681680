"""The state of a pool as a whole. Only the coordinator writes it."""

from dataclasses import dataclass, field


@dataclass
class Consumer:
    """Memory that belongs to no worker, and that therefore no recycle frees."""

    kind: str
    """For a process `master`, `helper` or `orphan`; otherwise `tmpfs`, `kernel` or `other`."""
    pid: int | None
    size: int
    growth: int
    """Bytes gained since the lowest size."""


@dataclass
class PoolState:
    coordinator_address: str = ""
    """The name of the socket on which the coordinator is woken. An elected worker holds its lease under this name."""
    updated_at: float = 0.0

    size: int = 0
    """How many workers should be serving."""
    is_replacing: bool = False
    """A worker has been recycled or has crashed, and the pool is not back at its size yet."""
    drain_pids: list[int] = field(default_factory=list)
    """The live workers that have been commanded to drain."""
    predecessor_pid: int = 0
    """The worker that is being recycled import-first, whose exit its replacement must wait for."""
    paused_pid: int = 0
    """The last worker that accepted, while no worker does."""
    paused_at: float = 0.0
    endless_tasks: list[str] = field(default_factory=list)
    """The names of the background loops that have outlasted a drain. Later drains do not wait for them."""
    blocked_reason: str = ""
    """The error of the last replacement, while replacements keep failing."""
    early_recycle_count: int = 0
    """Consecutive workers that reached a limit as soon as they had started."""

    pool_usage: int = 0
    """The bytes that were last compared with `pool_limit`."""
    pool_limit: int = 0
    has_headroom: bool = False
    """The pool would be under `pool_limit` even if its workers shared no pages."""
    total_pss: int = 0
    """Of all the pool's processes. It substitutes for a container's usage where that is hidden."""
    container_limit: int = 0
    container_free: int = 0
    container_growth: float = 0.0
    """Bytes per second."""
    buffer_size: int = 0
    """Of the data that is queued in the workers' sockets and pipes."""
    container_buffer_size: int = 0
    """The container's tmpfs and kernel memory, rounded. When it changes, the workers measure their parts of it."""
    consumers: list[Consumer] = field(default_factory=list)
    """The largest first."""
    orphans: dict[str, list[int]] = field(default_factory=dict)
    """By pid, each process that outlived the worker that started it: its start time, and that worker's pid."""

    totals: dict[str, float] = field(default_factory=dict)
    counted_pids: dict[str, list[int]] = field(default_factory=dict)
    """For each one-time entry in the statistics, the live workers for which it has been made."""

    def add_to_total(self, name: str, amount: float = 1) -> None:
        self.totals[name] = self.totals.get(name, 0) + amount

    def add_duration(self, phase: str, seconds: float) -> None:
        self.add_to_total(f"{phase}_count")
        self.add_to_total(f"{phase}_seconds", seconds)
