"""The server's own stop signal, which cancels any recycle."""

import _thread
import os
import time
from contextlib import suppress

from .._core.cancellation import Token, holds
from .._pool.worker_record import State
from .drain import IDLE_TIMEOUT, POLL_INTERVAL, Drain
from .pool_client import PoolClient


class StopSignalHandler:
    """Sets `stopping` and passes the signal on: at once, or after a short drain during a `hold()` or a recycle."""

    def __init__(self, client: PoolClient, drain: Drain, stopping: Token) -> None:
        self._client = client
        self._drain = drain
        self._stopping = stopping
        self._pid = os.getpid()
        self._is_deferring = False

    def __call__(self, *, is_urgent: bool = False) -> bool:
        """Return True to keep the signal from the server for now. It runs in a signal handler, so it takes no lock."""
        if os.getpid() != self._pid:  # a process that the app forked
            return False
        was_exiting = self._client.status.state in (State.EXITING, State.STOPPED)
        self._is_deferring |= not was_exiting  # a master's repeat of the signal can interrupt this very handler
        self._client.status.stop()
        if not was_exiting:
            self._is_deferring = not is_urgent and self._get_max_delay() > 0 and self._needs_drain()
            try:
                _thread.start_new_thread(self._drain_and_resume, ())
            except RuntimeError:  # no thread can be started
                self._is_deferring = False
        return self._is_deferring and not is_urgent

    def _needs_drain(self) -> bool:
        with suppress(OSError):
            return bool(holds) or self._client.store.read_state().is_replacing
        return False

    def _get_max_delay(self) -> float:
        """Return half of the time that the server gives a stopping worker, so that its shutdown has the rest."""
        drain = self._drain
        if self._client.own_record.disabled_reason or not drain.adapter.drainer:
            return 0
        is_supervised = self._client.master.kills_at_drain_timeout
        return min(drain.timeout, (drain.timeout if is_supervised else drain.adapter.capabilities.stop_timeout) / 2)

    def _drain_and_resume(self) -> None:
        started_at = time.monotonic()
        drain = self._drain
        try:
            self._stopping.set()
            self._client.publish()
            if self._is_deferring and (drainer := drain.adapter.drainer):
                drain.stop_accepting()
                while (elapsed := time.monotonic() - started_at) < self._get_max_delay():
                    if not holds and (elapsed > IDLE_TIMEOUT or not drainer.has_connections()):
                        break
                    time.sleep(POLL_INTERVAL)
        finally:
            if self._is_deferring:
                self._is_deferring = False
                drain.adapter.resume_stop()
