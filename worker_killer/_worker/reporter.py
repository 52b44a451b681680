"""What a worker reports about itself, in the log and to `on_event`."""

import logging
import time
from collections.abc import Callable

from .._core.callbacks import CallbackRunner
from .._core.counter import RequestCounter
from .._core.events import Event, Kind, Sample
from .._core.log import escape_text, is_first_occurrence, log_error, log_event, log_exceptions, log_warning
from .._core.units import format_duration, format_size
from .._killers.base import ONE_REQUEST_PER_PROCESS
from .._limiters.sampler import MemorySampler
from .._limiters.worker_memory import EARLY_AGE, MaxMemory
from .._pool.commands import DrainOrder
from .._pool.worker_record import MEMORY_CAUSES, DrainResult, RecycleReason, State, Strategy
from .drain import Drain
from .pool_client import PoolClient

LONG_WAIT = 15.0  # seconds in the queue until the reason is first logged


class Reporter:
    def __init__(self, client: PoolClient, sampler: MemorySampler, counter: RequestCounter) -> None:
        self.callbacks: tuple[Callable[[Event], object], ...] = ()
        """The `on_event` option."""
        self.reason: RecycleReason | None = None
        """Why this worker is being recycled, or in a dry run would be."""
        self.suspect: str | None = None
        """The route that the leak report ranks first, once the worker has reached a limit."""
        self._client = client
        self._record = client.own_record
        self._probe = sampler.probe
        self._counter = counter
        self._runner = CallbackRunner("on_event", is_urgent=lambda: sampler.read_container_memory().is_nearly_full)
        self._long_wait = LONG_WAIT
        self._reported_failure_total = 0
        self._has_reported_late_replacement = False

    def get_log_fields(self) -> dict[str, object]:
        record = self._record
        record.state = self._client.status.state
        return {
            "worker_pid": record.pid,
            "worker_state": record.public_state,
            "worker_age": round(time.monotonic() - record.started_at, 1),
            "worker_requests": record.requests,
            "worker_rss": record.rss,
            "recycle_cause": self.reason and self.reason.cause,
            "recycle_reason": self.reason and self.reason.detail,
            "leak_suspect": self.suspect,
        }

    def emit_event(self, kind: Kind, reason: object, **fields: str | None) -> None:
        """Call the `on_event` callbacks, and wait for them within the runner's timeout."""

        def call_callbacks() -> None:
            for callback in self.callbacks:
                with log_exceptions("on_event"):
                    callback(event)

        if self.callbacks:
            with log_exceptions("on_event"):
                age = time.monotonic() - self._record.started_at
                sample = Sample(self._counter.requests, age, self._probe.read_rss())
                event = Event(kind, self._record.pid, str(reason), sample, self.suspect, **fields)
                self._runner.run(call_callbacks)

    def report_start(self, limits: object, *, is_dry_run: bool) -> None:
        """Warn of whatever restricts this worker's recycling, and emit the `start` event."""
        record = self._record
        if not record.disabled_reason:
            self._client.log_missing_coordinator()
        elif record.disabled_reason != ONE_REQUEST_PER_PROCESS and not is_dry_run:
            message = "pid %d will never be recycled: %s"
            self._client.log_once(logging.WARNING, "recycling_disabled", message, record.pid, record.disabled_reason)
        self.emit_event("start", limits)

    def report_source_error(self, error: str | None) -> None:
        self._record.source_error = escape_text(error or "", 500)
        if error and is_first_occurrence(error):
            message = "pid %d keeps serving for up to start_timeout, as a replacement may fail to import: %s"
            log_error("source_invalid", message, self._record.pid, self._record.source_error)

    def report_drain(self, drain: Drain, order: DrainOrder, suspect: str | None, *, is_finished: bool) -> None:
        """Log the work that `drain` leaves unfinished, and put its result in the record."""
        record, command = self._record, self._client.command
        if abandoned := drain.format_abandoned_work(command.shed_level) if is_finished else "":
            abandoned += f"; {command.shed_reason}" if command.shed_reason else ""
            log_warning("forced_close", "pid %d ended its drain with work still open: %s", record.pid, abandoned)
            self.emit_event("forced_close", abandoned)
        strategy = Strategy.STOP_FIRST if order.is_stop_first else record.get_strategy(self._client.pool_size)
        duration = time.monotonic() - record.drain_started_at
        endless_tasks = drain.name_endless_tasks(command.shed_level)
        record.drain_result = DrainResult(duration, bool(abandoned), suspect, strategy, endless_tasks)
        if names := drain.background.name_interrupted_threads():
            message = "pid %d exits while daemon threads are at work: %s. Run their jobs inside hold()"
            log_warning("thread_interrupted", message, record.pid, names)

    def report_recycle(self, reason: RecycleReason, delay: float, suspect: str | None) -> None:
        record = self._record
        details = self._format_details(reason, suspect)
        if delay:
            details += f"; backing off for {format_duration(delay)}, as new workers keep reaching this limit"
        log_event(_get_log_level(reason), "recycle", "recycling pid %d: %s", record.pid, details)
        age = time.monotonic() - record.started_at
        if reason.cause == MaxMemory.cause and age < EARLY_AGE:  # a fast leak and a warmup look alike
            self._client.log_once(
                logging.WARNING,
                "limit_reached_early",
                "pid %d reached max_memory only %s after it started with rss=%s. That may be warmup rather than a"
                " leak: if workers stop growing in a dry run, raise max_memory",
                *(record.pid, format_duration(age), format_size(record.baseline_rss)),
            )
        self.emit_event("recycle", reason)

    def report_skipped_recycle(self, reason: RecycleReason, suspect: str | None, *, is_dry_run: bool) -> None:
        pid, details = self._record.pid, self._format_details(reason, suspect)
        if is_dry_run:
            log_event(_get_log_level(reason), "dry_run_recycle", "dry run: would recycle pid %d: %s", pid, details)
        else:
            message = "pid %d keeps serving despite %s, as it cannot be recycled: %s"
            self._client.log_once(logging.ERROR, "recycle_skipped", message, pid, details, self._record.disabled_reason)

    def report_progress(self) -> None:
        """Report what the coordinator's command says about this worker's replacement, and a long wait for it."""
        command, record = self._client.command, self._record
        if command.failure_total > self._reported_failure_total:
            self._reported_failure_total = command.failure_total
            self.emit_event("replacement_failed", command.failure_reason)
        if command.is_replacement_late and not self._has_reported_late_replacement:
            self._has_reported_late_replacement = True
            reason = f"not serving after start_timeout={format_duration(record.policy.start_timeout)}"
            message = "the replacement of pid %d is %s; the old worker keeps serving"
            log_warning("replacement_late", message, record.pid, reason)
            self.emit_event("replacement_late", reason)
        waited = time.monotonic() - record.not_before
        if self._client.status.state is State.QUEUED and record.blocked_reason and waited > self._long_wait:
            self._long_wait *= 4
            message = "pid %d has waited %s to be recycled: %s"
            log_warning("recycle_delayed", message, record.pid, format_duration(waited), record.blocked_reason)

    def _format_details(self, reason: RecycleReason, suspect: str | None) -> str:
        record = self._record
        age = format_duration(time.monotonic() - record.started_at)
        details = f"{reason} (worker: age={age} {self._counter.unit}={record.requests} rss={format_size(record.rss)})"
        return f"{details}; suspect: {suspect}" if suspect else details


def _get_log_level(reason: RecycleReason) -> int:
    """Return WARNING for memory, as a leak should be seen at usual production levels. A count or an age is routine."""
    return logging.WARNING if reason.cause in MEMORY_CAUSES else logging.INFO
