"""Finite work continues past `drain_timeout` and the graceful timeout. Clients can detect an aborted response."""

import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ..support import scenarios
from ..support.server import is_alive, wait_for_exit, wait_until

WORK_SECONDS = 7


def drain_busy_worker(server):
    pid = wait_until(lambda: server.read_events("work started"), "the work begins")[0]["worker"]
    server.request_recycle(pid)
    wait_until(lambda: any(event["pid"] == pid for event in server.read_events("drain")), "the worker drains")
    return pid


@pytest.mark.parametrize(
    ("scenario", "server_name"),
    [
        ("token stream", "gthread"),
        ("token stream", "UvicornWorker"),
        ("upload", "gevent"),
        ("slow view", "sync"),
        ("BackgroundTask", "UvicornWorker"),
        ("thread", "gthread"),
        ("thread", "UvicornWorker"),
    ],
)
def test_work_within_the_worker_timeout_finishes(manage_server, directory, scenario, server_name):
    extra = ["--timeout", "600", "--graceful-timeout", "1"]
    server = manage_server(
        scenarios.start(directory, server_name, scenario, 1, "drain_timeout=0.2", extra)
    ).wait_until_ready(1)
    with ThreadPoolExecutor() as executor:
        response = executor.submit(scenarios.request_work, server, scenario)
        try:
            pid = drain_busy_worker(server)
            time.sleep(WORK_SECONDS)
        finally:
            (directory / "finish").touch()
        assert response.result()
    wait_for_exit(pid)
    assert [entry["pid"] for entry in server.read_events("done")] == [pid]


@pytest.mark.parametrize("server_name", ["gevent", "gthread", "asgi", "uvicorn"])
def test_aborted_response_without_content_length_resets_the_connection(manage_server, directory, server_name):
    """An HTTP/1.0 proxy would treat a normal close as the end of a complete response."""
    (directory / "short_timeout.py").write_text(
        "from worker_killer._killers import base\n"
        "base.Capabilities.request_timeout = property(lambda _: 1, lambda *_: 0)\n"
        "from scenarios import app\n"
    )
    server = manage_server(
        scenarios.start(directory, server_name, "download", 2, "drain_timeout=0.2", app="short_timeout:app")
    ).wait_until_ready(2)
    with socket.create_connection(server.address, timeout=30) as client:
        client.sendall(b"GET /work HTTP/1.0\r\n\r\n")
        pid = drain_busy_worker(server)
        with pytest.raises(ConnectionResetError):
            while client.recv(65536):
                pass
    wait_for_exit(pid)
    assert "running requests aborted" in server.read_events("forced_close")[0]["reason"]
    assert bool(server.read_log_events("forced_exit")) == (server_name == "gthread")  # A thread cannot be cancelled.


def test_blocked_non_daemon_thread_does_not_block_the_uvicorn_master(serve):
    setup = "threading.Thread(target=threading.Event().wait, daemon=False).start()"
    server = serve("uvicorn", "max_age='1h'", env={"APP_SETUP": setup})
    server.request_recycle(old_pid := min(server.get_worker_pids()))
    wait_until(lambda: server.read_events("lifespan shutdown"), "the old worker shuts down")
    os.kill(server.get_started_pids()[2], signal.SIGKILL)
    server.wait_until_ready(4)
    assert is_alive(old_pid)
