"""`worker-killer list`."""

import argparse
import json
import sys
import time
from collections.abc import Callable
from typing import Any

from .._coordinator.attribution import MIN_GROWTH, describe_consumer
from .._core.log import escape_text
from .._core.units import MIB, format_duration, format_size
from .._pool.pool_state import Consumer
from .._pool.worker_record import WorkerRecord
from .._system import processes
from ..supervisor._launch import CommandError
from .pools import NO_WORKERS, Selection, format_disabled_workers, select_pools
from .table import format_table

BLOCKS = "▁▂▃▄▅▆▇█"
MIN_LISTED_PROCESS_SIZE = 10 * MIB  # multiprocessing's resource tracker is smaller
MIN_LISTED_SIZE = 20 * MIB


def add_commands(add: Callable[..., argparse.ArgumentParser]) -> None:
    summary = "show the workers of every pool of this user"
    description = f"{summary.capitalize()}. LEFT is the time until a limit, and TREND is RSS over the last minute."
    parser = add("list", help=summary, description=description)
    parser.add_argument("target", nargs="?", metavar="NAME", help="a pool's name or its master's pid; by default, all")
    parser.add_argument("--json", action="store_true", help="print a list of workers, with sizes in bytes")
    parser.add_argument("--watch", action="store_true", help="refresh every second, until Ctrl-C")
    parser.set_defaults(handler=run_list)


def run_list(arguments: argparse.Namespace) -> int:
    pools = select_pools(arguments.target)
    while True:
        workers = describe_workers(pools)
        clear = "\x1b[H\x1b[J" if arguments.watch and not arguments.json and sys.stdout.isatty() else ""
        lines = [json.dumps(workers)] if arguments.json else [_format_rows(workers), *format_disabled_workers(pools)]
        lines += [] if arguments.json else _format_consumers(pools)
        print(clear + "\n".join(lines), flush=True)
        if not arguments.watch:
            return 0
        time.sleep(1)
        try:
            pools = select_pools(arguments.target)
        except CommandError:  # a pool of one has no worker while its replacement imports
            pools = []


def describe_workers(pools: list[Selection]) -> list[dict[str, Any]]:
    workers = []
    for selection in pools:
        stopping = selection.pool.is_stop_requested(selection.pool.master_pid)
        consumers = [vars(consumer) for consumer in selection.pool.read_state().consumers]
        for record in selection.records:
            workers.append(
                {
                    "pid": record.pid,
                    "name": selection.name,
                    "master": selection.pool.master_pid,
                    "state": "draining"
                    if stopping or selection.pool.is_stop_requested(record.pid)
                    else record.public_state,
                    "waiting_for": record.blocked_reason or None if record.is_recycling else None,
                    "age": round(time.monotonic() - record.started_at, 1),
                    "requests": record.requests,
                    "max_requests": record.max_requests,
                    "rss": record.rss,
                    "max_memory": record.max_memory,
                    "growth_per_hour": record.growth_per_hour,
                    "until_limit": _estimate_time_to_limit(record, selection),
                    "history": [kibibytes * 1024 for kibibytes in record.rss_history],
                    "outside_workers": consumers,
                    # A server's workers have internal command lines; its master has the one that was typed.
                    "command": processes.get_command_line(
                        record.pid if selection.is_supervised else selection.pool.master_pid, argument_count=None
                    ),
                }
            )
    return workers


def _estimate_time_to_limit(record: WorkerRecord, selection: Selection) -> float | None:
    """Return the seconds until `record` reaches `max_requests`, `max_memory` or `pool_memory` at current rates."""
    state = selection.pool.read_state()
    pool_growth = sum(item.growth_per_hour or 0 for item in selection.records if item.is_serving)
    requests_per_second = record.requests / max(time.monotonic() - record.started_at, 1)
    limits = (
        (record.max_requests, record.requests, requests_per_second),
        (record.max_memory, record.rss, (record.growth_per_hour or 0) / 3600),
        (state.pool_limit, state.pool_usage, pool_growth / 3600),
    )
    times = [max(0.0, (limit - now) / rate) for limit, now, rate in limits if limit and rate > 0]
    return round(min(times), 1) if times and record.is_serving else None


def _format_rows(workers: list[dict[str, Any]]) -> str:
    if not workers:
        return NO_WORKERS
    rows = [
        (
            str(worker["pid"]),
            escape_text(worker["name"], 24),
            worker["state"],
            format_duration(worker["age"]),
            _format_usage(worker["requests"], worker["max_requests"], str),
            _format_usage(worker["rss"], worker["max_memory"], format_size),
            "" if worker["growth_per_hour"] is None else f"{format_size(worker['growth_per_hour'])}/h",
            "" if worker["until_limit"] is None else format_duration(worker["until_limit"]),
            _format_sparkline(worker["history"]),
            escape_text(worker["command"]),
        )
        for worker in workers
    ]
    waits = [f"pid {item['pid']} waits: {escape_text(item['waiting_for'])}" for item in workers if item["waiting_for"]]
    heading = (">PID", "NAME", "STATE", ">AGE", ">REQUESTS", ">MEMORY", ">GROWTH", ">LEFT", "TREND", "COMMAND")
    return "\n".join([format_table(heading, rows), *waits])


def _format_consumers(pools: list[Selection]) -> list[str]:
    """Return the lines of a table of the memory that belongs to no worker."""
    rows = [
        (format_size(item.size), format_size(item.growth), escape_text(selection.name, 24), describe_consumer(item))
        for selection in {selection.pool.master_pid: selection for selection in pools}.values()
        for item in selection.pool.read_state().consumers
        if _is_notable(item)
    ]
    return ["", format_table((">MEMORY", ">GROWN", "NAME", "OUTSIDE THE WORKERS"), rows)] if rows else []


def _is_notable(consumer: Consumer) -> bool:
    """Return False for a consumer that every pool has, unless it is large or has grown."""
    is_unusual = consumer.kind in ("helper", "orphan") and consumer.size >= MIN_LISTED_PROCESS_SIZE
    return is_unusual or consumer.growth >= MIN_GROWTH or (not consumer.pid and consumer.size >= MIN_LISTED_SIZE)


def _format_usage(value: int, limit: int | None, format_value: Callable[[int], str]) -> str:
    return f"{format_value(value)}/{format_value(limit)}" if limit else format_value(value)


def _format_sparkline(history: list[int]) -> str:
    """Return a sparkline of `history`, spanning at least a tenth of its minimum so that noise looks flat."""
    low = min(history, default=0)
    span = max(max(history, default=0) - low, low // 10, 1)
    return "".join(BLOCKS[(point - low) * (len(BLOCKS) - 1) // span] for point in history)
