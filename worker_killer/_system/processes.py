"""Process identity and the process tree. A pid is unique only together with its start time and PID namespace."""

import errno
import os
import sys
import time
from contextlib import suppress

import psutil

LINUX = sys.platform == "linux"


def read_file(path: str) -> bytes:
    """Return a small file's content, at a third of the cost of open()."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 65536)
    finally:
        os.close(descriptor)


def lacks_descriptors(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def _read_stat_fields(pid: int) -> list[bytes]:
    """Return the fields of /proc/`pid`/stat, starting with the state."""
    return read_file(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def get_start_ticks(pid: int, *, zombie: bool = False) -> int | None:
    """Return the start time of `pid` in hundredths of a second from a fixed point, or None if it has exited."""
    try:
        if LINUX:  # psutil adds the boot time to this, which moves when the clock is set
            state, *rest = _read_stat_fields(pid)
            return int(rest[18]) if zombie or state != b"Z" else None
        process = psutil.Process(pid)
        return int(process.create_time() * 100) if zombie or process.status() != psutil.STATUS_ZOMBIE else None
    except (OSError, ValueError, psutil.Error) as error:
        if lacks_descriptors(error):  # which says nothing of the other process
            raise
        return None


def is_descendant(pid: int, ancestor_pid: int) -> bool:
    """Return True if `pid` is a child of `ancestor_pid`, or of one of its descendants. It needs /proc."""
    with suppress(OSError, IndexError):
        while pid := int(_read_stat_fields(pid)[1]):
            if pid == ancestor_pid:
                return True
    return False


def get_age(start_ticks: int) -> float:
    """Return the seconds since `start_ticks`, a result of `get_start_ticks`."""
    now = time.clock_gettime(time.CLOCK_BOOTTIME) if LINUX else time.time()
    return now - start_ticks / 100


def get_command_line(pid: int, argument_count: int | None = 3) -> str:
    """Return the first `argument_count` arguments of the command line of `pid`; all of them for None."""
    try:
        return " ".join(psutil.Process(pid).cmdline()[:argument_count])
    except OSError, psutil.Error:
        return ""


def get_name(pid: int) -> str:
    """Return the program name of `pid`. Unlike its command line, that is read without waiting for its memory lock."""
    try:
        return os.fsdecode(read_file(f"/proc/{pid}/comm")).strip()
    except OSError:
        return ""


def get_pid_namespace() -> int:
    try:
        return os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        return 0


def get_children(pid: int, *, recursive: bool = False) -> list[int]:
    if pid == os.getpid() and _is_childless():
        return []
    tree = get_process_tree()
    return get_descendants(tree, pid) if recursive else tree.get(pid, [])


def get_process_tree() -> dict[int, list[int]]:
    """Return the child pids of every visible process. psutil's version needs files that ProcSubset=pid hides."""
    tree: dict[int, list[int]] = {}
    for pid in psutil.pids():
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError, IndexError, psutil.Error):
            parent = int(_read_stat_fields(pid)[1]) if LINUX else psutil.Process(pid).ppid()
            tree.setdefault(parent, []).append(pid)
    return tree


def get_descendants(tree: dict[int, list[int]], pid: int) -> list[int]:
    descendants = list(tree.get(pid, ()))
    for child in descendants:
        descendants += [grandchild for grandchild in tree.get(child, ()) if grandchild not in descendants]
    return descendants


def _is_childless() -> bool:
    """Return True if this process has no children. This one system call reaps nothing, and avoids a scan of /proc."""
    try:
        if LINUX:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return True
    return False
