"""The last step: kill the growing process just before the kernel would kill the whole cgroup, the master included.

That takes milliseconds, far less than a coordinator's step, so the master polls while it waits: see `split_timeout`.
"""

import math
import os
import signal
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from .._core.log import escape_text, log_error, log_exceptions
from .._core.units import MIB, format_size
from .._pool.store import PoolStore
from .._system import buffers, memory, oom, processes
from .history import Exit

MAX_ALLOCATION_RATE = 4096 * MIB  # bytes per second; the poll interval is the time in which that takes the free memory
MIN_POLL_INTERVAL = 0.001
REACTION_TIME = 0.01  # seconds of growth that must stay free, as a busy machine can delay a poll by about that much
MIN_FREE = 4 * MIB
MIN_GROWTH = MIB  # a smaller change in usage does not show which process grows
CLAIM_TIMEOUT = 5.0  # seconds after an OOM kill in which a worker's exit is attributed to it


class Reading(NamedTuple):
    free: int
    rss_by_pid: dict[int, int]


class OomGuard:
    def __init__(self, master_pid: int) -> None:
        self._master_pid = master_pid
        self._reader = oom.FreeSizeReader({})
        self._worker_pids: set[int] = set()
        self._readings: list[Reading] = []
        """Replaced and never mutated, as an elected worker polls on another thread."""
        self._last_poll = (0.0, 0)
        self._store: PoolStore | None = None
        self._kill_count = oom.read_kill_count()
        self._unclaimed_kill_times: list[float] = []

    @property
    def is_armed(self) -> bool:
        return bool(self._reader.limits)

    def update(self, store: PoolStore, worker_pids: Collection[int], *, is_enabled: bool) -> None:
        """Read the cgroup's settings, which can change while it runs."""
        self._store = store
        if (limits := oom.read_group_limits() if is_enabled else {}) != self._reader.limits:
            self._reader = oom.FreeSizeReader(limits)
        if limits and self._worker_pids != set(worker_pids):  # a fork's RSS is not growth
            self._worker_pids = set(worker_pids)
            self._take_reading(self._reader.read())
        self._count_kernel_kills()

    def split_timeout(self, timeout: float) -> Iterator[float]:
        """Yield timeouts that together last `timeout` seconds, and poll before each. Unless armed, yield only one."""
        deadline = time.monotonic() + timeout
        while (interval := self.poll()) < (remaining := deadline - time.monotonic()):
            yield interval
        yield max(remaining, 0.0)

    def poll(self) -> float:
        """Kill the growing process if the memory is about to run out, and return the seconds until the next poll."""
        if not (reader := self._reader).limits:
            return math.inf
        with log_exceptions("the OOM guard"):
            now, free = time.monotonic(), reader.read()
            (polled_at, previous_free), self._last_poll = self._last_poll, (now, free)
            rate = max(0, previous_free - free) / max(now - polled_at, MIN_POLL_INTERVAL)
            if free < MIN_FREE + min(rate, MAX_ALLOCATION_RATE) * REACTION_TIME and previous_free > free:
                self._kill_growing_process(free, rate)
            elif not self._readings or abs(free - self._readings[-1].free) > max(free / 3, MIN_GROWTH):
                self._take_reading(free)
            return max(free / max(MAX_ALLOCATION_RATE, 2 * rate), MIN_POLL_INTERVAL)
        return math.inf

    def _take_reading(self, free: int) -> Reading:
        reading = Reading(free, {pid: memory.read_rss(pid) for pid in oom.read_cgroup_pids()})
        self._readings = [*self._readings[-3:], reading]
        return reading

    def _kill_growing_process(self, free: int, rate: float) -> None:
        """Kill the master's descendant that has grown most, if its descendants explain half of the recent growth."""
        baseline = next((reading for reading in reversed(self._readings) if reading.free - free >= MIN_GROWTH), None)
        if not baseline:
            return
        rss_by_pid = self._take_reading(free).rss_by_pid
        self._readings = self._readings[-1:]  # another kill needs further growth
        pids = [pid for pid in rss_by_pid if processes.is_descendant(pid, self._master_pid)]
        growth = {pid: max(0, rss_by_pid[pid] - baseline.rss_by_pid.get(pid, 0)) for pid in pids}
        min_growth = (baseline.free - free) / 2
        if sum(growth.values()) < min_growth:  # a write to a tmpfs file does not show in the RSS
            growth = {pid: buffers.BufferScanner(pid).scan().unlinked for pid in pids}
        if sum(growth.values()) < min_growth:
            return
        pid = max(growth, key=growth.__getitem__)
        name, limit = processes.get_name(pid), format_size(min(self._reader.limits.values()))
        usage = f"{format_size(max(free, 0))} of memory.max={limit} was free, falling by {format_size(rate)}/s"
        reason = f"was sent SIGKILL to prevent an OOM kill of the whole cgroup: {usage}"
        if pid != os.getpid():  # the log can block, so it comes second
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        if self._store and pid in self._worker_pids:  # in the store, as this process may be the one that is killed
            with suppress(OSError):
                self._store.write(f"{pid}.killed", reason)
        message = "pid %d (%s, rss=%s) was growing, and %s. Its running requests or jobs are lost"
        log_error(
            "oom_prevented", message, pid, escape_text(name), format_size(rss_by_pid[pid]), reason, worker_pid=pid
        )
        if pid == os.getpid():
            os.kill(pid, signal.SIGKILL)

    def _count_kernel_kills(self) -> None:
        now, count = time.monotonic(), oom.read_kill_count()
        recent_times = [killed_at for killed_at in self._unclaimed_kill_times if now - killed_at < CLAIM_TIMEOUT]
        self._unclaimed_kill_times = recent_times + [now] * (count - self._kill_count)
        self._kill_count = max(count, self._kill_count)

    def describe_exit(self, store: PoolStore, pid: int, *, may_be_sigkill: bool) -> Exit | None:
        """Return how `pid` ended, if it was killed for memory."""
        if reason := store.read(f"{pid}.killed"):
            return Exit("oom_prevented", escape_text(reason))
        if may_be_sigkill:
            self._count_kernel_kills()
            if self._unclaimed_kill_times:
                self._unclaimed_kill_times.pop(0)
                oom_exit = Exit("oom_kill", "was killed by SIGKILL from the kernel's OOM killer")
                log_error("worker_oom_killed", "pid %d %s", pid, oom_exit.description, worker_pid=pid)
                return oom_exit
        return None
