"""Detection of frozen children, as opposed to slow ones."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import psutil

from .._core.units import format_duration
from ._child import Child

STOPPED_TIMEOUT = 10.0  # seconds for which a child may be stopped by a signal
DEADLOCK_TIMEOUT = 30.0  # seconds without a heartbeat or CPU use, if deadlocked: gunicorn's default timeout
BLOCKED_TIMEOUT = 600.0  # the same, if blocked on something other than a lock: the time that any request gets
MIN_BUSY_FRACTION = 0.02  # of a core; above this, a process is doing more than waiting for the GIL


class Activity(NamedTuple):
    stopped: bool
    cpu_seconds: float


def read_activity(pid: int) -> Activity | None:
    with suppress(psutil.Error, OSError):
        process = psutil.Process(pid)
        times = process.cpu_times()
        return Activity(process.status() == psutil.STATUS_STOPPED, times.user + times.system)
    return None


def is_deadlocked(pid: int) -> bool:
    """Return True if every thread of `pid` is in a futex, poll or select wait, not a sleep, read or waitpid."""
    with suppress(OSError):
        waits = [(thread / "wchan").read_text() for thread in Path(f"/proc/{pid}/task").iterdir()]
        return all(re.search("futex|poll|select", wait) for wait in waits)
    return False


@dataclass
class _ChildHealth:
    stopped_for: float = 0.0
    silent_for: float = 0.0
    heartbeats: int = 0
    cpu_seconds: float = 0.0


class HealthChecker:
    """Accumulates time from check to check, so that a pause of the whole container is not counted against a child."""

    def __init__(self) -> None:
        self._states: WeakKeyDictionary[Child, _ChildHealth] = WeakKeyDictionary()

    def check(self, child: Child, elapsed: float) -> str | None:
        """Return why `child` must be killed, or None. `elapsed` is the time since the last check.

        Only servers send heartbeats. A job may block its interpreter indefinitely.
        """
        state = self._states.setdefault(child, _ChildHealth())
        current = read_activity(child.pid)
        if not current:
            return None
        # A long C call uses CPU but sends no heartbeat.
        is_busy = current.cpu_seconds - state.cpu_seconds > MIN_BUSY_FRACTION * elapsed
        is_silent = 0 < child.heartbeats == state.heartbeats and not is_busy
        state.heartbeats = child.heartbeats
        state.cpu_seconds = current.cpu_seconds
        state.stopped_for = state.stopped_for + elapsed if current.stopped else 0.0
        state.silent_for = state.silent_for + elapsed if is_silent else 0.0
        if state.stopped_for > STOPPED_TIMEOUT:
            return f"is frozen: stopped by a signal for {format_duration(STOPPED_TIMEOUT)}"
        if state.silent_for > BLOCKED_TIMEOUT or (state.silent_for > DEADLOCK_TIMEOUT and is_deadlocked(child.pid)):
            return f"is frozen: no heartbeat or CPU use for {format_duration(state.silent_for)}"
        return None
