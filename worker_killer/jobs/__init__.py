"""Counting jobs and stopping between them: in any loop with `Jobs`, and through the queue plugins built on it."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Unpack

from .._core import settings
from .._core.cancellation import stopping
from .._core.counter import counter
from .._killers.loop import JobAdapter, LoopAdapter
from .._killers.process import find_external_master
from .._worker.startup import process

__all__ = ["Jobs"]


class JobOptions(settings.Options, total=False):
    max_jobs: int | str | None


class Jobs:
    """The limits for a loop that runs jobs. When one is reached, `stopping` is set between two jobs.

        jobs = Jobs(max_jobs=1000, max_memory="512MiB")
        while jobs.wanted():
            if message := queue.get(timeout=1):
                with jobs.running(message.name):
                    handle(message)

    Making one changes nothing until it is used, so it can be made in a module that web workers import too.
    """

    def __init__(self, **options: Unpack[JobOptions]) -> None:
        given: dict[str, object] = dict(options)
        variable = settings.PREFIX + "MAX_JOBS"
        label, limit = ("max_jobs", given.pop("max_jobs")) if "max_jobs" in given else (variable, os.getenv(variable))
        self._parsed_options = settings.from_arguments(given)
        if "max_jobs" in options or limit is not None:
            self._parsed_options["max_requests"] = settings.parse("max_requests", limit, label)
        if settings.is_flag("max_jobs"):
            flag = {"max_requests": settings.parse("max_requests", os.getenv(variable), variable)}
            self._parsed_options = settings.merge(flag, self._parsed_options)
        self.settings = settings.resolve(self._parsed_options)
        self._adapter: JobAdapter | None = None
        self._pid = 0

    def wanted(self) -> bool:
        """Return False once the loop should end, for a recycle or a stop signal."""
        self._attach_to_loop()
        self.wait_if_recycling()
        return not stopping.is_set()

    @contextmanager
    def running(self, name: str = "job") -> Iterator[None]:
        """Count the `with` block as one job called `name`. The block should include the job's acknowledgement."""
        self._attach_to_loop()
        self.begin(name, job := object())
        try:
            yield
        finally:
            self.end(job)
            self.wait_if_recycling()

    # What plugins use.

    @property
    def is_attached(self) -> bool:
        return self._pid == os.getpid()

    def attach(self, adapter: JobAdapter) -> None:
        """Make this process a job worker, and wait until its limits are in force."""
        self._pid = os.getpid()
        if process.adapter and not isinstance(process.adapter, LoopAdapter):  # a web worker keeps its server's adapter
            return
        self._adapter, counter.counts_jobs = adapter, True
        process.configure(self._parsed_options)
        process.attach(adapter=adapter)
        if isinstance(process.adapter, LoopAdapter) and process.adapter is not adapter:  # inside supervise()
            process.adapter.plugin_adapter = adapter
        deadline = time.monotonic() + 5
        while (worker := process.join_pool()) and not worker.has_applied_settings and time.monotonic() < deadline:
            worker.wake()
            time.sleep(0.002)

    def begin(self, name: str, job: object) -> None:
        """Record the start of a job called `name`. `job` is any object that identifies it until `end(job)`."""
        if self._adapter and self.is_attached:
            self._adapter.running_jobs.add(id(job))
            if recorder := counter.recorder:
                recorder.begin(id(job), tuple, ("", name))

    def end(self, job: object) -> None:
        if self._adapter and self.is_attached:
            self._adapter.running_jobs.discard(id(job))
            if recorder := counter.recorder:
                recorder.end(id(job))
            counter.requests += 1
            if counter.requests >= counter.wake_at:
                counter.wake()

    def wait_if_recycling(self) -> bool:
        """Call between two jobs. If a recycle is due, block until the stop is requested; return True if it is."""
        if not (adapter := self._adapter) or not self.is_attached or not (worker := process.join_pool()):
            return False
        if not worker.is_about_to_exit:
            return adapter.is_stop_requested
        deadline = time.monotonic() + process.settings.drain_timeout + 5
        adapter.parked_threads.add(key := object())
        try:
            while not adapter.is_stop_requested and worker.is_about_to_exit and time.monotonic() < deadline:
                worker.wake()
                time.sleep(0.005)
        finally:
            adapter.parked_threads.discard(key)
        return adapter.is_stop_requested

    def _attach_to_loop(self) -> None:
        if self.is_attached:
            return
        if isinstance(process.adapter, LoopAdapter):
            return self.attach(process.adapter)
        defaults = (signal.SIG_DFL, signal.default_int_handler)
        is_main_thread = threading.current_thread() is threading.main_thread()
        signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
        unhandled_signals: list[int] = [number for number in signal_numbers if signal.getsignal(number) in defaults]
        self.attach(LoopAdapter(find_external_master(self.settings), unhandled_signals))
