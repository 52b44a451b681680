"""A replacement that cannot import the app, under the one-liner alone."""

import os
import shutil
import signal
from itertools import pairwise

import pytest

from ..support.client import Load
from ..support.server import APPS, ROOT, is_alive, wait_for_exit, wait_until

SEGFAULT = "import event_log; (event_log.APP_DIRECTORY / 'segfault').exists() and os.kill(os.getpid(), 11)"


def recycle_while_broken(server, event, fix, count=1):
    first = server.get_worker_pids()
    with Load(server.address, rate=30) as load:
        server.request_recycle(old := min(first))
        server.wait_for_log_event(event, count)
        assert all(map(is_alive, first))
        fix()
        wait_for_exit(old)
        server.wait_until_stable(2)
    assert not load.lost


@pytest.mark.compat
@pytest.mark.parametrize("server_name", ["gthread", "gevent", "UvicornWorker", "uvicorn"])
@pytest.mark.smoke(only=lambda server_name: server_name == "gthread")
def test_import_that_raises_is_retried_until_it_is_fixed(serve, directory, server_name):
    server = serve(server_name, "max_age='1h'")
    (directory / "fail-import").touch()
    recycle_while_broken(server, "replacement_failed", (directory / "fail-import").unlink, count=2)
    assert "the database is down" in server.log
    assert len(server.read_events("replacement_failed")) >= 2


@pytest.mark.parametrize("options", ["", "overlap=False"])
def test_syntax_error_on_disk_leaves_the_old_workers_serving(serve, directory, options):
    shutil.copy(APPS / "app.py", directory / "app.py")
    server = serve("gthread", options, env={"PYTHONPATH": f"{directory}:{APPS}:{ROOT}"})
    (directory / "app.py").write_text("def (")
    event = "source_invalid" if options else "replacement_failed"
    recycle_while_broken(server, event, lambda: shutil.copy(APPS / "app.py", directory / "app.py"))


def test_app_that_was_renamed_leaves_the_old_workers_serving(serve, directory):
    (directory / "served.py").write_text("from app import wsgi")
    server = serve("sync", "", app="served:wsgi")
    (directory / "served.py").write_text("from app import asgi as renamed")
    recycle_while_broken(
        server, "replacement_failed", lambda: (directory / "served.py").write_text("from app import wsgi")
    )


def test_import_that_fails_after_a_stop_first_exit_is_retried_while_another_worker_serves(serve, directory):
    server = serve("gthread", "overlap=False")
    (directory / "fail-import").touch()
    with Load(server.address, rate=30) as load:
        server.request_recycle(old := min(server.get_worker_pids()))
        server.wait_for_log_event("replacement_failed", 3)
        (directory / "fail-import").unlink()
        wait_for_exit(old)
        server.wait_until_stable(2)
    assert not load.lost


@pytest.mark.parametrize("entry", ["middleware", "hook"])
def test_import_that_crashes_is_retried_with_a_back_off(serve, directory, entry):
    server = serve("sync", "max_age='1h'", entry=entry, env={"APP_SETUP": SEGFAULT})
    (directory / "segfault").touch()
    server.request_recycle(old := min(server.get_worker_pids()))
    assert "SIGSEGV" in server.wait_for_log_event("replacement_failed", 3).line
    (directory / "segfault").unlink()
    wait_for_exit(old)
    starts = [entry["at"] for entry in server.read_events("import")[2:6]]
    assert all(
        later - earlier >= min_delay for (earlier, later), min_delay in zip(pairwise(starts), (1, 2, 4), strict=True)
    )
    server.wait_until_stable(2)


@pytest.mark.compat
@pytest.mark.smoke
def test_import_that_fails_once_in_a_real_worker_loses_nothing(serve, directory):
    setup = "import event_log; flag = event_log.APP_DIRECTORY / 'fail-once'; flag.exists() and (flag.unlink(), 1 / 0)"
    server = serve("gthread", "max_requests=50", env={"APP_SETUP": setup})
    (directory / "fail-once").touch()
    with Load(server.address, rate=100) as load:
        wait_until(lambda: len(load.pids - server.get_worker_pids()) >= 3, "three workers are replaced")
    assert not load.lost
    (record,) = server.read_log_events("replacement_failed")
    assert "ZeroDivisionError" in record.line


@pytest.mark.compat
def test_gunicorn_exits_with_its_boot_error_after_three_failures_with_no_worker(serve, directory):
    server = serve("sync", "overlap=False", workers=1)
    (directory / "fail-import").touch()
    server.request_recycle(min(server.get_worker_pids()))
    assert server.process.wait(40) == 3
    assert len(server.read_log_events("replacement_failed")) == 3


def test_uvicorn_exits_after_three_failures_with_no_worker(serve, directory):
    server = serve("uvicorn", "max_age='1h'")
    (directory / "fail-lifespan").touch()
    for pid in server.get_worker_pids():
        os.kill(pid, signal.SIGKILL)
    server.process.wait(40)
    assert len(server.read_log_events("replacement_failed")) >= 3


@pytest.mark.parametrize("server_name", ["gthread", "uvicorn"])
def test_pool_starts_first_again_after_imports_have_failed_for_start_timeout(serve, directory, server_name):
    server = serve(server_name, "start_timeout=4")
    (directory / "fail-import").touch()
    with Load(server.address, rate=20) as load:
        server.request_recycle(old := min(server.get_worker_pids()))
        wait_for_exit(old)  # stop-first, in case it is the cause
        (directory / "fail-import").unlink()
        server.request_recycle(second := min(server.wait_until_stable(2)))
        wait_for_exit(second)
    assert not load.lost
    assert server.read_events("start")[3]["at"] < server.read_events("drain")[1]["at"]
