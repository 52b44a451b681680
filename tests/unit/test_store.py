"""A pool's directory."""

import errno
import os
import shutil
import sys
from pathlib import Path

import pytest

from worker_killer._core import log
from worker_killer._pool.pool_state import PoolState
from worker_killer._pool.store import PoolStore, find_pools
from worker_killer._system import processes

from .fakes import make_record
from .helpers import ROOT


@pytest.fixture
def store(store):
    """Return a store that contains the test process's record."""
    store.write(f"{os.getpid()}.worker", make_record(os.getpid(), start_ticks=processes.get_start_ticks(os.getpid())))
    return store


@pytest.fixture
def outside_file(tmp_path):
    """Return a file in a private directory that is not the store's."""
    (tmp_path / "outside").mkdir(0o700)
    (path := tmp_path / "outside" / "state").write_text('{"size": 9}')
    return path


def replace_with_symlink(path, target):
    shutil.rmtree(path)
    os.symlink(target, path)


def test_directories_and_files_are_private(store):
    paths = (Path(store.root), Path(store.directory), *Path(store.directory).iterdir())
    assert [path.stat().st_mode & 0o777 for path in paths] == [0o700, 0o700, 0o600]


@pytest.mark.parametrize("attribute", ["root", "directory"])
@pytest.mark.parametrize("mode", [0o750, 0o701])
def test_directory_that_other_users_can_open_is_rejected(store, attribute, mode):
    os.chmod(getattr(store, attribute), mode)
    for operation in (store.read_state, store.list_names, lambda: store.write("state", PoolState())):
        with pytest.raises(PermissionError):
            operation()


def test_directory_of_another_owner_is_rejected(store):
    with pytest.raises(PermissionError):
        PoolStore(os.getpid(), store.root, owner_uid=os.geteuid() + 1).list_names()


@pytest.mark.parametrize("attribute", ["root", "directory"])
def test_symlink_in_place_of_a_directory_is_not_followed(store, outside_file, attribute):
    replace_with_symlink(getattr(store, attribute), outside_file.parent)
    for operation in (store.read_state, lambda: store.write("state", PoolState()), lambda: store.remove("state")):
        with pytest.raises((PermissionError, NotADirectoryError)):
            operation()
    assert (list(outside_file.parent.iterdir()), outside_file.read_text()) == ([outside_file], '{"size": 9}')


def test_symlink_in_place_of_a_file_is_not_followed(store, outside_file):
    Path(store.directory, "state").symlink_to(outside_file)
    for operation in (store.read_state, lambda: store.append_line("state", "rotated", "line", 100)):
        with pytest.raises(OSError, check=lambda error: error.errno == errno.ELOOP):
            operation()
    store.write("state", PoolState(size=2))
    assert (store.read_state().size, outside_file.read_text()) == (2, '{"size": 9}')


def test_remove_directory_deletes_the_pool(store):
    store.remove_directory()
    assert os.listdir(store.root) == []


def test_remove_directory_does_not_follow_a_symlink(store, outside_file):
    replace_with_symlink(store.directory, outside_file.parent)
    store.remove_directory()
    assert outside_file.exists()


def test_records_of_exited_and_reused_pids_are_ignored(store, spawn_process):
    exited = spawn_process()
    store.write(f"{exited.pid}.worker", make_record(exited.pid, start_ticks=processes.get_start_ticks(exited.pid)))
    store.write(f"{os.getppid()}.worker", make_record(os.getppid(), start_ticks=-1))
    assert {record.pid for record in store.read_records()} == {os.getpid(), exited.pid}
    exited.kill()
    exited.wait()
    assert [record.pid for record in store.read_records()] == [os.getpid()]


def test_directory_of_a_reused_master_pid_is_removed_but_not_another_namespaces(store):
    (stale := Path(store.root, f"pool.v2-{processes.get_pid_namespace()}-{os.getpid()}-1")).mkdir(0o700)
    (stale / "state").touch()
    (foreign := Path(store.root, f"pool.v2-1-{os.getpid()}-1")).mkdir(0o700)
    assert [found.directory for found in find_pools()] == [store.directory]
    assert (stale.exists(), foreign.exists()) == (False, True)


@pytest.mark.parametrize("prefix", ["pool", "pool.v1", "pool.v3"])
def test_directories_of_another_format_version_are_neither_read_nor_removed(store, prefix):
    live = Path(store.directory).rename(store.directory.replace("/pool.v2-", f"/{prefix}-"))
    (stale := Path(store.root, f"{prefix}-{processes.get_pid_namespace()}-{os.getpid()}-1")).mkdir(0o700)
    assert (find_pools(), store.read_records()) == ([], [])
    assert (live.exists(), stale.exists()) == (True, True)


def test_deleted_directory_is_empty_until_a_write_creates_it(store):
    shutil.rmtree(store.root)
    assert (store.read_state(), store.read_records(), store.read("history")) == (PoolState(), [], None)
    store.write("state", PoolState(size=2))
    assert PoolStore(os.getpid()).read_state().size == 2


@pytest.mark.parametrize("stored", [{"size": None}, {"updated_at": float("inf")}, {"totals": {"a": "b"}}, [], None])
def test_state_with_a_value_of_the_wrong_type_counts_as_missing(store, stored):
    store.write("state", stored)
    assert store.read_state() == PoolState()


def test_failed_write_preserves_the_old_content_and_leaves_no_temporary_file(store, monkeypatch):
    def fail_to_replace(*args, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    store.write("value", 1)
    names = sorted(store.list_names())
    monkeypatch.setattr(os, "replace", fail_to_replace)
    with pytest.raises(OSError, match="No space"):
        store.write("value", 2)
    assert (store.read("value"), sorted(store.list_names())) == (1, names)


def test_reader_never_sees_a_partial_write(store, spawn_process):
    code = "from worker_killer._pool.store import PoolStore\n"
    code += f"for index in range(300): PoolStore({os.getpid()}).write('value', [index] * 2000)"
    store.write("value", [0] * 2000)
    writers = [spawn_process([sys.executable, "-c", code], cwd=ROOT) for _ in range(2)]
    while any(writer.poll() is None for writer in writers):
        value = store.read("value")
        assert value == [value[0]] * 2000
    assert [writer.returncode for writer in writers] == [0, 0]


def test_first_occurrence_is_shared_by_the_pools_processes(store, monkeypatch):
    assert store.is_first_occurrence("key")
    monkeypatch.setattr(log, "_logged_keys", set())  # as in another process
    assert (store.is_first_occurrence("key"), store.is_first_occurrence("other key")) == (False, True)


def test_process_without_file_descriptors_treats_no_process_as_exited(store, monkeypatch):
    def fail_to_read(path):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(processes, "read_file", fail_to_read)
    for operation in (find_pools, store.read_records):
        with pytest.raises(OSError, match="Too many"):
            operation()
    assert os.listdir(store.directory) == [f"{os.getpid()}.worker"]
