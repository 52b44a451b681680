"""The choice between stop-first and start-first replacement."""

import socket
import time

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from ..support import scenarios
from ..support.client import Load
from ..support.server import SERVER_NAMES, is_alive, wait_for_exit, wait_until


@pytest.mark.compat
@pytest.mark.parametrize("server_name", SERVER_NAMES)
@pytest.mark.smoke(only=lambda server_name: server_name == "gthread")
def test_stop_first_loses_no_requests_and_starts_no_extra_worker(serve, server_name):
    worker_count = 2 if server_name == "uvicorn" else 1
    server, max_worker_count = serve(server_name, "max_requests=50, overlap=False", workers=worker_count), 0

    def has_replaced_two_workers():
        nonlocal max_worker_count
        max_worker_count = max(max_worker_count, len(server.get_worker_pids()))
        return len(load.pids) >= worker_count + 2

    with Load(server.address, rate=100) as load:
        wait_until(has_replaced_two_workers, "two workers are replaced", 60)
    assert (load.lost, max_worker_count) == ({}, worker_count)


@pytest.mark.parametrize("server_name", ["gthread", "UvicornWorker"])
def test_app_with_sqlite_a_pool_sentry_and_opentelemetry_keeps_its_overlap(manage_server, directory, server_name):
    server = manage_server(scenarios.start(directory, server_name, "ordinary app", 1, "max_age='1h'")).wait_until_ready(
        1
    )
    server.request_recycle(old_pid := int(server.get("/")))
    wait_for_exit(old_pid)
    assert server.read_events("start")[1]["at"] < server.read_events("drain")[0]["at"]
    assert not server.read_log_events("stop_first_for_conflict")


@pytest.mark.parametrize("overlap", ["auto", "True"])
def test_conflict_is_logged_once_and_overlap_true_overrides_it(manage_server, directory, overlap):
    server = manage_server(
        scenarios.start(directory, "sync", "scheduler chosen by a lock", 1, f"overlap='{overlap}'")
    ).wait_until_ready(1)
    for count in (2, 3):
        server.request_recycle(old_pid := server.get_started_pids()[-1])
        wait_for_exit(old_pid)
        server.wait_until_ready(count)
    is_stop_first = server.read_events("exit")[0]["at"] < server.read_events("import")[1]["at"]
    assert is_stop_first == (overlap == "auto")
    assert [
        f"{directory}/scheduler.lock" in record.line for record in server.read_log_events("stop_first_for_conflict")
    ] == ([True] if overlap == "auto" else [])


def test_only_the_lock_holder_is_recycled_stop_first(manage_server, directory):
    server = manage_server(scenarios.start(directory, "sync", "scheduler chosen by a lock", 2, "")).wait_until_ready(2)
    lock_holder_pid = server.read_events("work started")[0]["pid"]
    server.request_recycle(other_pid := min(server.get_worker_pids() - {lock_holder_pid}))
    wait_for_exit(other_pid)
    assert server.read_events("start")[2]["at"] < server.read_events("drain")[0]["at"]
    server.request_recycle(lock_holder_pid)
    wait_until(lambda: len(server.read_events("work started")) == 2, "the replacement acquires the lock")
    server.wait_until_stable(2)


@pytest.mark.parametrize(
    ("server_name", "entry"), [("gthread", "middleware"), ("gthread", "hook"), ("uvicorn", "middleware")]
)
def test_pool_at_its_database_connection_limit_is_recycled(manage_server, directory, server_name, entry):
    server = manage_server(
        scenarios.start(directory, server_name, "five database connections", 2, "start_timeout=8", entry=entry)
    ).wait_until_ready(2)
    initial_pids = server.get_worker_pids()
    with Load(server.address, rate=20) as load:
        for pid in initial_pids:
            server.request_recycle(pid)
        wait_until(lambda: not any(map(is_alive, initial_pids)), "both workers are replaced", 90)
        server.wait_until_stable(2)
    assert not load.lost
    assert len(server.read_log_events("stop_first_trial")) == 1


def test_high_port_is_a_conflict_once_a_replacement_has_failed_to_bind_it(serve):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    setup = f"import socket; retained.append(socket.create_server(('127.0.0.1', {port})))"
    server = serve("gthread", "max_age='1h'", workers=1, env={"APP_SETUP": setup})
    server.request_recycle(old_pid := int(server.get("/")))
    wait_for_exit(old_pid)
    assert int(server.get("/")) != old_pid
    assert f"port {port}" in server.wait_for_log_event("stop_first_for_conflict").line


@pytest.mark.parametrize("server_name", ["gthread", "gevent"])
def test_single_worker_closes_websockets_before_the_drain_timeout(manage_server, directory, server_name):
    server = manage_server(scenarios.start(directory, server_name, "WebSocket", 1, "drain_timeout=3")).wait_until_ready(
        1
    )
    with connect(f"ws://127.0.0.1:{server.port}/socket", sock=socket.create_connection(server.address)) as websocket:
        websocket.send("who")
        old_pid = int(websocket.recv(10))
        time.sleep(3)
        server.request_recycle(old_pid)
        with pytest.raises(ConnectionClosed) as closed:
            websocket.recv(30)
        closed_at = time.monotonic()
    assert closed.value.rcvd.code == 1012
    assert closed_at < server.read_events("drain")[0]["at"] + 3
    wait_for_exit(old_pid)
