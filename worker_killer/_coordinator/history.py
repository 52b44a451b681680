"""A pool's totals, and its latest recycles and crashes, and the pauses that they caused."""

import signal
import time
from typing import Any, NamedTuple

from .._core.log import log_warning
from .._core.units import format_duration
from .._pool.pool_state import PoolState
from .._pool.store import PoolStore
from .._pool.worker_record import WorkerRecord

MAX_ENTRIES = 100
MAX_ENDLESS_TASKS = 50
EXIT_LABELS = ("oom_kill", "oom_prevented", "status", "SIGKILL", "SIGSEGV", "SIGABRT", "SIGBUS")  # the common ones


class Exit(NamedTuple):
    """How a worker ended abnormally."""

    label: str
    """`oom_kill`, `oom_prevented`, a signal's name, or `status` for a nonzero exit status."""
    description: str


def read_history(store: PoolStore) -> list[dict[str, Any]]:
    """Return the entries, oldest first."""
    entries = store.read("history")
    return entries if isinstance(entries, list) else []


def count_recycle(store: PoolStore, state: PoolState, record: WorkerRecord) -> None:
    """Count the worker's limit and the end of its drain, each once, as soon as `record` shows them."""
    if record.dry_run_cause and _is_uncounted(state, "dry run", record.pid):
        state.add_to_total(f"dry_run_recycles {record.dry_run_cause}")
    if not record.reason:
        return
    if _is_uncounted(state, "limit", record.pid):
        state.early_recycle_count = state.early_recycle_count + 1 if record.reason.is_early_recycle else 0
    if (result := record.drain_result) and _is_uncounted(state, "drain", record.pid):
        queue_duration = record.drain_started_at - record.not_before
        state.add_to_total(f"recycles {record.reason.cause}")
        state.add_to_total("forced_closes", result.was_forced)
        state.add_duration("handover", queue_duration)
        state.add_duration("drain", result.duration)
        state.endless_tasks = [*dict.fromkeys(state.endless_tasks + result.endless_tasks)][-MAX_ENDLESS_TASKS:]
        duration = round(queue_duration + result.duration, 2)
        fields = {"duration": duration, "strategy": result.strategy, "suspect": result.suspect}
        _add_entry(store, record, record.reason.cause, record.reason.detail, **fields)


def count_crash(store: PoolStore, state: PoolState, record: WorkerRecord, worker_exit: Exit) -> None:
    state.add_to_total("crashes")
    state.add_to_total(f"crashes {worker_exit.label}")
    _add_entry(store, record, "crash", f"the worker {worker_exit.description}", exit=worker_exit.label)


def begin_pause(state: PoolState, records: list[WorkerRecord], record: WorkerRecord, stopped_at: float) -> None:
    """Record that `record` stopped accepting at `stopped_at`, if none of `records` accepts."""
    if record.has_clients and not state.paused_pid and not any(other.is_serving for other in records):
        state.paused_pid, state.paused_at = record.pid, stopped_at


def track_pause(store: PoolStore, state: PoolState, records: list[WorkerRecord]) -> None:
    """Begin a pause when the last accepting worker drains. Log and count it when a worker accepts again."""
    if not (serving := [record for record in records if record.is_serving]):
        if draining := [record for record in records if record.drain_started_at and record.reason]:
            last = max(draining, key=lambda record: record.drain_started_at)
            begin_pause(state, records, last, last.drain_started_at)
    elif pid := state.paused_pid:
        state.paused_pid = 0
        if (seconds := min(record.started_at for record in serving) - state.paused_at) > 0:
            _count_pause(store, state, pid, seconds)


def _count_pause(store: PoolStore, state: PoolState, pid: int, seconds: float) -> None:
    state.add_duration("pause", seconds)
    message = "no worker accepted connections for %s while pid %d was replaced"
    log_warning("service_paused", message, format_duration(seconds), pid, worker_pid=pid)
    entries = read_history(store)
    if entry := next((entry for entry in reversed(entries) if entry["pid"] == pid), None):
        entry["pause_seconds"] = round(seconds, 2)
        store.write("history", entries)


def describe_exit_code(exit_code: int) -> Exit:
    """Return the label and description of `exit_code`, which is negative for a signal."""
    if exit_code >= 0:
        return Exit("status", f"exited with status {exit_code}")
    name = signal.Signals(-exit_code).name if -exit_code in signal.Signals else str(-exit_code)
    return Exit(name, f"was killed by {name}")


def format_exit_code(exit_code: int) -> str:
    return describe_exit_code(exit_code).description


def _is_uncounted(state: PoolState, kind: str, pid: int) -> bool:
    counted_pids = state.counted_pids.setdefault(kind, [])
    if pid in counted_pids:
        return False
    counted_pids.append(pid)
    return True


def _add_entry(store: PoolStore, record: WorkerRecord, cause: str, reason: str, **fields: object) -> None:
    entry = {"time": round(time.time(), 1), "pid": record.pid, "cause": cause, "reason": reason, "rss": record.rss}
    entry |= {"name": record.name, "requests": record.requests, "age": round(record.updated_at - record.started_at, 1)}
    entry |= {"duration": None, "strategy": None, "pause_seconds": 0.0, "suspect": None, "exit": None, **fields}
    store.write("history", [*read_history(store), entry][-MAX_ENTRIES:])
