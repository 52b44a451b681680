"""The coordinator: it reads the workers' records, decides, and writes their commands and the pool's state.

Its owner calls `step` when the wakeup socket is readable or the last step's delay has passed, and `report_exit` for
each worker that it reaps. The coordinator keeps no plan between steps, so it continues from whatever a crash, an
operator's signal or a deleted directory has left.
"""

import errno
import logging
import os
import signal
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

import psutil

from .._core.log import escape_text, log_error, log_event, log_exceptions
from .._core.units import format_duration
from .._pool.pool_state import PoolState
from .._pool.store import PoolStore
from .._pool.wakeup import WakeupSocket
from .._pool.worker_record import NEGLIGIBLE_GROWTH, State, WorkerRecord
from .._system import prometheus_files
from . import history
from .command_writer import CommandWriter
from .load_shedding import LoadShedder
from .masters.base import Master
from .memory_accounting import MemoryAccounting
from .oom_guard import OomGuard
from .pool_limit import PoolLimiter
from .records import RecordReader
from .restart_policy import RestartPolicy, has_clients
from .scheduling import Snapshot, make_plan

IDLE_INTERVAL = 1.0
ACTIVE_INTERVAL = 0.25  # while a recycle is in progress; each change in a worker's state also wakes the coordinator
SHEDDING_INTERVAL = 0.1  # while a worker drains in a container that is filling
FILLING_FRACTION = 0.85
MAX_FAILED_STEPS = 5  # consecutive exceptions, after which the coordinator resigns and the workers elect one
CLEAN_EXIT_CODES = (0, -signal.SIGTERM, -signal.SIGINT, None)
_NOTICES = {
    "stop_first_for_conflict": (logging.INFO, "pid %d exits before its replacement starts: %s"),
    "stop_first_for_memory": (logging.WARNING, "pid %d exits before its replacement starts: %s"),
    "stop_first_trial": (logging.WARNING, "pid %d exits before its replacement starts: %s"),
    "recycle_postponed_for_memory": (logging.WARNING, "pid %d keeps serving, as the only accepting worker: %s"),
}


class Coordinator:
    def __init__(self, master: Master, wakeup: WakeupSocket, store: PoolStore | None = None) -> None:
        """Without a `store`, the coordinator uses the one that a registering worker names."""
        self.wakeup = wakeup
        self.restart_policy = RestartPolicy(*master.retry_delays)
        self.oom_guard = OomGuard(master.pid)
        self.has_resigned = False
        self.reference: WorkerRecord | None = None
        """The newest worker that has served. Its policy applies to the pool."""
        self._master = master
        self._store = store
        self._state: PoolState | None = None
        self._records = RecordReader()
        self._accounting = MemoryAccounting(master.pid)
        self._pool_limiter = PoolLimiter()
        self._shedder = LoadShedder()
        self._commands = CommandWriter(self._records, wakeup)
        self._exits: deque[tuple[int, int | None]] = deque()
        self._starting_since: dict[int, float] = {}
        self._started_pids: set[int] = set()
        self._timeout_reasons: dict[int, str] = {}
        self._failed_step_count = 0
        self._next_full_read_at = 0.0

    @property
    def absorbs_failed_starts(self) -> bool:
        """False until a worker has served, and where nothing is recycled, as in a dry run: the master then decides."""
        return bool(self.reference and not self.reference.disabled_reason and not self.has_resigned)

    def report_exit(self, pid: int, exit_code: int | None) -> None:
        """Queue a worker's exit for the next step. It is safe in a signal handler."""
        self._exits.append((pid, exit_code))

    def report_spawn_failure(self, error: OSError) -> None:
        """Count a replacement for which no process could be created, as when its directory has been deleted."""
        has_workers = any(record.has_served for record in self._records.by_pid.values())
        self.restart_policy.record_failure(time.monotonic(), str(error), has_workers=has_workers)

    def may_start_worker(self) -> bool:
        return not self._exits and time.monotonic() >= self.restart_policy.not_before

    def is_exiting(self, pid: int) -> bool:
        record = self._records.by_pid.get(pid)
        return bool(record and record.state is State.EXITING and record.is_responsive(time.monotonic()))

    def step(self, messages: set[str]) -> float:
        """Make and apply one round of decisions, and return the seconds until the next. It never raises.

        Each of `messages` is a worker's pid and its state directory, separated by a space.
        """
        delay = IDLE_INTERVAL
        if not self.has_resigned:
            self._failed_step_count += 1
            with log_exceptions("the coordinator"):
                with suppress(OSError):  # the directory is unusable; the workers log that, and recycle themselves
                    senders = dict(message.partition(" ")[::2] for message in messages)
                    self._register_store(set(senders.values()))
                    delay = self._coordinate(self._store, senders) if self._store else delay
                self._failed_step_count = 0
            if self._failed_step_count >= MAX_FAILED_STEPS:
                self.has_resigned = True
                if self._master.can_overlap:  # an elected worker's socket is also its own
                    self.wakeup.close()
                message = "the coordinator in pid %d keeps failing, so the workers will elect another"
                log_error("coordinator_resigned", message, os.getpid())
        while self._exits:  # the step did not reach them, and a master must not restart workers without a delay
            if self._exits.popleft()[1] not in CLEAN_EXIT_CODES and self.reference:
                self.restart_policy.record_failure(time.monotonic(), "", has_workers=bool(self._master.get_pids()))
        return delay

    def _register_store(self, roots: set[str]) -> None:
        """Use the directory that a worker has named, if it belongs to a worker's user and has this pool in it."""
        for root in roots - {"", self._store.root if self._store else ""}:
            for pid in self._master.get_pids():
                with suppress(OSError, ValueError, psutil.Error):
                    store = PoolStore(self._master.pid, root, psutil.Process(pid).uids().effective)
                    if store.list_names():
                        self._store = store
                        return

    def _coordinate(self, store: PoolStore, senders: Iterable[str]) -> float:
        now = time.monotonic()
        state = self._state = self._state or store.read_state()
        # A step for a few workers reads only their records, so that a large pool's cost stays linear.
        pids = {*map(int, filter(str.isdecimal, senders)), *(pid for pid, _ in self._exits.copy())}
        is_full_read = not pids or now >= self._next_full_read_at
        if is_full_read:
            self._next_full_read_at = now + ACTIVE_INTERVAL
        self._track_changes(store, state, self._records.refresh(store, None if is_full_read else pids))
        history.track_pause(store, state, list(self._records.by_pid.values()))
        self._handle_exits(now, store, state)
        records = list(self._records.by_pid.values())
        state.size = self._master.get_size(now, state, records)
        delay = IDLE_INTERVAL
        if self.reference:
            delay = self._schedule(self._take_snapshot(now, state, records, self.reference), store, state)
        state.coordinator_address, state.updated_at = self.wakeup.address, now
        store.write("state", state)
        return delay

    # Starts and exits

    def _track_changes(self, store: PoolStore, state: PoolState, records: list[WorkerRecord]) -> None:
        for record in records:
            history.count_recycle(store, state, record)
            if record.has_served and record.pid not in self._started_pids:
                self._started_pids.add(record.pid)
                self.restart_policy.record_success()
            if record.start_duration and (not self.reference or record.started_at >= self.reference.started_at):
                self.reference = record

    def _handle_exits(self, now: float, store: PoolStore, state: PoolState) -> None:
        while self._exits:
            self._handle_exit(now, store, state, *self._exits.popleft())
        master_pids = set(self._master.get_pids())
        for pid in self._records.find_exited_pids(master_pids | {pid for pid, _ in self._exits.copy()}):
            self._handle_exit(now, store, state, pid, None)
        live_pids = master_pids | self._records.by_pid.keys()
        self._started_pids &= live_pids
        waiting_pids = {pid for pid, record in self._records.by_pid.items() if record.predecessor_pid}
        starting_pids = live_pids - self._started_pids - waiting_pids
        self._starting_since = {pid: self._starting_since.get(pid, now) for pid in starting_pids}
        self._commands.retain(live_pids)
        self._master.outgoing_pids &= live_pids
        for pids in (state.drain_pids, *state.counted_pids.values()):
            pids[:] = live_pids.intersection(pids)
        self._accounting.track_orphans(now, store, state)

    def _handle_exit(self, now: float, store: PoolStore, state: PoolState, pid: int, exit_code: int | None) -> None:
        start_error = store.read(f"{pid}.error")
        timeout_reason = self._timeout_reasons.pop(pid, None)
        record = self._records.by_pid.get(pid)
        # Without an exit status, only a worker that was serving can be presumed to have been killed.
        may_be_sigkill = exit_code == -signal.SIGKILL or bool(exit_code is None and record and record.is_serving)
        oom_exit = self.oom_guard.describe_exit(store, pid, may_be_sigkill=may_be_sigkill and not timeout_reason)
        self._records.remove(store, pid)
        if (known := record or self.reference) and known.prometheus_directory:
            prometheus_files.mark_process_dead(known.prometheus_directory, pid)
        self.restart_policy.forget_process(pid)
        is_clean = exit_code in CLEAN_EXIT_CODES
        worker_exit = oom_exit or history.describe_exit_code(exit_code or 0)
        if pid in self._started_pids:
            self.restart_policy.not_before = 0.0  # this worker may have held what its replacements lacked
            if record:
                state.orphans |= {child: [ticks, pid] for child, ticks in record.child_start_ticks.items()}
                state.is_replacing = record.state is State.EXITING  # and not stopped, as by a reload
            if record and (oom_exit or (record.is_serving and not is_clean)):
                state.is_replacing = True
                history.count_crash(store, state, record, worker_exit)
                history.begin_pause(state, list(self._records.by_pid.values()), record, now)
        elif self.reference and (not is_clean or (exit_code == 0 and self._master.outgoing_pids)):
            reason = timeout_reason or worker_exit.description
            self._report_failure(now, state, pid, f"{reason}: {escape_text(start_error)}" if start_error else reason)

    def _report_failure(self, now: float, state: PoolState, pid: int, reason: str) -> None:
        workers = [record for record in self._records.by_pid.values() if record.has_served]
        delay = self.restart_policy.record_failure(now, reason, has_workers=bool(workers))
        state.add_to_total("failed_replacements")
        message = "replacement pid %d failed to start: it %s. The next attempt is in %s"
        log_error("replacement_failed", message, pid, reason, format_duration(delay), worker_pid=pid)
        if serving := [record for record in workers if record.is_serving]:
            reporter = max(serving, key=lambda record: record.pid in self._master.outgoing_pids)
            self._commands.add_failure(reporter.pid, int(state.totals["failed_replacements"]), reason)

    def _enforce_start_timeout(self, pool: Snapshot, reference: WorkerRecord) -> None:
        """Kill the replacements that hang. Servers defer SIGTERM until they have started, so this sends SIGKILL."""
        policy, start_duration = self.restart_policy, reference.start_duration
        timeout = policy.get_start_timeout(reference.policy.start_timeout, start_duration)
        for pid in self._starting_since.keys() & set(self._master.get_pids()) - self._timeout_reasons.keys():
            age = pool.now - self._starting_since[pid]
            if age > timeout:
                reason = f"exceeded start_timeout={format_duration(timeout)} and was sent SIGKILL"
            elif policy.is_hung_while_container_fills(pid, pool.now, timeout - age, start_duration, pool.memory):
                reason = f"was asleep after {format_duration(age)} while the container filled, and was sent SIGKILL"
            else:
                continue
            if has_clients(pid, reference.ports):  # a deploy has removed the library from the app
                self._started_pids.add(pid)
            else:
                self._timeout_reasons[pid] = reason
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    # Decisions

    def _take_snapshot(
        self, now: float, state: PoolState, records: list[WorkerRecord], reference: WorkerRecord
    ) -> Snapshot:
        policy = self.restart_policy
        master_pids = self._master.get_pids()
        unresponsive_pids = {record.pid for record in records if not record.is_responsive(now)}
        return Snapshot(
            now,
            records,
            self._accounting.measure(now, state, records, master_pids, reference.policy),
            state.size,
            can_overlap=self._master.can_overlap,
            outgoing_pids=self._master.outgoing_pids,
            drain_pids=frozenset(state.drain_pids),
            starting_count=len(self._starting_since.keys() - (unresponsive_pids - set(master_pids))),
            master_blocked_reason=self._master.blocked_reason,
            has_failed_start=policy.failure_count > 0,
            has_bind_failure=os.strerror(errno.EADDRINUSE).lower() in policy.last_failure.lower(),
            should_try_stop_first=policy.should_try_stop_first(now, reference.policy.start_timeout),
        )

    def _schedule(self, pool: Snapshot, store: PoolStore, state: PoolState) -> float:
        """Apply the limits and the plan for `pool`, and return the seconds until the next step."""
        reference = self.reference
        assert reference
        delay = IDLE_INTERVAL
        if not reference.policy.has_pool_limit:
            state.pool_usage = state.pool_limit = 0
        else:
            if choice := self._pool_limiter.check(pool, reference, self._accounting.other_usage, store, state):
                store.request_recycle(choice[0].pid, f"pool_memory: {choice[1]}")
                self.wakeup.wake(choice[0].wakeup_address)
            delay = min(delay, self._pool_limiter.next_check_at - pool.now)

        self._accounting.log_outside_growth(store, state, pool.memory)
        self.oom_guard.update(store, self._records.by_pid, is_enabled=not reference.disabled_reason)

        plan = make_plan(pool)
        if plan.outgoing_pids - pool.outgoing_pids and not plan.drain_orders:
            self.restart_policy.replacement_requested_at = pool.now
        self._master.outgoing_pids = frozenset(plan.outgoing_pids)
        state.drain_pids += plan.drain_orders
        state.predecessor_pid = plan.predecessor_pid
        state.container_limit, state.container_free = int(pool.memory.limit), int(pool.memory.available)
        state.blocked_reason = self.restart_policy.last_failure
        if plan.notice:
            self._log_notice(store, *plan.notice)
        self._shedder.update(pool.now, pool.records, pool.memory)
        is_late = pool.now - self.restart_policy.replacement_requested_at > reference.policy.start_timeout
        self._commands.send(pool, plan, self._shedder.by_pid, store, is_late=is_late)

        is_recycling = plan.outgoing_pids or any(record.reason and record.is_terminating for record in pool.records)
        # A reload cancels the recycle, but the workers that it stops must still find the flag set, and drain first.
        is_resizing = len(pool.accepting) < pool.size or len(self._master.get_pids()) > pool.size
        state.is_replacing = bool(is_recycling or state.drain_pids or (state.is_replacing and is_resizing))
        if (state.is_replacing or plan.blocked_reasons) and not reference.disabled_reason:
            self._enforce_start_timeout(pool, reference)
            is_filling = pool.memory.growth > NEGLIGIBLE_GROWTH or pool.memory.will_exceed(FILLING_FRACTION, within=0)
            delay = min(delay, SHEDDING_INTERVAL if pool.terminating and is_filling else ACTIVE_INTERVAL)
        return delay

    def _log_notice(self, store: PoolStore, event: str, record: WorkerRecord, detail: str) -> None:
        if event == "stop_first_trial":
            self.restart_policy.record_stop_first_trial()
        if store.is_first_occurrence(event):
            level, message = _NOTICES[event]
            log_event(level, event, message, record.pid, escape_text(detail, 500), worker_pid=record.pid)
