"""The `pool_memory` limit, and the default limit on the container: which worker, if any, should be recycled."""

import math

from .._core.log import log_error, log_warning
from .._core.units import MIB, format_size
from .._pool.pool_state import PoolState
from .._pool.store import PoolStore
from .._pool.worker_record import GROWTH_FACTOR, PoolPolicy, State, WorkerRecord
from .._system.container import NEARLY_FULL, NEARLY_FULL_LEAD, ContainerMemory
from .attribution import format_consumers, log_growth
from .scheduling import REPLACEMENT_MARGIN, Snapshot

DEFAULT_FRACTION = 0.85  # of the container
DIAGNOSIS_FRACTION, DIAGNOSIS_DURATION = 0.04, 4.0  # reserved for the old worker's heap scan: memory, and seconds
MIN_RECLAIMABLE_FRACTION = 0.05  # of a worker's baseline: the least that a recycle must free
REQUIRED_SAMPLES = 3  # consecutive samples above a memory limit, so that a spike is ignored
SETTLE_DURATION = 5.0  # seconds after which a replacement's size shows what the recycle has freed


def get_pool_limit(record: WorkerRecord, memory: ContainerMemory) -> float:
    """Return the limit in bytes, under the policy of `record`, which also gives the size and duration of a start."""
    policy = record.policy
    if not policy.uses_default_limit:
        return min(policy.pool_memory_bytes or math.inf, (policy.pool_memory_fraction or math.inf) * memory.limit)
    # Reserve memory for a replacement and for what leaks until it serves, but at most half of the container.
    start_duration = min(record.start_duration, policy.start_timeout)
    # A start under load can take twice as long as the first did.
    lead_time = REQUIRED_SAMPLES * policy.check_interval + 2 * start_duration + NEARLY_FULL_LEAD
    reserved = record.replacement_size * REPLACEMENT_MARGIN + memory.growth * lead_time
    reserved += memory.limit * DIAGNOSIS_FRACTION + memory.growth * DIAGNOSIS_DURATION
    return min(memory.limit * DEFAULT_FRACTION, max(memory.limit * NEARLY_FULL - reserved, memory.limit / 2))


class PoolLimiter:
    def __init__(self) -> None:
        self._samples_over_limit = 0
        self.next_check_at = 0.0
        self._first_recycle_at = math.inf
        self._last_freed = 0
        """The reclaimable bytes of the worker that was last chosen."""
        self._working_sets: dict[int, int] = {}
        """By pid, the bytes above its baseline that a replacement took at once, so that no recycle frees them."""

    def check(
        self, pool: Snapshot, reference: WorkerRecord, other_usage: int, store: PoolStore, state: PoolState
    ) -> tuple[WorkerRecord, str] | None:
        """Return the worker to recycle and the reason, if any. `reference` is the newest worker that has served."""
        if pool.now < self.next_check_at:
            return None
        self.next_check_at = pool.now + reference.policy.check_interval
        limit = get_pool_limit(reference, pool.memory)
        serving = sorted((record for record in pool.records if record.is_serving), key=lambda record: -record.pss)
        usage = other_usage + sum(record.pss for record in serving[: pool.size or None])
        if reference.policy.uses_default_limit:  # the pool's own sum is the higher one if it has been swapped out
            usage = max(usage, pool.memory.used - _get_transient_usage(pool, reference))
        usage -= sum(record.diagnosis_size for record in serving)
        state.pool_usage, state.pool_limit = usage // MIB * MIB, int(limit) // MIB * MIB
        state.has_headroom = max(usage, other_usage + sum(max(record.rss, record.pss) for record in serving)) < limit
        self._evaluate_replacements(pool.now, serving, store, state)

        current = [record for record in serving if record.is_current(pool.now)]
        candidates = [
            record for record in current if not (record.state is State.QUEUED and record.exceeds_memory_limit)
        ]
        is_being_handled = len(candidates) < len(current) and not pool.memory.is_nearly_full
        self._samples_over_limit = self._samples_over_limit + 1 if usage > limit and not is_being_handled else 0
        if self._samples_over_limit < (1 if pool.memory.is_nearly_full else REQUIRED_SAMPLES):
            return None
        self._samples_over_limit = 0

        min_reclaimable = reference.baseline_rss * MIN_RECLAIMABLE_FRACTION
        reclaimable = sum(map(self._get_reclaimable, serving))
        baseline_usage = usage - reclaimable
        required = reference.baseline_rss * (GROWTH_FACTOR - 1)
        if sum(consumer.growth for consumer in state.consumers) > max(reclaimable, required):
            # What grows is outside the workers, so a recycle of a small worker would only delay the end by a moment.
            min_reclaimable = required
            log_growth(store, max(state.consumers, key=lambda consumer: consumer.growth))
        elif baseline_usage > limit:  # no recycle ends the excess, so require real growth, or recycles would loop
            resting_limit = get_pool_limit(reference, pool.memory._replace(growth=0))
            if state.is_replacing or len(serving) < len(pool.records):
                required = max(required, reference.replacement_size)  # which one more drain would cost first
            elif baseline_usage > resting_limit and store.is_first_occurrence("pool_limit_too_low"):
                _log_limit_too_low(pool, reference.policy, state, usage, resting_limit, baseline_usage, other_usage)
            min_reclaimable = min(required, max(min_reclaimable, pool.memory.use_hard_limit().free))
        if any(record.has_grown for record in serving if not record.is_current(pool.now)):
            min_reclaimable = max(min_reclaimable, required)  # a small worker is no substitute for a stalled one
        candidates = [record for record in candidates if _is_growing(record) or not self._is_unevaluated(record)]
        largest = max(candidates, key=self._get_reclaimable, default=None)
        if largest and self._get_reclaimable(largest) > min_reclaimable:
            self._first_recycle_at, self._last_freed = min(self._first_recycle_at, pool.now), largest.reclaimable
            return largest, _format_excess(reference.policy, usage, limit)
        return None

    def _get_reclaimable(self, record: WorkerRecord) -> int:
        return record.reclaimable - self._working_sets.get(record.pid, 0)

    def _is_unevaluated(self, record: WorkerRecord) -> bool:
        return record.started_at > self._first_recycle_at and record.pid not in self._working_sets

    def _evaluate_replacements(
        self, now: float, serving: list[WorkerRecord], store: PoolStore, state: PoolState
    ) -> None:
        """Record the working set of each replacement that has regained most of what was freed, and stopped growing."""
        known = self._working_sets
        self._working_sets = {one.pid: min(known[one.pid], one.reclaimable) for one in serving if one.pid in known}
        for record in filter(self._is_unevaluated, serving):
            if now - record.started_at < SETTLE_DURATION:
                continue
            has_regained = record.reclaimable >= self._last_freed / 2 and not _is_growing(record)
            self._working_sets[record.pid] = record.reclaimable if has_regained else 0
            if has_regained and store.is_first_occurrence("recycle_ineffective"):
                log_warning(
                    "recycle_ineffective",
                    "a recycle freed %s, but replacement pid %d regained %s within %gs and then stopped growing."
                    " It is recycled only if it grows further. Outside the workers: %s",
                    *(format_size(self._last_freed), record.pid, format_size(record.reclaimable), SETTLE_DURATION),
                    format_consumers(state.consumers),
                    worker_pid=record.pid,
                )


def _is_growing(record: WorkerRecord) -> bool:
    return record.growth * SETTLE_DURATION > record.baseline_rss * MIN_RECLAIMABLE_FRACTION


def _get_transient_usage(pool: Snapshot, reference: WorkerRecord) -> int:
    """Return the bytes that the recycles in progress will free in good time, which call for no further recycle."""
    terminating = [record for record in pool.terminating if not record.drain_timeout_exceeded]
    if pool.memory.will_exceed(NEARLY_FULL, within=reference.policy.drain_timeout):
        return sum(record.pss for record in terminating if not record.has_long_drain(pool.now))
    return sum(record.pss for record in terminating) + (reference.replacement_size if pool.pending else 0)


def _format_excess(policy: PoolPolicy, usage: int, limit: float) -> str:
    if policy.uses_default_limit:
        return f"container usage {format_size(usage)} exceeds the default limit of {format_size(limit)}"
    return f"pool PSS {format_size(usage)} exceeds pool_memory={format_size(limit)}"


def _log_limit_too_low(
    pool: Snapshot,
    policy: PoolPolicy,
    state: PoolState,
    usage: int,
    limit: float,
    baseline_usage: int,
    other_usage: int,
) -> None:
    worker_usage = sum(record.pss for record in pool.records)
    parts = (
        f"{len(pool.records)} worker(s): {format_size(worker_usage)}, other pool processes: {format_size(other_usage)}"
    )
    advice = "Raise pool_memory or run fewer workers"
    if policy.uses_default_limit:
        parts += f", rest of the container: {format_size(max(0, usage - worker_usage - other_usage))}"
        advice = "Add memory, or run fewer workers or other processes"
    if state.consumers:
        parts += f"; the largest outside the workers: {format_consumers(state.consumers)}"
    log_error(
        "pool_limit_too_low",
        "%s, and would still be %s if every worker were recycled (%s). Therefore only growing workers are recycled. %s",
        *(_format_excess(policy, usage, limit), format_size(baseline_usage), parts, advice),
    )
