"""Supervisor start-up: name validation, the singleton lock, socket binding and daemonization."""

import os
import re
import socket
import stat
import struct
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from .._pool.store import get_state_root, make_private_directory
from .._system import processes


class CommandError(Exception):
    """A failure that the command line reports as a message, without a traceback."""


def resolve_name(name: str | None, command: list[str]) -> str:
    """Return the validated `name`, or if it is None one derived from `command`: "jobs" for `python jobs.py`."""
    if name is None:
        stems = [Path(stem).stem for stem in command if not stem.startswith("-")] or ["python"]
        stem = stems[1] if stems[0].startswith("python") and stems[1:] and "-c" not in command else stems[0]
        return re.sub(r"[^\w.@-]", "_", stem)[:64] or "python"
    if not re.fullmatch(r"\w[\w.@-]{0,63}", name := name.strip()) or name.isdigit():
        raise ValueError(f'name={name!r} is not valid: use letters, digits and "._@-", such as "mail-worker"')
    return name


def lock_singleton(name: str) -> None:
    """Lock `name` until this process exits. Raise CommandError if another instance holds the lock."""
    import fcntl

    try:
        path = f"{make_private_directory(get_state_root())}/singleton-{name}"
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise CommandError(f"cannot lock the name {name}: {error}") from None
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if processes.LINUX:
            _bind_singleton_address(name)
    except OSError:
        raise CommandError(f"{name} is already running; see `worker-killer list`") from None


def _bind_singleton_address(name: str) -> None:
    """Bind an abstract socket for `name`: unlike the lock file, logind cannot delete it at logout."""
    scope = zlib.crc32(os.fsencode(f"{processes.get_pid_namespace()} {get_state_root()}"))
    address = f"\0worker-killer-singleton-{scope:x}-{name}"
    with socket.socket(socket.AF_UNIX) as lock_socket:
        try:
            lock_socket.bind(address)
        except OSError:
            if _is_bound_by_this_user(address):
                raise
            return
        lock_socket.listen()
        retained = [lock_socket.detach()]

    def close_in_child() -> None:
        while retained:
            os.close(retained.pop())

    os.register_at_fork(after_in_child=close_in_child)


def _is_bound_by_this_user(address: str) -> bool:
    """Return True if this user holds `address`. Any user can bind it, and must not be able to block start-up."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(address)
        except OSError as error:
            return isinstance(error, BlockingIOError)  # earlier attempts have filled its queue
        _, uid, _ = struct.unpack("3i", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        return bool(uid == os.geteuid())


def bind(address: str) -> int:
    """Listen on "HOST:PORT", ":PORT", "PORT", "[::1]:PORT", "unix:PATH" or an inherited "fd://N"."""
    try:
        return _open_listener(address.strip()).detach()
    except OSError as error:
        raise CommandError(f"cannot listen on {address}: {error.strerror or error}") from None


def _open_listener(address: str) -> socket.socket:
    if match := re.fullmatch(r"fd://(\d+)", address, re.IGNORECASE):
        return socket.socket(fileno=int(match[1]))
    if address.lower().startswith("unix:"):
        return _open_unix_listener(address[5:])
    match = re.fullmatch(r"(?:\[(.+)\]:|([^:/]*):)?(\d{1,5})", address)
    if not match or int(match[3]) > 65535:
        raise ValueError(f"--bind {address!r} is not valid: use HOST:PORT, such as 127.0.0.1:8000, or unix:PATH")
    host = match[1] or ("127.0.0.1" if match[2] is None else match[2])
    family = socket.AF_INET6 if match[1] else socket.AF_INET
    return socket.create_server((host, int(match[3])), family=family, backlog=2048)


def _open_unix_listener(path: str) -> socket.socket:
    """Listen on `path` with mode 0666, as uvicorn and gunicorn do: the directory's permissions control access."""
    with suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
        if stat.S_ISSOCK(os.lstat(path).st_mode) and probe.connect_ex(path):  # left by a dead server
            os.unlink(path)
    listener = socket.create_server(path, family=socket.AF_UNIX, backlog=2048)
    os.chmod(path, 0o666)
    return listener


def get_default_log_path(name: str) -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "worker-killer", f"{name}.log")


def detach(name: str, log: Path) -> Callable[[], None]:
    """Daemonize, and return a callback that reports success. The parent exits on that call, or on failure."""
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        output = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    except OSError as error:
        raise CommandError(f"cannot open the log file {log}: {error}") from None
    offset, (status_reader, status_writer) = os.fstat(output).st_size, os.pipe()
    if pid := os.fork():
        os.close(status_writer)
        _await_start(name, pid, status_reader, log, offset)
    os.setsid()
    for source, target in ((devnull := os.open(os.devnull, os.O_RDONLY), 0), (output, 1), (output, 2)):
        os.dup2(source, target)
    for descriptor in (devnull, output, status_reader):
        os.close(descriptor)

    def report_started() -> None:
        with suppress(BrokenPipeError):  # the parent is no longer waiting
            os.write(status_writer, b"+")

    return report_started


def _await_start(name: str, pid: int, status_reader: int, log: Path, offset: int) -> NoReturn:
    if os.read(status_reader, 1):
        print(f"{name} is running (supervisor pid {pid}), logging to {log}")
        sys.exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with log.open("rb") as file:
        file.seek(max(offset, log.stat().st_size - 4000))
        sys.stderr.write(file.read().decode(errors="replace"))
    print(f"{name} {'failed to start' if code else 'has already finished'}; its log is {log}", file=sys.stderr)
    sys.exit(code if code >= 0 else 128 - code)
