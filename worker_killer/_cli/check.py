"""`worker-killer check`: what a recycle would do to a running pool. It changes nothing."""

import argparse
import json
import math
from collections.abc import Callable
from typing import Any

from .._coordinator.scheduling import get_required_memory
from .._core.log import escape_text
from .._core.units import MIB, format_duration, format_size
from .._pool.worker_record import DRY_RUN, Strategy, WorkerRecord
from .._system.container import FULL, ContainerMemory
from ..supervisor._launch import CommandError
from .pools import NO_WORKERS, Selection, find_blocked_reason, select_pools

HOURS_BETWEEN_RECYCLES = 12  # what the suggested limit aims for
MIN_LEAK_PER_HOUR = MIB
MAX_CONTAINER_FRACTION = 0.85


def add_commands(add: Callable[..., argparse.ArgumentParser]) -> None:
    summary = "show whether and how a pool can be recycled, and suggest a limit"
    description = f"{summary.capitalize()}. It changes nothing, and exits with 1 if a pool cannot be recycled."
    parser = add("check", help=summary, description=description)
    parser.add_argument("target", nargs="?", metavar="NAME", help="a pool's name or its master's pid; by default, all")
    parser.add_argument("--json", action="store_true", help="print a list, with sizes in bytes and times in seconds")
    parser.set_defaults(handler=run_check)


def run_check(arguments: argparse.Namespace) -> int:
    if not (pools := select_pools(arguments.target)):
        raise CommandError(NO_WORKERS)
    reports = list(map(check_pool, pools))
    print(json.dumps(reports) if arguments.json else "\n\n".join(map(_format_report, reports)))
    return int(not all(report["can_recycle"] for report in reports))


def check_pool(selection: Selection) -> dict[str, Any]:
    """Return the report for the pool's worst case: the worker with the most disruptive strategy, and the largest."""
    if not (records := [record for record in selection.records if record.is_serving]):
        raise CommandError(f"no worker of {selection.name} is serving yet")
    state = selection.pool.read_state()
    if not state.container_limit:
        raise CommandError(f"{selection.name} has not been measured yet; try again in a second")
    size = state.size or len(records)
    record = max(records, key=lambda record: (list(Strategy).index(record.get_strategy(size)), record.started_at))
    strategy, reason = record.get_strategy(size), record.explain_strategy(size)
    memory = ContainerMemory(state.container_limit, state.container_free, "", state.container_growth)
    required_memory = get_required_memory(record, memory)
    if strategy is not Strategy.STOP_FIRST and memory.free <= required_memory:
        strategy, reason = Strategy.STOP_FIRST, "there is no memory for a replacement beside the old worker"
    reserve = int(memory.limit * (1 - FULL))  # It is never used, and would look like a replacement's own need.
    disabled_reasons = (one.disabled_reason for one in records if one.disabled_reason not in ("", DRY_RUN))
    blocked_reason = next(disabled_reasons, "") or find_blocked_reason(selection)
    growth = max((one.growth_per_hour for one in records if one.growth_per_hour is not None), default=None)
    return {
        "name": selection.name,
        "master": selection.pool.master_pid,
        "workers": size,
        "dry_run": record.disabled_reason == DRY_RUN,
        "can_recycle": not blocked_reason,
        "blocked_reason": blocked_reason or None,
        "strategy": strategy,
        "strategy_reason": reason,
        "expected_pause": round(record.estimate_pause(strategy, size), 3),
        "start_duration": round(record.start_duration, 3),
        "baseline_rss": record.baseline_rss,
        "rss": max(one.rss for one in records),
        "required_memory": required_memory - reserve,
        "free_memory": max(0, memory.free - reserve),
        "growth_per_hour": growth,
        "suggested_max_memory": suggest_limit(records, growth, memory),
    }


def suggest_limit(records: list[WorkerRecord], growth_per_hour: int | None, memory: ContainerMemory) -> int | None:
    """Return a `max_memory` for HOURS_BETWEEN_RECYCLES of growth, or less if the container would not hold that.

    Return None without a leak, or if the container leaves the workers no memory to grow into.
    """
    if (growth_per_hour or 0) < MIN_LEAK_PER_HOUR:
        return None
    spare_memory = memory.free - memory.limit * (1 - MAX_CONTAINER_FRACTION) - records[0].replacement_size
    fitting_limit = (spare_memory + sum(record.rss for record in records)) / len(records)
    limit = min(max(record.rss for record in records) + HOURS_BETWEEN_RECYCLES * (growth_per_hour or 0), fitting_limit)
    return math.floor(limit / MIB) * MIB if limit > 1.25 * records[0].baseline_rss else None


def _format_report(report: dict[str, Any]) -> str:
    status = "yes, once the dry run is switched off" if report["dry_run"] else "yes"
    pause = f"{format_duration(report['expected_pause'])} plus the shutdown" if report["expected_pause"] else "none"
    required, free = format_size(report["required_memory"]), format_size(report["free_memory"])
    rows = {
        "can be recycled": status if report["can_recycle"] else f"no: {report['blocked_reason']}",
        "strategy": f"{report['strategy']}: {report['strategy_reason']}",
        "expected pause": pause,
        "start-up": f"{format_duration(report['start_duration'])}, to {format_size(report['baseline_rss'])}",
        "memory": f"a replacement needs {required}, and {free} is available",
        "growth": _format_growth(report),
    }
    heading = f"{escape_text(report['name'])} (master pid {report['master']}, workers: {report['workers']})"
    return "\n".join([heading, *(f"  {label:<17}{escape_text(text, 1000)}" for label, text in rows.items())])


def _format_growth(report: dict[str, Any]) -> str:
    if (growth := report["growth_per_hour"]) is None:
        return "not measured yet, as every worker is less than about 12s old"
    text = f"{format_size(growth)}/h, now at {format_size(report['rss'])}"
    if limit := report["suggested_max_memory"]:
        return f"{text}; suggested limit: WORKER_KILLER_MAX_MEMORY={limit // MIB}MiB"
    if growth < MIN_LEAK_PER_HOUR:
        return f"{text}; no leak is seen, so the default limit is enough"
    return f"{text}; no limit leaves memory for a replacement: run fewer workers, or enlarge the container"
