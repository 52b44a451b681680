"""The memory of a pool's processes and of its container."""

import os

import pytest

from worker_killer._coordinator.memory_accounting import MemoryAccounting
from worker_killer._pool.pool_state import PoolState
from worker_killer._pool.worker_record import PoolPolicy, State
from worker_killer._system import memory, processes

from .fakes import MIB, NOW, FakeProbe, make_record
from .helpers import find_logs, get_events

MASTER_PID = 1


@pytest.fixture
def process_tree(monkeypatch, set_free_memory):
    """Return a fake process tree, as children by pid. Each process has a PSS of 10 MiB, and nothing is throttled."""
    tree = {}
    monkeypatch.setattr(processes, "get_process_tree", lambda: tree)
    monkeypatch.setattr(memory, "read_rss", lambda pid: 0)
    monkeypatch.setattr(memory, "Probe", lambda pid, sharers: FakeProbe(pid, 10 * MIB))
    monkeypatch.setattr(memory.ThrottledReader, "__call__", lambda self, budget: self._read())
    return tree


def test_total_includes_the_master_its_other_descendants_and_orphans_once_each(process_tree):
    process_tree |= {MASTER_PID: [2, 3, 4], 2: [20], 4: [40], 5: [50]}
    accounting, state = MemoryAccounting(MASTER_PID), PoolState(orphans={"5": [1, 9]})
    accounting.measure(NOW, state, [make_record(2, pss=100 * MIB)], [2, 3], PoolPolicy())
    assert (accounting.other_usage, state.total_pss) == (50 * MIB, 150 * MIB)  # pids 1, 4, 40, 5 and 50


def test_new_child_without_a_record_is_not_counted_during_a_replacement(process_tree):
    accounting, usages = MemoryAccounting(MASTER_PID), []
    for children, is_replacing in (([4], False), ([4, 5], True), ([4, 5], False)):
        process_tree[MASTER_PID] = children
        accounting.measure(NOW, PoolState(is_replacing=is_replacing), [], [], PoolPolicy())
        usages.append(accounting.other_usage // MIB)
    assert usages == [20, 20, 30]


def test_child_is_not_counted_twice_once_it_has_a_record(set_free_memory, monkeypatch):
    monkeypatch.setattr(processes, "get_process_tree", lambda: {MASTER_PID: [2]})
    monkeypatch.setattr(memory, "Probe", lambda pid, sharers: FakeProbe(pid, 10 * MIB))
    accounting, usages = MemoryAccounting(MASTER_PID), []
    for records in ([], [make_record(2)]):
        accounting.measure(NOW, PoolState(), records, [], PoolPolicy())
        usages.append(accounting.other_usage // MIB)
    assert usages == [20, 10]


def test_growth_that_a_worker_has_not_published_is_counted_once(process_tree, set_free_memory, monkeypatch):
    accounting, record = MemoryAccounting(MASTER_PID), make_record(2, rss=110 * MIB, pss=100 * MIB, reclaimable=0)
    for second in range(6):
        monkeypatch.setattr(memory, "read_rss", lambda pid, size=110 + 20 * second: size * MIB)
        set_free_memory(500 - 20 * second)
        usage = accounting.measure(NOW + second, PoolState(size=1), [record], [2], PoolPolicy())
    assert (record.pss, usage.growth) == (200 * MIB, 20 * MIB)


def test_burst_between_two_samples_is_attributed_to_its_worker(process_tree, monkeypatch):
    accounting, record = MemoryAccounting(MASTER_PID), make_record(2, rss=100 * MIB, pss=100 * MIB, reclaimable=0)
    for elapsed, rss in ((0, 100), (0.5, 400)):
        monkeypatch.setattr(memory, "read_rss", lambda pid, rss=rss: rss * MIB)
        accounting.measure(NOW + elapsed, PoolState(), [record], [2], PoolPolicy(uses_default_limit=True))
    assert record.reclaimable == 300 * MIB


@pytest.mark.parametrize(
    ("sizes_by_age", "expected"),
    [pytest.param([10, 20, 30], 30, id="leak"), pytest.param([20, 30, 30], 0, id="working set")],
)
def test_growth_of_new_workers_counts_only_if_older_ones_grow_too(process_tree, sizes_by_age, expected):
    accounting, state = MemoryAccounting(MASTER_PID), PoolState()
    for now in range(1000, 1006):  # each second, one worker exits and one starts
        records = [
            make_record(now - age, started_at=now - age, reclaimable=size * MIB)
            for age, size in enumerate(sizes_by_age)
        ]
        usage = accounting.measure(now, state, records, [], PoolPolicy())
    assert usage.growth == state.container_growth == expected * MIB


def test_single_allocation_is_not_growth(process_tree):
    accounting = MemoryAccounting(MASTER_PID)
    for second in range(6):
        records = [make_record(2, reclaimable=300 * MIB * (second > 2))]
        assert accounting.measure(NOW + second, PoolState(), records, [], PoolPolicy()).growth == 0


@pytest.mark.parametrize(
    ("worker_state", "pids", "rate", "expected"),
    [
        pytest.param(State.SERVING, [2], 8, 8, id="steady pool"),
        pytest.param(State.STARTING, [2], 8, 0, id="worker is starting"),
        pytest.param(State.SERVING, [2, 3], 8, 0, id="worker has no record yet"),
        pytest.param(State.SERVING, [2], 0.125, 0, id="noise"),
    ],
)
def test_growth_outside_the_workers_counts_unless_it_may_be_a_start(
    process_tree, set_free_memory, worker_state, pids, rate, expected
):
    accounting = MemoryAccounting(MASTER_PID)
    for second in range(6):
        set_free_memory(500 - rate * second)
        usage = accounting.measure(NOW + second, PoolState(size=1), [make_record(2, worker_state)], pids, PoolPolicy())
    assert usage.growth == pytest.approx(expected * MIB)


def test_outside_growth_expires_if_it_cannot_be_measured(process_tree, set_free_memory):
    accounting = MemoryAccounting(MASTER_PID)
    for second in range(6):
        set_free_memory(500 - 8 * second)
        accounting.measure(NOW + second, PoolState(), [make_record(2)], [2], PoolPolicy())
    usages = [accounting.measure(NOW + second, PoolState(), [], [3], PoolPolicy()) for second in (14, 16)]
    assert [usage.growth for usage in usages] == [8 * MIB, 0]


def test_orphan_is_logged_once_after_the_grace_period_and_dropped_at_its_exit(store, spawn_process, caplog):
    orphan, accounting = spawn_process(), MemoryAccounting(os.getpid())
    state = PoolState(orphans={str(orphan.pid): [processes.get_start_ticks(orphan.pid), 77]})
    for elapsed, expected_count in ((0, 0), (2, 0), (4, 1), (9, 1)):
        accounting.track_orphans(NOW + elapsed, store, state)
        assert get_events(caplog) == ["orphan_process"] * expected_count
    (log,) = find_logs(caplog, "orphan_process")
    assert (log.worker_pid, str(orphan.pid) in log.message) == (77, True)
    orphan.kill()
    orphan.wait()
    accounting.track_orphans(NOW + 10, store, state)
    assert state.orphans == {}


def test_reused_pid_and_malformed_entries_are_not_orphans(store):
    state = PoolState(orphans={str(os.getpid()): [1, 77], "name": [1, 77], str(os.getppid()): []})
    MemoryAccounting(os.getpid()).track_orphans(NOW, store, state)
    assert state.orphans == {}
