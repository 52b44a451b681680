"""A process's open files, and the locks that it holds on them. Both are empty without /proc."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress

from .processes import read_file

# Only locks from a file's first byte: databases such as SQLite lock other ranges for each write.
_EXCLUSIVE = re.compile(rb"^lock:\s+\d+: \w+\s+\w+\s+WRITE (-?\d+) \S+ 0 ", re.MULTILINE)
_NO_OWNER = b"-1"  # a lock on an open file description


def iter_descriptors(pid: int) -> Iterator[tuple[int, os.stat_result]]:
    names = []
    with suppress(OSError):
        names = os.listdir(f"/proc/{pid}/fd")
    for name in names:
        try:
            status = os.stat(f"/proc/{pid}/fd/{name}")
        except OSError:  # closed since
            continue
        yield int(name), status


def find_exclusive_locks(pid: int) -> set[str]:
    """Return the paths that the process `pid` has locked for writing. An inherited lock has another owner pid."""
    own_owners = (str(pid).encode(), _NO_OWNER)
    paths = set()
    for number, status in iter_descriptors(pid):
        with suppress(OSError):
            if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
                owners = _EXCLUSIVE.findall(read_file(f"/proc/{pid}/fdinfo/{number}"))
                if any(owner in own_owners for owner in owners):
                    paths.add(os.readlink(f"/proc/{pid}/fd/{number}"))
    return paths
