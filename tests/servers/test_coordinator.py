"""The coordinator in a master: large pools, unusual launchers, and machines that lack something."""

import os
import shutil
import signal
import sys

import pytest

from ..support import server as servers
from ..support.client import Load
from ..support.container import Container
from ..support.server import Server, build_command, wait_for_exit, wait_until


def assert_starts_precede_drains(server, size):
    starts, drains = server.read_events("start")[size:], server.read_events("drain")
    assert drains
    assert all(start["at"] < drain["at"] for start, drain in zip(starts[: len(drains)], drains, strict=True))


def test_large_pool_whose_workers_are_all_over_their_limit_is_replaced(manage_server, directory):
    server = manage_server(servers.start(directory, "sync", "max_age='1h'", workers=64, extra=["--preload"]))
    wait_until(lambda: len(server.get_started_pids()) == 64, "the workers have started", 120)
    first = server.get_worker_pids()
    with Load(server.address, rate=64) as load:
        for pid in first:
            server.request_recycle(pid)
        wait_until(lambda: len(first - server.get_worker_pids()) >= 32, "half of the workers are replaced", 120)
    assert not load.lost
    assert_starts_precede_drains(server, 64)


@pytest.mark.compat
@pytest.mark.smoke
def test_paste_app_is_recycled(manage_server, directory):
    (directory / "pasted.py").write_text("import app\ndef create_app(global_config): return app.wsgi")
    (directory / "app.ini").write_text("[app:main]\nuse = call:pasted:create_app")
    arguments = [argument for argument in build_command("gthread") if argument != "app:wsgi"]
    server = manage_server(
        Server(directory, [*arguments, "--paste", "app.ini"], {"APP_OPTIONS": "max_requests=30"})
    ).wait_until_ready(2)
    with Load(server.address, rate=100) as load:
        wait_until(lambda: len(load.pids - server.get_worker_pids()) >= 3, "three workers are replaced")
    assert not load.lost
    assert_starts_precede_drains(server, 2)


def test_recycle_leaves_no_temporary_directory_of_the_apps(serve, directory):
    (directory / "scratch").mkdir()
    server = serve(
        "sync", env={"APP_SETUP": "import tempfile; retained.append(tempfile.TemporaryDirectory(dir='scratch'))"}
    )
    for _ in range(2):
        server.request_recycle(old := min(server.get_worker_pids()))
        wait_for_exit(old)
        server.wait_until_stable(2)
    assert len(os.listdir(directory / "scratch")) == 2


def test_large_app_starts_first_where_exactly_one_more_worker_fits(serve, directory):
    with Container(directory, 1100) as container:
        env = {"APP_CGROUPS": "1", "APP_SETUP": "retained.append(b'x' * 280 * MIB); time.sleep(1)"}
        server = container.track(serve("gthread", "max_age='1h'", env=env))
        server.request_recycle(old := min(server.get_worker_pids()))
        wait_for_exit(old)
    assert_starts_precede_drains(server, 2)
    assert container.peak < 1


def test_sighup_to_uvicorn_during_a_slow_start_keeps_every_worker_accepting(serve, directory):
    server = serve("uvicorn", "max_age='1h'")
    first = server.get_worker_pids()
    (directory / "slow-import").touch()
    server.request_recycle(old := min(first))
    wait_until(lambda: len(server.read_events("import")) == 3, "the replacement starts")
    server.process.send_signal(signal.SIGHUP)
    server.wait_for_log_text("aborting the restart")  # uvicorn's own timeout for the worker that SIGHUP started
    assert {record["pid"] for record in server.read_records() if record["state"] in ("running", "waiting")} == first
    (directory / "slow-import").unlink()
    wait_for_exit(old)
    server.wait_until_stable(2)
    assert_starts_precede_drains(server, 2)


@pytest.mark.compat
def test_worker_without_descriptors_is_replaced_at_another_limit(serve):
    server = serve("UvicornWorker", "max_age=4, on_event=None", workers=1, app="resource_leaks:asgi")
    wait_for_exit(pid := int(server.get("/leak_descriptors")))
    assert int(server.get("/")) != pid


# Holds up the lifecycle's thread inside an import, as a busy machine can, and needs the same lock at shutdown.
IMPORT_AT_SHUTDOWN = """
import _imp
from worker_killer._worker import monitor
def hold_import_lock(self, check_limits=monitor.Monitor.check_limits):
    _imp.acquire_lock()
    record_event("import lock held")
    time.sleep(0.5)
    _imp.release_lock()
    return check_limits(self)
monitor.Monitor.check_limits = hold_import_lock
class Finalizer:
    def __del__(self, acquire_lock=_imp.acquire_lock): acquire_lock()
sys.finalizer = Finalizer()
"""


@pytest.mark.compat
@pytest.mark.smoke
def test_workers_exit_although_a_thread_was_importing(serve):
    server = serve("sync", "max_memory='1GiB'", extra=["--max-requests", "1"], env={"APP_SETUP": IMPORT_AT_SHUTDOWN})
    wait_until(
        lambda: len({entry["pid"] for entry in server.read_events("import lock held")}) == 2, "both threads import"
    )
    for _ in range(6):
        wait_for_exit(int(server.get("/")), 20)


def test_twenty_requests_under_the_servers_limit_of_one_end_twenty_workers(serve):
    server = serve("sync", "max_memory='1GiB'", extra=["--max-requests", "1"])
    pids = {int(server.get("/")) for _ in range(20)}
    assert len(pids) == 20
    wait_until(lambda: not pids & server.get_worker_pids(), "all of them have exited", 20)


@pytest.mark.parametrize("workers", [1, 2])
def test_server_without_any_writable_directory_is_recycled(manage_server, directory, find_program, workers):
    if os.geteuid():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("a mount namespace needs root")
    script = (
        'for d in /dev/shm /tmp /var/tmp /usr/tmp "$PWD"; do [ ! -d $d ] || mount -o bind,ro $d $d; done; cd "$PWD"'
    )
    script += '; exec "$@"'
    arguments = [find_program("unshare", "util-linux"), "--mount", shutil.which("sh"), "-c", script, "sh"]
    env = {"WORKER_KILLER_STATE_DIR": "", "WORKER_KILLER_MAX_REQUESTS": 30, "TMPDIR": ""}
    uvicorn = build_command("uvicorn", workers, "plain_app:asgi", python=sys.executable)
    server = manage_server(
        Server(directory, [*arguments, *uvicorn], env, cwd=servers.ROOT / "examples")
    ).wait_until_ready(workers)
    with Load(server.address, rate=50) as load:
        wait_until(lambda: len(load.pids) >= workers + 2, "two workers are replaced", 90)
    assert not load.lost
    assert server.read_log_events("state_directory_unusable")


@pytest.mark.smoke
@pytest.mark.parametrize("server_name", ["gthread", "uvicorn"])
def test_workers_elect_a_coordinator_if_the_master_has_none(serve, server_name):
    server = serve(server_name, "max_requests=50", entry="elected")
    with Load(server.address, rate=100) as load:
        wait_until(lambda: len(load.pids - server.get_worker_pids()) >= 3, "three workers are replaced", 60)
    assert not load.lost
    assert len(server.read_log_events("no_coordinator_in_master")) == 1
    server.wait_until_stable(2)
    assert server.read_pool_state()["totals"]["recycles max_requests"] == len(server.read_events("exit"))
