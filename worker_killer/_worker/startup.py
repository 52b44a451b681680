"""This process as a worker. Every entry point takes the same path:

`configure` adds its options; `attach` detects the server; the server calls `_start` before it serves; and that runs
`warmup` and starts the lifecycle's thread.
"""

import math
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from .. import _killers as killers
from .._core import settings
from .._core.cancellation import holds, stopping
from .._core.counter import counter
from .._core.log import escape_text, is_first_occurrence, log_exceptions, log_warning
from .._core.threads import sleep, start_thread
from .._killers.base import ServerAdapter
from .._killers.process import ProcessAdapter, get_program_name, is_supervised, notify_supervisor
from .._pool.master_info import MasterInfo
from .._pool.worker_record import RecycleReason
from .._system.memory import Probe
from .lifecycle import Worker
from .warmup import Warmup


@dataclass
class _ProcessState:
    """Everything that a forked child must not inherit."""

    may_be_worker: bool
    adapter: ServerAdapter | None = None
    worker: Worker | None = None
    requested_reason: RecycleReason | None = None
    """From a `retire()` that came before the worker existed."""
    warmup: Warmup = field(default_factory=Warmup)
    attach_lock: threading.Lock = field(default_factory=lambda: threading.Lock())  # gevent may have patched it since


class Process:
    def __init__(self) -> None:
        self._options: dict[str, Any] | None = None
        self.settings = settings.Settings()
        self._state = _ProcessState(may_be_worker=sys.platform != "win32")

    @property
    def adapter(self) -> ServerAdapter | None:
        return self._state.adapter

    @property
    def worker(self) -> Worker | None:
        return self._state.worker

    @property
    def warmup(self) -> Warmup:
        return self._state.warmup

    @property
    def is_configured(self) -> bool:
        return self._options is not None

    def configure(self, parsed_options: Mapping[str, Any]) -> None:
        """Merge one entry point's options with those of the others."""
        options = settings.merge(self._options or {}, parsed_options)
        self.settings = settings.resolve(options)
        self._options = options
        settings.warn_about_overridden_options(self.settings, jobs=counter.counts_jobs)
        counter.is_excluded = self.settings.compile_exclude_matcher()
        if sys.platform == "win32" and is_first_occurrence("Windows"):
            log_warning("recycling_disabled", "workers cannot be recycled on Windows; requests are passed through")
        if is_supervised():
            notify_supervisor(f"start_timeout {self.settings.start_timeout}")
        if self.worker:
            self.worker.settings = self.settings
            counter.wake_at = 0  # the next request wakes it

    def attach(self, *, is_serving: bool = False, adapter: ServerAdapter | None = None) -> None:
        """Detect the server and start the worker. Until `is_serving`, this process may be a master or a script."""
        state = self._state
        if state.adapter or not state.may_be_worker or not state.attach_lock.acquire(blocking=False):
            return
        try:
            with log_exceptions("detecting the server"):
                adapter = adapter or killers.detect_server(self.settings)
            state.adapter = adapter = adapter or (ProcessAdapter(self.settings) if is_serving else None)
        finally:
            state.attach_lock.release()
        if adapter:
            counter.set_tracking(
                tracks_calls=not adapter.capabilities.tracks_requests and not adapter.disabled_reason, recorder=None
            )
            counter.restart_code = adapter.capabilities.restart_code
            adapter.call_before_serving(lambda: self._start(is_serving))

    def join_pool(self) -> Worker | None:
        """Return the worker, which is created on first use: by then the server has changed user and patched modules."""
        state = self._state
        if (adapter := state.adapter) and not state.worker:
            if adapter.master and not is_supervised():
                notify_supervisor("nested")
            if not adapter.master and not isinstance(adapter, ProcessAdapter):  # which may be a mere script
                adapter.master = MasterInfo(os.getpid(), get_program_name())  # its own pool, for `list` and `leaks`
            state.worker = Worker(self.settings, adapter, Probe(os.getpid()), counter, stopping)
            state.worker.requested_reason = state.requested_reason
            state.worker.drain.background.record_event_loop()
        return state.worker

    def _start(self, is_serving: bool) -> None:
        worker = self.join_pool()
        assert worker
        assert self.adapter
        worker.finish_import()
        if self.adapter.capabilities.lifespan == "off" and not is_serving and not _is_in_event_loop():
            self.warmup.run(self.settings)
        worker.start(on_accepting=self._run_late_warmup)

    def _run_late_warmup(self) -> None:
        """Run the `warmup` functions that are still pending. The worker is serving, so a failure is only logged."""
        with log_exceptions("warmup"):
            self.warmup.run(self.settings)

    def load(self, import_app: Callable[[], Any]) -> Any:
        """Join the pool and return `import_app()`, for the entry points that run before the app."""
        self.attach()
        self.join_pool()
        return import_app()

    def report_start_error(self, error: object) -> None:
        """Store the last line of `error`, which is failing this worker's start, for the coordinator to log."""
        if self.worker:
            with suppress(OSError):
                self.worker.client.store.write(f"{os.getpid()}.error", str(error).strip().rpartition("\n")[2])

    # An app that is built before its server runs

    def wait_for_server(self) -> None:
        """Attach as soon as a server starts. The first request is too late, as a replacement gets none until ready."""
        if self.adapter or not self._state.may_be_worker or not is_first_occurrence("waiting for the server"):
            return
        killers.call_on_worker_start(self.attach)
        if is_supervised():
            if killers.will_serve():
                notify_supervisor("expected")
            if not killers.will_warm_up():  # this server offers no later moment before it accepts
                self.warmup.run(self.settings)
            start_thread(self._poll_for_server)

    def _poll_for_server(self) -> None:
        deadline = time.monotonic() + self.settings.start_timeout
        while not self.adapter and time.monotonic() < deadline:
            sleep(0.05)
            with log_exceptions("detecting the server"):
                if (adapter := killers.detect_server(self.settings)) and adapter.is_accepting():
                    self.attach(is_serving=True, adapter=adapter)

    # Calls from the app and the interpreter

    def wake(self) -> None:
        """Wake the lifecycle. The request path calls this at the first request, and when the count reaches a limit."""
        counter.wake_at = math.inf
        with log_exceptions("waking the lifecycle"):
            if not self.adapter and is_supervised():
                notify_supervisor("needs_a_request")
            self.attach(is_serving=True)
            is_first_request, counter.has_first_call = not counter.has_first_call, True
            if self.worker:
                if is_first_request and not counter.counts_jobs:
                    self.worker.drain.background.record_first_request()
                self.worker.wake()

    def retire(self, reason: str) -> None:
        state = self._state
        detail = escape_text(reason)
        state.requested_reason = state.requested_reason or RecycleReason("retire", detail, not counter.requests)
        if state.worker:
            state.worker.requested_reason = state.requested_reason
            state.worker.wake()
        elif not state.adapter and is_first_occurrence("early retire"):
            log_warning("retire_too_early", "retire(%r) is deferred until this process serves as a worker", detail)

    def reset_after_fork(self) -> None:
        """Forget the parent's worker. A master's child may be a worker with a preloaded app; a worker's is not."""
        # A master that called its app before forking looked like a process that nothing would restart.
        parent_was_script = isinstance(self.adapter, ProcessAdapter) and bool(self.adapter.disabled_reason)
        parent_was_worker = self.adapter is not None and not parent_was_script
        self._state = _ProcessState(may_be_worker=self._state.may_be_worker and not parent_was_worker)
        counter.reset()
        holds.clear()
        if self.is_configured:
            self.attach()


def _is_in_event_loop() -> bool:
    asyncio = sys.modules.get("asyncio")
    return bool(asyncio and asyncio._get_running_loop())


process = Process()
counter.wake = process.wake
if sys.platform != "win32":
    os.register_at_fork(after_in_child=process.reset_after_fork)
    if is_supervised() and "uvicorn.main" in sys.modules:
        notify_supervisor("serves")


def retire(reason: str = "asked by the app") -> None:
    """Queue this worker for an ordinary recycle, replacement first and drained, and return at once."""
    process.retire(reason)
