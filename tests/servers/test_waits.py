"""Every wait times out when the other process hangs, is stopped or has run out of file descriptors."""

import os
import signal
import time

import pytest

from ..support.client import Load
from ..support.server import wait_for_exit, wait_until


@pytest.mark.parametrize(
    ("server_name", "entry", "flag"),
    [
        ("gthread", "middleware", "hang-import"),
        ("gthread", "hook", "hang-import"),
        ("uvicorn", "middleware", "hang-up"),
    ],
    ids=["import", "import under the hook", "lifespan"],
)
def test_hung_replacement_is_killed_and_retried(serve, directory, server_name, entry, flag):
    options = "max_age='1h', start_timeout=5" + (", warmup=lambda: hang_if('hang-up')" if flag == "hang-up" else "")
    server = serve(
        server_name,
        options,
        entry=entry,
        app="resource_leaks:asgi" if server_name == "uvicorn" else "resource_leaks:wsgi",
    )
    (directory / flag).touch()
    with Load(server.address, rate=20) as load:
        server.request_recycle(old_pid := min(server.get_worker_pids()))
        (hang_event,) = wait_until(lambda: server.read_events(flag), "the replacement hangs")
        wait_for_exit(hang_event["pid"])
        wait_for_exit(old_pid)
        server.wait_until_stable(2)
    assert not load.lost
    (record,) = server.read_log_events("replacement_failed")
    assert (record.pid, "start_timeout=" in record.line) == (hang_event["pid"], True)
    assert server.read_events("drain")[0]["at"] > server.read_events("start")[2]["at"]


@pytest.mark.parametrize("server_name", ["gevent", "uvicorn"])
def test_worker_that_has_run_out_of_descriptors_is_replaced(serve, server_name):
    server = serve(
        server_name,
        "max_memory='1GiB', on_event=None",
        app="resource_leaks:asgi" if server_name == "uvicorn" else "resource_leaks:wsgi",
    )
    wait_for_exit(pid := int(server.get("/leak_descriptors")))
    server.wait_until_stable(2)
    assert [(record.pid, "descriptors: " in record.line) for record in server.read_log_events("recycle")] == [
        (pid, True)
    ]
    assert not server.read_log_events("state_directory_unusable")
    assert "Traceback" not in server.log


@pytest.mark.parametrize("fault", ["frozen", "on_event blocks"])
def test_coordinator_fails_over_when_its_worker_is_unresponsive(serve, fault):
    blocking_option = (
        "on_event=lambda event: on_event(event) or event.reason.startswith('command') and time.sleep(3600)"
    )
    server = serve("sync", f"pool_memory='150MiB', check_interval=0.1, {blocking_option}", entry="elected")
    server.assert_no_recycle(3)
    address = server.read_pool_state()["coordinator_address"]
    elected_pid, other_pid = (
        record["pid"]
        for record in sorted(server.read_records(), key=lambda record: record["wakeup_address"] != address)
    )
    if fault == "frozen":
        os.kill(elected_pid, signal.SIGSTOP)
    else:
        server.request_recycle(elected_pid)
        wait_until(lambda: server.read_events("limit"), "the callback blocks")

    def leak_until_limit():
        """Leak 4 MB; return whether to stop. A slow leak is recycled before one worker alone exceeds the limit."""
        return server.read_events("recycle") or (
            int(server.get("/leak/4000")) == other_pid and exceeds_pool_limit(server, other_pid)
        )

    wait_until(leak_until_limit, "the worker exceeds pool_memory or is recycled")
    (event,) = wait_until(lambda: server.read_events("recycle"), "the leaking worker is recycled", 25)
    assert (event["pid"], event["reason"].split(":")[0]) == (other_pid, "pool_memory")


def exceeds_pool_limit(server, pid):
    return any(record["pid"] == pid and record["rss"] > 150 * 2**20 for record in server.read_records())


HIDE_MEMINFO = """
import psutil
def hidden(*_): raise FileNotFoundError(2, "No such file or directory", "/proc/meminfo")
psutil.virtual_memory = psutil.boot_time = psutil._pslinux.boot_time = hidden
"""


def test_workers_are_recycled_where_proc_shows_only_processes(serve):
    server = serve("sync", "max_requests=3", workers=1, extra=["--preload"], env={"APP_SETUP": HIDE_MEMINFO})
    wait_for_exit(min(int(server.get("/")) for _ in range(3)))
    server.wait_until_stable(1)
    assert "Traceback" not in server.log


@pytest.mark.parametrize("server_name", ["gthread", "uvicorn"])
def test_workers_rejoin_the_pool_after_the_state_directory_was_unusable_during_replacement(
    serve, directory, server_name
):
    server = serve(server_name, "max_age='1h'")
    root = directory / "state" / f"worker-killer-{os.geteuid()}"
    with Load(server.address, rate=20) as load:
        (directory / "slow-import").touch()
        server.request_recycle(old_pid := min(server.get_worker_pids()))
        wait_until(lambda: len(server.read_events("import")) == 3, "the replacement starts")
        root.chmod(0o777)
        broken_at = time.monotonic()
        (directory / "slow-import").unlink()
        wait_for_exit(old_pid)
        wait_until(lambda: time.monotonic() - broken_at > 8, "every worker has left the shared store")
        root.chmod(0o700)
        server.wait_until_stable(2, stable_duration=1)
    assert not load.lost
    assert server.read_log_events("pool_rejoined")
