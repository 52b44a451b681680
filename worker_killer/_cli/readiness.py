"""Readiness heuristics for commands that do not report readiness."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from .._system import processes
from ..supervisor._child import Child

POLL_INTERVAL = 0.2
# For each of the kernel's tables of sockets: the column and value that mean "listening", and the inode's column.
SOCKET_TABLES = {"tcp": (3, "0A", 9), "tcp6": (3, "0A", 9), "unix": (3, "00010000", 6)}


class Readiness:
    """A command is ready after a fixed time. A server must also be accepting, however long its import takes."""

    def __init__(self, command: list[str], ready_after: float, start_timeout: float) -> None:
        self._is_server = is_server_command(command)
        self._ready_after = ready_after
        self._start_timeout = start_timeout
        self._seen_accepting = False

    def is_ready(self, child: Child) -> bool:
        """Return True if `child` is ready. Polled on the thread of the child's proxy Worker."""
        age = time.monotonic() - child.started_at
        if child.ready or self._expects_ready_message(child) or age < self._ready_after:
            return child.ready
        if not processes.LINUX or not (self._is_server or child.is_server):
            return True
        if age > self._start_timeout and not self._seen_accepting:  # not a server, or hidden in /proc
            return True
        accepting = is_accepting(child.pid)
        self._seen_accepting |= accepting
        time.sleep(POLL_INTERVAL)  # also gives worker_killer in the child time to report first
        return accepting and not self._expects_ready_message(child)

    def _expects_ready_message(self, child: Child) -> bool:
        """Return True if `child` will report readiness. If that needs a request, wait only half of `start_timeout`."""
        # Any longer, and an idle child would be killed for exceeding start_timeout.
        has_timed_out = time.monotonic() - child.started_at > (child.start_timeout or self._start_timeout) / 2
        return child.reports_readiness and not (child.needs_a_request and has_timed_out)


def is_server_command(command: list[str]) -> bool:
    """Return True if `command` runs a server known to accept through epoll, which /proc exposes."""
    names = {os.path.basename(argument) for argument in " ".join(command).split()}
    is_framework_run = "run" in names and bool(names & {"fastapi", "litestar"})
    return is_framework_run or bool(names & {"uvicorn", "hypercorn", "daphne"})


def is_accepting(pid: int) -> bool:
    """Return True if `pid` or a descendant has a listening socket registered with epoll."""
    watched = set().union(*map(_read_epoll_inodes, [pid, *processes.get_children(pid, recursive=True)]))
    return bool(watched and watched & _read_listening_inodes())


def _read_epoll_inodes(pid: int) -> set[int]:
    inodes: set[int] = set()
    with suppress(OSError):
        for path in Path(f"/proc/{pid}/fdinfo").iterdir():
            with suppress(OSError):
                inodes.update(int(inode, 16) for inode in re.findall(r"(?m)^tfd:.* ino:(\w+)", path.read_text()))
    return inodes


def _read_listening_inodes() -> set[int]:
    inodes: set[int] = set()
    for name, (column, listening, inode) in SOCKET_TABLES.items():
        with suppress(OSError):
            rows = (line.split() for line in Path("/proc/self/net", name).read_text(errors="replace").splitlines())
            inodes.update(int(row[inode]) for row in rows if len(row) > inode and row[column] == listening)
    return inodes
