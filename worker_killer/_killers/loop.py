"""Processes that run a loop rather than a server: job workers, and programs under `supervise`."""

import _thread
import os
import signal
from collections.abc import Callable

from .._core.cancellation import stopping
from .._pool.master_info import MasterInfo
from .base import ServerAdapter, StopHandler


class JobAdapter(ServerAdapter):
    """Recycles a worker between two jobs."""

    def __init__(
        self, name: str, master: MasterInfo | None, request_stop: Callable[[], object], *, can_stop_when_idle: bool
    ) -> None:
        """`request_stop` makes the queue's worker finish its running jobs and take no more.

        With `can_stop_when_idle` it is safe from any thread while no job runs. Otherwise the loop must be parked.
        """
        self.name = name
        self._request_stop = request_stop
        self._can_stop_when_idle = can_stop_when_idle
        self.set_external_master(master)
        self.running_jobs: set[int] = set()
        self.parked_threads: set[object] = set()
        """A key for each thread that waits between two jobs."""
        self.is_stop_requested = False
        self._has_stop_signal = False
        self._stop_handler: StopHandler | None = None

    def may_drain(self) -> bool:
        return bool(self.parked_threads) or (self._can_stop_when_idle and not self.running_jobs)

    def handle_stop_signal(self, *, is_urgent: bool = True) -> None:
        """Set `stopping` and cancel any recycle. It is safe in a signal handler."""
        if not self._has_stop_signal:
            self._has_stop_signal = True
            _thread.start_new_thread(stopping.set, ())  # the interrupted code may hold a waiter's lock
            if self._stop_handler:
                self._stop_handler(is_urgent=True)

    def install_stop_handler(self, handler: StopHandler) -> None:
        self._stop_handler = handler

    def is_stopping(self) -> bool:
        return self._has_stop_signal

    def kill(self) -> None:
        self._request_stop()
        self.is_stop_requested = True


class LoopAdapter(JobAdapter):
    """The adapter for a hand-written loop, which returns when `stopping` is set."""

    def __init__(self, master: MasterInfo | None, signal_numbers: list[int]) -> None:
        super().__init__("its own loop", master, lambda: None, can_stop_when_idle=True)
        self._pid = os.getpid()
        self.plugin_adapter: JobAdapter | None = None
        """A queue plugin's adapter, if the loop turns out to be a queue's worker."""
        for signal_number in signal_numbers:
            signal.signal(signal_number, self.handle_signal)

    def may_drain(self) -> bool:
        return self.plugin_adapter.may_drain() if self.plugin_adapter else super().may_drain()

    def prepare_for_drain(self) -> ServerAdapter:
        return self.plugin_adapter or self

    def handle_signal(self, signal_number: int, frame: object) -> None:
        if os.getpid() == self._pid:
            self.handle_stop_signal()
        else:  # nothing reads `stopping` in a process that the loop forked
            signal.signal(signal_number, signal.SIG_DFL)
            signal.raise_signal(signal_number)
