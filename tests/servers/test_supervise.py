"""`supervise(main)`."""

import os
import signal
import sys
from contextlib import closing
from itertools import pairwise

import pytest

from ..support.server import APPS, Server, is_alive, wait_for_exit, wait_until


@pytest.fixture
def start_daemon(manage_server, directory):
    def start_daemon(options="", work=""):
        env = {"DAEMON_OPTIONS": options, "DAEMON_WORK": work}
        return manage_server(Server(directory, [sys.executable, APPS / "daemon.py"], env))

    return start_daemon


def wait_for_child(server, index):
    return wait_until(lambda: server.read_events("main")[index:], f"child {index} runs")[0]["pid"]


@pytest.mark.parametrize("signal_name", ["INT", "TERM", "HUP"])
@pytest.mark.parametrize("target", ["supervisor", "child"])
def test_stop_signal_lets_threads_finish_and_stops_supervisor_and_child(start_daemon, signal_name, target):
    server = start_daemon()
    pid = wait_for_child(server, 0)
    os.kill(pid if target == "child" else server.pid, signal.Signals[f"SIG{signal_name}"])
    assert server.process.wait(20) == 0
    assert (len(server.read_events("thread finished")), len(server.read_events("main"))) == (3, 1)


@pytest.mark.parametrize("crash", ["import ctypes; ctypes.string_at(0)", "os.kill(os.getpid(), 9)", "1 / 0"])
def test_crashes_back_off_until_max_restarts(start_daemon, crash):
    server = start_daemon("max_restarts=5", crash)
    assert server.process.wait(30) == {"i": 139, "o": 137, "1": 1}[crash[0]]
    delays = [later["at"] - earlier["at"] for earlier, later in pairwise(server.read_events("main"))]
    assert all(delay >= min_delay for delay, min_delay in zip(delays, (0, 0.05, 0.1, 0.2, 0.4), strict=True))
    assert "giving up after 5 restart(s)" in server.log


@pytest.mark.smoke
def test_recycle_does_not_count_as_a_crash(start_daemon):
    server = start_daemon("max_restarts=0, max_age=0.2, check_interval=0.05")
    wait_for_exit(wait_for_child(server, 3))
    assert len(server.read_events("thread finished")) >= 12
    assert server.process.poll() is None


def test_recycle_waits_for_a_job_past_the_deadline(start_daemon, directory):
    (directory / "job").touch()
    server = start_daemon("drain_timeout=0.1", "retire('now'); wait_while('job'); record_event('job done')")
    pid = wait_for_child(server, 0)
    server.wait_for_log_event("exit_slow")
    assert is_alive(pid)
    (directory / "job").unlink()
    wait_for_child(server, 1)
    assert server.read_events("job done")[0]["pid"] == pid


def test_stuck_job_does_not_block_recycling_other_workers(start_daemon):
    work = "os.path.exists('stuck') or (open('stuck', 'w').close(), retire('stuck'), time.sleep(1000))"
    server = start_daemon("workers=3, drain_timeout=0.1", f"time.sleep(os.getpid() % 10 / 10); {work}")
    stuck_pid = wait_until(lambda: server.read_events("exit"), "a worker records its exit event")[0]["pid"]
    server.request_recycle(other_pid := min(server.get_worker_pids() - {stuck_pid}))
    wait_for_exit(other_pid)
    assert is_alive(stuck_pid)


def test_stop_kills_at_the_deadline(start_daemon):
    server = start_daemon("drain_timeout=0.3", "time.sleep(1000)")
    wait_for_child(server, 0)
    server.process.terminate()
    assert server.process.wait(20) == 137
    assert server.read_log_events("stop_timeout")


def test_no_child_outlives_a_killed_supervisor(start_daemon):
    server = start_daemon("workers=2", "import subprocess; subprocess.Popen(['sleep', '1000'])")
    wait_until(lambda: len(server.get_process_tree()) == 5, "both children have a subprocess")
    server.process.kill()
    wait_until(lambda: not server.get_process_tree(), "all processes have exited")


def test_programs_own_signal_handlers_still_work(manage_server, directory):
    code = """
import signal, event_log, worker_killer
for number in (signal.SIGUSR1, signal.SIGWINCH): signal.signal(number, lambda *_: event_log.record_event("handled"))
worker_killer.supervise(worker_killer.stopping.wait)"""
    server = manage_server(Server(directory, [sys.executable, "-c", code])).wait_until_ready(1)
    (pid,) = server.get_worker_pids()
    server.process.send_signal(signal.SIGWINCH)
    server.process.send_signal(signal.SIGUSR1)
    wait_until(
        lambda: any(entry["pid"] == pid for entry in server.read_events("handled")), "the child has handled the signal"
    )
    server.assert_no_recycle(2)


def test_stop_sets_stopping_when_the_server_handles_the_signal(manage_server, directory):
    code = "import app, uvicorn, worker_killer; worker_killer.supervise(lambda: uvicorn.run(app.asgi, port={port}))"
    server = manage_server(Server(directory, [sys.executable, "-c", code])).wait_until_listening()
    with closing(server.connect()) as connection:
        connection.request("GET", "/polite")
        events = connection.getresponse()
        server.process.terminate()
        assert events.read().endswith(b"goodbye\n")
    assert server.process.wait(20) == 0


def test_server_inside_main_is_drained(manage_server, directory):
    code = "import app, uvicorn, worker_killer; worker_killer.supervise(lambda: uvicorn.run(app.asgi, port={port}))"
    env = {"APP_OPTIONS": "max_requests=2, jitter=0"}
    server = manage_server(Server(directory, [sys.executable, "-c", code], env)).wait_until_listening()
    wait_for_exit(pid := int(server.get("/sleep/1.5")))
    assert int(server.wait_until_listening().get("/")) != pid
    assert server.read_events("lifespan shutdown")[0]["pid"] == pid
