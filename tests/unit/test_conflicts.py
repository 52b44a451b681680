"""What counts as evidence that two copies of a worker must not overlap."""

import fcntl
import os
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest

from worker_killer._system import sources
from worker_killer._system.descriptors import find_exclusive_locks
from worker_killer._system.sockets import get_own_listening_ports
from worker_killer._system.sources import SourceChecker
from worker_killer._worker.background import BackgroundWork
from worker_killer._worker.conflicts import ConflictDetector

from ..support.server import find_free_port
from .fakes import FakeClock, make_record


@pytest.mark.parametrize("lock", [fcntl.flock, fcntl.lockf])
@pytest.mark.parametrize("kind", [fcntl.LOCK_EX, fcntl.LOCK_SH], ids=["exclusive", "shared"])
def test_only_an_exclusive_lock_is_a_conflict(tmp_path, lock, kind):
    with open(tmp_path / "lock", "w+") as file:
        lock(file, kind)
        assert (file.name in find_exclusive_locks(os.getpid())) == (kind == fcntl.LOCK_EX)


def test_sqlite_write_lock_is_not_a_conflict(tmp_path):
    with closing(sqlite3.connect(tmp_path / "db")) as database:
        database.execute("begin exclusive")
        assert not [path for path in find_exclusive_locks(os.getpid()) if str(tmp_path) in path]


def test_inherited_lock_and_port_are_not_conflicts(tmp_path):
    code = "import os; from worker_killer._system import descriptors as d, sockets as s\n"
    code += "print(d.find_exclusive_locks(os.getpid()), s.get_own_listening_ports(os.getppid()))"
    with open(tmp_path / "lock", "w") as file, socket.create_server(("127.0.0.1", 0)) as listener:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert listener.getsockname()[1] in get_own_listening_ports(os.getpid())
        seen = subprocess.check_output([sys.executable, "-c", code], pass_fds=[file.fileno(), listener.fileno()])
    assert seen == b"set() set()\n"


def test_scanning_sockets_leaves_them_blocking_under_a_default_timeout():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        socket.setdefaulttimeout(1)
        try:
            get_own_listening_ports(os.getpid())
        finally:
            socket.setdefaulttimeout(None)
        assert os.get_blocking(listener.fileno())


def test_imported_file_that_no_longer_compiles_is_found(tmp_path, monkeypatch):
    (path := tmp_path / "views.py").write_text("pass")
    (module := type(sys)("views")).__file__ = str(path)
    monkeypatch.setitem(sys.modules, "views", module)
    assert SourceChecker().find_compile_error(60) is None
    path.write_text("def (")
    assert SourceChecker().find_compile_error(60).startswith(f"{path} does not compile")


def test_compile_error_postpones_a_recycle_only_until_its_timeout(tmp_path, monkeypatch):
    (path := tmp_path / "views.py").write_text("def (")
    (module := type(sys)("views")).__file__ = str(path)
    monkeypatch.setitem(sys.modules, "views", module)
    monkeypatch.setattr(clock := FakeClock(), "time_ns", time.time_ns, raising=False)
    monkeypatch.setattr(sources, "time", clock)
    assert (checker := SourceChecker()).find_compile_error(60)
    clock.now += 61
    assert checker.find_compile_error(60) is None


@pytest.mark.parametrize("name", ["native.so", "unchanged.py"])
def test_only_python_files_changed_since_the_start_are_compiled(tmp_path, monkeypatch, name):
    (path := tmp_path / name).write_text("def (")
    (module := type(sys)("native")).__file__ = str(path)
    monkeypatch.setitem(sys.modules, "native", module)
    if name == "unchanged.py":
        monkeypatch.setattr(sources.processes, "get_age", lambda ticks: -1)
    assert SourceChecker().find_compile_error(60) is None


CHILD_SETUPS = {
    "lock": "import fcntl; fcntl.flock(file := open('{directory}/lock', 'w'), fcntl.LOCK_EX)",
    "port": "import socket; listener = socket.create_server(('127.0.0.1', {port}))",
}


@pytest.mark.parametrize("is_from_import", [False, True])
@pytest.mark.parametrize("kind", CHILD_SETUPS)
def test_child_has_a_conflict_that_rules_out_import_first_if_the_import_started_it(
    tmp_path, spawn_process, kind, is_from_import
):
    detector, record, port = ConflictDetector(BackgroundWork(), os.getpid()), make_record(1), find_free_port()
    detector.record_import()
    code = CHILD_SETUPS[kind].format(directory=tmp_path, port=port) + "; print(flush=True); input()"
    spawn_process([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE).stdout.readline()
    if is_from_import:
        detector.record_import()
    detector.update_record(record, check_periodic_jobs=False)
    assert (f"{tmp_path}/lock" if kind == "lock" else str(port)) in record.conflict
    assert record.can_import_first is not is_from_import


def test_installed_package_is_the_apps_own_if_it_is_the_one_served(monkeypatch):
    monkeypatch.setattr(sources, "_app_packages", set())
    sources.register_app_module("shop.wsgi:application")
    found = [
        name for name in ("shop/jobs.py", "shopify/jobs.py") if sources.is_app_source(f"/lib/site-packages/{name}")
    ]
    assert found == ["shop/jobs.py"]
