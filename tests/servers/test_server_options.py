"""Options and releases of gunicorn and uvicorn that change how a worker must exit."""

import socket
from contextlib import closing
from inspect import signature

import pytest
import uvicorn

from ..support.server import ASGI_CLASSES, EVENT_SOURCE, Server, build_command, wait_for_exit, wait_until

pytestmark = pytest.mark.compat
requires_asgi_worker = pytest.mark.skipif("asgi" not in ASGI_CLASSES, reason="needs a newer gunicorn")
requires_lame_duck = pytest.mark.skipif(
    "timeout_lame_duck" not in signature(uvicorn.Config).parameters, reason="needs a newer uvicorn"
)

RECORD_EXIT_SETUP = "import atexit; atexit.register(record_event, 'atexit')"
SLOW_SHUTDOWN_SETUP = """
import event_log
def record_event(kind):
    time.sleep(2 if kind == "lifespan shutdown" else 0)
    event_log.record_event(kind)
"""


def recycle_worker(server, pid):
    server.request_recycle(pid)
    wait_for_exit(pid, 20)


def get_event_pids(server, kind):
    return {entry["pid"] for entry in server.read_events(kind)}


def test_reuse_port_leaves_an_inherited_listener_open(manage_server, directory):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd, port = listener.fileno(), listener.getsockname()[1]
        arguments = [*build_command("gthread", workers=1, bind=f"fd://{fd}"), "--reuse-port"]
        server = manage_server(
            Server(directory, arguments, {"APP_OPTIONS": ""}, port=port, pass_fds=[fd])
        ).wait_until_ready(1)
    recycle_worker(server, pid := int(server.get("/")))
    assert int(server.get("/")) != pid


def test_reuse_port_worker_at_its_connection_limit_exits_at_the_drain_timeout(serve):
    server = serve("gevent", "drain_timeout=0.5", workers=1, extra=["--reuse-port", "--worker-connections", "1"])
    with closing(server.connect()) as stream, closing(server.connect()) as queued:
        stream.request("GET", "/events/0.1", headers=EVENT_SOURCE)
        events = stream.getresponse()
        queued.request("GET", "/")
        recycle_worker(server, int(events.readline()))
        assert queued.getresponse().status == 200


def test_short_graceful_shutdown_does_not_abort_lifespan_shutdown(serve):
    server = serve("uvicorn", extra=["--timeout-graceful-shutdown", "1"], env={"APP_SETUP": SLOW_SHUTDOWN_SETUP})
    recycle_worker(server, pid := int(server.get("/")))
    assert pid in get_event_pids(server, "lifespan shutdown")


@requires_lame_duck
def test_drained_worker_skips_the_lame_duck(serve):
    server = serve("uvicorn", extra=["--timeout-lame-duck", "60", "--timeout-graceful-shutdown", "1"])
    recycle_worker(server, pid := int(server.get("/")))
    assert pid in get_event_pids(server, "lifespan shutdown")
    server.wait_until_stable(2)


@requires_lame_duck
def test_hold_does_not_stop_a_lame_duck_accepting(serve):
    setup = "import worker_killer; worker_killer.stopping.add_callback(lambda: record_event('stopping'))"
    server = serve("uvicorn", extra=["--timeout-lame-duck", "60"], env={"APP_SETUP": setup})
    holding_pids = set()
    wait_until(
        lambda: holding_pids.add(server.get("/start_hold/1000")) or len(holding_pids) == 2,
        "both workers have an active hold",
    )
    server.process.terminate()
    wait_until(lambda: len(get_event_pids(server, "stopping")) == 2, "`stopping` is set in both workers")
    for _ in range(20):
        with closing(server.connect()) as connection:
            connection.timeout = 10
            assert server.get("/sleep/0.02", connection) in holding_pids


@requires_asgi_worker
def test_asgi_worker_that_would_cancel_background_tasks_keeps_serving(serve):
    """Simulates gunicorn before 25.0.2, which added `asgi_disconnect_grace_period`."""
    config = "def post_fork(server, worker): del worker.cfg.settings['asgi_disconnect_grace_period']"
    server = serve("asgi", "max_requests=1", workers=1, config=config)
    pid = server.get("/")
    assert "Upgrade gunicorn" in server.wait_for_log_event("recycling_disabled").line
    assert server.get("/") == pid


@requires_asgi_worker
def test_asgi_worker_that_closed_a_connection_runs_lifespan_shutdown(serve):
    """gunicorn 25 and 26.0 keep counting a connection that they closed themselves."""
    server = serve("asgi", workers=1, entry="hook", extra=["--graceful-timeout", "60"])
    with closing(server.connect()) as connection:
        connection.request("GET", "/", headers={"Connection": "close"})
        pid = int(connection.getresponse().read())
    recycle_worker(server, pid)
    assert pid in get_event_pids(server, "lifespan shutdown")


def test_gthread_worker_does_not_wait_for_an_idle_connection_twice(serve):
    """gunicorn 24 to 26 would wait the whole `graceful_timeout` for an idle connection."""
    extra = ["--keep-alive", "75", "--graceful-timeout", "60"]
    server = serve("gthread", "drain_timeout=0.2", workers=1, extra=extra, env={"APP_SETUP": RECORD_EXIT_SETUP})
    with closing(server.connect()) as connection:
        recycle_worker(server, pid := int(server.get("/", connection)))
    assert pid in get_event_pids(server, "atexit")


def test_gthread_worker_does_not_wait_for_a_client_that_never_finishes_its_request(serve):
    server = serve(
        "gthread",
        "drain_timeout=0.2",
        workers=1,
        extra=["--graceful-timeout", "60"],
        env={"APP_SETUP": RECORD_EXIT_SETUP},
    )
    with socket.create_connection(server.address) as stalled_client:
        stalled_client.sendall(b"GET / HT")
        recycle_worker(server, pid := int(server.get("/")))
    assert pid in get_event_pids(server, "atexit")
