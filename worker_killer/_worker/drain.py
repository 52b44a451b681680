"""Waiting for what a recycled worker still has open. Each kind of work has its own timeout, and its own way to end."""

import math
import threading
import time
from dataclasses import dataclass

from .._core.cancellation import holds
from .._core.counter import RequestCounter
from .._core.log import log_exceptions, log_info
from .._core.units import format_count, format_duration
from .._killers.base import Drainer, ServerAdapter
from .._pool.commands import DrainOrder, ShedLevel
from .._system.sockets import reset_on_close
from .background import BackgroundWork, format_names, name_endless_work

POLL_INTERVAL = 0.02
STREAM_POLL_INTERVAL = 0.2
IDLE_TIMEOUT = 2.0
"""How long a connection must have been idle to be closed early: its client may be about to reuse it."""
SHORT_IDLE_TIMEOUT = 0.25
"""The same when only a request in transit is waited for: after `prepare_last_worker`, or in a full container."""
CANCELLATION_TIMEOUT = 4.0
"""For aborted requests to end. hypercorn cancels them only after 3 s."""


@dataclass
class DrainTimeouts:
    """Seconds from the start of the drain."""

    idle_connections: float
    streams: float
    """WebSockets and EventSource requests, whose clients reconnect. They are closed cleanly."""
    background: float
    """Holds, and the tasks and greenlets that requests started."""
    requests: float
    """All other requests. They are aborted, so that their clients know."""

    def shed(self, level: ShedLevel) -> None:
        """Set the timeout to zero for each kind of work up to `level`."""
        if level >= ShedLevel.IDLE_CONNECTIONS:
            self.idle_connections = 0
        if level >= ShedLevel.STREAMS:
            self.streams = 0
        if level >= ShedLevel.BACKGROUND:
            self.background = 0
        if level >= ShedLevel.REQUESTS:
            self.requests = 0


class Drain:
    """Call `begin`, and then `is_finished` until it returns True."""

    def __init__(self, adapter: ServerAdapter, counter: RequestCounter, timeout: float) -> None:
        self.adapter = adapter
        self.timeout = timeout
        """The `drain_timeout` option."""
        self.background = BackgroundWork()
        self.blocked_reason = ""
        """Set once only long requests are left."""
        self._counter = counter
        self._stop_accepting_lock = threading.Lock()
        self._ports: set[int] = set()
        self._idle_timeout = IDLE_TIMEOUT
        self._preparation_started_at: float | None = None
        self._endless_tasks: set[object] = set()
        """The holds and background tasks that have outlasted `prepare_last_worker`."""
        self._aborted_at = math.inf

    @property
    def _has_aborted(self) -> bool:
        return self._aborted_at < math.inf

    # Before the drain

    def prepare_last_worker(self) -> bool:
        """Do all the waiting that the last accepting worker can do while it still accepts. Call it repeatedly.

        Return True once connections have been told to close, at a moment with no request, hold or background task
        running, or after `drain_timeout`.
        """
        if not (drainer := self.adapter.drainer):
            return True
        tasks = {*holds, *self.background.find_started_by_requests()}
        if self._preparation_started_at is None:
            self._preparation_started_at = time.monotonic()
            self._endless_tasks = set(tasks)
            self._close_after_responses(drainer)
        self._endless_tasks &= tasks
        elapsed = time.monotonic() - self._preparation_started_at
        if self.adapter.capabilities.keeps_alive and elapsed < IDLE_TIMEOUT:
            return False
        self._idle_timeout = SHORT_IDLE_TIMEOUT
        request_count = max(len(self._counter.running_calls), drainer.count_requests())
        has_requests = request_count > len([*self._counter.streams, *drainer.get_streams()])  # streams do not end
        return not (tasks or has_requests) or elapsed > self.timeout

    def stop_accepting(self) -> None:
        """Stop accepting, once: both a recycle and the server's stop signal may call this."""
        if (drainer := self.adapter.drainer) and self._stop_accepting_lock.acquire(blocking=False):
            self._ports = drainer.get_ports()
            self._close_after_responses(drainer)
            drainer.stop_accepting()

    def _close_after_responses(self, drainer: Drainer) -> None:
        if not self._counter.closes_connections:
            self._counter.close_connections()
            drainer.close_after_responses()

    # The drain

    def begin(self, started_at: float, order: DrainOrder) -> None:
        capabilities = self.adapter.capabilities
        request_timeout = max(self.timeout, capabilities.request_timeout)
        self._timeouts = DrainTimeouts(
            idle_connections=0 if order.is_last_accepting or order.is_urgent else self.timeout,
            streams=max(self.timeout, capabilities.custom_graceful_timeout),
            background=self.timeout,
            requests=capabilities.builtin_recycle_timeout if order.is_last_accepting else request_timeout,
        )
        self._order = order
        self._started_at = self._busy_at = self._next_stream_poll_at = started_at
        self._requests_ended_at = self._aborted_at = math.inf
        self._initial_work = self._get_background_work()
        self._closed_stream_count = 0
        self._next_log_after = 0.0

    def is_finished(self, shed_level: ShedLevel) -> bool:
        """Close whatever has timed out or is within `shed_level`, and return True if nothing is left to wait for."""
        self._timeouts.shed(shed_level)
        if shed_level >= ShedLevel.REQUESTS:
            self._idle_timeout = SHORT_IDLE_TIMEOUT
        now = time.monotonic()
        elapsed = now - self._started_at
        if (drainer := self.adapter.drainer) and not self._has_aborted:
            self._close_expired_streams(drainer, now)
            if self._has_open_requests(drainer, now, include_idle=elapsed < self._timeouts.idle_connections):
                self._requests_ended_at = math.inf
                if elapsed < self._timeouts.requests or not self._is_busy():
                    self._report_long_drain(elapsed)
                    return False
                self._aborted_at = now
                reset_on_close(self._ports)  # an orderly close would pass for the end of a response that has no length
                drainer.abort_requests()
        self.blocked_reason = ""
        self._requests_ended_at = min(self._requests_ended_at, now)
        return self._is_background_finished(now)

    def has_uncancellable_requests(self) -> bool:
        """Return True if aborted requests still run, as on a thread, so that the shutdown would wait for them."""
        return time.monotonic() - self._aborted_at > CANCELLATION_TIMEOUT and self._is_busy()

    def format_abandoned_work(self, shed_level: ShedLevel) -> str:
        """Describe the requests, connections and tasks still open when the drain ended at `shed_level`; "" if none."""
        tasks = self._get_unfinished_tasks()
        has_timed_out = shed_level or time.monotonic() - self._started_at > self.timeout
        drainer = self.adapter.drainer
        streams = format_count(self._closed_stream_count, "WebSocket or EventSource streams")
        parts = [
            (self._closed_stream_count, f"{streams} closed (clients should reconnect)"),
            (holds, f"{format_count(len(holds), 'hold() blocks')} unfinished"),
            (tasks, f"{format_count(len(tasks), 'background tasks')} unfinished ({format_names(tasks)})"),
            (self._has_aborted, "running requests aborted"),
            (
                has_timed_out and not self._has_aborted and drainer and drainer.has_connections(),
                "idle connections closed",
            ),
        ]
        return ", ".join(text for applies, text in parts if applies)

    def name_endless_tasks(self, shed_level: ShedLevel) -> list[str]:
        """Return the names of the background loops that have outlasted a whole `drain_timeout`."""
        tasks = self._endless_tasks | (self._initial_work if not shed_level and not self._has_aborted else set())
        return name_endless_work(tasks & self._get_unfinished_tasks())

    def _get_unfinished_tasks(self) -> set[object]:
        return self.background.find_started_by_requests() if self.adapter.drainer else set()

    def _report_long_drain(self, elapsed: float) -> None:
        """Once only long requests are left, set `blocked_reason`, and log it at growing intervals."""
        remaining = self._timeouts.requests - elapsed
        if elapsed < max(self.timeout, self._timeouts.streams) + 2 * IDLE_TIMEOUT or remaining <= 0:
            return
        self.blocked_reason = f"requests are still running, and will be aborted in {format_duration(remaining)}"
        if elapsed > self._next_log_after:
            self._next_log_after = elapsed * 4
            log_info("drain_slow", "the drain has lasted %s: %s", format_duration(elapsed), self.blocked_reason)

    def _has_open_requests(self, drainer: Drainer, now: float, *, include_idle: bool) -> bool:
        has_connections = drainer.has_connections()
        if has_connections and include_idle:  # skip the more expensive check of what is running
            self._busy_at = now - IDLE_TIMEOUT / 2
            return True
        if self._is_busy():
            self._busy_at = now
            return True
        return has_connections and now - self._busy_at <= self._idle_timeout

    def _is_busy(self) -> bool:
        return bool(self._counter.running_calls or (self.adapter.drainer and self.adapter.drainer.is_busy()))

    def _close_expired_streams(self, drainer: Drainer, now: float) -> None:
        # A pool of one may keep a list of its clients in memory. Timed from their opening, they reconnect sooner.
        is_timed_from_opening = self._order.is_only_worker or self._order.is_last_accepting
        has_expired = now - self._started_at >= self._timeouts.streams
        if now < self._next_stream_poll_at or not (is_timed_from_opening or has_expired):
            return
        self._next_stream_poll_at = now + STREAM_POLL_INTERVAL
        for stream in [*self._counter.streams, *drainer.get_streams()]:
            blocks_new_clients = stream.is_websocket and self._order.is_last_accepting
            if has_expired or blocks_new_clients or now - stream.opened >= self._timeouts.streams:
                with log_exceptions("closing a stream"):
                    stream.close()
                self._closed_stream_count += 1

    def _get_background_work(self) -> set[object]:
        return {*holds, *self._get_unfinished_tasks()} - self._endless_tasks

    def _is_background_finished(self, now: float) -> bool:
        """Return True if no background work is left. Work begun during the drain is timed from the last request."""
        if self._has_aborted or now - self._requests_ended_at >= self._timeouts.background:
            return True
        work = self._get_background_work()
        if now - self._started_at >= self._timeouts.background:
            work -= self._initial_work
        if self._endless_tasks and now - self._requests_ended_at >= IDLE_TIMEOUT:
            work &= holds  # clients are waiting, and these tasks may be endless too
        return not work
