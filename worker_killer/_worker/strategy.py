"""Keeping a worker's replacement strategy up to date, and announcing it."""

import math
import os
import time

from .._core.log import log_exceptions, log_info, log_warning
from .._core.settings import Settings
from .._core.units import format_duration
from .._killers.base import ServerAdapter
from .._pool.worker_record import DRY_RUN, Strategy
from .background import BackgroundWork
from .conflicts import ConflictDetector
from .pool_client import PoolClient

FIRST_RESCAN_AGE = 1.0  # seconds; a thread or a child from the start-up may not have reached its loop before
RESCAN_FACTOR = 8  # each later scan is at this multiple of the worker's age, as one may traverse the heap


class StrategyTracker:
    def __init__(self, client: PoolClient, background: BackgroundWork) -> None:
        self.conflicts = ConflictDetector(background, client.master.pid)
        self._client = client
        self._record = client.own_record
        self._announced: Strategy | None = None
        self._next_scan_at = math.inf

    def configure(self, settings: Settings, adapter: ServerAdapter) -> None:
        self._overlap = settings.overlap
        self._has_drainer = bool(adapter.drainer)

    def log_start(self, server_name: str, limits: object) -> None:
        """Log the start line, with the strategy that the next recycle will use."""
        record = self._record
        self._client.refresh_pool_state()
        self._scan()
        strategy = self._get_strategy()
        label = "monitoring only" if record.disabled_reason else strategy
        log_info("worker_started", "pid %d on %s, %s: %s", record.pid, server_name, label, limits)
        self._announce(strategy)

    def update_if_due(self) -> None:
        if time.monotonic() >= self._next_scan_at:
            self.update()

    def update(self) -> None:
        """Scan for conflicts, and correct the start line if the strategy has changed."""
        self._scan()
        if (strategy := self._get_strategy()) is not self._announced and not self._record.disabled_reason:
            cause = self._record.explain_strategy(self._client.pool_size)
            log_info("strategy_changed", "pid %d will be recycled %s: %s", self._record.pid, strategy, cause)
        self._announce(strategy)

    def _scan(self) -> None:
        record, now = self._record, time.monotonic()
        self._next_scan_at = record.started_at + max(FIRST_RESCAN_AGE, RESCAN_FACTOR * (now - record.started_at))
        record.no_overlap_reason = self._find_no_overlap_reason()
        record.detects_conflicts = record.can_overlap and self._overlap is None
        if record.detects_conflicts and record.disabled_reason in ("", DRY_RUN) and record.pid == os.getpid():
            with log_exceptions("detecting conflicts"):
                self.conflicts.update_record(record, check_periodic_jobs=self._client.pool_size <= 1)

    def _find_no_overlap_reason(self) -> str:
        if not self._client.master.can_overlap:
            return "this master cannot start a replacement first"
        if not self._client.has_master_coordinator:
            return "the master does not run the coordinator"
        if not self._has_drainer:
            return "a custom killer is set"
        return "overlap=False is set" if self._overlap is False else ""

    def _get_strategy(self) -> Strategy:
        return self._record.get_strategy(self._client.pool_size)

    def _announce(self, strategy: Strategy) -> None:
        """Warn, once for each pool and strategy, if a recycle will leave no worker accepting."""
        record, size = self._record, self._client.pool_size
        self._announced = strategy
        pause = record.estimate_pause(strategy, size) if size and record.disabled_reason in ("", DRY_RUN) else 0
        if pause and self._client.store.is_first_occurrence(f"pause {strategy}"):
            message = "each recycle will pause service for %s plus the shutdown, as it is %s: %s"
            cause = record.explain_strategy(size)
            log_warning("pause_expected", message, format_duration(pause), strategy, cause)
