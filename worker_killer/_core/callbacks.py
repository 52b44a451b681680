"""The user's functions run on a thread of their own, so that one that blocks cannot stop a recycle."""

import contextvars
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from .log import is_first_occurrence, log_warning
from .threads import idle, start_thread
from .units import format_duration

MAX_WAIT = 30.0
MIN_WAIT = 1.0


class CallbackRunner:
    """Runs functions one at a time, in order. Its thread exits after `linger` idle seconds."""

    def __init__(self, description: str, is_urgent: Callable[[], bool], linger: float = 0.0) -> None:
        self._description = description
        self._is_urgent = is_urgent
        self._linger = linger
        self._pending: deque[tuple[Callable[[], None], threading.Event]] = deque()
        self._condition = threading.Condition()
        self._has_thread = False

    @property
    def is_stuck(self) -> bool:
        """True if a function is still running after `run` has stopped waiting for it."""
        return bool(self._pending)

    def run(self, function: Callable[[], None]) -> None:
        """Queue `function`, which must not raise. Wait up to MAX_WAIT for it, unless an earlier one is stuck."""
        done = threading.Event()
        with self._condition:
            was_stuck = self.is_stuck
            if not self._has_thread:
                start_thread(self._run_queue, "callbacks")
                self._has_thread = True
            self._pending.append((partial(contextvars.copy_context().run, function), done))
            self._condition.notify()
        started_at = time.monotonic()
        while not was_stuck:
            with idle():
                if done.wait(MIN_WAIT):
                    return
            elapsed = time.monotonic() - started_at
            if elapsed >= MAX_WAIT or self._is_urgent():
                if is_first_occurrence(f"{self._description} blocks"):
                    message = "%s has not returned after %s; continuing without it"
                    log_warning("callback_timeout", message, self._description, format_duration(elapsed))
                return

    def _run_queue(self) -> None:
        while True:
            with idle(), self._condition:
                if not self._condition.wait_for(lambda: self._pending, self._linger):
                    self._has_thread = False
                    return
                function, done = self._pending[0]
            function()
            self._pending.popleft()
            done.set()
