"""The shed level of draining workers as the container fills."""

import pytest

from worker_killer._coordinator.load_shedding import LoadShedder
from worker_killer._pool.commands import ShedLevel
from worker_killer._pool.worker_record import State

from .fakes import MIB, NOW, make_memory, make_record


class SheddingPool:
    """Draining workers with pids from 1, one for each dict of fields in `drains`."""

    def __init__(self, *drains):
        self.shedder, self.now = LoadShedder(), NOW
        self.records = [
            make_record(pid, State.DRAINING, **{"drain_started_at": 100, **fields})
            for pid, fields in enumerate(drains or [{}], 1)
        ]
        self.reached_at = {}
        """The time at which each pair of pid and level first applied."""

    def run_updates(self, seconds, memory):
        """Update every 0.1 s, and return the distinct levels of pid 1 in order."""
        levels = []
        for _ in range(round(seconds * 10)):
            self.now += 0.1
            for record in self.records:
                record.updated_at = self.now
            self.shedder.update(self.now, self.records, memory)
            for pid, shedding in self.shedder.by_pid.items():
                self.reached_at.setdefault((pid, shedding.level), self.now)
            levels.append(self.shedder.by_pid[1].level)
        return list(dict.fromkeys(levels))


def test_nothing_is_shed_while_memory_is_free():
    assert SheddingPool().run_updates(20, make_memory(free=60)) == [ShedLevel.NOTHING]


def test_nothing_is_shed_for_memory_high():
    memory = make_memory(free=-20)._replace(hard_bound=(1500 * MIB, 480 * MIB))
    assert SheddingPool().run_updates(20, memory) == [ShedLevel.NOTHING]


def test_requests_are_aborted_only_if_usage_still_rises():
    pool = SheddingPool()
    assert pool.run_updates(5, make_memory(free=100, growth=50))[-1] is ShedLevel.STREAMS
    for free in range(95, 50, -5):
        pool.run_updates(0.1, make_memory(free, growth=50))
    assert pool.shedder.by_pid[1].level >= ShedLevel.REQUESTS


def test_levels_rise_in_order_and_pass_streams_only_when_the_container_is_about_to_fill():
    pool = SheddingPool()
    assert pool.run_updates(20, make_memory(free=40)) == [ShedLevel.IDLE_CONNECTIONS, ShedLevel.STREAMS]
    assert pool.run_updates(10, make_memory(free=10)) == [ShedLevel.BACKGROUND, ShedLevel.REQUESTS, ShedLevel.SHUTDOWN]
    assert "990.0MiB" in pool.shedder.by_pid[1].reason


@pytest.mark.parametrize(("growth", "expected"), [(0, ShedLevel.IDLE_CONNECTIONS), (50, ShedLevel.SHUTDOWN)])
def test_levels_rise_faster_when_little_time_remains(growth, expected):
    assert SheddingPool().run_updates(1.5, make_memory(free=20, growth=growth))[-1] is expected


@pytest.mark.parametrize(
    ("first", "second", "expected_order"),
    [
        pytest.param({}, {"drain_started_at": 101}, (1, 2), id="first is oldest"),
        pytest.param({}, {"drain_started_at": 99}, (2, 1), id="second is oldest"),
        pytest.param({"growth": MIB}, {"drain_started_at": 99}, (1, 2), id="first is growing"),
        pytest.param({}, {"drain_started_at": 101, "growth": MIB}, (2, 1), id="second is growing"),
    ],
)
def test_requests_are_aborted_in_one_worker_at_a_time(first, second, expected_order):
    pool = SheddingPool(first, second)
    pool.run_updates(20, make_memory(free=10, growth=max(record.growth for record in pool.records) / MIB))
    earlier, later = (pool.reached_at[pid, ShedLevel.REQUESTS] for pid in expected_order)
    assert later - earlier >= 2


def test_growing_drain_is_aborted_first_although_other_workers_grow_too():
    pool = SheddingPool({}, {"drain_started_at": 101, "growth": MIB})
    pool.run_updates(20, make_memory(free=10, growth=2.1))
    assert pool.reached_at[2, ShedLevel.REQUESTS] < pool.reached_at[1, ShedLevel.REQUESTS]


def test_only_workers_in_a_recycles_drain_shed_work():
    pool = SheddingPool()
    pool.records += [make_record(2), make_record(3, State.QUEUED, drain_started_at=100), make_record(4, State.STOPPED)]
    pool.run_updates(10, make_memory(free=10))
    assert list(pool.shedder.by_pid) == [1]
