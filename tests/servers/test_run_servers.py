"""`worker-killer run` around a server: its socket, its readiness, and children that freeze or hang."""

import json
import os
import re
import signal
import socket
import stat
import subprocess
import sys

import psutil
import pytest

from worker_killer.supervisor._health import is_deadlocked

from ..support import standalone
from ..support.client import Load
from ..support.server import CLI, Server, is_alive, wait_for_exit, wait_until
from ..support.standalone import BIN, LAUNCHERS, PORT, UVICORN

RUN = [*CLI, "run"]


@pytest.fixture
def start_standalone(manage_server, directory):
    return lambda *arguments, **kwargs: manage_server(standalone.start(directory, *arguments, **kwargs))


@pytest.mark.parametrize(
    ("flags", "launcher"),
    [([], "fastapi run"), (["--bind", "{port}"], "uvicorn")],
    ids=["no --bind", "no {fd}"],
)
def test_uvicorn_with_the_middleware_needs_no_socket_flags(start_standalone, flags, launcher):
    command, app_variant = LAUNCHERS[launcher]
    server = start_standalone(
        [*RUN, *flags, "--max-restarts", "0", "--", *command], app_variant, "max_requests=40"
    ).wait_until_ready(1)
    with Load(server.address, rate=100, keep_alive=False) as load:
        wait_until(lambda: len(load.pids - server.get_worker_pids()) >= 2, "two workers are replaced")
    assert not load.lost
    assert all("start-first" in record.line for record in server.read_log_events("worker_started"))


def test_socket_that_is_never_accepted_on_is_logged(manage_server, directory):
    server = manage_server(
        Server(directory, [*RUN, "--bind", "{port}", "--ready-after", "0", "--", "sleep", "1000"])
    ).wait_until_ready(1)
    with socket.create_connection(server.address):
        server.wait_for_log_event("socket_not_accepted")
    assert re.match(r"\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d [+-]\d{4}\] \[INFO\] worker_killer: ", server.log)


def test_unix_socket_is_open_to_a_proxy_of_another_user(manage_server, directory):
    manage_server(
        Server(directory, [*RUN, "--bind", f"unix:{directory}/s", "--ready-after", "0", "--", "sleep", "1000"])
    ).wait_until_ready(1)
    assert stat.S_IMODE((directory / "s").stat().st_mode) == 0o666


@pytest.mark.parametrize("app_variant", ["starlette added", "starlette bare"])
def test_ready_is_sent_only_once_the_server_accepts(start_standalone, directory, app_variant):
    (directory / "slow-import").touch()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(path := str(directory / "notify"))
        command = [*RUN, "--ready-after", "0", "--", *UVICORN, *PORT]
        server = start_standalone(command, app_variant, "max_requests=1000", env={"NOTIFY_SOCKET": path})
        wait_until(lambda: server.read_events("import"), "the import has begun")
        systemd.settimeout(0.5)
        with pytest.raises(TimeoutError):
            systemd.recv(100)
        (directory / "slow-import").unlink()
        systemd.settimeout(20)
        assert systemd.recv(100) == b"READY=1"
    assert server.get("/")
    if app_variant == "starlette added":
        assert "pool_memory" not in server.wait_until_ready(1).log
        assert server.read_pool_state().get("pool_limit", 0) == 0


def test_lower_of_the_flag_and_middleware_limits_applies(start_standalone):
    flags = ["--max-memory", "300MiB", "--max-requests", "900", "--jitter", "0"]
    server = start_standalone(
        [*RUN, *flags, "--", *UVICORN, *PORT], options="max_memory='512MiB', max_requests=700"
    ).wait_until_ready(1)
    (worker,) = json.loads(server.run_cli("list", "--json").stdout)
    assert (worker["max_memory"], worker["max_requests"]) == (300 * 1024**2, 700)


def test_hung_replacement_is_killed_at_the_middleware_start_timeout(start_standalone, directory):
    server = start_standalone(
        [*RUN, "--max-restarts", "0", "--", *UVICORN, *PORT], options="start_timeout=3"
    ).wait_until_ready(1)
    (directory / "slow-import").touch()
    server.request_recycle(old_pid := int(server.get("/")))
    wait_for_exit(wait_until(lambda: server.read_events("import")[1:], "a replacement starts")[0]["pid"])
    assert int(server.get("/")) == old_pid
    (directory / "slow-import").unlink()
    wait_for_exit(old_pid)
    assert int(server.get("/")) != old_pid


def test_idle_replacement_of_an_unknown_server_is_not_treated_as_hung(manage_server, directory):
    code = "import app, werkzeug.serving as s; s.run_simple('127.0.0.1', {port}, app.wsgi)"
    command = [*RUN, "--max-restarts", "0", "--", sys.executable, "-c", code]
    server = manage_server(Server(directory, command, {"APP_OPTIONS": "start_timeout=10"}))
    wait_for_exit(int(server.wait_until_listening().get("/retire")))
    (new_pid,) = wait_until(server.get_worker_pids, "the worker is restarted")
    wait_until(
        lambda: new_pid in server.get_started_pids() or not is_alive(new_pid), "the worker is ready or has exited"
    )
    assert int(server.wait_until_listening().get("/")) == new_pid


COMMAND_FILE_SETUP = """
import ctypes, signal
from worker_killer import hold, stopping
def freeze(): os.kill(os.getpid(), signal.SIGSTOP)
def run_command_file():
    path = Path(f"command-{os.getpid()}")
    while not (path.exists() and path.read_text()): time.sleep(0.05)
    exec(path.read_text())
threading.Thread(target=run_command_file, daemon=True).start()
"""


def test_frozen_children_are_killed_and_a_child_in_a_long_c_call_is_not(serve, directory):
    server = serve("supervised", "overlap=True", workers=3, env={"APP_SETUP": COMMAND_FILE_SETUP})
    serving_pid, draining_pid, busy_pid = server.get_started_pids()
    (directory / f"command-{draining_pid}").write_text("with hold(): stopping.wait(); freeze()")
    server.request_recycle(draining_pid)
    wait_until(lambda: psutil.Process(draining_pid).status() == psutil.STATUS_STOPPED, "the draining worker is stopped")
    (directory / f"command-{busy_pid}").write_text("ctypes.PyDLL(None).sleep(1000)")  # holds the GIL
    (directory / f"command-{serving_pid}").write_text("freeze()")
    wait_until(lambda: psutil.Process(serving_pid).status() == psutil.STATUS_STOPPED, "the serving worker is stopped")
    os.kill(
        server.wait_until_ready(4).get_started_pids()[3], signal.SIGKILL
    )  # so that the supervisor has a child to start meanwhile
    wait_for_exit(draining_pid)
    wait_for_exit(serving_pid)
    assert len(server.read_log_events("worker_frozen")) == 2
    assert is_alive(busy_pid)
    server.wait_until_ready(6)
    os.kill(busy_pid, signal.SIGKILL)


@pytest.mark.parametrize(("call", "expected"), [("pthread_mutex_lock(mutex)", True), ("sleep(1000)", False)])
def test_deadlock_is_distinguished_from_a_blocking_call(manage_server, directory, call, expected):
    code = "import ctypes; libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)\n"
    code += f"libc.pthread_mutex_lock(mutex); print('calling'); libc.{call}"
    child = manage_server(Server(directory, [sys.executable, "-c", code]))
    child.wait_for_log_text("calling")
    wait_until(lambda: psutil.Process(child.pid).status() == psutil.STATUS_SLEEPING, "the child blocks")
    assert is_deadlocked(child.pid) is expected


def test_wrapped_app_is_found_by_its_frameworks_commands(directory):
    code = "import flask, worker_killer; app = flask.Flask('x'); app.get('/shop')(lambda: '')\n"
    (directory / "site_app.py").write_text(code + "app = worker_killer.WorkerKillerMiddleware(app)")
    routes = subprocess.run(
        [BIN / "flask", "--app", "site_app", "routes"], cwd=directory, capture_output=True, text=True
    )
    assert "/shop" in routes.stdout, routes.stderr


def test_systemd_notify_barrier_from_a_child_is_released(manage_server, directory):
    """systemd-notify sends the write end of a pipe with BARRIER=1, and blocks until the receiver closes it."""
    code = """
import os, socket
reader, writer = os.pipe()
notify_socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
notify_socket.connect(os.environ["NOTIFY_SOCKET"].replace("@", "\\0"))
socket.send_fds(notify_socket, [b"BARRIER=1"], [writer])
os.close(writer)
os.read(reader, 1)"""
    assert (
        manage_server(Server(directory, [*RUN, "--max-restarts", "0", "--", sys.executable, "-c", code])).process.wait(
            20
        )
        == 0
    )


def test_second_singleton_is_rejected_after_the_state_directory_is_deleted(manage_server, directory):
    command = [*RUN, "--singleton", "--ready-after", "0", "--", "sleep", "1000"]
    manage_server(Server(directory, command)).wait_until_ready(1)
    (directory / "state").rename(directory / "deleted")
    second = manage_server(Server(directory, command))
    assert (second.process.wait(20), "already running" in second.log) == (1, True)


def test_ctrl_c_reaches_a_shells_foreground_job(manage_server, directory):
    server = manage_server(
        Server(directory, [*RUN, "--drain-timeout", "1h", "--", "bash", "-c", "sleep 1000; echo done"])
    )
    wait_until(lambda: len(server.get_process_tree()) == 3, "the job runs")
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait(20) == 0
    assert "done" not in server.log
