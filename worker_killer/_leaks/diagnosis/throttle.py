"""Time slicing and the CPU budget for the heap scan."""

import time

from ..._core.threads import sleep

SLICE = 0.0004  # seconds of work, and then of sleep, while requests are being served
MAX_SERVING_SLICE = 0.005  # the interpreter's own switch interval
DRAINED_SLICE = 0.01


class Throttle:
    """Call frequently: yields to other threads and greenlets, and stops the scan once it has used `cpu_budget`."""

    def __init__(self, cpu_budget: float, *, is_serving: bool) -> None:
        self.is_serving = is_serving
        self.stop_reason = ""
        """Why the scan must stop; empty while it may continue."""
        self.cpu_time = 0.0
        self._cpu_budget = cpu_budget
        self._resumed_at: float | None = None
        self._next_sleep_at = 0.0

    def stop(self, reason: str) -> None:
        self.stop_reason = self.stop_reason or reason

    def __call__(self) -> None:
        if (now := time.monotonic()) < self._next_sleep_at:
            return
        if self._resumed_at is not None:  # Under gevent, the thread also runs requests during the sleep.
            self.cpu_time += time.thread_time() - self._resumed_at
        if self.cpu_time > self._cpu_budget:
            self.stop(f"it timed out after {self._cpu_budget:g}s of CPU time")
        sleep(SLICE)
        self._resumed_at = time.thread_time()
        # A busy worker is slow to give the GIL back. Working for as long as that took keeps half of the time.
        sleep_duration = time.monotonic() - now
        work_duration = min(sleep_duration, MAX_SERVING_SLICE) if self.is_serving else DRAINED_SLICE
        self._next_sleep_at = time.monotonic() + work_duration
