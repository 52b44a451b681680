"""How long a replacement may take to start, and when to try again after one has failed."""

import math
from contextlib import suppress

import psutil

from .._core.backoff import compute_backoff
from .._system.container import NEARLY_FULL, ContainerMemory

MAX_UNSERVED_FAILURES = 3  # consecutive failed starts with no worker running, after which the server may exit
MAX_TIMEOUT_FACTOR = 8
MIN_SLEEP_DURATION = 3.0  # seconds asleep that count as a hang, if the container would fill before the timeout


class RestartPolicy:
    def __init__(self, initial_delay: float, max_delay: float) -> None:
        self._initial_delay = initial_delay
        self._max_delay = max_delay
        self.failure_count = 0
        """Consecutive replacements that could not start."""
        self.last_failure = ""
        self.not_before = 0.0
        """When the master may start the next worker."""
        self.replacement_requested_at = math.inf
        self._unserved_failure_count = 0
        self._is_trying_stop_first = False
        self._stop_first_succeeded = False
        self._last_active_at: dict[int, float] = {}

    @property
    def should_stop_server(self) -> bool:
        return self._unserved_failure_count >= MAX_UNSERVED_FAILURES

    def record_failure(self, now: float, reason: str, *, has_workers: bool) -> float:
        """Count a failed start, and return the delay before the next attempt."""
        self.failure_count += 1
        self.last_failure = reason
        self._unserved_failure_count = 0 if has_workers else self._unserved_failure_count + 1
        delay = compute_backoff(self.failure_count, initial=self._initial_delay, maximum=self._max_delay)
        self.not_before = now + delay
        return delay

    def record_success(self) -> None:
        self._stop_first_succeeded = self._is_trying_stop_first
        self._is_trying_stop_first = False
        self.failure_count = self._unserved_failure_count = 0
        self.last_failure = ""
        self.not_before = 0.0

    def record_stop_first_trial(self) -> None:
        self._is_trying_stop_first = True

    def should_try_stop_first(self, now: float, start_timeout: float) -> bool:
        """Return True if replacements have failed for `start_timeout`, or once if stop-first worked the last time.

        Each recycle begins start-first again, as the earlier failures may have had another cause, such as an outage.
        """
        if self._stop_first_succeeded:
            return self.failure_count > 0
        return self.failure_count > 1 and now - self.replacement_requested_at > start_timeout

    def get_start_timeout(self, start_timeout: float, start_duration: float) -> float:
        """Return the next start's timeout, which doubles with each failure and is at least twice `start_duration`."""
        return max(start_timeout, 2 * start_duration) * self._get_timeout_factor()

    def is_hung_while_container_fills(
        self, pid: int, now: float, remaining_time: float, start_duration: float, memory: ContainerMemory
    ) -> bool:
        """Return True if the starting process `pid` stays asleep, and the container fills within `remaining_time`."""
        with suppress(psutil.Error):  # a process that is only short of CPU time is always runnable
            if psutil.Process(pid).status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP):
                self._last_active_at[pid] = now
        sleep_duration = now - self._last_active_at.setdefault(pid, now)
        max_sleep_duration = max(MIN_SLEEP_DURATION, 2 * start_duration) * self._get_timeout_factor()
        return sleep_duration > max_sleep_duration and memory.will_exceed(NEARLY_FULL, within=remaining_time)

    def forget_process(self, pid: int) -> None:
        self._last_active_at.pop(pid, None)

    def _get_timeout_factor(self) -> float:
        return compute_backoff(self.failure_count + 1, initial=1, maximum=MAX_TIMEOUT_FACTOR)


def has_clients(pid: int, ports: list[int]) -> bool:
    """Return True if the process `pid` has a connection on one of `ports`, and so serves without the library."""
    with suppress(OSError, psutil.Error):
        established = [item for item in psutil.Process(pid).net_connections("tcp") if item.raddr]
        return any(item.laddr and item.laddr.port in ports for item in established)
    return False
