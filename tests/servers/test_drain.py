"""Draining: in-flight and slow requests, streams and background work."""

import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from ..support.server import ASGI_SERVER_NAMES, EVENT_SOURCE, SERVER_NAMES, wait_for_exit, wait_until

pytestmark = pytest.mark.compat

CONCURRENT_SERVER_NAMES = [server_name for server_name in SERVER_NAMES if server_name != "sync"]


def serve_minimal_pool(serve, server_name, options="", extra=(), **serve_options):
    """Start the smallest pool, with a 75 s keep-alive. uvicorn runs a master only with two or more workers."""
    keep_alive = ["--timeout-keep-alive" if server_name == "uvicorn" else "--keep-alive", "75"]
    return serve(
        server_name, options, workers=2 if server_name == "uvicorn" else 1, extra=[*keep_alive, *extra], **serve_options
    )


def start_drain(server, pid):
    server.request_recycle(pid)
    wait_until(lambda: any(event["pid"] == pid for event in server.read_events("drain")), "the worker drains")


def find_accepting_pid(server, connection):
    """Return the pid of the worker that accepted `connection`."""
    port = connection.sock.getsockname()[1]

    def find_pid():
        for pid in server.get_worker_pids():
            if any(
                candidate.raddr and candidate.raddr.port == port for candidate in psutil.Process(pid).net_connections()
            ):
                return pid

    return wait_until(find_pid, "a worker accepts the connection")


@pytest.mark.parametrize("server_name", SERVER_NAMES)
@pytest.mark.smoke(only=lambda server_name: server_name in ("sync", "uvicorn"))
def test_request_on_an_accepted_connection_is_served_during_drain(serve, server_name):
    server = serve_minimal_pool(serve, server_name)
    with closing(server.connect()) as connection:
        connection.connect()
        start_drain(server, pid := find_accepting_pid(server, connection))
        time.sleep(0.05)
        assert int(server.get("/", connection)) == pid
    wait_for_exit(pid)


@pytest.mark.parametrize("server_name", CONCURRENT_SERVER_NAMES)
def test_idle_keep_alive_connection_gets_one_more_response(serve, server_name):
    server = serve_minimal_pool(serve, server_name)
    with closing(server.connect()) as connection:
        start_drain(server, pid := int(server.get("/", connection)))
        time.sleep(2.5)  # Exceeds every server's default idle timeout.
        connection.request("GET", "/")
        response = connection.getresponse()
        assert (response.status, int(response.read()), response.getheader("Connection")) == (200, pid, "close")
    wait_for_exit(pid)


@pytest.mark.parametrize("server_name", CONCURRENT_SERVER_NAMES)
@pytest.mark.parametrize("event_interval", [0.1, 1000], ids=["active", "idle"])
def test_infinite_stream_is_closed_cleanly_at_drain_timeout(serve, server_name, event_interval):
    server = serve_minimal_pool(
        serve, server_name, "drain_timeout=5", extra=[] if server_name == "uvicorn" else ["--timeout", "4"]
    )
    with closing(server.connect()) as connection:
        connection.request("GET", f"/events/{event_interval}", headers=EVENT_SOURCE)
        event_stream = connection.getresponse()
        start_drain(server, pid := int(event_stream.readline()))
        event_stream.read()  # Raises unless the terminating chunk arrives.
    wait_for_exit(pid)
    assert "1 WebSocket or EventSource stream closed" in server.read_events("forced_close")[0]["reason"]
    assert "WORKER TIMEOUT" not in server.log
    assert "Traceback" not in server.log
    if server_name in ASGI_SERVER_NAMES:
        assert pid in {entry["pid"] for entry in server.read_events("lifespan shutdown")}


@pytest.mark.parametrize("server_name", ASGI_SERVER_NAMES)
def test_websocket_stays_open_until_drain_timeout_and_closes_with_1012(serve, server_name):
    server = serve(server_name, "drain_timeout=5", extra=[] if server_name == "uvicorn" else ["--timeout", "4"])
    with connect(f"ws://127.0.0.1:{server.port}/", sock=socket.create_connection(server.address)) as websocket:
        websocket.send("who")
        start_drain(server, pid := int(websocket.recv(10)))
        websocket.send("still there")
        assert int(websocket.recv(10)) == pid
        with pytest.raises(ConnectionClosed) as exc_info:
            websocket.recv(30)
    assert exc_info.value.rcvd.code == 1012
    wait_for_exit(pid)
    assert pid in {entry["pid"] for entry in server.read_events("lifespan shutdown")}
    assert "WORKER TIMEOUT" not in server.log


@pytest.mark.parametrize("server_name", CONCURRENT_SERVER_NAMES)
def test_slow_request_completes_after_worker_timeout_and_drain_timeout(serve, server_name):
    extra = [] if server_name == "uvicorn" else ["--timeout", "4"]
    server = serve_minimal_pool(serve, server_name, "max_requests=1, drain_timeout=1", extra=extra)
    pid = int(server.get("/sleep/7"))
    assert server.read_events("drain")[0]["at"] < server.read_events("sleeping")[0]["at"] + 7
    wait_for_exit(pid)
    assert "WORKER TIMEOUT" not in server.log


@pytest.mark.parametrize("server_name", SERVER_NAMES)
def test_thread_inside_hold_finishes(serve, server_name):
    server = serve_minimal_pool(serve, server_name, "max_requests=1")
    pid = int(server.get("/start_hold/3"))
    wait_for_exit(pid)
    assert [entry["pid"] for entry in server.read_events("hold finished")] == [pid]


@pytest.mark.parametrize("server_name", ASGI_SERVER_NAMES)
def test_starlette_background_task_finishes(serve, server_name):
    server = serve_minimal_pool(serve, server_name, "", app="starlette_app:app")
    with closing(server.connect()) as connection:
        start_drain(server, pid := int(server.get("/", connection)))
        assert int(server.get("/background/4", connection)) == pid
    wait_for_exit(pid)
    assert [entry["pid"] for entry in server.read_events("background work done")] == [pid]


@pytest.mark.parametrize("server_name", CONCURRENT_SERVER_NAMES)
def test_connection_is_reusable_after_its_request_exceeds_drain_timeout(serve, server_name):
    server = serve_minimal_pool(serve, server_name, "drain_timeout=0.2")
    with closing(server.connect()) as connection, ThreadPoolExecutor() as executor:
        slow_response = executor.submit(server.get, "/sleep/7", connection)
        start_drain(server, wait_until(lambda: server.read_events("sleeping"), "the request runs")[0]["pid"])
        slow_response.result()
        time.sleep(0.3)
        assert server.get("/", connection)


def test_blocked_stopping_callback_is_aborted_at_drain_timeout(serve):
    setup = "import worker_killer; worker_killer.stopping.add_callback(lambda: time.sleep(1000))"
    wait_for_exit(
        int(
            serve_minimal_pool(serve, "gthread", "max_requests=1, drain_timeout=0.5", env={"APP_SETUP": setup}).get("/")
        )
    )


def test_hold_is_aborted_at_drain_timeout(serve):
    server = serve_minimal_pool(serve, "gthread", "max_requests=1, drain_timeout=0.5")
    pid = int(server.get("/start_hold/1000"))
    wait_for_exit(pid)
    (record,) = server.read_log_events("forced_close")
    assert (record.pid, "1 hold()" in record.line) == (pid, True)


@pytest.mark.parametrize("server_name", CONCURRENT_SERVER_NAMES)
def test_idle_connection_is_closed_at_drain_timeout(serve, server_name):
    server = serve_minimal_pool(serve, server_name, "drain_timeout=0.5")
    with closing(server.connect()) as connection:
        start_drain(server, pid := int(server.get("/", connection)))
        connection.sock.settimeout(20)
        assert connection.sock.recv(1) == b""
        wait_for_exit(pid, 20)


@pytest.mark.parametrize("server_name", SERVER_NAMES)
@pytest.mark.parametrize("cause", ["recycle", "server shutdown"])
def test_stopping_ends_a_stream_that_waits_on_it(serve, server_name, cause):
    server = serve_minimal_pool(serve, server_name)
    with closing(server.connect()) as connection:
        connection.request("GET", "/polite")
        event_stream = connection.getresponse()
        pid = int(event_stream.readline())
        start_drain(server, pid) if cause == "recycle" else server.process.terminate()
        assert event_stream.read() == b"goodbye\n"
    wait_for_exit(pid, 20)
    assert not server.read_events("forced_close")


@pytest.mark.parametrize("server_name", SERVER_NAMES)
@pytest.mark.smoke(only=lambda server_name: server_name == "gthread")
def test_server_shutdown_waits_for_a_hold(serve, server_name):
    server = serve_minimal_pool(serve, server_name)
    server.get("/start_hold/2")
    server.process.terminate()
    assert server.process.wait(30) == 0
    assert server.read_events("hold finished")


@pytest.mark.parametrize("server_name", CONCURRENT_SERVER_NAMES)
def test_server_shutdown_shortens_drain_and_completes_requests(serve, server_name):
    server = serve_minimal_pool(serve, server_name, "max_requests=1, drain_timeout=300")
    with ThreadPoolExecutor() as executor:
        slow_response = executor.submit(server.get, "/sleep/7")
        wait_until(lambda: server.read_events("drain"), "the worker drains")
        server.process.send_signal(signal.SIGTERM)
        assert int(slow_response.result()) == server.read_events("drain")[0]["pid"]
    assert server.process.wait(30) == 0
    wait_until(lambda: not server.get_process_tree(), "every process has exited")


@pytest.mark.parametrize("server_name", ["sync", "gthread", "gevent"])
def test_atexit_handlers_run_while_a_closed_stream_is_blocked(serve, server_name):
    setup = "import atexit; atexit.register(record_event, 'atexit')"
    server = serve_minimal_pool(serve, server_name, "drain_timeout=0.2", env={"APP_SETUP": setup})
    with closing(server.connect()) as connection:
        connection.request("GET", "/events/1000", headers=EVENT_SOURCE)
        server.request_recycle(pid := int(connection.getresponse().readline()))
        wait_for_exit(pid, 25)
    assert pid in {entry["pid"] for entry in server.read_events("atexit")}
