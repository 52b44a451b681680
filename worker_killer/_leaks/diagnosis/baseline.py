"""Memory statistics of this process, and the pages that were resident at startup. Linux only."""

import ctypes
import mmap
import re
import sys
from dataclasses import dataclass

from ..._system import processes
from .. import heap

MAX_MAPPING_BYTES = 64 * 1024**3  # anything larger is reserved address space
_LOWEST_BIT = bytes(value & 1 for value in range(256))


class _Mallinfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    )


@dataclass(frozen=True)
class MemoryStats:
    resident: int
    """Anonymous bytes, including swap."""
    files: int
    """Resident bytes of mapped files."""
    malloc_used: int | None
    malloc_free: int | None
    blocks: int  # small Python objects
    threads: int


def _read_status() -> dict[bytes, bytes]:
    return dict(re.findall(rb"(\w+):\s+(\d+)", processes.read_file("/proc/self/status")))


def read_resident_size() -> int:
    """Return the anonymous bytes of this process, including swap."""
    status = _read_status()
    resident = sum(int(status.get(name, 0)) for name in (b"RssAnon", b"RssShmem", b"VmSwap"))
    return 1024 * (resident or int(status[b"VmRSS"]))


def read_stats() -> MemoryStats:
    status = _read_status()
    used = heap.get_used_bytes() if heap.is_visible() else None
    files = int(status.get(b"RssFile", 0))
    threads = int(status[b"Threads"])
    return MemoryStats(read_resident_size(), files * 1024, used, _read_malloc_free(), sys.getallocatedblocks(), threads)


def _read_malloc_free() -> int | None:
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)  # glibc 2.33
    if not mallinfo or not heap.is_visible():
        return None
    mallinfo.restype = _Mallinfo
    return int(mallinfo().fordblks)


class Baseline:
    """The pages resident at startup. An object outside them is new, so data loaded at import is not reported.
    This needs no heap scan, which would un-share a preloaded heap."""

    def __init__(self) -> None:
        self.bounds = _read_resident_ranges()
        """Start, end, start, end... An address is old if `bisect(bounds, address)` is odd."""
        self.stats = read_stats()


def _read_resident_ranges() -> list[int]:
    mincore = ctypes.CDLL(None).mincore
    mincore.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_char_p)
    with open("/proc/self/maps", "rb") as file:
        mappings = [line.split() for line in file]
    bounds: list[int] = []
    for addresses, permissions, _, _, inode, *_ in mappings:
        start, end = (int(part, 16) for part in addresses.split(b"-"))
        if bounds and start < bounds[-1]:  # the mappings changed during the read
            continue
        if inode != b"0":  # a library's static objects
            bounds += start, end
        elif permissions.startswith(b"rw") and end - start <= MAX_MAPPING_BYTES:
            pages = ctypes.create_string_buffer((end - start) // mmap.PAGESIZE)
            if mincore(start, end - start, pages) == 0:
                for run in re.finditer(b"\1+", pages.raw.translate(_LOWEST_BIT)):
                    bounds += start + run.start() * mmap.PAGESIZE, start + run.end() * mmap.PAGESIZE
    return bounds
