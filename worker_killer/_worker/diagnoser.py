"""Schedule a worker's heap scans and traces, one at a time on a thread, and publish their results."""

import functools
import logging
import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from .._core.counter import RequestCounter
from .._core.log import log_event, log_exceptions, log_info
from .._core.threads import start_thread
from .._leaks import diagnosis_store
from .._leaks.diagnosis.result import Diagnosis, TraceTarget
from .._leaks.diagnosis.throttle import Throttle
from .._leaks.diagnosis_store import TraceRequest
from .._leaks.tracing.calls import CallTracker
from .._limiters.sampler import MemorySampler
from .._pool.store import PoolStore
from .._pool.worker_record import State
from .._system import processes
from .reporter import Reporter

if TYPE_CHECKING:
    from .._leaks.diagnosis.baseline import Baseline

CPU_BUDGET = 20.0  # seconds of CPU time for one heap scan
SCAN_TIMEOUT = 240.0  # seconds on the clock, which only a starved worker reaches
REPORT_TIMEOUT = 4.0  # for the result to be built, after the scan has been stopped
MAX_MEMORY_FRACTION, MAX_FIXED_MEMORY = 0.04, 8 * 1024**2  # of the RSS, and in bytes: what a scan may add
TRACE_TIMEOUT = 300.0
INSPECT_TRACE_TIMEOUT, IDLE_TRACE_TIMEOUT = 6.0, 1.0  # `inspect` waits this long for a trace, or for a request


@functools.cache
def _get_baseline(pid: int) -> Baseline | None:
    """Return the heap's baseline, which is measured once for each process, however often its settings change."""
    with log_exceptions("measuring the heap's baseline"):
        if processes.LINUX:
            from .._leaks.diagnosis.baseline import Baseline

            return Baseline()
    return None


class Diagnoser:
    def __init__(self, store: PoolStore, sampler: MemorySampler, counter: RequestCounter, reporter: Reporter) -> None:
        self.call_tracker: CallTracker | None = None
        """Set while a trace needs to be notified of each request or job."""
        self._store = store
        self._sampler = sampler
        self._counter = counter
        self._reporter = reporter
        self._record = sampler.record
        self._baseline = _get_baseline(os.getpid())
        self._thread: threading.Thread | None = None
        self._throttle: Throttle | None = None
        """Set while a heap scan runs."""
        self._scan_deadline = math.inf
        self._is_recycle_handled = False
        self._should_stop_trace = False

    @property
    def is_running(self) -> bool:
        """True while a heap scan runs."""
        return self._throttle is not None

    @property
    def _is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def handle_requests(self) -> None:
        """Start the scan that `worker-killer inspect` has requested, or the trace that a diagnosis has."""
        pid = self._record.pid
        is_inspected = diagnosis_store.is_requested(self._store, pid)
        if self._is_busy:
            self._should_stop_trace |= is_inspected
            self._stop_scan_if_needed()
        elif is_inspected:
            diagnosis_store.remove_request(self._store, pid)
            if blocked_reason := self._get_blocked_reason():
                diagnosis_store.write_response(self._store, pid, blocked_reason)
            else:
                self.call_tracker = CallTracker()
                self._start_scan(self._run_inspection, SCAN_TIMEOUT, is_serving=True)
        elif self._record.state is State.SERVING and (request := diagnosis_store.pop_trace_request(self._store)):
            self.call_tracker = CallTracker()
            self._start_thread(lambda: self._run_requested_trace(request))

    def run_for_recycle(self, *, is_serving: bool) -> bool:
        """Start this recycle's scan if one is due. Call until it returns True: the worker should then wait no longer.

        `is_serving` is True if this worker may still get requests, so that the scan must leave time for them.
        """
        self._should_stop_trace = True
        if not self._is_busy and not self._is_recycle_handled:
            self._is_recycle_handled = True
            self._start_recycle_scan(is_serving=is_serving)
        self._stop_scan_if_needed()
        if not (throttle := self._throttle):
            return not self._is_busy
        has_timed_out = time.monotonic() > self._scan_deadline + REPORT_TIMEOUT
        if not has_timed_out and not self._sampler.read_container_memory().is_about_to_fill:
            return False
        self.skip_for_recycle(f"the heap scan was stopped, as {throttle.stop_reason or 'the container is filling'}")
        return True

    def skip_for_recycle(self, reason: str) -> None:
        """Log that the scan which is due will not run. The pool's next recycle runs it instead."""
        if self.is_running:
            diagnosis_store.release_claim(self._store)
        if diagnosis_store.is_due(self._store):
            log_info("diagnosis_skipped", "pid %d exits without a diagnosis: %s", self._record.pid, reason)

    def _start_recycle_scan(self, *, is_serving: bool) -> None:
        if not diagnosis_store.is_due(self._store):
            return
        if blocked_reason := self._get_blocked_reason() or self._check_waiting_clients():
            self.skip_for_recycle(blocked_reason)
            return
        diagnosis_store.claim_next_diagnosis(self._store)
        # A job loop blocks for only slightly longer than drain_timeout.
        timeout = self._record.policy.drain_timeout + 1 if self._counter.counts_jobs else SCAN_TIMEOUT
        self._start_scan(self._run_recycle_scan, timeout, is_serving=is_serving)

    def _stop_scan_if_needed(self) -> None:
        if (throttle := self._throttle) and not throttle.stop_reason:
            reason = self._get_blocked_reason() or self._check_waiting_clients()
            if reason or time.monotonic() > self._scan_deadline:
                throttle.stop(reason or f"it timed out, having been given only {throttle.cpu_time:.1f}s of CPU time")
                self._scan_deadline = time.monotonic()

    def _get_blocked_reason(self) -> str | None:
        if not self._baseline:
            return "a diagnosis needs Linux's /proc"
        is_nearly_full = self._sampler.read_container_memory().is_nearly_full
        return "the container has too little free memory" if is_nearly_full else None

    def _check_waiting_clients(self) -> str | None:
        if self._counter.counts_jobs or self._record.is_serving:
            return None
        return None if any(record.is_serving for record in self._store.read_records()) else "no other worker is serving"

    def _start_scan(self, run: Callable[[Throttle], None], timeout: float, *, is_serving: bool) -> None:
        self._throttle = throttle = Throttle(CPU_BUDGET, is_serving=is_serving)
        self._scan_deadline = time.monotonic() + timeout
        self._start_thread(lambda: run(throttle))

    def _start_thread(self, target: Callable[[], None]) -> None:
        def run() -> None:
            with log_exceptions("the diagnosis"), suppress(OSError):
                target()
            self._throttle = self.call_tracker = None

        self._should_stop_trace = False
        try:
            self._thread = start_thread(run, "diagnosis")
        except RuntimeError:  # The process has reached its limit on threads.
            self._throttle = self.call_tracker = None
            raise

    # On the diagnosis thread

    def _scan_heap(self, throttle: Throttle) -> tuple[Diagnosis, list[TraceTarget]]:
        from .._leaks.diagnosis.analysis import diagnose_process

        assert self._baseline
        probe, record = self._sampler.probe, self._record
        before, previous_size = probe.read_usage(exact=True), record.diagnosis_size
        record.diagnosis_size = max_size = int(before.rss * MAX_MEMORY_FRACTION) + MAX_FIXED_MEMORY
        try:
            return diagnose_process(self._baseline, throttle)
        finally:
            probe.trim()
            record.diagnosis_size = min(max_size, previous_size + max(0, probe.read_usage(exact=True).uss - before.uss))
            self._throttle = None

    def _run_recycle_scan(self, throttle: Throttle) -> None:
        diagnosis, targets = self._scan_heap(throttle)
        if diagnosis.cause in ("incomplete", "none"):
            diagnosis_store.release_claim(self._store)
        self._publish(diagnosis, logging.WARNING)  # the recycle's level: the log may be the only persistent record
        self._request_trace(diagnosis, targets)

    def _run_inspection(self, throttle: Throttle) -> None:
        response: Diagnosis | str = "the diagnosis failed, as the worker's log shows"
        try:
            diagnosis, targets = self._scan_heap(throttle)
            started_at, request_count = time.monotonic(), self._counter.requests

            def has_timed_out() -> bool:
                is_idle = self._counter.requests == request_count
                return time.monotonic() - started_at > (IDLE_TRACE_TIMEOUT if is_idle else INSPECT_TRACE_TIMEOUT)

            is_traced = self._trace(diagnosis, targets, has_timed_out)
            self._publish(diagnosis, logging.INFO)
            response = diagnosis
            if not is_traced:
                self._request_trace(diagnosis, targets)
        finally:
            diagnosis_store.write_response(self._store, self._record.pid, response)

    def _request_trace(self, diagnosis: Diagnosis, targets: list[TraceTarget]) -> None:
        request = TraceRequest(diagnosis, targets, time.monotonic() + TRACE_TIMEOUT)
        diagnosis_store.write_trace_request(self._store, request)

    def _run_requested_trace(self, request: TraceRequest) -> None:
        if self._trace(request.diagnosis, request.targets, lambda: time.monotonic() > request.deadline):
            self._publish(request.diagnosis, logging.WARNING)
        elif self._is_trace_interrupted:
            diagnosis_store.write_trace_request(self._store, request)

    @property
    def _is_trace_interrupted(self) -> bool:
        return self._should_stop_trace or not self._record.is_serving

    def _trace(self, diagnosis: Diagnosis, targets: list[TraceTarget], has_timed_out: Callable[[], bool]) -> bool:
        """Add the app's line and route to `diagnosis`. Return False if the trace found nothing."""
        from .._leaks.tracing.trace import trace_leak

        assert self.call_tracker
        return bool(targets) and trace_leak(
            diagnosis, targets, self.call_tracker, lambda: self._is_trace_interrupted or has_timed_out()
        )

    def _publish(self, diagnosis: Diagnosis, level: int) -> None:
        if diagnosis.cause == "none":
            return
        retainer = diagnosis.leading_retainer
        variable, line, route = (retainer.name, retainer.source_line, retainer.route) if retainer else (None,) * 3
        log_event(level, "diagnosis", "%s", diagnosis, leak_variable=variable, leak_source_line=line, leak_route=route)
        self._reporter.emit_event("diagnosis", diagnosis, variable=variable, source_line=line, route=route)
        diagnosis_store.save(self._store, diagnosis)
