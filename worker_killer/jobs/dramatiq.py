"""Dramatiq: `broker.add_middleware(WorkerKiller(...))`."""

import multiprocessing
import os
import signal
import sys
from typing import Any, Unpack

import dramatiq

from .._killers import stack
from .._killers.loop import JobAdapter
from .._pool.master_info import MasterInfo
from .._system import processes
from . import JobOptions, Jobs

__all__ = ["WorkerKiller"]


class WorkerKiller(dramatiq.Middleware):
    """Any worker's exit stops Dramatiq's whole pool, so one over its limit has the master reload them all."""

    def __init__(self, **options: Unpack[JobOptions]) -> None:
        self._jobs = Jobs(**options)
        self._master: MasterInfo | None = None
        self._adapter: JobAdapter | None = None
        self._threads: list[Any] = []
        self._received_signals: set[int] = set()

    def after_process_boot(self, broker: Any) -> None:
        parent = multiprocessing.parent_process()  # getppid() may be a fork server
        if parent and parent.pid and stack.find_frame(sys._getframe(), "dramatiq.cli", "worker_process"):
            self._master = MasterInfo(parent.pid, "dramatiq")
            self._master_start_ticks = processes.get_start_ticks(parent.pid)
            self._previous_handler = signal.getsignal(signal.SIGTERM)
            for number in (signal.SIGHUP, signal.SIGTERM):
                signal.signal(number, self._on_signal)

    def before_worker_boot(self, broker: Any, worker: Any) -> None:
        self._adapter = JobAdapter("dramatiq", self._master, self._reload, can_stop_when_idle=True)
        if not self._master:
            self._adapter.disabled_reason = "only the `dramatiq` command can restart its workers"
        if self._adapter.require_attributes(worker, "workers"):
            self._threads = worker.workers  # filled as it boots
        self._jobs.attach(self._adapter)

    def before_process_message(self, broker: Any, message: Any) -> None:
        message.worker_killer_started = True  # a message that an earlier middleware skips is acknowledged too
        self._jobs.begin(message.actor_name, message)

    def after_ack(self, broker: Any, message: Any) -> None:
        if vars(message).pop("worker_killer_started", False):
            self._jobs.end(message)
            self._jobs.wait_if_recycling()

    after_nack = after_ack

    def before_worker_shutdown(self, broker: Any, worker: Any) -> None:
        """On a reload, wait for running jobs however long they take. An operator's stop keeps Dramatiq's timeout."""
        for thread in self._threads if signal.SIGHUP in self._received_signals else ():
            while thread.is_alive() and signal.SIGTERM not in self._received_signals:
                thread.stop()  # again each time, as a thread that has only just started forgets it
                thread.join(0.2)

    def before_consumer_thread_shutdown(self, broker: Any, thread: Any) -> None:
        """Dramatiq hands back the jobs in its queues, but not the rest of a batch that came from Redis as it stopped.

        Those would wait until some worker's rare sweep of dead workers finds them.
        """
        while getattr(thread.consumer, "message_cache", None):
            if message := next(thread.consumer):
                thread.handle_message(message)

    def _reload(self) -> None:
        self._stop_worker_threads()
        self._signal_master(signal.SIGHUP)

    def _stop_worker_threads(self) -> None:
        for thread in self._threads:  # Dramatiq itself takes up to a second to notice
            thread.stop()

    def _signal_master(self, number: int) -> None:
        if self._master and processes.get_start_ticks(self._master.pid) == self._master_start_ticks:
            os.kill(self._master.pid, number)

    def _on_signal(self, number: int, frame: Any) -> None:
        """Forward a stop signal to Dramatiq, except for a duplicate during a reload, which would kill the jobs."""
        is_first, is_new = not self._received_signals, number not in self._received_signals
        self._received_signals.add(number)
        if is_first or signal.SIGHUP not in self._received_signals:
            self._stop_worker_threads()
            if self._adapter:
                self._adapter.handle_stop_signal()
            if callable(self._previous_handler):
                self._previous_handler(number, frame)
        elif is_new:  # a reload raced with a stop, and the master obeys the last signal
            self._signal_master(signal.SIGTERM)
