"""Resolution of a command-line target to pools and workers."""

from contextlib import suppress
from dataclasses import dataclass

from .._core.log import escape_text
from .._pool.store import PoolStore, find_pools
from .._pool.worker_record import WorkerRecord
from ..supervisor._launch import CommandError

NO_WORKERS = "No workers of this user are running. (Is WORKER_KILLER_STATE_DIR the same as the server's?)"


@dataclass
class Selection:
    pool: PoolStore
    name: str
    records: list[WorkerRecord]
    is_supervised: bool  # The pool's master is worker_killer's supervisor.
    is_whole_pool: bool = True  # The target is the pool, not one of its workers.


def list_pools() -> list[Selection]:
    selections = []
    for pool in find_pools():
        with suppress(FileNotFoundError):  # the pool has just exited
            records, name = sorted(pool.read_records(), key=lambda record: record.started_at), pool.read("supervisor")
            if name:
                selections.append(Selection(pool, name, records, is_supervised=True))
                continue
            for app in sorted({record.name for record in records}):  # Passenger and Apache run several
                app_records = [record for record in records if record.name == app]
                selections.append(Selection(pool, app, app_records, is_supervised=False))
    return selections


def select_pools(target: str | None) -> list[Selection]:
    """Return the pools that a read-only command shows for `target`. A master's pid selects all of its apps."""
    if not target:
        return list_pools()
    matches = [selection for selection in list_pools() if target.strip() == str(selection.pool.master_pid)]
    return matches or [resolve_target(target)]


def format_disabled_reason(record: WorkerRecord) -> str:
    return escape_text(record.disabled_reason, 1000)


def find_blocked_reason(selection: Selection) -> str:
    """Return the fault that keeps the pool's workers from being replaced at present, or an empty string."""
    if failure := selection.pool.read_state().blocked_reason:
        return f"its replacements fail to start; the last one {failure}"
    return next((record.source_error for record in selection.pool.read_records() if record.source_error), "")


def format_disabled_workers(pools: list[Selection]) -> list[str]:
    """Return one line per `disabled_reason`, as those workers would otherwise look stuck at their limit."""
    by_reason: dict[str, list[str]] = {}
    for selection in pools:
        for record in selection.records:
            if record.disabled_reason:
                by_reason.setdefault(format_disabled_reason(record), []).append(str(record.pid))
    return [f"pid {', '.join(pids)} will not be recycled: {reason}" for reason, pids in by_reason.items()]


def resolve_target(target: str) -> Selection:
    """Resolve `target`: a pool name, master pid or worker pid. Only live records match, never a reused pid."""
    all_pools, target = list_pools(), target.strip()
    if matches := [selection for selection in all_pools if target == str(selection.pool.master_pid)]:
        return matches[0]
    for selection in all_pools:
        if records := [record for record in selection.records if str(record.pid) == target]:
            return Selection(selection.pool, selection.name, records, selection.is_supervised, is_whole_pool=False)
    matches = [selection for selection in all_pools if _has_name(selection, target)]
    if len(matches) > 1:
        pids = ", ".join(str(selection.pool.master_pid) for selection in matches)
        raise CommandError(f"{len(matches)} pools are named {target}; name one by its master's pid: {pids}")
    if not matches:
        running = ", ".join(sorted({selection.name for selection in all_pools})) or "nothing"
        what = f"live worker or master with pid {target}" if target.isdigit() else f"pool named {target}"
        raise CommandError(f"this user has no {what} (running: {running})")
    return matches[0]


def _has_name(selection: Selection, name: str) -> bool:
    """Return True if `name` is the pool's name, also as a table shows it: escaped, or shortened with "..."."""
    return name in (selection.name, escape_text(selection.name, 1000), escape_text(selection.name, max(4, len(name))))
