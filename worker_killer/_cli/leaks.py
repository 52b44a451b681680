"""`worker-killer leaks`."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._coordinator.attribution import find_growing_consumers, format_growth
from .._core.log import escape_text, is_first_occurrence
from .._core.units import MIB, format_duration, format_size
from .._leaks import diagnosis_store
from .inspect import LEAK_REPORT_OFF, find_most_grown, serialize_diagnosis
from .pools import NO_WORKERS, Selection, select_pools
from .table import format_table

if TYPE_CHECKING:
    from .._leaks.report import Report

BAR_WIDTH = 20
NO_HEAP_WARNING = "This C library gives no heap figures, so the route report cannot name a route."


def add_commands(add: Callable[..., argparse.ArgumentParser]) -> None:
    summary = "rank the routes or jobs that retain memory, and show the objects that retain it"
    description = "Workers with a memory limit collect samples while they grow; the samples are kept across recycles."
    parser = add("leaks", help=summary, description=f"{summary.capitalize()}. {description}")
    parser.add_argument("name", metavar="NAME", nargs="?", help="one pool, by name or pid (default: all)")
    parser.add_argument("--json", action="store_true", help="print a ranked list of suspects, with sizes in bytes")
    parser.add_argument("--diagnoses", action="store_true", help="show the latest diagnoses instead of the routes")
    parser.set_defaults(handler=run_leaks)


def run_leaks(arguments: argparse.Namespace) -> int:
    pools = select_pools(arguments.name)
    if arguments.json:
        print(json.dumps(_serialize_diagnoses(pools) if arguments.diagnoses else _serialize_suspects(pools)))
        return 0
    texts = []
    for selection in pools:
        diagnoses = [_format_with_age(*item) for item in diagnosis_store.load_all(selection.pool)]
        if arguments.diagnoses:
            texts.append("\n".join([f"{escape_text(selection.name)}:", *(diagnoses or ["no diagnosis yet"])]))
            continue
        report = _build_report(selection)
        records = selection.records
        is_disabled = not report.requests and records and not any(record.reports_leaks for record in records)
        texts.append(f"{escape_text(selection.name)}: {LEAK_REPORT_OFF if is_disabled else _format_report(report)}")
        texts += [f"Also, {format_growth(item)}." for item in find_growing_consumers(selection.pool.read_state())]
        if best := diagnosis_store.find_most_informative(selection.pool):
            texts.append(_format_with_age(*best))
        elif worker := find_most_grown(selection):
            texts.append(f"To look for the variable: worker-killer inspect {worker.pid}")
    print("\n\n".join(texts) or NO_WORKERS)
    return 0


def _format_with_age(age: float, diagnosis: object) -> str:
    return f"{format_duration(age)} ago, {escape_text(diagnosis, 3000)}"


def _build_report(selection: Selection) -> Report:
    from .._leaks import report, window_store

    return report.build_report(window_store.read_runs(selection.pool))


def _serialize_diagnoses(pools: list[Selection]) -> list[dict[str, Any]]:
    return [
        serialize_diagnosis(selection.name, item) | {"age": round(age, 1)}
        for selection in pools
        for age, item in diagnosis_store.load_all(selection.pool)
    ]


def _serialize_suspects(pools: list[Selection]) -> list[dict[str, Any]]:
    ranked = []
    for selection in pools:
        report = _build_report(selection)
        latest = next(iter(_serialize_diagnoses([selection])), None)
        for suspect in report.suspects:
            ranked.append({"name": selection.name, **dataclasses.asdict(suspect), "diagnosis": latest})
        if not report.heap_visible and is_first_occurrence(NO_HEAP_WARNING):
            print(NO_HEAP_WARNING, file=sys.stderr)
    return sorted(ranked, key=lambda item: -item["bytes_per_request"] * item["requests"])


def _format_report(report: Report) -> str:
    lines = [escape_text(report.conclusion, 300)]
    if not report.requests:
        lines.append("No request or job has been measured yet.")
    if report.requests or report.growth >= MIB:
        growth = format_size(report.growth)
        lines.append(f"RSS changed by {growth} over {report.requests:,} measured requests or jobs.")
    if report.suspects:
        rows = [
            (
                escape_text(item.route),
                format_size(item.bytes_per_request),
                format_size(2 * item.error),
                f"{item.requests:,}",
                f"{'█' * max(1, round(item.share * BAR_WIDTH)):<{BAR_WIDTH}} {item.share:4.0%}",
            )
            for item in report.suspects
        ]
        lines += ["", format_table(("ROUTE", ">KEPT EACH", ">±", ">SEEN", "SHARE OF GROWTH"), rows)]
    return "\n".join(lines if report.heap_visible else [*lines, NO_HEAP_WARNING])
