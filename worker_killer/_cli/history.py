"""`worker-killer history`."""

import argparse
import json
import time
from collections.abc import Callable
from typing import Any

from .._coordinator import history
from .._core.log import escape_text
from .._core.units import format_duration, format_size
from .pools import NO_WORKERS, Selection, format_disabled_workers, select_pools
from .table import format_table


def add_commands(add: Callable[..., argparse.ArgumentParser]) -> None:
    summary = f"show each pool's last {history.MAX_ENTRIES} recycles and crashes"
    description = (
        f"{summary.capitalize()}. TOOK is the time from the decision to the end of the drain."
        " PAUSE is the time for which no worker accepted connections."
    )
    parser = add("history", help=summary, description=description)
    parser.add_argument("target", nargs="?", metavar="NAME", help="a pool's name or its master's pid; by default, all")
    parser.add_argument("--json", action="store_true", help="print a list, with sizes in bytes and times in seconds")
    parser.set_defaults(handler=run_history)


def run_history(arguments: argparse.Namespace) -> int:
    pools = select_pools(arguments.target)
    entries = [{**entry, "name": selection.name} for selection in pools for entry in _read_entries(selection)]
    entries.sort(key=lambda entry: entry["time"])
    if arguments.json:
        print(json.dumps(entries))
    else:
        lines = [_format_rows(entries), *_format_in_progress(pools, entries), *format_disabled_workers(pools)]
        print("\n".join(lines) if pools else NO_WORKERS)
    return 0


def _read_entries(selection: Selection) -> list[dict[str, Any]]:
    """Return the history of `selection`'s app. Under Passenger and Apache, several apps share one history."""
    entries, name = history.read_history(selection.pool), selection.name
    return [entry for entry in entries if selection.is_supervised or entry.get("name", name) == name]


def _format_in_progress(pools: list[Selection], entries: list[dict[str, Any]]) -> list[str]:
    pids = [item.pid for selection in pools for item in selection.records if item.is_recycling]
    recorded = {entry["pid"] for entry in entries}
    return [f"pid {pid} is being recycled; it will be listed after its drain" for pid in pids if pid not in recorded]


def _format_rows(entries: list[dict[str, Any]]) -> str:
    if not entries:
        return "No worker of a running pool has been recycled or has crashed."
    rows = [
        (
            time.strftime("%m-%d %H:%M:%S", time.localtime(entry["time"])),
            str(entry["pid"]),
            escape_text(entry["name"], 24),
            format_duration(entry["age"]),
            format_size(entry["rss"]),
            "" if entry["duration"] is None else format_duration(entry["duration"]),
            format_duration(entry["pause_seconds"]) if entry["pause_seconds"] else "",
            escape_text(f"{entry['cause']}: {entry['reason']}"),
            escape_text(entry["suspect"] or ""),
        )
        for entry in entries
    ]
    return format_table(("TIME", ">PID", "NAME", ">AGE", ">MEMORY", ">TOOK", ">PAUSE", "REASON", "SUSPECT"), rows)
