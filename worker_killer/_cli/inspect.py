"""`worker-killer inspect`."""

import argparse
import dataclasses
import json
import time
from collections.abc import Callable
from typing import Any

from .._core.log import escape_text
from .._leaks import diagnosis_store
from .._leaks.diagnosis.result import Diagnosis
from .._pool.store import PoolStore
from .._pool.worker_record import WorkerRecord
from .._system import processes
from ..supervisor._launch import CommandError
from .pools import Selection, resolve_target

START_TIMEOUT, FINISH_TIMEOUT = 70.0, 340.0  # seconds; a worker first finishes any running heap scan
LEAK_REPORT_OFF = "the leak report is off; it requires worker_killer in the worker process, and a memory limit"


def add_commands(add: Callable[..., argparse.ArgumentParser]) -> None:
    summary = "identify the objects that retain a live worker's memory growth"
    description = "The worker keeps serving. For a pool, the worker with the most growth is inspected."
    parser = add("inspect", help=summary, description=f"{summary.capitalize()}. {description}")
    parser.add_argument("target", metavar="PID|NAME", help="a worker's pid, or a pool's name or master's pid")
    parser.add_argument("--json", action="store_true", help="print the diagnosis as an object, with sizes in bytes")
    parser.set_defaults(handler=run_inspect)


def run_inspect(arguments: argparse.Namespace) -> int:
    selection = resolve_target(arguments.target)
    if not any(record.is_serving for record in selection.records):
        raise CommandError(f"no selected worker of {selection.name} is serving")
    if not (worker := find_most_grown(selection)):
        raise CommandError(LEAK_REPORT_OFF)
    diagnosis = _request_diagnosis(selection.pool, worker)
    fields = serialize_diagnosis(selection.name, diagnosis)
    print(json.dumps(fields) if arguments.json else escape_text(diagnosis, 3000))
    return 1 if diagnosis.stop_reason else 0


def find_most_grown(selection: Selection) -> WorkerRecord | None:
    """Return the inspectable worker of `selection` with the most RSS growth, or None."""
    inspectable = [record for record in selection.records if record.is_serving and record.reports_leaks]
    return max(inspectable, key=lambda record: record.rss - record.baseline_rss, default=None)


def serialize_diagnosis(name: str, diagnosis: Diagnosis) -> dict[str, Any]:
    return {"name": name, **dataclasses.asdict(diagnosis), "text": str(diagnosis)}


def _request_diagnosis(pool: PoolStore, worker: WorkerRecord) -> Diagnosis:
    requested_at = time.monotonic()
    diagnosis_store.write_request(pool, worker.pid)
    try:
        while not (response := diagnosis_store.read_response(pool, worker.pid, requested_at)):
            if processes.get_start_ticks(worker.pid) != worker.start_ticks:
                raise CommandError(f"pid {worker.pid} has exited; `worker-killer leaks` shows any saved diagnosis")
            timeout = START_TIMEOUT if diagnosis_store.is_requested(pool, worker.pid) else FINISH_TIMEOUT
            if time.monotonic() - requested_at > timeout:
                raise CommandError(f"pid {worker.pid} did not respond within {timeout:g}s")
            time.sleep(0.05)
    finally:
        diagnosis_store.remove_request(pool, worker.pid)
    if isinstance(response, str):
        raise CommandError(f"pid {worker.pid} was not inspected: {response}")
    return response
