"""Memory that a process retains through its descriptors, outside its RSS. All sizes are 0 without /proc."""

import functools
import os
import stat
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from . import memory
from .descriptors import iter_descriptors

if sys.platform != "win32":
    import fcntl
    import termios

SCAN_TIMEOUT = 0.25  # seconds; a scan that waits for the GIL after each system call would take many


class BufferSizes(NamedTuple):
    unlinked: int = 0
    """Of the open tmpfs files that have no name, less what is mapped and therefore in the RSS."""
    queued: int = 0
    """Of the data in sockets and pipes."""


class BufferScanner:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._sizes = BufferSizes()
        self._inherited: set[tuple[int, int]] = set()
        """The device and inode of each file that the parent has open too, and that therefore outlives `pid`."""
        if pid == os.getpid():
            self._inherited = {(status.st_dev, status.st_ino) for _, status in iter_descriptors(os.getppid())}

    def scan(self, descendant_pids: Iterable[int] = ()) -> BufferSizes:
        """Return the sizes, or the previous ones after SCAN_TIMEOUT. Only this process's own queues can be read."""
        deadline = time.monotonic() + SCAN_TIMEOUT
        seen = set(self._inherited)
        unlinked_size = piped = received = unsent = 0
        for pid in (self._pid, *descendant_pids):
            is_own, file_size = pid == os.getpid(), 0
            for number, status in iter_descriptors(pid):
                if time.monotonic() > deadline:
                    return self._sizes
                if (identity := (status.st_dev, status.st_ino)) in seen:
                    continue
                seen.add(identity)
                is_unlinked = stat.S_ISREG(status.st_mode) and not status.st_nlink
                if is_unlinked and (_is_tmpfs(status.st_dev) or _is_memfd(pid, number)):
                    file_size += status.st_blocks * 512
                elif is_own and stat.S_ISFIFO(status.st_mode):
                    piped += _read_queue_size(number, termios.FIONREAD)
                elif is_own and stat.S_ISSOCK(status.st_mode):
                    received += _read_queue_size(number, termios.FIONREAD)
                    unsent += _read_queue_size(number, termios.TIOCOUTQ)
            unlinked_size += file_size and max(0, file_size - memory.read_mapped_shared_size(pid))
        # The two ends of a Unix socket report the same bytes, so a sum could count them twice.
        self._sizes = BufferSizes(unlinked_size, piped + max(received, unsent))
        return self._sizes


def _read_queue_size(descriptor: int, request: int) -> int:
    try:
        return max(0, int.from_bytes(fcntl.ioctl(descriptor, request, bytes(4)), sys.byteorder, signed=True))
    except OSError:  # closed since, or a listening socket
        return 0


def _is_memfd(pid: int, descriptor: int) -> bool:
    with suppress(OSError):
        return os.readlink(f"/proc/{pid}/fd/{descriptor}").startswith("/memfd:")
    return False


@functools.cache
def _is_tmpfs(device: int) -> bool:
    with suppress(OSError), open("/proc/self/mountinfo", errors="surrogateescape") as mounts:
        for line in mounts:
            if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return line.partition(" - ")[2].startswith("tmpfs ")
    return False
