"""The election of a coordinator among the workers, and the size of a pool whose master does not report it."""

import os

import pytest

from worker_killer._coordinator import coordinator
from worker_killer._coordinator.masters import elected_worker
from worker_killer._coordinator.masters.elected_worker import Election, ExternalMaster
from worker_killer._pool.master_info import MasterInfo
from worker_killer._pool.pool_state import PoolState
from worker_killer._pool.worker_record import State
from worker_killer._system import processes

from .fakes import NOW, FakeClock, make_record


@pytest.fixture
def clock(monkeypatch):
    clock = FakeClock()
    for module in (coordinator, elected_worker):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def run_elections(store, clock, monkeypatch):
    """Return a function that steps the Election of each socket every 0.5 s, and returns those that coordinated."""
    elections, coordinating = {}, set()
    step = coordinator.Coordinator.step
    monkeypatch.setattr(
        coordinator.Coordinator, "step", lambda self, messages: coordinating.add(self.wakeup) or step(self, messages)
    )

    def run_elections(sockets, seconds, stale_state=None):
        coordinating.clear()
        for _ in range(round(seconds * 2)):
            clock.now += 0.5
            for wakeup in sockets:
                election = elections.setdefault(wakeup, Election(MasterInfo(os.getpid(), "pool"), store, wakeup))
                election.step(stale_state() if stale_state else store.read_state())
        return set(coordinating)

    return run_elections


@pytest.fixture
def sockets(open_wakeup_socket):
    return [open_wakeup_socket() for _ in range(3)]


def test_first_claimant_coordinates_for_as_long_as_it_renews_the_lease(run_elections, sockets):
    assert run_elections(sockets, 10) == {sockets[0]}


def test_last_of_several_simultaneous_claimants_coordinates(run_elections, sockets):
    assert run_elections(sockets, 0.5, stale_state=PoolState) == set()
    assert run_elections(sockets, 5) == {sockets[-1]}


def test_coordinator_fails_over_before_the_lease_expires_when_its_worker_exits(run_elections, sockets):
    run_elections(sockets, 1)
    sockets[0].close()
    assert run_elections(sockets[1:], 1) == {sockets[1]}


def test_coordinator_fails_over_when_its_worker_is_frozen_and_does_not_return(run_elections, sockets):
    run_elections(sockets, 1)
    assert run_elections(sockets[1:], 2.5) == set()
    assert run_elections(sockets[1:], 1) == {sockets[1]}
    assert run_elections(sockets, 5) == {sockets[1]}


def test_reelected_worker_continues_from_the_stored_state(run_elections, sockets, store):
    run_elections(sockets[:1], 1)
    run_elections(sockets[1:], 4)
    sockets[1].close()
    state = store.read_state()
    state.totals = {"crashes": 2}
    store.write("state", state)
    assert run_elections(sockets[:1], 1) == {sockets[0]}
    assert store.read_state().totals == {"crashes": 2}


def test_resigned_coordinator_is_replaced(run_elections, sockets, store, clock, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ExternalMaster, "get_size", lambda *_: 1 / 0)
        patch.setattr(coordinator, "MAX_FAILED_STEPS", 1)
        run_elections(sockets[:1], 1)
    run_elections(sockets[:1], 0.5)
    assert store.read_state().updated_at == clock.now


@pytest.mark.parametrize(
    ("states", "elapsed", "has_starting_child", "expected"),
    [
        pytest.param([State.SERVING] * 4, 0, False, 4, id="more workers serve"),
        pytest.param([State.SERVING] * 2, 2, False, 3, id="master may still refill the slot"),
        pytest.param([State.SERVING] * 2, 4, False, 2, id="master has not refilled the slot"),
        pytest.param([State.SERVING] * 2, 4, True, 3, id="new child has no record yet"),
        pytest.param([State.SERVING, State.SERVING, State.DRAINING], 60, False, 3, id="long drain"),
    ],
)
def test_size_of_three_shrinks_only_if_the_master_starts_no_worker(
    clock, monkeypatch, states, elapsed, has_starting_child, expected
):
    monkeypatch.setattr(processes, "get_children", lambda pid: [os.getpid()] * has_starting_child)
    monkeypatch.setattr(processes, "get_age", lambda start_ticks: 1)
    master = ExternalMaster(MasterInfo(os.getppid(), "pool"))
    records = [make_record(-index, state) for index, state in enumerate(states)]
    assert master.get_size(NOW + elapsed, PoolState(size=3), records) == expected


@pytest.mark.parametrize(("elapsed", "is_blocked"), [(1, True), (3, False)])
def test_master_is_blocked_for_its_minimum_start_interval(clock, elapsed, is_blocked):
    master = ExternalMaster(MasterInfo(os.getpid(), "pool", min_start_interval=2))
    master.get_size(NOW + elapsed, PoolState(size=1), [make_record(1, started_at=NOW)])
    assert bool(master.blocked_reason) is is_blocked
