"""Lets the lifecycle thread make progress in a leaking worker whose other threads compete for the GIL.

After each system call, a thread may wait for the GIL for one switch interval per busy thread. With 32 of them, one
sample of the worker takes seconds, in which a fast leak fills the container.
"""

import math
import sys

SHORT_SWITCH_INTERVAL = 0.0002  # seconds; Python's default is 0.005
MAX_SAMPLE_GAP = 1.3  # seconds; a thread that does not wait for the GIL samples at least once a second
RESTORE_DELAY = 5.0  # seconds without urgency, after which the original interval applies again


class SwitchIntervalBooster:
    def __init__(self) -> None:
        self._sampled_at = math.inf
        self._urgent_at = -math.inf
        self._original_interval: float | None = None

    def update(self, now: float, *, is_urgent: bool) -> None:
        """Call this at each sample. It shortens the switch interval if the sample is late and `is_urgent`."""
        is_late, self._sampled_at = now - self._sampled_at > MAX_SAMPLE_GAP, now
        if is_urgent:
            self._urgent_at = now
            if is_late and not self._original_interval:
                self._original_interval = sys.getswitchinterval()
                sys.setswitchinterval(min(SHORT_SWITCH_INTERVAL, self._original_interval))
        elif self._original_interval and now - self._urgent_at > RESTORE_DELAY:
            sys.setswitchinterval(self._original_interval)
            self._original_interval = None
