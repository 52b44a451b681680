"""The coordinator in a worker, for a pool whose master does not run it. Such a pool is recycled stop-first.

The worker whose address is in the pool's state holds a lease, which each step renews. Any worker claims it once the
holder has exited or has been frozen for LEASE_TIMEOUT. A file lock would not do, as a frozen process keeps that.
"""

import time
from collections.abc import Collection
from contextlib import suppress
from threading import Thread

from ..._core.threads import sleep, start_thread
from ..._pool.master_info import MasterInfo
from ..._pool.pool_state import PoolState
from ..._pool.store import PoolStore
from ..._pool.wakeup import WakeupSocket, is_bound
from ..._pool.worker_record import State, WorkerRecord
from ..._system import processes
from ..coordinator import IDLE_INTERVAL, Coordinator
from .base import Master

LEASE_TIMEOUT = 3.0
CLAIM_DELAY = 0.02  # of several workers that claim the lease within this time, the last one has it
REFILL_TIMEOUT = 3.0  # seconds in which a master starts a missing worker, if it is going to


class ExternalMaster(Master):
    """A master seen from outside. It refills a slot after its worker has exited."""

    can_overlap = False

    def __init__(self, info: MasterInfo) -> None:
        self.pid = info.pid
        self._info = info
        self._last_activity_at = time.monotonic()

    def get_pids(self) -> Collection[int]:
        return ()

    def get_size(self, now: float, state: PoolState, records: list[WorkerRecord]) -> int:
        """Return the most workers seen serving at once, unless the master has stopped starting the missing ones."""
        last_start = max((record.started_at for record in records), default=0)
        is_too_soon = now < last_start + self._info.min_start_interval
        self.blocked_reason = "the master has only just started a worker" if is_too_soon else ""
        serving_count = sum(record.is_serving for record in records)
        if serving_count >= state.size or any(record.state not in (State.SERVING, State.QUEUED) for record in records):
            self._last_activity_at = now
        elif now - self._last_activity_at > REFILL_TIMEOUT:
            if not self._has_starting_child(now - last_start, records):
                return serving_count
            self._last_activity_at = now
        return max(state.size, serving_count)

    def _has_starting_child(self, max_age: float, records: list[WorkerRecord]) -> bool:
        """Return True if the master has a child without a record that is younger than the newest worker."""
        max_age = min([max_age, *(record.policy.start_timeout for record in records)])
        with suppress(OSError):
            children = set() if self._info.is_shared else set(processes.get_children(self.pid))
            start_ticks = map(processes.get_start_ticks, children - {record.pid for record in records})
            return any(ticks and processes.get_age(ticks) < max_age for ticks in start_ticks)
        return False


class Election:
    """One worker's candidacy for the lease. While it holds the lease, `step` runs the coordinator."""

    def __init__(self, info: MasterInfo, store: PoolStore, wakeup: WakeupSocket) -> None:
        self._info = info
        self._store = store
        self._wakeup = wakeup
        self._coordinator: Coordinator | None = None
        self._claimed_at = 0.0
        self._guard_thread: Thread | None = None

    def step(self, state: PoolState) -> float:
        """Claim the lease if it is free, and coordinate if it is ours. Return the seconds until the next call."""
        now = time.monotonic()
        if state.coordinator_address != self._wakeup.address:
            self._coordinator = None
            is_held = now - state.updated_at < LEASE_TIMEOUT
            if is_held and is_bound(state.coordinator_address):
                return IDLE_INTERVAL
            state.coordinator_address, state.updated_at = self._wakeup.address, now
            self._store.write("state", state)
            self._claimed_at = now
        if now - self._claimed_at < CLAIM_DELAY:
            return CLAIM_DELAY
        if not self._coordinator or self._coordinator.has_resigned:
            self._coordinator = Coordinator(ExternalMaster(self._info), self._wakeup, self._store)
        delay = self._coordinator.step(set())
        if self._coordinator.oom_guard.is_armed and not (self._guard_thread and self._guard_thread.is_alive()):
            self._guard_thread = start_thread(self._run_oom_guard, "OOM guard")
        return delay

    def _run_oom_guard(self) -> None:
        while (coordinator := self._coordinator) and coordinator.oom_guard.is_armed:
            sleep(min(coordinator.oom_guard.poll(), IDLE_INTERVAL))
