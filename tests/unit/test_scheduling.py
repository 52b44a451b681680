"""`make_plan`: single decisions, and its invariants against a model of a master under random faults."""

import copy
import itertools
import random
from collections import Counter

import pytest

from worker_killer._coordinator.scheduling import MAX_DRAINING, Snapshot, make_plan
from worker_killer._pool.commands import DrainOrder
from worker_killer._pool.worker_record import State

from .fakes import MIB, NOW, make_memory, make_record

NO_MEMORY_FOR_TWO = make_memory(free=70)  # a replacement needs 85 MiB
NEARLY_FULL = make_memory(free=10)
NEARLY_FULL_BY_GROWTH = make_memory(free=110, growth=11)  # with memory for a replacement of 1 MiB


def make_queued(pid, **fields):
    return make_record(pid, State.QUEUED, **{"not_before": NOW - 1, **fields})


def make_over_limit(pid, **fields):
    return make_queued(pid, exceeds_memory_limit=True, **fields)


def make_draining(pid, duration=1, **fields):
    return make_record(pid, State.DRAINING, drain_started_at=NOW - duration, **fields)


def make_snapshot(records, size, memory=None, outgoing=(), **fields):
    """Return a Snapshot of `records`, in which an int stands for the serving worker with that pid."""
    records = [make_record(record) if isinstance(record, int) else record for record in records]
    return Snapshot(NOW, records, memory or make_memory(), size, outgoing_pids=frozenset(outgoing), **fields)


def get_actions(snapshot):
    """Return the plan's actions as strings, such as "replace 1", "drain 1", "stop-first 1" or a notice's event."""
    plan = make_plan(snapshot)
    actions = [f"{'stop-first' if order.is_stop_first else 'drain'} {pid}" for pid, order in plan.drain_orders.items()]
    actions += [f"replace {pid}" for pid in plan.outgoing_pids - snapshot.outgoing_pids]
    actions += [f"withdraw {pid}" for pid in snapshot.outgoing_pids - plan.outgoing_pids]
    return ", ".join([*actions, *(plan.notice or ())[:1]])


THREE_DRAINS = [make_draining(pid) for pid in (7, 8, 9)]
FAILING = {"outgoing": [1], "has_failed_start": True}

# Each case has the records, the pool's size, the snapshot's other fields and the expected actions.
START_FIRST_CASES = {
    "no limit reached": ([1, 2], 2, {}, ""),
    "limit reached": ([make_queued(1), 2], 2, {}, "replace 1"),
    "pool of one": ([make_queued(1)], 1, {}, "replace 1"),
    "replacement is starting": ([make_queued(1), make_queued(2)], 2, {"outgoing": [1], "starting_count": 1}, ""),
    "replacement is not spawned yet": ([make_queued(1), make_queued(2)], 2, {"outgoing": [1]}, ""),
    "replacement serves": ([make_queued(1), 2, 3], 2, {"outgoing": [1]}, "drain 1"),
    "replacement only refills a crashed worker's slot": ([make_queued(1), 3], 2, {"outgoing": [1]}, ""),
    "drain is already ordered": ([make_queued(1), 2, 3], 2, {"outgoing": [1], "drain_pids": {1}}, ""),
    "unrelated worker is starting": ([make_queued(1), 2], 2, {"starting_count": 1}, ""),
    "pool is below its size": ([make_queued(1), 2], 3, {}, ""),
    "master is blocked": ([make_queued(1), 2], 2, {"master_blocked_reason": "reload"}, ""),
    "master is blocked after the start": (
        *([make_queued(1), 2], 1, {"outgoing": [1], "master_blocked_reason": "reload"}),
        "",
    ),
}
QUEUE_CASES = {
    "order of arrival": ([make_queued(1), make_queued(2, not_before=NOW - 9)], 2, {}, "replace 2"),
    "memory limit first": ([make_queued(1, not_before=NOW - 9), make_over_limit(2)], 2, {}, "replace 2"),
    "memory limit takes over a serving replacement": (
        *([make_queued(1), make_over_limit(2), 3], 2, {"outgoing": [1]}),
        "drain 2, replace 2, withdraw 1",
    ),
    "backoff": ([make_queued(1, not_before=NOW + 1), 2], 2, {}, ""),
    "job worker": ([make_queued(1, needs_command=False), 2], 2, {}, ""),
    "slow head of the queue": ([make_over_limit(1, updated_at=NOW - 9), make_queued(2)], 2, {}, "replace 1"),
    "frozen head of the queue": ([make_over_limit(1, updated_at=NOW - 11), make_queued(2)], 2, {}, "replace 2"),
}
DRAIN_CASES = {
    "two drains": ([make_queued(1), *THREE_DRAINS[:2]], 1, {"outgoing": [7, 8]}, "replace 1"),
    "three drains block a routine recycle": ([make_queued(1), *THREE_DRAINS], 1, {"outgoing": [7, 8, 9]}, ""),
    "three drains block a routine drain": ([make_queued(1), 2, *THREE_DRAINS], 1, {"outgoing": [1, 7, 8, 9]}, ""),
    "three drains and a memory limit": ([make_over_limit(1), *THREE_DRAINS], 1, {"outgoing": [7, 8, 9]}, "replace 1"),
    "short stop-first drain": ([make_over_limit(1), 2, make_draining(3)], 3, {}, ""),
    "long stop-first drain blocks a routine recycle": ([make_queued(1), 2, make_draining(3, 5)], 3, {}, ""),
    "long stop-first drain and a memory limit": ([make_over_limit(1), 2, make_draining(3, 5)], 3, {}, "replace 1"),
    "replacement serves during a long stop-first drain": (
        *([make_over_limit(1), 2, make_draining(3, 5), 4], 3, {"outgoing": [1]}),
        "drain 1",
    ),
    "timed-out stop-first drain": (
        *([make_queued(1), 2, make_draining(3, 40, drain_timeout_exceeded=True)], 3, {}),
        "replace 1",
    ),
}
STOP_FIRST_CASES = {
    "master cannot overlap": ([make_queued(1), 2], 2, {"can_overlap": False}, "stop-first 1"),
    "overlap=False": ([make_queued(1, no_overlap_reason="overlap=False")], 1, {}, "stop-first 1"),
    "one at a time": ([make_queued(1), 2, make_draining(3)], 3, {"can_overlap": False}, ""),
    "only worker, no backlog": ([make_queued(1, keeps_backlog=False)], 1, {"can_overlap": False}, ""),
    "only worker, no backlog, after start_timeout": (
        *([make_queued(1, keeps_backlog=False, not_before=NOW - 121)], 1, {"can_overlap": False}),
        "stop-first 1",
    ),
    "conflict": ([make_queued(1, conflict="a lock"), 2], 2, {}, "stop-first 1, stop_first_for_conflict"),
    "periodic job, one worker": ([make_queued(1, periodic_job="job")], 1, {}, "stop-first 1, stop_first_for_conflict"),
    "periodic job, two workers": ([make_queued(1, periodic_job="job"), 2], 2, {}, "replace 1"),
    "ephemeral port": ([make_queued(1, ephemeral_port=40000)], 1, {}, "replace 1"),
    "ephemeral port, bind failure": (
        *([make_queued(1, ephemeral_port=40000)], 1, {**FAILING, "has_bind_failure": True}),
        "withdraw 1",
    ),
    "one failed start": ([make_queued(1), 2], 2, FAILING, ""),
    "trial": (
        *([make_queued(1), 2], 2, {**FAILING, "should_try_stop_first": True}),
        "stop-first 1, withdraw 1, stop_first_trial",
    ),
    "no trial in a pool of one": ([make_queued(1)], 1, {**FAILING, "should_try_stop_first": True}, ""),
    "no trial below full capacity": ([make_queued(1), 2], 3, {**FAILING, "should_try_stop_first": True}, ""),
    "no trial with overlap=True": (
        *([make_queued(1, detects_conflicts=False), 2], 2, {**FAILING, "should_try_stop_first": True}),
        "",
    ),
}
MEMORY_CASES = {
    "memory for two": ([make_queued(1)], 1, {"memory": make_memory(100)}, "replace 1"),
    "no memory for two": ([make_queued(1)], 1, {"memory": NO_MEMORY_FOR_TWO}, "stop-first 1, stop_first_for_memory"),
    "no memory for two on the node": (
        *([make_queued(1)], 1, {"memory": make_memory()._replace(node_free=40 * MIB)}),
        "stop-first 1, stop_first_for_memory",
    ),
    "growth during the start": (
        [make_queued(1)],
        1,
        {"memory": make_memory(100, 5)},
        "stop-first 1, stop_first_for_memory",
    ),
    "only accepting worker, another still drains": (
        *([make_queued(1), make_draining(2, 9)], 1, {"memory": NO_MEMORY_FOR_TWO, "outgoing": [2]}),
        "recycle_postponed_for_memory",
    ),
    "another worker accepts": (
        *([make_queued(1), 2], 2, {"memory": NO_MEMORY_FOR_TWO}),
        "stop-first 1, stop_first_for_memory",
    ),
    "an exit will free enough": (
        [make_queued(1), 2, make_record(3, State.EXITING, pss=90 * MIB)],
        *(2, {"memory": NO_MEMORY_FOR_TWO, "outgoing": [3]}, ""),
    ),
    "the exit has timed out": (
        [make_queued(1), 2, make_record(3, State.EXITING, pss=90 * MIB, drain_timeout_exceeded=True)],
        *(2, {"memory": NO_MEMORY_FOR_TWO, "outgoing": [3]}, "stop-first 1, stop_first_for_memory"),
    ),
    "over the limit, earlier worker not replaced": (
        *([make_over_limit(1), 2, make_draining(3)], 3, {"memory": NO_MEMORY_FOR_TWO}),
        "",
    ),
    "urgent, earlier worker not replaced": (
        *([make_over_limit(1), 2, make_draining(3)], 3, {"memory": NEARLY_FULL}),
        "stop-first 1, stop_first_for_memory",
    ),
    "urgent, only worker": ([make_over_limit(1)], 1, {"memory": NEARLY_FULL}, "stop-first 1, stop_first_for_memory"),
    "urgent, during a backoff": (
        *([make_over_limit(1, not_before=NOW + 60)], 1, {"memory": NEARLY_FULL}),
        "stop-first 1, stop_first_for_memory",
    ),
    "urgent, a drain will free enough": (
        *([make_over_limit(1), make_draining(2, pss=300 * MIB)], 1, {"memory": NEARLY_FULL, "outgoing": [2]}),
        "",
    ),
    "urgent, an exit will free enough": (
        [make_over_limit(1), make_record(2, State.EXITING, pss=300 * MIB)],
        *(1, {"memory": NEARLY_FULL, "outgoing": [2]}, ""),
    ),
    "urgent, an ordered drain will free enough": (
        [make_over_limit(1), make_queued(2, pss=300 * MIB)],
        *(1, {"memory": NEARLY_FULL, "outgoing": [2], "drain_pids": {2}}, ""),
    ),
    "urgent, the draining worker is frozen": (
        [make_over_limit(1), make_draining(2, 60, pss=300 * MIB, updated_at=NOW - 60)],
        *(1, {"memory": NEARLY_FULL, "outgoing": [2]}, "stop-first 1, stop_first_for_memory"),
    ),
    "urgent, memory for two": (
        *([make_over_limit(1, replacement_size=MIB), 2], 2, {"memory": NEARLY_FULL_BY_GROWTH}),
        "replace 1",
    ),
    "urgent, frozen outgoing worker and hung replacement": (
        [make_queued(1, updated_at=NOW - 5), make_over_limit(2, replacement_size=MIB), 3],
        *(3, {"memory": NEARLY_FULL_BY_GROWTH, "outgoing": [1], "starting_count": 1}, "stop-first 2"),
    ),
}
LIFESPAN_LOCK = {"conflict": "a lock", "can_import_first": True}
IMPORTED = make_record(5, State.STARTING, predecessor_pid=1)
IMPORT_FIRST_CASES = {
    "conflict after the import": ([make_queued(1, **LIFESPAN_LOCK)], 1, {}, "replace 1"),
    "replacement is importing": ([make_queued(1, **LIFESPAN_LOCK)], 1, {"outgoing": [1], "starting_count": 1}, ""),
    "replacement has imported": ([make_queued(1, **LIFESPAN_LOCK), IMPORTED], 1, {"outgoing": [1]}, "drain 1"),
    "replacement has failed to import": ([make_queued(1, **LIFESPAN_LOCK)], 1, FAILING, ""),
    "no memory for the import": (
        *([make_queued(1, **LIFESPAN_LOCK)], 1, {"memory": NO_MEMORY_FOR_TWO}),
        "stop-first 1, stop_first_for_memory",
    ),
    "timed-out drain of a predecessor": (
        *([make_draining(1, 40, drain_timeout_exceeded=True), make_queued(2), IMPORTED], 2, {"outgoing": [1]}),
        "replace 2",
    ),
}
CASES = START_FIRST_CASES | QUEUE_CASES | DRAIN_CASES | STOP_FIRST_CASES | IMPORT_FIRST_CASES | MEMORY_CASES


@pytest.mark.parametrize(
    ("records", "outgoing", "expected_pid"),
    [
        ([make_queued(1, **LIFESPAN_LOCK)], [], 1),
        ([make_draining(1, **LIFESPAN_LOCK)], [1], 1),
        ([make_draining(1, **LIFESPAN_LOCK), 2], [1], 0),
        ([make_queued(1)], [], 0),
    ],
)
def test_replacement_waits_only_for_an_import_first_worker_that_has_no_successor(records, outgoing, expected_pid):
    assert make_plan(make_snapshot(records, 1, outgoing=outgoing)).predecessor_pid == expected_pid


@pytest.mark.parametrize(("records", "size", "fields", "expected"), CASES.values(), ids=list(CASES))
def test_plan_has_the_expected_actions(records, size, fields, expected):
    assert get_actions(make_snapshot(records, size, **fields)) == expected


@pytest.mark.parametrize(("records", "size", "fields"), [case[:3] for case in CASES.values()], ids=list(CASES))
def test_plan_modifies_no_record_and_has_a_reason_for_each_waiting_worker(records, size, fields):
    snapshot = make_snapshot(records, size, **fields)
    original = copy.deepcopy(snapshot)
    plan = make_plan(snapshot)
    assert snapshot == original
    queued_pids = {record.pid for record in snapshot.records if record.state is State.QUEUED and record.needs_command}
    assert plan.blocked_reasons.keys() == queued_pids - snapshot.drain_pids - plan.drain_orders.keys()
    assert all(plan.blocked_reasons.values())


@pytest.mark.parametrize(
    ("snapshot", "expected"),
    [
        (make_snapshot([make_queued(1), 2, 3], 2, outgoing=[1]), DrainOrder()),
        (make_snapshot([make_queued(1), 2], 1, outgoing=[1]), DrainOrder(is_only_worker=True)),
        (make_snapshot([make_over_limit(1), 2], 2, NEARLY_FULL), DrainOrder(is_stop_first=True, is_urgent=True)),
        (
            make_snapshot([make_queued(1)], 1, can_overlap=False),
            DrainOrder(is_stop_first=True, is_only_worker=True, is_last_accepting=True),
        ),
    ],
)
def test_drain_order_describes_the_pool(snapshot, expected):
    assert make_plan(snapshot).drain_orders == {1: expected}


class MasterModel:
    """A master that fills `size` slots and applies each plan, as the coordinator does. The clock does not advance."""

    def __init__(self, size, can_overlap=True):
        self.size, self.can_overlap, self.memory = size, can_overlap, make_memory()
        self.pids = itertools.count(1)
        self.workers = [make_record(next(self.pids)) for _ in range(size)]
        self.outgoing_pids, self.drain_pids = set(), set()
        self.has_failed_start = False
        self.counts = Counter()

    def find_workers(self, *states):
        return [worker for worker in self.workers if worker.state in states]

    def count_accepting(self):
        return sum(worker.is_serving and worker.pid not in self.drain_pids for worker in self.workers)

    def is_steady(self):
        return len(self.find_workers(State.SERVING)) == len(self.workers) == self.size and not self.outgoing_pids

    def reconcile_slots(self):
        """Start a worker in each free slot, and stop the oldest workers for which there is no slot."""
        in_slots = [one for one in self.workers if one.pid not in self.outgoing_pids and one.state is not State.STOPPED]
        for _ in range(self.size - len(in_slots)):
            self.workers.append(make_record(next(self.pids), State.STARTING))
            self.counts["starts"] += 1
        for worker in in_slots[: -self.size]:
            worker.state = State.STOPPED
            self.counts["surplus stops"] += 1

    def remove_worker(self, worker):
        self.workers.remove(worker)
        self.outgoing_pids.discard(worker.pid)
        self.drain_pids.discard(worker.pid)

    def advance_worker(self, worker, *, finishes_drain=True):
        if worker.state is State.STARTING:
            worker.state, self.has_failed_start = State.SERVING, False
        elif worker.state is State.QUEUED and worker.pid in self.drain_pids:
            worker.state, worker.drain_started_at = State.DRAINING, NOW
        elif worker.state is State.DRAINING and finishes_drain:
            worker.state = State.EXITING
        elif worker.state in (State.EXITING, State.STOPPED):
            self.remove_worker(worker)

    def apply_plan(self):
        """Apply the next plan, and assert the invariants that hold under every fault."""
        starting_count = len(self.find_workers(State.STARTING))
        plan = make_plan(
            make_snapshot(
                *(self.workers, self.size, self.memory, self.outgoing_pids),
                can_overlap=self.can_overlap,
                drain_pids=frozenset(self.drain_pids),
                starting_count=starting_count,
                has_failed_start=self.has_failed_start,
            )
        )
        if len(plan.outgoing_pids) > len(self.outgoing_pids):
            assert (starting_count, self.can_overlap) == (0, True), "a replacement was requested too early"
            assert self.memory != NO_MEMORY_FOR_TWO, "a replacement was requested without memory for it"
        assert len(plan.drain_orders) <= 1
        assert len(plan.outgoing_pids - self.drain_pids - plan.drain_orders.keys()) <= 1
        self.outgoing_pids = plan.outgoing_pids
        for pid, order in plan.drain_orders.items():
            (worker,) = [worker for worker in self.find_workers(State.QUEUED) if worker.pid == pid]
            assert pid not in self.drain_pids, "a second drain was ordered for one worker"
            assert (pid in self.outgoing_pids) is not order.is_stop_first
            self.drain_pids.add(pid)
            self.counts["recycles"] += 1
            assert self.count_accepting() >= self.size - order.is_stop_first, "the drain reduces the capacity"
            assert worker.exceeds_memory_limit or len(self.drain_pids) <= MAX_DRAINING


def inject_faults(model, generator, faults):
    if "kills" in faults and model.workers and generator.random() < 0.02:
        model.remove_worker(generator.choice(model.workers))
    if "failed starts" in faults and (starting := model.find_workers(State.STARTING)) and generator.random() < 0.2:
        model.remove_worker(generator.choice(starting))
        model.has_failed_start = True
        model.counts["failed starts"] += 1
    if "size changes" in faults and generator.random() < 0.02:
        model.size = generator.randint(1, 5)
    if "reloads" in faults and generator.random() < 0.01:
        for worker in model.workers:
            worker.state = State.STOPPED
        model.outgoing_pids = set()
    if "varying memory" in faults and generator.random() < 0.05:
        model.memory = generator.choice([make_memory(), NO_MEMORY_FOR_TWO])


RANDOM_FAULTS = ("kills", "failed starts", "size changes", "reloads", "varying memory")
FAULT_TICK_COUNT = 300


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "faults",
    [(), *((fault,) for fault in RANDOM_FAULTS), ("no memory",), ("no overlap",), RANDOM_FAULTS],
    ids=lambda faults: ", ".join(faults) or "no faults",
)
def test_invariants_hold_and_the_pool_returns_to_its_size(faults, seed):
    generator = random.Random(seed)
    loses_workers = bool({"kills", "size changes", "reloads"} & set(faults))
    allowed_deficit = bool({"varying memory", "no memory", "no overlap"} & set(faults))
    recycle_count = 0
    for _ in range(20):
        model = MasterModel(generator.randint(2 if "no memory" in faults else 1, 5), "no overlap" not in faults)
        model.memory = NO_MEMORY_FOR_TWO if "no memory" in faults else make_memory()
        for tick in range(10 * FAULT_TICK_COUNT):
            if tick < FAULT_TICK_COUNT:
                inject_faults(model, generator, faults)
                if (serving := model.find_workers(State.SERVING)) and generator.random() < 0.1:
                    worker = generator.choice(serving)
                    worker.state, worker.not_before = State.QUEUED, tick
                    worker.exceeds_memory_limit = generator.random() < 0.3
                    model.counts["limits"] += 1
            elif model.is_steady():
                break
            elif "varying memory" in faults:
                model.memory = make_memory()
            if generator.random() < 0.5:
                model.reconcile_slots()
            if model.workers:
                model.advance_worker(generator.choice(model.workers), finishes_drain=generator.random() < 0.2)
            if generator.random() < 0.7:
                model.apply_plan()
            if not loses_workers:
                assert model.count_accepting() >= model.size - allowed_deficit
                assert len(model.find_workers(State.STARTING)) <= 1
        assert model.is_steady()
        counts = model.counts
        recycle_count += counts["recycles"]
        if not loses_workers:
            assert counts["starts"] - counts["failed starts"] == counts["recycles"] == counts["limits"]
        if "size changes" not in faults:
            assert counts["surplus stops"] == 0
    assert recycle_count > 40


@pytest.mark.parametrize(("exceeds_memory_limit", "expected_count"), [(False, 3), (True, 5)])
def test_endless_drains_block_only_routine_recycles(exceeds_memory_limit, expected_count):
    model = MasterModel(5)
    for worker in model.workers:
        worker.state, worker.exceeds_memory_limit = State.QUEUED, exceeds_memory_limit
    for _ in range(60):
        model.apply_plan()
        model.reconcile_slots()
        for worker in model.workers:
            model.advance_worker(worker, finishes_drain=False)
    assert (len(model.find_workers(State.DRAINING)), model.count_accepting()) == (expected_count, 5)
