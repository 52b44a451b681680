"""Which worker is replaced next, and when it may drain: a pure function of the records, the memory and the time.

A master keeps `size` slots filled. An *outgoing* worker still runs but has released its slot, so the master starts one
replacement in that slot, and none when the outgoing worker exits. A worker drains only while more than `size` accept,
unless no replacement can serve beside it. Then it drains once its replacement has imported the app (import-first), or
it keeps its slot, which is refilled after its exit (stop-first).
"""

from dataclasses import dataclass, field
from functools import cached_property

from .._core.units import format_size
from .._pool.commands import DrainOrder
from .._pool.worker_record import State, Strategy, WorkerRecord
from .._system.container import FULL, FULL_LEAD, ContainerMemory

MAX_DRAINING = 3  # at once, as each still holds its memory; a worker over a memory limit waits for none of them
REPLACEMENT_MARGIN = 1.1  # a replacement may turn out a little larger than the old worker was


@dataclass
class Snapshot:
    now: float
    records: list[WorkerRecord]
    memory: ContainerMemory
    size: int
    can_overlap: bool = True
    """The master can start a replacement while the old worker serves."""
    outgoing_pids: frozenset[int] = frozenset()
    drain_pids: frozenset[int] = frozenset()
    """Workers that have been commanded to drain. They count as not accepting, even before they obey."""
    starting_count: int = 0
    """Workers that have not served yet, except those that wait for a predecessor's exit."""
    master_blocked_reason: str = ""
    """Why the master should not be given another replacement to start at present."""
    has_failed_start: bool = False
    has_bind_failure: bool = False
    """The last failed start was for an address in use."""
    should_try_stop_first: bool = False
    """Replacements have failed for so long that the old worker may be the cause."""

    @cached_property
    def accepting(self) -> list[WorkerRecord]:
        return [record for record in self.records if record.is_serving and record.pid not in self.drain_pids]

    @cached_property
    def terminating(self) -> list[WorkerRecord]:
        return [record for record in self.records if record.is_terminating or record.pid in self.drain_pids]

    @cached_property
    def pending(self) -> WorkerRecord | None:
        """The outgoing worker that accepts until its replacement does."""
        return next((record for record in self.accepting if record.pid in self.outgoing_pids), None)

    @cached_property
    def predecessor_pids(self) -> set[int]:
        """The workers whose replacement has imported the app, and waits for their exit."""
        return {record.predecessor_pid for record in self.records if record.state is State.STARTING} - {0}

    def is_urgent(self, record: WorkerRecord) -> bool:
        return self.memory.is_nearly_full and (record.exceeds_memory_limit or record.has_grown)

    def get_conflict(self, record: WorkerRecord) -> str:
        """Return what rules out a replacement beside `record`, or an empty string."""
        has_fixed_port = self.has_bind_failure and record.ephemeral_port
        return record.get_conflict(self.size) or (f"listens on port {record.ephemeral_port}" if has_fixed_port else "")

    def get_strategy(self, record: WorkerRecord) -> Strategy:
        if not self.can_overlap or (self.has_bind_failure and record.ephemeral_port):
            return Strategy.STOP_FIRST
        return record.get_strategy(self.size)


@dataclass
class Plan:
    outgoing_pids: set[int]
    drain_orders: dict[int, DrainOrder] = field(default_factory=dict)
    blocked_reasons: dict[int, str] = field(default_factory=dict)
    predecessor_pid: int = 0
    """The outgoing worker whose replacement must wait before lifespan start-up."""
    notice: tuple[str, WorkerRecord, str] | None = None
    """Why a worker cannot be replaced first: the log event, the worker and the details."""


def make_plan(pool: Snapshot) -> Plan:
    """Return the next action, which concerns at most one worker, and the reason why each queued worker waits."""
    plan = Plan(set(pool.outgoing_pids))
    queued = [record for record in pool.accepting if record.state is State.QUEUED]
    queue = sorted((record for record in queued if _is_due(pool, record)), key=lambda record: _get_rank(pool, record))
    plan.blocked_reasons = {record.pid: "its backoff has not ended" for record in queued if record.needs_command}
    plan.blocked_reasons |= {record.pid: "another worker is ahead in the queue" for record in queue}
    if pool.pending and _has_surplus(pool, queue[0] if queue else pool.pending):
        _drain_replaced_worker(pool, plan, queue, pool.pending)
    elif pool.pending and pool.pending.pid in pool.predecessor_pids:
        _order_drain(pool, plan, pool.pending, is_stop_first=False)
    elif pool.pending and _should_withdraw(pool, pool.pending):
        plan.outgoing_pids.discard(pool.pending.pid)
        if pool.get_strategy(pool.pending) is not Strategy.STOP_FIRST:
            plan.notice = ("stop_first_trial", pool.pending, "its replacements keep failing, and it may be the cause")
            _order_drain(pool, plan, pool.pending, is_stop_first=True)
    elif queue:
        _begin_recycle(pool, plan, queue[0])
    plan.predecessor_pid = _find_predecessor_pid(pool, plan)
    return plan


def _find_predecessor_pid(pool: Snapshot, plan: Plan) -> int:
    """Return the pid of the outgoing import-first worker that has no serving replacement, or 0."""
    for record in pool.records:
        is_import_first = record.pid in plan.outgoing_pids and pool.get_strategy(record) is Strategy.IMPORT_FIRST
        if is_import_first and sum(other is not record for other in pool.accepting) < pool.size:
            return record.pid
    return 0


def _is_due(pool: Snapshot, record: WorkerRecord) -> bool:
    if pool.is_urgent(record):
        return True
    return record.needs_command and record.not_before <= pool.now and record.is_responsive(pool.now)


def _get_rank(pool: Snapshot, record: WorkerRecord) -> tuple[float, ...]:
    """Return the sort key in the queue: memory comes first, and then the order of arrival."""
    is_routine = not record.exceeds_memory_limit
    return (not pool.is_urgent(record), is_routine, record is not pool.pending, record.not_before, record.pid)


def _count_stalled(pool: Snapshot, record: WorkerRecord) -> int:
    """Count the draining or exiting workers that are too slow to keep delaying the recycle of the worker `record`."""
    return sum(
        other.drain_timeout_exceeded
        or not other.is_responsive(pool.now)
        or (record.exceeds_memory_limit and other.has_long_drain(pool.now))
        for other in pool.terminating
        if other.pid not in pool.outgoing_pids or other.pid in pool.predecessor_pids
    )


def _has_surplus(pool: Snapshot, record: WorkerRecord) -> bool:
    return len(pool.accepting) + _count_stalled(pool, record) > pool.size and len(pool.accepting) > 1


def _has_too_many_drains(pool: Snapshot, record: WorkerRecord) -> bool:
    is_routine = not record.exceeds_memory_limit and not pool.is_urgent(record)
    return is_routine and sum(other.is_responsive(pool.now) for other in pool.terminating) >= MAX_DRAINING


def _drain_replaced_worker(pool: Snapshot, plan: Plan, queue: list[WorkerRecord], pending: WorkerRecord) -> None:
    """Order the head of the queue to drain, now that a replacement serves. The head may have changed meanwhile."""
    record = next((one for one in queue if one is pending or pool.get_strategy(one) is Strategy.START_FIRST), pending)
    if not pool.is_urgent(record) and (pool.master_blocked_reason or _has_too_many_drains(pool, record)):
        plan.blocked_reasons[record.pid] = pool.master_blocked_reason or "too many workers are draining"
        return
    plan.outgoing_pids = plan.outgoing_pids - {pending.pid} | {record.pid}
    _order_drain(pool, plan, record, is_stop_first=False)


def _should_withdraw(pool: Snapshot, pending: WorkerRecord) -> bool:
    """Return True if `pending` should take its slot back, as replacements fail beside it and it may be the cause."""
    if not pool.has_failed_start or pool.starting_count or not pending.detects_conflicts:
        return False
    has_full_capacity = len(pool.accepting) >= max(2, pool.size)
    return pool.get_strategy(pending) is Strategy.STOP_FIRST or (pool.should_try_stop_first and has_full_capacity)


def _begin_recycle(pool: Snapshot, plan: Plan, record: WorkerRecord) -> None:
    blocked_reason = _get_blocked_reason(pool, record)
    required_bytes = get_required_memory(record, pool.memory)
    allows_overlap = pool.get_strategy(record) is not Strategy.STOP_FIRST
    can_start_first = allows_overlap and pool.memory.available > required_bytes
    has_other_accepting = len(pool.accepting) > 1
    has_other_draining = any(
        other.is_responsive(pool.now) and (other.state is State.DRAINING or not other.drain_timeout_exceeded)
        for other in pool.terminating
    )
    may_pause = record.keeps_backlog or pool.now - record.not_before > record.policy.start_timeout
    # The last accepting worker waits even in a nearly full container, if another's exit is about to free memory.
    is_emergency = pool.is_urgent(record) and (has_other_accepting or not has_other_draining)
    if is_emergency and (not can_start_first or (blocked_reason and has_other_accepting)):
        _order_drain(pool, plan, record, is_stop_first=True)
    elif blocked_reason:
        plan.blocked_reasons[record.pid] = blocked_reason
        return
    elif can_start_first:
        plan.outgoing_pids.add(record.pid)
        plan.blocked_reasons[record.pid] = "a worker is starting"
    elif allows_overlap and pool.memory.available + _get_memory_freed_soon(pool) > required_bytes:
        plan.blocked_reasons[record.pid] = "there is no memory for a replacement until another worker has exited"
        return
    elif has_other_accepting or (may_pause and not has_other_draining):
        _order_drain(pool, plan, record, is_stop_first=True)
    else:
        plan.blocked_reasons[record.pid] = "no other worker is accepting, and no replacement can start first"
    if allows_overlap and not can_start_first and not pool.pending:
        required, free, limit = map(format_size, (required_bytes, pool.memory.available, pool.memory.limit))
        event = "stop_first_for_memory" if plan.drain_orders else "recycle_postponed_for_memory"
        plan.notice = (event, record, f"a replacement needs {required}, and {free} of {limit} is free")
    elif plan.drain_orders and pool.can_overlap and record.can_overlap and (conflict := pool.get_conflict(record)):
        plan.notice = ("stop_first_for_conflict", record, f"it {conflict}. Pass overlap=True if two copies may run")


def _get_blocked_reason(pool: Snapshot, record: WorkerRecord) -> str:
    """Return why no other recycle may begin yet, or an empty string."""
    if pool.starting_count:
        return "a worker is starting"
    if pool.pending:
        return "a replacement is not serving yet"
    if _has_too_many_drains(pool, record):
        return "too many workers are draining"
    if len(pool.accepting) + _count_stalled(pool, record) < pool.size:
        return "an earlier worker has not been replaced yet"
    return pool.master_blocked_reason


def get_required_memory(record: WorkerRecord, memory: ContainerMemory) -> int:
    """Return the bytes that must be free for a replacement to start, and for the container not to fill meanwhile."""
    growth_during_start = memory.growth * (record.start_duration + FULL_LEAD)
    return int(record.replacement_size * REPLACEMENT_MARGIN + growth_during_start + memory.limit * (1 - FULL))


def _get_memory_freed_soon(pool: Snapshot) -> int:
    """Return the PSS of the workers that are exiting, or have only just begun to drain."""
    return sum(
        record.pss
        for record in pool.terminating
        if record.is_responsive(pool.now) and not record.drain_timeout_exceeded
        if record.state is not State.DRAINING or not record.has_long_drain(pool.now)
    )


def _order_drain(pool: Snapshot, plan: Plan, record: WorkerRecord, *, is_stop_first: bool) -> None:
    plan.blocked_reasons.pop(record.pid, None)
    is_last_accepting = len(pool.accepting) == 1
    plan.drain_orders[record.pid] = DrainOrder(is_stop_first, pool.size == 1, is_last_accepting, pool.is_urgent(record))
