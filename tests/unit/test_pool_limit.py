"""The choice of a worker to recycle under `pool_memory` and under the default limit."""

import re

import pytest

from worker_killer._coordinator.pool_limit import PoolLimiter, get_pool_limit
from worker_killer._coordinator.scheduling import Snapshot, get_required_memory
from worker_killer._limiters.limits import create_pool_policy
from worker_killer._pool.pool_state import Consumer, PoolState
from worker_killer._pool.store import MemoryStore
from worker_killer._pool.worker_record import State

from .fakes import MIB, NOW, make_memory, make_record, make_settings
from .helpers import ROOT, find_logs, get_events


class LimitedPool:
    """Two workers with a baseline of 50 MiB: pid 1, whose size each check sets, and pid 2 of `second_size` MiB."""

    def __init__(self, second_size, second_state=State.SERVING, **options):
        policy = create_pool_policy(make_settings(**options))
        self.first, self.second = make_record(1, policy=policy), make_record(2, second_state, policy=policy)
        set_size(self.second, second_size)
        self.now, self.memory, self.other_usage, self.second_silence = NOW, make_memory(), 0, 0
        self.limiter, self.store, self.state = PoolLimiter(), MemoryStore(0), PoolState()
        self.reason = None

    def check_sizes(self, *first_sizes, interval=1):
        """Return the chosen pid, or None, for each size of pid 1 in `first_sizes`."""
        pids = []
        for size in first_sizes:
            self.now += interval
            set_size(self.first, size)
            self.first.updated_at, self.second.updated_at = self.now, self.now - self.second_silence
            snapshot = Snapshot(self.now, [self.first, self.second], self.memory, size=2)
            choice = self.limiter.check(snapshot, self.first, self.other_usage, self.store, self.state)
            record, self.reason = choice or (None, None)
            pids.append(record and record.pid)
        return pids


def set_size(record, mebibytes):
    record.rss = record.pss = mebibytes * MIB
    record.reclaimable = record.pss - record.baseline_rss


def test_largest_worker_is_chosen_on_the_third_consecutive_sample():
    pool = LimitedPool(150, pool_memory="200MiB")
    assert pool.check_sizes(60, 60, 50, 60, 60, 60) == [None] * 5 + [2]
    assert "210.0MiB" in pool.reason
    assert "200.0MiB" in pool.reason
    assert (pool.state.pool_usage, pool.state.pool_limit, pool.state.has_headroom) == (210 * MIB, 200 * MIB, False)


def test_percentage_is_of_the_container():
    assert LimitedPool(60, pool_memory="20%").check_sizes(140, 140, 140, 150, 150, 150) == [None] * 5 + [1]


def test_samples_are_at_least_check_interval_apart():
    assert LimitedPool(150, pool_memory="200MiB").check_sizes(*[60] * 9, interval=0.25) == [None] * 8 + [2]


def test_other_processes_of_the_pool_count():
    pool = LimitedPool(90, pool_memory="200MiB")
    assert pool.check_sizes(80, 80, 80) == [None] * 3
    pool.other_usage = 40 * MIB
    assert pool.check_sizes(80, 80, 80) == [None, None, 2]


def test_no_second_worker_is_chosen_while_the_first_is_queued_unless_the_container_is_nearly_full():
    pool = LimitedPool(150, State.QUEUED, pool_memory="200MiB")
    pool.second.exceeds_memory_limit = True
    assert pool.check_sizes(160, 160, 160, 160) == [None] * 4
    pool.memory = make_memory(free=10)
    assert pool.check_sizes(160) == [1]


@pytest.mark.parametrize(("silence", "expected_pid"), [(0, 2), (4, 1)])
def test_worker_with_a_stale_record_counts_but_is_not_chosen(silence, expected_pid):
    pool = LimitedPool(300, pool_memory="200MiB")
    pool.second_silence = silence
    assert pool.check_sizes(100, 100, 100) == [None, None, expected_pid]


def test_limit_below_the_baseline_is_logged_once_and_only_grown_workers_are_chosen(caplog):
    pool = LimitedPool(55, pool_memory="80MiB")
    assert pool.check_sizes(*[56] * 6) == [None] * 6
    assert get_events(caplog) == ["pool_limit_too_low"]
    assert pool.check_sizes(70, 70, 70)[-1] == 1


@pytest.mark.parametrize(("growth", "expected"), [(0, 850), (10, 705), (1000, 500)])
def test_default_limit_reserves_memory_for_growth_but_at_most_half_of_the_container(growth, expected):
    assert get_pool_limit(LimitedPool(60).first, make_memory(growth=growth)) == pytest.approx(expected * MIB)


def test_default_limit_counts_the_rest_of_the_container():
    pool = LimitedPool(60)
    assert pool.check_sizes(200, 200, 200) == [None] * 3
    pool.memory = make_memory(free=140)
    assert pool.check_sizes(200, 200, 200) == [None, None, 1]
    assert "860.0MiB" in pool.reason
    assert "850.0MiB" in pool.reason


@pytest.mark.parametrize(("start_duration", "expected_pid"), [(1, None), (10, 1)])
def test_default_limit_reserves_memory_for_the_leak_during_a_start(start_duration, expected_pid):
    pool = LimitedPool(60)
    pool.first.start_duration, pool.memory = start_duration, make_memory(free=320, growth=10)
    assert pool.check_sizes(200, 200, 200)[-1] == expected_pid


@pytest.mark.parametrize(
    ("fields", "growth", "expected_pid"),
    [
        pytest.param({}, 0, None, id="drain finishes in time"),
        pytest.param({"drain_timeout_exceeded": True}, 0, 1, id="drain has timed out"),
        pytest.param({"drain_started_at": 1}, 3, 1, id="container fills first"),
    ],
)
def test_draining_worker_causes_another_recycle_unless_it_exits_in_time(fields, growth, expected_pid):
    pool = LimitedPool(200, State.DRAINING)
    vars(pool.second).update({"drain_started_at": NOW + 1, **fields})
    pool.memory = make_memory(free=120, growth=growth)
    assert pool.check_sizes(200, 200, 200)[-1] == expected_pid


def test_container_filled_by_other_processes_is_logged_once_and_causes_no_recycle_loop(caplog):
    pool = LimitedPool(55)
    pool.memory = make_memory(free=40)
    assert pool.check_sizes(*[60] * 6) == [None] * 6
    assert get_events(caplog) == ["pool_limit_too_low"]
    for figure in ("960.0MiB", "850.0MiB", "945.0MiB", "115.0MiB", "845.0MiB"):
        assert figure in caplog.messages[0]
    pool.memory = make_memory(free=5)
    assert pool.check_sizes(60) == [1]


def recycle_first_worker(pool, size):
    """Have pid 1 chosen at `size` MiB, and replace it."""
    assert pool.check_sizes(size, size, size)[-1] == 1
    pool.first.started_at = pool.now + 1


def test_recycle_that_freed_nothing_is_not_repeated_until_the_worker_grows(caplog):
    pool = LimitedPool(50)
    pool.memory, pool.state.consumers = make_memory(free=20), [Consumer("tmpfs", None, 850 * MIB, 0)]
    recycle_first_worker(pool, 70)
    assert pool.check_sizes(*[70] * 30) == [None] * 30
    (log,) = find_logs(caplog, "recycle_ineffective")
    assert "850.0MiB in tmpfs" in log.message
    assert pool.check_sizes(90) == [1]


@pytest.mark.parametrize(("size_after_recycle", "growth"), [(50, 0), (150, 20)], ids=["slow leak", "fast leak"])
def test_recycle_of_a_leaking_worker_is_repeated(size_after_recycle, growth, caplog):
    pool = LimitedPool(50, pool_memory="200MiB")
    recycle_first_worker(pool, 160)
    pool.first.growth = growth * MIB
    pool.check_sizes(*[size_after_recycle] * 8)
    assert pool.check_sizes(151, 151, 151)[-1] == 1
    assert not get_events(caplog)


def test_growing_master_is_named_and_no_small_worker_is_recycled_for_it(caplog):
    pool = LimitedPool(55)
    pool.memory, pool.state.consumers = make_memory(free=3), [Consumer("master", 77, 880 * MIB, 800 * MIB)]
    assert pool.check_sizes(*[58] * 6) == [None] * 6
    assert [(log.event, log.worker_pid) for log in caplog.records] == [("growth_outside_workers", 77)]
    assert pool.check_sizes(90) == [1]


@pytest.mark.parametrize("file_name", ["container/deployment.yaml", "shop.service"])
def test_examples_leave_memory_for_a_replacement_of_any_worker_that_fits(file_name):
    text = (ROOT / "examples" / file_name).read_text()
    percentages = re.search(r"With one worker, use (\d+)%", text)[1], re.search(r"POOL_MEMORY\D+(\d+)%", text)[1]
    for worker_count, percentage in enumerate(map(int, percentages), 1):
        memory = make_memory(free=1000 - 10 * percentage)
        record = make_record(1, replacement_size=memory.used // worker_count)
        assert get_required_memory(record, memory) < memory.free


def test_memory_of_a_diagnosis_does_not_count_towards_the_default_limit():
    pool = LimitedPool(60)
    pool.first.diagnosis_size, pool.memory = 20 * MIB, make_memory(free=140)
    assert pool.check_sizes(200, 200, 200) == [None] * 3
