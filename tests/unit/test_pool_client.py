"""A worker's side of its pool, and its fallbacks without a coordinator in the master or a usable directory."""

import errno
import os
import shutil
from contextlib import ExitStack, closing

import pytest

from _worker_killer_startup import get_master_address
from worker_killer._coordinator import coordinator
from worker_killer._coordinator.masters import elected_worker
from worker_killer._pool.commands import Command, DrainOrder
from worker_killer._pool.master_info import MasterInfo
from worker_killer._pool.pool_state import PoolState
from worker_killer._pool.store import PoolStore
from worker_killer._pool.worker_record import State
from worker_killer._worker import pool_client
from worker_killer._worker.pool_client import PoolClient

from .fakes import FakeClock
from .helpers import get_events


@pytest.fixture
def clock(monkeypatch):
    clock = FakeClock()
    for module in (pool_client, coordinator, elected_worker):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def join_pool(store, clock, set_free_memory):
    """Return a function that creates a serving worker's PoolClient. The test process is also the master."""
    with ExitStack() as stack:

        def join_pool(**master_fields):
            client = PoolClient(os.getpid(), MasterInfo(os.getpid(), "pool", **master_fields))
            stack.enter_context(closing(client.wakeup))
            client.status.transition_to(State.SERVING)
            client.own_record.start_duration = 1.0
            return client

        yield join_pool


@pytest.fixture
def synchronize(clock):
    def synchronize(client, seconds):
        """Synchronize `client` every 0.5 s for `seconds`."""
        for _ in range(round(seconds * 2)):
            clock.now += 0.5
            client.synchronize()

    return synchronize


@pytest.fixture
def master_socket(open_wakeup_socket):
    return open_wakeup_socket(get_master_address(os.getpid()))


def is_elected(client):
    return client.store.read_state().coordinator_address == client.wakeup.address


def test_worker_registers_with_a_listening_master(join_pool, master_socket, store, caplog):
    client = join_pool(can_overlap=True)
    client.log_missing_coordinator()
    assert (client.has_master_coordinator, get_events(caplog)) == (True, [])
    assert master_socket.receive() == {f"{os.getpid()} {store.root}"}
    assert [record.pid for record in store.read_records()] == [os.getpid()]


def test_master_is_woken_only_by_a_significant_change(join_pool, master_socket):
    client = join_pool()
    client.publish()
    master_socket.receive()
    client.own_record.requests = 5
    client.publish()
    assert not master_socket.receive()
    client.status.transition_to(State.QUEUED)
    client.publish()
    assert master_socket.receive()


@pytest.mark.parametrize(("can_overlap", "expected"), [(True, ["no_coordinator_in_master"]), (False, [])])
def test_worker_recycles_stop_first_without_a_coordinator_in_the_master(
    join_pool, synchronize, caplog, can_overlap, expected
):
    client = join_pool(can_overlap=can_overlap)
    for _ in range(2):
        client.log_missing_coordinator()
    client.status.transition_to(State.QUEUED)
    synchronize(client, 1)
    assert (client.has_master_coordinator, client.command.drain.is_stop_first) == (False, True)
    assert get_events(caplog) == expected


def test_worker_coordinates_once_a_listening_master_has_timed_out(join_pool, master_socket, synchronize):
    client = join_pool()
    synchronize(client, 59)
    assert not is_elected(client)
    synchronize(client, 2)
    assert is_elected(client)


def test_worker_coordinates_once_the_master_has_closed_its_socket(join_pool, master_socket, synchronize, store, clock):
    client = join_pool()
    store.write("state", PoolState(master_socket.address, clock.now))
    synchronize(client, 10)
    assert not is_elected(client)
    master_socket.close()
    synchronize(client, 0.5)
    assert is_elected(client)


def test_drain_order_is_never_revoked(join_pool, master_socket, synchronize, store):
    client = join_pool()
    for command in (Command(DrainOrder(is_urgent=True)), Command(blocked_reason="reason")):
        store.write(f"{os.getpid()}.command", command)
        synchronize(client, 0.5)
    assert client.command == Command(DrainOrder(is_urgent=True), "reason")


def test_recycle_request_is_returned_once(join_pool, store):
    client = join_pool()
    store.request_recycle(os.getpid(), "command: example")
    assert [client.pop_recycle_request() for _ in range(2)] == ["command: example", None]


def test_record_is_restored_in_a_deleted_directory(join_pool, synchronize, store, caplog):
    client = join_pool()
    shutil.rmtree(store.root)
    synchronize(client, 0.5)
    assert ([record.pid for record in store.read_records()], get_events(caplog)) == ([os.getpid()], [])


@pytest.mark.parametrize(("is_first_worker", "expected"), [(True, ["state_directory_unusable"]), (False, [])])
def test_worker_recycles_itself_if_the_directory_is_unusable_at_its_start(
    join_pool, master_socket, synchronize, store, caplog, is_first_worker, expected
):
    os.mkdir(store.root)
    os.chmod(store.root, 0o755)
    client = join_pool(can_overlap=True, is_first_worker=is_first_worker)
    client.log_missing_coordinator()
    client.status.transition_to(State.QUEUED)
    synchronize(client, 2)
    assert (client.shared_store, client.command.drain.is_stop_first, os.listdir(store.root)) == (None, True, [])
    assert get_events(caplog) == expected


@pytest.mark.parametrize(
    ("error_number", "timeout", "event"),
    [(errno.ENOSPC, 5, "state_directory_unusable"), (errno.EMFILE, 2, "descriptors_exhausted")],
)
def test_worker_leaves_a_failing_store_after_a_timeout_and_rejoins_it(
    join_pool, master_socket, synchronize, store, monkeypatch, caplog, error_number, timeout, event
):
    def fail_to_write(*args):
        raise OSError(error_number, os.strerror(error_number))

    client = join_pool()
    with monkeypatch.context() as patch:
        patch.setattr(PoolStore, "write", fail_to_write)
        synchronize(client, timeout)
        assert (bool(client.shared_store), get_events(caplog)) == (True, [])
        synchronize(client, 5)
        assert (client.shared_store, is_elected(client), get_events(caplog)) == (None, True, [event])
    synchronize(client, 1)
    assert (bool(client.shared_store), get_events(caplog)) == (True, [event, "pool_rejoined"])
    assert [record.state for record in store.read_records()] == [State.SERVING]


def test_detached_client_neither_publishes_nor_coordinates(join_pool, synchronize, store):
    client = join_pool()
    client.is_detached = True
    synchronize(client, 2)
    assert ([record.state for record in store.read_records()], is_elected(client)) == ([State.STARTING], False)
