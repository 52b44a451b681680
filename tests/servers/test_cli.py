"""The `worker-killer` commands `list`, `recycle`, `stop` and `history`."""

import json
import os
import signal
import socket
import subprocess
import sys
from importlib.metadata import version

import pytest

from worker_killer._killers.base import ONE_REQUEST_PER_PROCESS

from ..support.client import Load
from ..support.server import APPS, CLI, Server, is_alive, wait_for_exit, wait_until


def list_workers(server):
    return json.loads(server.run_cli("list", "--json").stdout)


@pytest.mark.parametrize(
    ("server_name", "name"), [("gthread", "app:wsgi"), ("uvicorn", "app:asgi"), ("supervised", "uvicorn")]
)
@pytest.mark.smoke(only=lambda server_name, name: server_name == "gthread")
def test_list_recycle_and_stop_a_pool_by_name(serve, server_name, name):
    server = serve(server_name, "max_memory='1GiB', jitter=0")
    wait_until(lambda: len(server.read_events("start")) == 2, "the library has started")
    initial_pids = server.get_worker_pids()
    with Load(server.address, rate=50) as load:
        wait_until(lambda: sum(worker["requests"] for worker in list_workers(server)), "requests are listed")
        assert {
            (worker["pid"], worker["name"], worker["state"], worker["max_memory"]) for worker in list_workers(server)
        } == {(pid, name, "running", 1024**3) for pid in initial_pids}
        header, *rows = server.run_cli("list").stdout.splitlines()
        assert header.split() == [
            "PID",
            "NAME",
            "STATE",
            "AGE",
            "REQUESTS",
            "MEMORY",
            "GROWTH",
            "LEFT",
            "TREND",
            "COMMAND",
        ]
        assert all("MiB/1.00GiB" in row and "▁" in row and "app:" in row for row in rows)
        assert server.run_cli("recycle", "--wait", name).returncode == 0
        assert not any(map(is_alive, initial_pids))
        server.wait_until_stable(2)
    assert not load.lost
    assert server.run_cli("stop", "--wait", name).returncode == 0
    assert server.process.wait(10) == 0
    assert list_workers(server) == []


def test_stop_is_listed_immediately_and_wakes_a_sleeping_loop(manage_server, directory):
    (directory / "job").touch()
    env = {
        "DAEMON_OPTIONS": "check_interval='1h'",
        "DAEMON_WORK": "stopping.wait(3600); record_event('woke'); wait_while('job')",
    }
    server = manage_server(Server(directory, [sys.executable, APPS / "daemon.py"], env)).wait_until_ready(1)
    (worker,) = list_workers(server)
    assert server.run_cli("stop", worker["pid"]).returncode == 0
    assert [(record["name"], record["state"]) for record in list_workers(server)] == [("daemon", "draining")]
    wait_until(lambda: server.read_events("woke"), "the loop wakes")
    (directory / "job").unlink()
    assert server.process.wait(20) == 0


def test_stopping_one_supervised_worker_does_not_stop_the_others(manage_server, directory):
    server = manage_server(Server(directory, [*CLI, "run", "--workers", "2", "--", "sleep", "1000"])).wait_until_ready(
        2
    )
    first_pid, second_pid = server.get_worker_pids()
    assert server.run_cli("stop", "--wait", first_pid).returncode == 0
    assert server.run_cli("recycle", second_pid).returncode == 0
    wait_for_exit(second_pid)
    server.wait_until_stable(1, stable_duration=1)


@pytest.mark.parametrize("action", ["stop", "recycle"])
def test_unknown_stale_or_reused_pid_gets_an_error_and_no_signal(serve, manage_server, directory, action):
    server = serve("sync", "", workers=1)
    unrelated_process = manage_server(Server(directory, ["sleep", "1000"]))
    (record,) = server.read_records()
    os.kill(record["pid"], signal.SIGKILL)
    wait_for_exit(record["pid"])
    (pool_directory,) = directory.glob("state/*/pool.*")
    (pool_directory / f"{unrelated_process.pid}.worker").write_text(
        json.dumps({**record, "pid": unrelated_process.pid})
    )
    for target in (unrelated_process.pid, record["pid"], "nameless"):
        result = server.run_cli(action, target)
        assert (result.returncode, f"{target} " in result.stderr, "Traceback" in result.stderr) == (1, True, False)
    assert unrelated_process.process.poll() is None


def test_duplicate_pool_name_is_reported_as_ambiguous(serve):
    first, second = serve("sync", "", workers=1), serve("sync", "", workers=1)
    result = first.run_cli("stop", "app:wsgi")
    assert (result.returncode, str(first.pid) in result.stderr, str(second.pid) in result.stderr) == (1, True, True)


@pytest.mark.parametrize(
    ("options", "extra", "reason"),
    [("dry_run=True", [], "this is a dry run"), ("", ["--max-requests", 1], ONE_REQUEST_PER_PROCESS)],
    ids=["dry run", "server"],
)
def test_commands_report_why_a_worker_is_not_recycled(serve, options, extra, reason):
    server = serve("sync", options, workers=1, extra=extra)
    (pid,) = server.get_worker_pids()
    result = server.run_cli("recycle", "app:wsgi")
    assert (result.returncode, result.stderr) == (1, f"worker-killer: pid {pid} cannot be recycled: {reason}\n")
    for command in ("list", "history"):
        assert server.run_cli(command).stdout.endswith(f"\npid {pid} will not be recycled: {reason}\n")


def test_recycle_in_progress_is_listed_with_its_blocked_reason(serve):
    server = serve("gthread", "drain_timeout=0.2", workers=1)
    (pid,) = server.get_worker_pids()
    with socket.create_connection(server.address) as slow_connection:
        slow_connection.sendall(b"GET /sleep/100 HTTP/1.1\r\nHost: localhost\r\n\r\n")
        wait_until(lambda: list_workers(server)[0]["requests"], "the request runs")
        server.request_recycle(pid)
        wait_until(
            lambda: f"pid {pid} waits: requests are still running" in server.run_cli("list").stdout,
            "the blocked recycle is listed",
        )
        assert f"pid {pid} is being recycled" in server.run_cli("history").stdout


def test_recycle_in_history_is_not_also_listed_as_in_progress(serve, directory):
    server = serve("sync", "on_event=lambda event: event.kind == 'exit' and wait_while('block-exit')", workers=1)
    (directory / "block-exit").touch()
    server.request_recycle(pid := int(server.get("/")))
    wait_until(lambda: "the test asked" in server.run_cli("history").stdout, "the recycle is in the history")
    assert is_alive(pid)
    assert server.run_cli("history").stdout.count(str(pid)) == 1
    (directory / "block-exit").unlink()


def test_list_watch_continues_after_the_pool_exits(serve, manage_server, directory):
    server = serve("sync", "", workers=1)
    watcher = manage_server(Server(directory, [*CLI, "list", "app:wsgi", "--watch"]))
    watcher.wait_for_log_text("running")
    server.run_cli("stop", "--wait", "app:wsgi")
    watcher.wait_for_log_text("No workers", 2)


def test_list_filters_by_master_pid(serve):
    first, second = serve("sync", "", workers=1), serve("sync", "", workers=1)
    assert {worker["master"] for worker in list_workers(first)} == {first.pid, second.pid}
    assert [worker["master"] for worker in json.loads(first.run_cli("list", second.pid, "--json").stdout)] == [
        second.pid
    ]


def test_list_watch_refreshes_and_escapes_control_characters(manage_server, directory):
    manage_server(Server(directory, [*CLI, "run", "--", "sh", "-c", "sleep 1000; : \x1b[31m\nred"])).wait_until_ready(1)
    watcher = manage_server(Server(directory, [*CLI, "list", "--watch"]))
    watcher.wait_for_log_text(r"\x1b[31m\nred", 2)
    assert "\x1b" not in watcher.log


def test_list_shows_growth_and_the_time_until_the_limit(serve):
    server = serve("sync", "max_memory='1GiB', jitter=0", workers=1)
    with Load(server.address, rate=20, path="/leak/100"):
        (worker,) = wait_until(
            lambda: [worker for worker in list_workers(server) if (worker["growth_per_hour"] or 0) > 10**9],
            "growth_per_hour exceeds 1 GB",
        )
        assert "iB/h" in server.run_cli("list").stdout
    assert worker["until_limit"] == pytest.approx((2**30 - worker["rss"]) / worker["growth_per_hour"] * 3600, abs=1)


def test_list_shows_the_blocked_reason_of_a_pending_recycle(serve, directory):
    server = serve("sync", "", workers=1, entry="hook")
    (directory / "slow-import").touch()
    server.request_recycle(pid := server.get_started_pids()[0])
    wait_until(
        lambda: f"pid {pid} waits: a worker is starting" in server.run_cli("list").stdout, "the reason is listed"
    )


@pytest.mark.parametrize("server_name", ["gthread", "uvicorn"])
@pytest.mark.smoke
def test_history_includes_recycles_and_crashes_but_not_graceful_stops(serve, server_name):
    server = serve(server_name, "max_age='1h'")
    os.kill(stopped_pid := min(server.get_worker_pids()), signal.SIGTERM)
    wait_for_exit(stopped_pid)
    os.kill(crashed_pid := min(server.wait_until_ready(3).wait_until_stable(2)), signal.SIGKILL)
    server.request_recycle(recycled_pid := min(server.wait_until_ready(4).wait_until_stable(2)))
    wait_for_exit(recycled_pid)
    entries = json.loads(server.run_cli("history", "--json").stdout)
    assert "SIGKILL" in entries[0]["reason"]
    assert [(entry["pid"], entry["cause"]) for entry in entries] == [(crashed_pid, "crash"), (recycled_pid, "command")]
    assert all(entry["rss"] > 10**7 for entry in entries)
    assert entries[1]["duration"] > 0
    assert "command: the test asked" in server.run_cli("history", server.pid).stdout


def test_version_flag_prints_the_package_version():
    assert subprocess.check_output([*CLI, "--version"], text=True).split()[1] == version("worker-killer-middleware")
