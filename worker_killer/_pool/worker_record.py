"""The record that each worker publishes. Times are time.monotonic(), which the processes of a machine share."""

import enum
from dataclasses import dataclass, field

from .._core.units import MIB

RECORD_MAX_AGE = 3.0  # seconds for which a record's measurements are used; it is written every second
UNRESPONSIVE_TIMEOUT = 10.0  # seconds without an update, after which no other worker waits for this one
SHORT_DRAIN = 3.0  # seconds in which a drain without long requests ends
GROWTH_FACTOR = 1.25  # a worker this much larger than its baseline has really grown
NEGLIGIBLE_GROWTH = MIB  # bytes per second

MEMORY_CAUSES = ("max_memory", "max_growth", "pool_memory")
CAUSES = ("max_requests", "max_jobs", *MEMORY_CAUSES, "max_age", "descriptors", "limiter", "retire", "command")
DRY_RUN = "this is a dry run"  # the `disabled_reason` of a worker that could otherwise be recycled
PUBLIC_STATES = ("starting", "running", "waiting", "draining")


class State(enum.StrEnum):
    STARTING = "starting"
    SERVING = "running"
    QUEUED = "waiting"
    """The worker has reached a limit, and serves until it is commanded to drain."""
    DRAINING = "draining"
    EXITING = "exiting"
    STOPPED = "stopped"
    """The server is stopping the worker, which cancels any recycle."""


class Strategy(enum.StrEnum):
    """The order in which a worker and its replacement stop and start."""

    START_FIRST = "start-first"
    IMPORT_FIRST = "import-first"
    """The replacement imports the app, and runs lifespan only after the old worker has exited."""
    STOP_FIRST = "stop-first"


@dataclass
class PoolPolicy:
    """The options that the coordinator applies. They come from the workers, as only those load the app."""

    start_timeout: float = 120.0
    drain_timeout: float = 30.0
    check_interval: float = 1.0
    container_memory: int | None = None
    uses_default_limit: bool = False
    pool_memory_bytes: int | None = None
    pool_memory_fraction: float | None = None

    @property
    def has_pool_limit(self) -> bool:
        return bool(self.uses_default_limit or self.pool_memory_bytes or self.pool_memory_fraction)


@dataclass
class RecycleReason:
    """Why a worker should be recycled."""

    cause: str
    """One of CAUSES."""
    detail: str
    is_early_recycle: bool = False
    """A replacement would probably reach the same limit as soon as it had started."""

    def __str__(self) -> str:
        return f"{self.cause}: {self.detail}"


@dataclass
class DrainResult:
    duration: float
    was_forced: bool
    """The drain did not wait for everything that was open."""
    suspect: str | None
    strategy: Strategy = Strategy.STOP_FIRST
    endless_tasks: list[str] = field(default_factory=list)
    """The names of the background loops that outlasted `drain_timeout`."""


@dataclass
class WorkerRecord:
    """Only the worker itself writes its record."""

    pid: int
    start_ticks: int
    """The process's start time, which distinguishes it from a later process with the same pid."""
    name: str = ""
    state: State = State.STARTING
    started_at: float = 0.0
    updated_at: float = 0.0
    wakeup_address: str = ""
    policy: PoolPolicy = field(default_factory=PoolPolicy)

    # Capabilities
    disabled_reason: str = ""
    """Why the worker must never be recycled; empty if it can be."""
    master_stops_on_sigterm: bool = True
    no_overlap_reason: str = ""
    """Why the server or an option allows no replacement to start while this worker serves."""
    detects_conflicts: bool = False
    """The `overlap` option is `auto`."""
    keeps_backlog: bool = True
    """New connections queue, rather than fail, while no worker accepts."""
    has_clients: bool = True
    """The worker accepts connections, so clients wait while the pool has no serving worker."""
    reports_leaks: bool = False
    ports: list[int] = field(default_factory=list)
    """The TCP ports on which the server listens."""
    prometheus_directory: str = ""
    """The directory of prometheus-client's multiprocess mode, if that is on."""

    # Measurements and limits
    requests: int = 0
    max_requests: int | None = None
    rss: int = 0
    max_memory: int | None = None
    growth_per_hour: int | None = None
    rss_history: list[int] = field(default_factory=list)
    """Recent resident sizes in KiB, oldest first."""
    pss: int = 0
    """Includes the descendants and the next two sizes, as do `reclaimable`, `growth` and `replacement_size`."""
    unlinked_size: int = 0
    """Of the open tmpfs files that have no name."""
    buffer_size: int = 0
    """Of the data that is queued in sockets and pipes."""
    baseline_rss: int = 0
    """The resident size before the first request."""
    reclaimable: int = 0
    """Private memory allocated since then, which a recycle would free."""
    diagnosis_size: int = 0
    """The memory that the worker's heap scans use or have left behind, which no limit counts."""
    growth: float = 0.0
    """Bytes per second."""
    replacement_size: int = 0
    """The private memory at the baseline, which is what one more worker would take."""
    start_duration: float = 0.0
    import_duration: float = 0.0
    """The part of `start_duration` before lifespan start-up; 0 where the server gives no such moment."""
    conflict: str = ""
    """Describes a lock or port that a replacement could not have while this worker lives."""
    periodic_job: str = ""
    """Names work that would run twice during an overlap. It is a conflict only in a pool of one."""
    ephemeral_port: int | None = None
    """A listening port that the kernel probably chose. It is a conflict only if a replacement fails to bind."""
    can_import_first: bool = False
    """Each conflict arose after the import, and a replacement can wait between its import and its lifespan."""
    predecessor_pid: int = 0
    """Set while this worker has imported the app, and waits for that worker to exit."""

    # The recycle
    reason: RecycleReason | None = None
    dry_run_cause: str = ""
    """The first of CAUSES for which a dry run would have recycled the worker."""
    exceeds_memory_limit: bool = False
    needs_command: bool = True
    """False for a job worker, which drains as soon as it reaches a limit."""
    not_before: float = 0.0
    """When a queued worker's backoff ends."""
    blocked_reason: str = ""
    """Why a queued worker cannot drain yet, or why a long drain has not ended."""
    source_error: str = ""
    """The compile error for which a stop-first drain is postponed."""
    drain_started_at: float = 0.0
    drain_timeout_exceeded: bool = False
    drain_result: DrainResult | None = None
    child_start_ticks: dict[str, int] = field(default_factory=dict)
    """By pid, the descendants at the last measurement, or when the worker began to exit."""

    @property
    def public_state(self) -> str:
        """The state as `worker-killer list` and the metrics name it: one of PUBLIC_STATES."""
        return "draining" if self.is_terminating else self.state.value

    @property
    def can_overlap(self) -> bool:
        return not self.no_overlap_reason

    @property
    def has_served(self) -> bool:
        """False too for a worker that was stopped during its start, as uvicorn does after a failed lifespan."""
        return self.state is not State.STARTING and self.start_duration > 0

    @property
    def is_serving(self) -> bool:
        return self.state in (State.SERVING, State.QUEUED)

    @property
    def is_recycling(self) -> bool:
        return self.state in (State.QUEUED, State.DRAINING)

    @property
    def is_terminating(self) -> bool:
        return self.state in (State.DRAINING, State.EXITING, State.STOPPED)

    @property
    def has_grown(self) -> bool:
        return self.reclaimable > self.baseline_rss * (GROWTH_FACTOR - 1)

    def get_conflict(self, pool_size: int) -> str:
        """Return what rules out a serving replacement beside this worker, or an empty string."""
        return self.conflict or (f"runs {self.periodic_job}" if self.periodic_job and pool_size <= 1 else "")

    def get_strategy(self, pool_size: int) -> Strategy:
        """Return the strategy for this worker, if there is memory for a replacement."""
        if self.can_overlap and not self.get_conflict(pool_size):
            return Strategy.START_FIRST
        return Strategy.IMPORT_FIRST if self.can_overlap and self.can_import_first else Strategy.STOP_FIRST

    def explain_strategy(self, pool_size: int) -> str:
        """Return the reason for the strategy, and what would avoid a pause."""
        if self.no_overlap_reason:
            return self.no_overlap_reason + ". A second worker would avoid the pause" * (pool_size == 1)
        if conflict := self.get_conflict(pool_size):
            return f"the worker {conflict}. Set overlap=True if two copies may run briefly"
        return "nothing rules out a replacement beside the worker"

    def estimate_pause(self, strategy: Strategy, pool_size: int) -> float:
        """Return the seconds of start-up for which no worker accepts. The drain and the shutdown add to them."""
        if strategy is Strategy.START_FIRST or pool_size > 1 or not self.has_clients:
            return 0.0
        return max(0.001, self.start_duration - self.import_duration * (strategy is Strategy.IMPORT_FIRST))

    def has_long_drain(self, now: float) -> bool:
        return bool(self.drain_started_at) and now - self.drain_started_at > SHORT_DRAIN

    def is_current(self, now: float) -> bool:
        return now - self.updated_at < RECORD_MAX_AGE

    def is_responsive(self, now: float) -> bool:
        return now - self.updated_at < UNRESPONSIVE_TIMEOUT
