"""A pool's files, in a private directory for each master. Files are replaced whole, so that no one needs a lock."""

import json
import os
import stat
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .._core.log import is_first_occurrence
from .._system import processes
from .encoding import decode, encode
from .pool_state import PoolState
from .worker_record import WorkerRecord

DIRECTORY_PREFIX = "pool.v2"  # the format's version: no release reads another's directory


def get_state_root() -> str:
    """Return this user's directory of pools. /dev/shm stays writable on a read-only root file system."""
    base = os.environ.get("WORKER_KILLER_STATE_DIR", "").strip()
    if not base and os.access("/dev/shm", os.W_OK):
        base = "/dev/shm"
    elif not base:
        base = os.environ.get("TMPDIR") or "/tmp"
    return os.path.join(os.path.abspath(base), f"worker-killer-{os.geteuid()}")


def _check_private(path: str, status: os.stat_result, owner_uid: int) -> None:
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != owner_uid or status.st_mode & 0o077:
        raise PermissionError(f"{path} is not a directory that only uid {owner_uid} can open")


def make_private_directory(path: str) -> str:
    with suppress(FileExistsError):
        os.makedirs(path, 0o700)
    _check_private(path, os.lstat(path), os.geteuid())
    return path


def find_pools() -> list[PoolStore]:
    """Return this user's live pools in this PID namespace, and remove the directories of masters that have exited."""
    root, stores = get_state_root(), []
    namespace = str(processes.get_pid_namespace())
    with suppress(FileNotFoundError):
        _check_private(root, os.lstat(root), os.geteuid())
        for name in sorted(os.listdir(root)):
            prefix, *parts = name.split("-")
            if prefix == DIRECTORY_PREFIX and len(parts) == 3 and parts[0] == namespace and parts[1].isdigit():
                if str(processes.get_start_ticks(int(parts[1]))) == parts[2]:
                    stores.append(PoolStore(int(parts[1])))
                else:
                    _remove_directory(os.path.join(root, name))
    return stores


def _remove_directory(path: str) -> None:
    with suppress(OSError):  # another process is removing it too
        for name in () if os.path.islink(path) else os.listdir(path):
            os.unlink(os.path.join(path, name))
        os.rmdir(path)


class PoolStore:
    """The directory of one master's pool. A write creates it again if it has been deleted."""

    def __init__(self, master_pid: int, root: str | None = None, owner_uid: int | None = None) -> None:
        """`root` and `owner_uid` are the workers', for a master that runs as another user."""
        self.master_pid = master_pid
        self.root = root or get_state_root()
        self._owner_uid = os.geteuid() if owner_uid is None else owner_uid
        identity = f"{processes.get_pid_namespace()}-{master_pid}-{processes.get_start_ticks(master_pid)}"
        self.directory = os.path.join(self.root, f"{DIRECTORY_PREFIX}-{identity}")

    @contextmanager
    def _open_directory(self, *, create: bool = False) -> Iterator[int]:
        """Yield a descriptor of the pool directory, so that a master running as root follows no planted symlink."""
        if create and self._owner_uid == os.geteuid() and not os.path.lexists(self.directory):
            make_private_directory(self.root)
            make_private_directory(self.directory)
        _check_private(self.root, os.lstat(self.root), self._owner_uid)
        descriptor = os.open(self.directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            _check_private(self.directory, os.fstat(descriptor), self._owner_uid)
            yield descriptor
        finally:
            os.close(descriptor)

    def _write_file(self, directory: int, name: str, content: bytes, flags: int) -> int:
        """Write `content` to the file `name`, opened with `flags`, and return the file's size."""
        descriptor = os.open(name, flags | os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600, dir_fd=directory)
        with open(descriptor, "wb", buffering=0) as file:
            if self._owner_uid != os.geteuid():
                os.fchown(descriptor, self._owner_uid, -1)
            file.write(content)
            return file.tell()

    def list_names(self) -> list[str]:
        with suppress(FileNotFoundError), self._open_directory() as directory:
            return os.listdir(directory)
        return []

    def read_files(self, *names: str) -> list[bytes]:
        """Return the content of each file, which is empty for one that does not exist."""
        contents = [b""] * len(names)
        with suppress(FileNotFoundError), self._open_directory() as directory:
            for index, name in enumerate(names):
                with suppress(FileNotFoundError):
                    descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory)
                    try:
                        contents[index] = os.read(descriptor, os.fstat(descriptor).st_size)
                    finally:
                        os.close(descriptor)
        return contents

    def write(self, name: str, value: object) -> None:
        temporary_name = f"{os.getpid()}.{threading.get_ident()}.tmp"
        with self._open_directory(create=True) as directory:
            try:
                self._write_file(directory, temporary_name, encode(value), os.O_EXCL)
                os.replace(temporary_name, name, src_dir_fd=directory, dst_dir_fd=directory)
            except OSError:
                with suppress(OSError):
                    os.unlink(temporary_name, dir_fd=directory)
                raise

    def remove(self, *names: str) -> None:
        with suppress(FileNotFoundError), self._open_directory() as directory:
            for name in names:
                with suppress(FileNotFoundError):
                    os.unlink(name, dir_fd=directory)

    def exists(self, name: str) -> bool:
        return os.path.lexists(f"{self.directory}/{name}")

    def append_line(self, name: str, rotated_name: str, line: str, max_size: int) -> None:
        """Append `line` to the file `name`, and rename that to `rotated_name` once it exceeds `max_size` bytes."""
        with self._open_directory(create=True) as directory:
            if self._write_file(directory, name, f"{line}\n".encode(), os.O_APPEND) > max_size:
                with suppress(FileNotFoundError):  # another worker has just done so
                    os.replace(name, rotated_name, src_dir_fd=directory, dst_dir_fd=directory)

    def is_first_occurrence(self, key: str) -> bool:
        """Return True on the pool's first call with `key`."""
        if not is_first_occurrence(key):
            return False
        try:
            with self._open_directory(create=True) as directory:
                self._write_file(directory, f"once-{zlib.crc32(key.encode()):x}", b"", os.O_EXCL)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    def remove_directory(self) -> None:
        _remove_directory(self.directory)

    def read(self, name: str) -> Any:
        """Return the JSON value in the file `name`, or None."""
        try:
            return json.loads(self.read_files(name)[0])
        except ValueError:
            return None

    def read_state(self) -> PoolState:
        return decode(PoolState, self.read_files("state")[0]) or PoolState()

    def read_records(self) -> list[WorkerRecord]:
        """Return the records of the live workers."""
        contents = self.read_files(*(name for name in self.list_names() if name.endswith(".worker")))
        records = filter(None, (decode(WorkerRecord, content) for content in contents))
        return [record for record in records if processes.get_start_ticks(record.pid) == record.start_ticks]

    def request_recycle(self, pid: int, reason: str) -> None:
        """Leave the worker `pid` a request to recycle itself. `reason` has the form "cause: detail"."""
        self.write(f"{pid}.recycle", reason)

    def request_stop(self, pid: int) -> None:
        """Mark a worker, or the master and so the whole pool, as being stopped permanently."""
        self.write(f"{pid}.stop", True)

    def is_stop_requested(self, pid: int) -> bool:
        return self.exists(f"{pid}.stop")


class MemoryStore(PoolStore):
    """The store of a worker that has no master or no usable directory, and so is a pool by itself."""

    def __init__(self, master_pid: int) -> None:
        self.master_pid = master_pid
        self.root = ""
        self._files: dict[str, bytes] = {}

    def list_names(self) -> list[str]:
        return list(self._files)

    def read_files(self, *names: str) -> list[bytes]:
        return [self._files.get(name, b"") for name in names]

    def write(self, name: str, value: object) -> None:
        self._files[name] = encode(value)

    def remove(self, *names: str) -> None:
        for name in names:
            self._files.pop(name, None)

    def exists(self, name: str) -> bool:
        return name in self._files

    def is_first_occurrence(self, key: str) -> bool:
        return is_first_occurrence(key)
