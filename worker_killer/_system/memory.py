"""Readings of one process's memory."""

import math
import mmap
import re
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import psutil

from . import processes

# Fractions of a core for expensive readings: while a limit depends on them, and otherwise.
NEAR_LIMIT_CPU_BUDGET = 0.005
IDLE_CPU_BUDGET = 0.0001

_STATUS_LINES = re.compile(rb"\n(RssFile|RssShmem|VmSwap):\s+(\d+)")
_ROLLUP_LINES = re.compile(rb"\n(\w+):\s+(\d+)")


class Usage(NamedTuple):
    """`pss` and `uss` include pages that are swapped out, and leave out mapped files, which the kernel can drop."""

    rss: int
    pss: int
    """Each shared page divided among the processes that share it."""
    uss: int
    """Private pages only."""


def read_rss(pid: int) -> int:
    """Return the RSS of `pid` in bytes, or 0 if it has exited."""
    try:
        if processes.LINUX:
            return int(processes.read_file(f"/proc/{pid}/statm").split()[1]) * mmap.PAGESIZE
        return psutil.Process(pid).memory_info().rss
    except OSError, psutil.Error:
        return 0


def _read_sizes(pid: int, file: str, pattern: re.Pattern[bytes]) -> dict[bytes, int]:
    """Return the sizes, in bytes, that `pattern` matches in /proc/`pid`/`file`; empty if it cannot be read."""
    try:
        return {name: int(size) * 1024 for name, size in pattern.findall(processes.read_file(f"/proc/{pid}/{file}"))}
    except OSError:
        return {}


def read_file_and_swap_sizes(pid: int) -> tuple[int, int]:
    """Return the file-backed RSS and the swapped size of `pid`."""
    sizes = _read_sizes(pid, "status", _STATUS_LINES)
    return sizes.get(b"RssFile", 0), sizes.get(b"VmSwap", 0)


def read_mapped_shared_size(pid: int) -> int:
    """Return the bytes of tmpfs files and shared memory that are in the RSS of `pid`."""
    return _read_sizes(pid, "status", _STATUS_LINES).get(b"RssShmem", 0)


def read_usage(pid: int, sharers: int = 1) -> Usage:
    """Return the RSS, PSS and USS of `pid`, which takes 6 ms per GiB. The fallback is RSS divided by `sharers`."""
    sizes = _read_sizes(pid, "smaps_rollup", _ROLLUP_LINES)
    if b"Pss_Anon" in sizes:
        resident = sizes[b"Pss_Anon"] + sizes[b"Pss_Shmem"]
        # A mapped file that was written a moment ago is still dirty.
        private = min(sizes[b"Private_Dirty"], resident)
        return Usage(sizes[b"Rss"], resident + sizes[b"SwapPss"], private + sizes[b"SwapPss"])
    files, swap = read_file_and_swap_sizes(pid)
    try:  # before Linux 5.3, and on other systems
        full = psutil.Process(pid).memory_full_info()
        max_size = full.rss - files
        return Usage(full.rss, min(getattr(full, "pss", full.uss), max_size) + swap, min(full.uss, max_size) + swap)
    except OSError, psutil.Error:
        resident = read_rss(pid)
        estimate = (resident - files + swap) // sharers
        return Usage(resident, estimate, estimate)


class ThrottledReader[T]:
    """Caches the result of `read`, and refreshes it only as often as `budget`, a fraction of a core, allows."""

    def __init__(self, read: Callable[[], T], clock: Callable[[], float] = time.thread_time) -> None:
        """`clock` measures the cost of a call to `read`."""
        self._read, self._clock = read, clock
        self._read_at, self._cost = -math.inf, 0.0

    def expire(self) -> None:
        self._read_at = -math.inf

    def __call__(self, budget: float) -> T:
        if (time.monotonic() - self._read_at) * budget >= self._cost:
            started_at = self._clock()
            self._value = self._read()
            self._read_at, self._cost = time.monotonic(), self._clock() - started_at
        return self._value


class Probe:
    """Measures one process."""

    includes_descendants = False
    """True if the measurements include the worker's descendants."""

    def __init__(self, pid: int, sharers: int = 1) -> None:
        self.pid = pid
        self._sharers = sharers
        self._cached_reading = ThrottledReader(lambda: (self._read(), self.get_unreclaimable_size()))

    def read_rss(self) -> int:
        return read_rss(self.pid)

    def get_swapped_size(self) -> int:
        return read_file_and_swap_sizes(self.pid)[1]

    def get_unreclaimable_size(self) -> int:
        """Return the bytes that only an exit would free: RSS plus swapped pages, less mapped files."""
        files, swap = read_file_and_swap_sizes(self.pid)
        return max(0, self.read_rss() - files + swap)

    def _read(self) -> Usage:
        return read_usage(self.pid, self._sharers)

    def read_usage(self, budget: float = NEAR_LIMIT_CPU_BUDGET, *, exact: bool = False) -> Usage:
        """Return the usage. Unless `exact`, extrapolate from the last full reading, counting growth as private."""
        if exact:
            self._cached_reading.expire()
        last, size_at_last_reading = self._cached_reading(budget)
        growth = self.get_unreclaimable_size() - size_at_last_reading
        return Usage(self.read_rss(), max(0, last.pss + growth), max(0, last.uss + growth))

    def trim(self) -> None:
        """Release the C heap's free pages. No gc.collect(): it would un-share a preloaded heap."""
        if hasattr(psutil, "heap_trim"):  # not on musl
            psutil.heap_trim()


class Group:
    """Measures a set of processes that changes."""

    def __init__(self, find: Callable[[], Iterable[int]]) -> None:
        self.pids = ThrottledReader(lambda: set(find()))
        self.probes: dict[int, Probe] = {}

    def read_usage(self, budget: float, sharers: int = 1) -> Usage:
        """Return the processes' total usage. Half of `budget` is for finding them, and half for the full readings."""
        self.probes = {pid: self.probes.get(pid) or Probe(pid, sharers) for pid in self.pids(budget / 2)}
        usages = [probe.read_usage(budget / 2 / len(self.probes)) for probe in self.probes.values()]
        return Usage(*map(sum, zip(Usage(0, 0, 0), *usages, strict=True)))
