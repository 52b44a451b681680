"""One worker's life, on a thread of its own: start, serve until the coordinator commands a drain, drain, and exit.

This is the only module that changes a worker's state. `_coordinator/scheduling.py` decides when it may drain.
"""

import math
import time
from collections.abc import Callable
from contextlib import suppress

from .._core.backoff import compute_backoff
from .._core.cancellation import Token
from .._core.counter import RequestCounter
from .._core.log import escape_text, log_error, log_exceptions, log_fields
from .._core.settings import Settings
from .._core.threads import start_thread
from .._core.units import format_duration
from .._killers.base import ServerAdapter
from .._killers.custom import CustomKillerAdapter
from .._limiters.limits import create_pool_policy
from .._limiters.sampler import MemorySampler
from .._pool.commands import DrainOrder, ShedLevel
from .._pool.worker_record import DRY_RUN, GROWTH_FACTOR, MEMORY_CAUSES, RecycleReason, State
from .._system import processes, prometheus_files
from .._system.memory import Probe
from .._system.sources import SourceChecker
from .drain import POLL_INTERVAL, Drain
from .import_first import release_successor_before_teardown, wait_for_predecessor
from .monitor import Monitor
from .pool_client import SYNC_INTERVAL, PoolClient
from .reporter import Reporter
from .shutdown import list_descendants, monitor_shutdown
from .stop_signal import StopSignalHandler
from .strategy import StrategyTracker

FREE_EARLY_RECYCLES = 2  # consecutive workers that may reach a limit at once before the pool backs off
MAX_BACKOFF = 300.0


class Worker:
    def __init__(
        self, settings: Settings, server: ServerAdapter, probe: Probe, counter: RequestCounter, stopping: Token
    ) -> None:
        """Join the pool. `start` runs the rest."""
        self.settings = settings
        """Another thread replaces these when a middleware is built late."""
        self.requested_reason: RecycleReason | None = None
        """From `retire()`."""
        self.client = PoolClient(probe.pid, server.master)
        self.drain = Drain(server, counter, settings.drain_timeout)
        self._server = server
        self._counter = counter
        self._stopping = stopping
        self._record = self.client.own_record
        self._status = self.client.status
        self._sampler = MemorySampler(self._record, probe, lambda: self.client.pool_state)
        self._reporter = Reporter(self.client, self._sampler, counter)
        self._strategy = StrategyTracker(self.client, self.drain.background)
        self._sources = SourceChecker()
        self._stop_handler = StopSignalHandler(self.client, self.drain, stopping)
        self._applied_settings: Settings | None = None
        self._skipped_causes: set[str] = set()
        self._server_limit: int | None = None
        self._rss_when_queued = 0
        self._failed_kill_count = 0
        self._is_killed = False
        self._next_sync_at = self._predecessor_wait = 0.0
        self.client.master.notify("starting")

    def finish_import(self) -> None:
        """Mark the end of the app's import, and block while a predecessor rules out lifespan start-up."""
        if self._server.supports_import_first and not self._server.is_accepting():
            with log_exceptions("waiting for the predecessor"):
                self._record.import_duration = processes.get_age(self._record.start_ticks)
                self._strategy.conflicts.record_import()
                self._predecessor_wait = wait_for_predecessor(self.client, self._server)
                self._server.extend_lifespan_timeout(self._predecessor_wait)

    def start(self, on_accepting: Callable[[], None] = lambda: None) -> None:
        start_thread(lambda: self._run(on_accepting))

    def _run(self, on_accepting: Callable[[], None]) -> None:
        """Run the lifecycle. Each step returns early if the server stops this worker, which then does the rest."""
        log_fields.set(self._reporter.get_log_fields)
        with log_exceptions("the worker's lifecycle"):
            if self._wait_until(self._server.is_accepting):
                on_accepting()
                self._begin_serving()
            while self._is_serving:  # a second time only if the Killer raised
                if order := self._serve_until_drain():
                    self._drain_requests(order)
                    self._run_diagnosis()
                    self._exit()
        if self.client.is_detached:
            self.client.wakeup.close()
        elif self.drain.adapter.is_stopping():
            self._stop_handler(is_urgent=True)

    @property
    def _is_stopped(self) -> bool:
        return self._status.state is State.STOPPED or self.drain.adapter.is_stopping()

    @property
    def _is_serving(self) -> bool:
        return self._status.state in (State.SERVING, State.QUEUED) and not self._is_stopped

    def _wait_until(self, condition: Callable[[], bool], interval: float = POLL_INTERVAL) -> bool:
        """Poll `condition`. Return False as soon as the server stops this worker."""
        while not self._is_stopped:
            if condition():
                return True
            self._wait(interval)
        return False

    def _wait(self, timeout: float) -> None:
        """Wait for `timeout` seconds or until woken, and keep the record and the command up to date."""
        if self.client.wakeup.wait(timeout) or time.monotonic() >= self._next_sync_at:
            self._record.requests = self._counter.requests
            self._sampler.measure()
            self._next_sync_at = time.monotonic() + self.client.synchronize()

    # STARTING -> SERVING

    def _begin_serving(self) -> None:
        record, client = self._record, self.client
        self._server.install_stop_handler(self._stop_handler)
        self._measure_baseline()
        self._sampler.measure_start()
        record.start_duration -= self._predecessor_wait
        record.started_at = time.monotonic()
        self._status.transition_to(State.SERVING)
        self._apply_settings()
        client.master.notify("running")
        limits = self._monitor.limits
        self._strategy.log_start(self._server.name, limits)
        self._reporter.report_start(limits, is_dry_run=self.settings.dry_run)

    def _apply_settings(self) -> None:
        settings, record = self.settings, self._record
        adapter = CustomKillerAdapter(settings.killer, self._server) if settings.killer else self._server
        self.drain.adapter, self.drain.timeout = adapter, settings.drain_timeout
        self._reporter.callbacks = settings.on_event
        record.policy = create_pool_policy(settings)
        record.prometheus_directory = prometheus_files.get_directory()
        record.disabled_reason = adapter.disabled_reason or (DRY_RUN if settings.dry_run else "")
        self._strategy.configure(settings, adapter)
        record.keeps_backlog = adapter.capabilities.keeps_backlog
        if not adapter.disabled_reason:
            record.ports = sorted(adapter.drainer.get_ports()) if adapter.drainer else []
        record.has_clients = not self._counter.counts_jobs and bool(record.ports or self.client.master.can_overlap)
        if not record.disabled_reason:
            self._server_limit = self._server_limit or adapter.take_request_limit()
        self._monitor = Monitor(settings, self.client, self._sampler, self._counter, self._reporter, self._server_limit)
        self._skipped_causes.clear()
        self._applied_settings = settings

    # SERVING -> QUEUED

    def _serve_until_drain(self) -> DrainOrder | None:
        """Return the order under which to drain, or None if the server has stopped this worker."""
        while self._is_serving:
            delay = SYNC_INTERVAL
            with log_exceptions("sampling this worker"):
                if self._applied_settings is not self.settings:
                    self._apply_settings()
                if reason := self._monitor.check_limits() or self.requested_reason:
                    self._handle_limit(reason)
                if self._status.state is State.SERVING:
                    self._strategy.update_if_due()
                delay = self._monitor.next_check_at - time.monotonic()
            with log_exceptions("synchronizing with the pool"):
                delay = min(delay, self.client.synchronize())
                self._record.blocked_reason = self.client.command.blocked_reason
                self.drain.background.endless_names = self.client.pool_state.endless_tasks
                if order := self._get_drain_order():
                    self._record.blocked_reason = self._get_drain_blocked_reason(order)
                    if not self._record.blocked_reason:
                        return order
                    delay = min(delay, 2 * POLL_INTERVAL)
                self._reporter.report_progress()
            self.client.wakeup.wait(delay)
        return None

    def _handle_limit(self, reason: RecycleReason) -> None:
        record = self._record
        record.exceeds_memory_limit |= reason.cause in MEMORY_CAUSES
        if self._status.state is State.SERVING and reason.cause not in self._skipped_causes:
            self._reporter.reason = reason
            self._reporter.suspect = self._monitor.leaks.find_suspect_route(self._monitor.take_sample())
            self._reporter.emit_event("limit", reason)
            suspect = self._monitor.leaks.format_suspect(reason)
            if record.disabled_reason:
                self._skipped_causes.add(reason.cause)
                if self.settings.dry_run and not record.dry_run_cause:
                    record.dry_run_cause = reason.cause
                self._reporter.report_skipped_recycle(reason, suspect, is_dry_run=self.settings.dry_run)
            elif not self._is_stopped:  # which can happen during the callback
                early_count = self.client.pool_state.early_recycle_count + 1 if reason.is_early_recycle else 0
                delay = compute_backoff(early_count - FREE_EARLY_RECYCLES, initial=2.0, maximum=MAX_BACKOFF)
                record.reason = reason
                record.needs_command = not self._counter.counts_jobs  # no client waits for a job worker
                self._join_queue(delay)
                self._reporter.report_recycle(reason, delay, suspect)
        if reason.cause == "command":  # an operator's recycle replaces job workers one by one too
            record.needs_command = True
        if reason.cause == "command" or record.rss > self._rss_when_queued * GROWTH_FACTOR:  # it is a leak after all
            record.not_before = min(record.not_before, time.monotonic())

    def _join_queue(self, delay: float) -> None:
        self._record.not_before = time.monotonic() + delay
        self._rss_when_queued = self._record.rss
        self._strategy.update()
        self._status.transition_to(State.QUEUED)

    def _get_drain_order(self) -> DrainOrder | None:
        order, record = self.client.command.drain, self._record
        if self._status.state is not State.QUEUED:
            return None
        if record.not_before > time.monotonic() and (self._failed_kill_count or not order):
            return None
        return order or (None if record.needs_command else DrainOrder(is_stop_first=True))

    def _get_drain_blocked_reason(self, order: DrainOrder) -> str:
        """Return what this worker must wait for before it obeys `order`, or an empty string."""
        adapter = self.drain.adapter
        if not adapter.may_drain():
            return "a job is running"
        if order.is_urgent:
            return ""
        checks_sources = order.is_stop_first and adapter.capabilities.imports_app
        error = self._sources.find_compile_error(self.settings.start_timeout) if checks_sources else None
        self._reporter.report_source_error(error)
        if error:
            return "a source file does not compile"
        if order.is_last_accepting and not self._advance_diagnosis(is_serving=True):  # clients would wait for it later
            return "its heap is being diagnosed"
        if order.is_last_accepting and not self.drain.prepare_last_worker():
            return "it waits for a moment with no request, hold() or background task running"
        return ""

    # DRAINING

    def _drain_requests(self, order: DrainOrder) -> None:
        record, drain, client = self._record, self.drain, self.client
        self._status.transition_to(State.DRAINING)
        started_at = record.drain_started_at = time.monotonic()

        def is_drained() -> bool:
            is_finished = drain.is_finished(client.command.shed_level)
            record.drain_timeout_exceeded = time.monotonic() - started_at > drain.timeout
            record.blocked_reason = drain.blocked_reason
            return is_finished

        with log_exceptions("the drain"):  # a worker that has stopped accepting must still exit
            drain.adapter = drain.adapter.prepare_for_drain()
            drain.stop_accepting()
            client.master.notify("draining")
            client.publish()
            self._stopping.set()
            self._reporter.emit_event("drain", record.reason)
            drain.begin(started_at, order)
            self._wait_until(is_drained)
            time.sleep(POLL_INTERVAL)  # for a thread that the last request started, and that has yet to enter hold()
            is_finished = self._wait_until(is_drained)
            suspect = self._monitor.leaks.format_suspect(record.reason) if record.reason else None
            self._reporter.report_drain(drain, order, suspect, is_finished=is_finished)
            client.synchronize()

    def _run_diagnosis(self) -> None:
        self._wait_until(lambda: self._advance_diagnosis(is_serving=not self.drain.adapter.drainer), interval=0.05)

    def _advance_diagnosis(self, *, is_serving: bool) -> bool:
        """Diagnose a worker that is recycled for memory. Return False while it should wait for the result."""
        diagnoser, reason = self._monitor.leaks.diagnoser, self._record.reason
        if diagnoser and reason and reason.cause in MEMORY_CAUSES:
            with log_exceptions("the diagnosis"), suppress(OSError):
                if self.client.command.shed_level < ShedLevel.BACKGROUND:
                    return diagnoser.run_for_recycle(is_serving=is_serving)
                diagnoser.skip_for_recycle("the container is filling")
        return True

    # DRAINING -> EXITING

    def _exit(self) -> None:
        adapter, record = self.drain.adapter, self._record
        if self._is_stopped:
            return
        self._reporter.emit_event("exit", record.reason)
        if adapter.drainer:
            with log_exceptions("closing idle connections"):
                adapter.drainer.close_idle_connections()
        with suppress(OSError):
            record.child_start_ticks = list_descendants(self.client)
        self._status.transition_to(State.EXITING)
        if self._status.state is not State.EXITING:  # the server has stopped this worker meanwhile
            return
        self.client.publish()
        if adapter.drainer:
            self.client.master.notify("exiting")
        release_successor_before_teardown(self.client)
        try:
            adapter.kill()
        except Exception as error:
            self._failed_kill_count += 1
            delay = compute_backoff(self._failed_kill_count, initial=1.0, maximum=MAX_BACKOFF)
            message = "terminating pid %d failed; the next attempt is in %s: %s"
            log_error("kill_failed", message, record.pid, format_duration(delay), escape_text(error, 1000))
            self._join_queue(delay)
        else:
            self._is_killed = True
            monitor_shutdown(self.client, self.drain, self._wait)

    # For other threads

    def wake(self) -> None:
        """Wake the lifecycle thread to check the limits now. Also called just before the app's first request."""
        self._measure_baseline()
        if self._status.state not in (State.DRAINING, State.EXITING):
            self.client.wakeup.wake(self.client.wakeup.address)

    def detach(self) -> None:
        """Stop acting for another process, which has exited or now runs the library itself."""
        self.client.is_detached = True
        self._status.stop()
        self.wake()

    @property
    def has_applied_settings(self) -> bool:
        return self._is_stopped or self._applied_settings is self.settings

    @property
    def is_about_to_exit(self) -> bool:
        """The lifecycle is about to call the Killer, so a job worker should take no other job."""
        record, state = self._record, self._status.state
        if record.disabled_reason or self._is_killed or self._is_stopped:
            return False
        is_at_limit = state is State.SERVING and self._counter.requests >= (record.max_requests or math.inf)
        return is_at_limit or state in (State.DRAINING, State.EXITING) or bool(self._get_drain_order())

    def _measure_baseline(self) -> None:
        self._record.baseline_rss = self._record.baseline_rss or self._sampler.probe.read_rss()
