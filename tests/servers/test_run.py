"""`worker-killer run`."""

import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from ..support.client import Load
from ..support.server import CLI, Server, is_alive, wait_for_exit, wait_until
from .test_churn import assert_lossless_recycling

PYTHON = sys.executable


@pytest.fixture
def start_supervisor(manage_server, directory):
    return lambda *arguments, env=None: manage_server(Server(directory, [*CLI, "run", *arguments], env))


@pytest.mark.compat
@pytest.mark.parametrize("extra", [[], ["--lifespan", "off"]], ids=["default", "no-lifespan"])
def test_single_uvicorn_passes_churn_with_limits_from_the_environment(serve, extra):
    server = serve("supervised", "", workers=1, env={"WORKER_KILLER_MAX_REQUESTS": "100"}, extra=extra)
    wait_until(lambda: server.read_events("start"), "the worker records its start event")
    assert_lossless_recycling(server, workers=1)
    assert not server.read_log_events("worker_crashed") + server.read_log_events("replacement_failed")
    starts, drains = server.read_events("start"), server.read_events("drain")
    assert all(start["at"] < drain["at"] for start, drain in zip(starts[1:], drains, strict=True))


@pytest.mark.parametrize("flag", ["fail-import", "fail-lifespan"])
def test_failed_replacement_leaves_the_old_worker_serving(start_supervisor, directory, flag):
    server_command = [PYTHON, "-m", "uvicorn", "app:asgi", "--fd", "{fd}"]
    server = start_supervisor(
        "--bind", "{port}", "--max-restarts", "0", "--", *server_command, env={"APP_OPTIONS": ""}
    ).wait_until_listening()
    old_pid = wait_until(lambda: server.read_events("start"), "the worker records its start event")[0]["pid"]
    (directory / flag).touch()
    with Load(server.address, rate=50) as load:
        server.request_recycle(old_pid)
        server.wait_for_log_event("replacement_failed", 2)
        assert load.pids == {old_pid}
        (directory / flag).unlink()
        wait_for_exit(old_pid)
    assert not load.lost


def test_long_backoff_is_not_treated_as_a_smaller_pool(serve, directory):
    server = serve("supervised", "", workers=2)
    wait_until(lambda: len(server.read_events("start")) == 2, "the worker records its start event")
    (directory / "fail-import").touch()
    server.request_recycle(min(server.get_worker_pids()))
    server.wait_for_log_event("replacement_failed", 9, timeout=90)
    assert not server.read_events("drain")


def test_unreleased_hold_leaves_time_for_lifespan_shutdown(serve):
    server = serve("supervised", "", workers=1, env={"WORKER_KILLER_DRAIN_TIMEOUT": "6"})
    wait_until(lambda: server.read_events("start"), "the worker records its start event")
    server.get("/start_hold/1000")
    server.process.terminate()
    assert server.process.wait(30) == 0
    assert server.read_events("lifespan shutdown")


# A server without worker_killer: accepts on the inherited socket, sends READY=1, and finishes its request on SIGTERM.
PLAIN_SERVER_CODE = """
import os, select, signal, socket, sys, time
from event_log import wait_while
stop, retained = [], []
signal.signal(signal.SIGTERM, lambda *_: stop.append(1))
wait_while("slow-import")
listener = socket.socket(fileno=int(sys.argv[1])); listener.setblocking(False)
socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b"READY=1", os.environ["NOTIFY_SOCKET"].replace("@", "\\0"))
while not stop:
    select.select([listener], [], [], 0.05)
    try: client, _ = listener.accept()
    except BlockingIOError: continue
    with client:
        client.recv(4096); retained.append(b"x" * 500_000)
        client.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n%d" % os.getpid())
"""


@pytest.mark.smoke
def test_arbitrary_command_is_measured_externally_and_recycled_start_first(start_supervisor, directory):
    limits = ["--max-memory", "50 mb", "--check-interval", "0.1", "--ready-after", "never"]
    server = start_supervisor(
        "--bind", "127.0.0.1:{port}", *limits, "--", PYTHON, "-c", PLAIN_SERVER_CODE, "{fd}"
    ).wait_until_ready(1)
    (old_pid,) = server.get_worker_pids()
    (directory / "slow-import").touch()
    with Load(server.address, rate=50, keep_alive=False) as load:
        wait_until(lambda: len(server.get_worker_pids()) == 2, "a replacement starts")
        result_count = len(load.results)
        wait_until(lambda: len(load.results) > result_count + 75, "the old worker serves 75 more requests")
        assert load.pids == {old_pid}
        (directory / "slow-import").unlink()
        wait_until(lambda: len(load.pids - server.get_worker_pids()) >= 3, "three workers are replaced")
    assert not load.lost
    assert not server.read_log_events("worker_crashed") + server.read_log_events("replacement_failed")


def test_memory_of_a_shells_child_counts(start_supervisor):
    script = f"{PYTHON} -c 'import time; retained = b\"x\" * 90_000_000; time.sleep(1000)'; true"
    wait_script = 'until grep -q "pid $$ on " {port}.log; do sleep 0.1; done'  # keeps the child out of the baseline
    server = start_supervisor(
        "--max-memory",
        "60MB",
        "--check-interval",
        "0.1",
        "--ready-after",
        "0",
        "--",
        "sh",
        "-c",
        f"{wait_script}; {script}",
    )
    assert "max_memory: " in server.wait_for_log_event("recycle", 2).line


def test_limits_for_a_nested_servers_workers_do_not_recycle_the_server(start_supervisor):
    server_command = [PYTHON, "-m", "uvicorn", "app:asgi", "--port", "{port}", "--workers", "2"]
    server = start_supervisor(
        "--max-memory",
        "70MB",
        "--check-interval",
        "0.5",
        "--ready-after",
        "5",
        "--",
        *server_command,
        env={"APP_OPTIONS": ""},
    )
    server.wait_for_log_text("on the supervisor")
    server.assert_no_recycle(6)
    assert not server.read_log_events("recycle")


@pytest.mark.smoke
def test_segfault_is_respawned_on_the_same_socket(serve):
    server = serve("supervised", "", workers=1)
    os.kill(old_pid := int(server.get("/")), signal.SIGSEGV)
    wait_for_exit(old_pid)
    assert int(server.get("/")) != old_pid
    assert "SIGSEGV" in server.wait_for_log_event("worker_crashed").line


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--", "true"], 0, "has finished"),
        (["--max-restarts", "2", "--", "sh", "-c", "exit 7"], 7, "giving up after 2 restart(s)"),
        (["--", "no-such-program"], 127, "no-such-program: command not found"),
        ([], 2, "run needs a command"),
        (["--max-memory", "512", "--", "true"], 2, "--max-memory='512' is not valid"),
        (["--workers", "0", "--", "true"], 2, "--workers='0' is not valid"),
        (["--", "echo", "{fd}"], 2, "needs --bind"),
        (["--bind", "nonsense", "--", "true"], 2, "use HOST:PORT"),
        (["--bind", "unix:/no/such/directory", "--", "true"], 1, "cannot listen on"),
        (["--name", "a/b", "--", "true"], 2, "name='a/b' is not valid"),
    ],
)
def test_exit_status_and_message(start_supervisor, arguments, status, message):
    server = start_supervisor(*arguments)
    assert (server.process.wait(30), message in server.log) == (status, True)


# A trap interrupts `wait`, but runs only after a foreground command.
LOG_SIGTERM_SCRIPT = "trap 'echo got TERM' TERM; echo up; while :; do sleep 1000 & wait; done"


def test_stop_is_forwarded_once_and_enforced_at_the_deadline(start_supervisor):
    server = start_supervisor("--drain-timeout", "1", "--", "sh", "-c", LOG_SIGTERM_SCRIPT)
    server.wait_for_log_text("up\n")
    server.process.terminate()
    server.wait_for_log_text("got TERM")
    server.process.terminate()
    assert server.process.wait(20) == 137
    assert server.log.count("got TERM") == 1


def test_recycle_never_kills_a_command_that_is_still_finishing(start_supervisor):
    limits = ["--max-age", "0.3", "--check-interval", "0.1", "--drain-timeout", "0.1"]
    server = start_supervisor(*limits, "--", "sh", "-c", LOG_SIGTERM_SCRIPT)
    server.wait_for_log_text("got TERM")
    server.wait_for_log_event("exit_slow")
    assert (server.log.count("up\n"), server.log.count("got TERM"), len(server.get_worker_pids())) == (1, 1, 1)


def test_recycle_does_not_kill_a_shells_orphaned_job(start_supervisor):
    job = "trap 'sleep 1.5; echo job done; exit' TERM; while :; do sleep 0.05; done"
    limits = ["--max-age", "0.3", "--check-interval", "0.1", "--drain-timeout", "0.1"]
    start_supervisor(*limits, "--", "sh", "-c", f'sh -c "{job}"; true').wait_for_log_text("job done")


def test_no_process_outlives_a_killed_supervisor(start_supervisor):
    server = start_supervisor("--workers", "2", "--ready-after", "0", "--", "sh", "-c", "sleep 1000 & sleep 1000; true")
    server.wait_until_ready(2)  # a child runs briefly before its parent-death pipe is set up
    wait_until(lambda: len(server.get_process_tree()) == 7, "both shells have their children")
    server.process.kill()
    wait_until(lambda: not server.get_process_tree(), "all processes have exited")


def test_supervisor_as_pid_1_reaps_orphans_and_exits_on_sigterm(manage_server, directory, find_program):
    unshare = [find_program("unshare", "util-linux"), "--map-root-user", "--pid", "--fork", "--mount-proc"]
    script = "(sleep 0.1 &); sleep 0.5; echo up; exec sleep 1000"
    server = manage_server(Server(directory, [*unshare, *CLI, "run", "--", "sh", "-c", script]))
    server.wait_for_log_text("up\n")
    (supervisor,) = psutil.Process(server.pid).children()
    wait_until(lambda: len(supervisor.children()) == 1, "the orphan is reaped")
    supervisor.terminate()
    assert server.process.wait(20) == 0


def test_systemd_is_notified_of_start_and_stop(start_supervisor, directory):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(path := str(directory / "notify"))
        systemd.settimeout(20)
        server = start_supervisor("--ready-after", "0.1", "--", "sleep", "1000", env={"NOTIFY_SOCKET": path})
        assert systemd.recv(100) == b"READY=1"
        server.process.terminate()
        assert systemd.recv(100) == b"STOPPING=1"


def test_one_of_twenty_simultaneous_singletons_runs_and_leaves_no_stale_lock(start_supervisor):
    servers = [start_supervisor("--singleton", "--name", "only", "--", "sleep", "1000") for _ in range(20)]
    wait_until(lambda: sum(server.process.poll() == 1 for server in servers) == 19, "19 supervisors have exited", 90)
    (winner,) = [server for server in servers if server.process.poll() is None]
    assert all("only is already running" in server.log for server in servers if server is not winner)
    winner.wait_until_ready(1).process.kill()
    winner.process.wait()
    start_supervisor("--singleton", "--name", "only", "--", "sleep", "1000").wait_until_ready(1)


def test_detach_returns_once_started_and_logs_to_a_file(start_supervisor, directory):
    log = directory / "logs" / "daemon.log"
    server = start_supervisor(
        "--detach", "--log-file", log, "--name", "d", "--", "sh", "-c", "echo hello; exec sleep 1000"
    )
    assert server.process.wait(30) == 0
    pid = int(server.log.split("pid ")[1].split(")")[0])
    assert psutil.Process(pid).children()
    wait_until(lambda: "hello" in log.read_text(), "the log file contains the command's output")
    assert os.getsid(pid) == pid
    assert server.run_cli("stop", "--wait", "d").returncode == 0
    assert not is_alive(pid)


def test_detach_reports_a_failed_start(start_supervisor, directory):
    script = "sleep 0.2; echo broken; exit 3"
    server = start_supervisor(
        "--detach", "--ready-after", "20", "--", "sh", "-c", script, env={"XDG_STATE_HOME": directory}
    )
    assert server.process.wait(30) == 3
    assert "broken" in server.log
    assert (directory / "worker-killer" / "sh.log").exists()
    assert not server.get_process_tree()


def test_listener_without_bind_suggests_the_bind_flag():
    code = "from worker_killer.supervisor import listener; listener()"
    assert "run --bind" in subprocess.run([PYTHON, "-c", code], capture_output=True, text=True).stderr
