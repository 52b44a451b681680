"""Store diagnoses, which outlive their workers, and CLI diagnosis requests in the pool directory."""

import dataclasses
import time
from typing import NamedTuple

from .._pool.store import PoolStore
from .diagnosis.result import Diagnosis, Locator, Retainer, TraceTarget

MIN_DIAGNOSIS_INTERVAL = 600.0  # seconds between two of a pool's diagnoses after a recycle
MAX_SAVED_DIAGNOSES = 3


def is_due(pool: PoolStore) -> bool:
    return time.monotonic() >= (pool.read("diagnosis-due") or 0)


def claim_next_diagnosis(pool: PoolStore) -> None:
    pool.write("diagnosis-due", time.monotonic() + MIN_DIAGNOSIS_INTERVAL)


def release_claim(pool: PoolStore) -> None:
    """Let the next recycle run a diagnosis, as this one did not finish."""
    pool.remove("diagnosis-due")


def save(pool: PoolStore, diagnosis: Diagnosis) -> None:
    others = [entry for entry in pool.read("diagnoses") or () if entry[1]["pid"] != diagnosis.pid]
    pool.write("diagnoses", [(time.monotonic(), dataclasses.asdict(diagnosis)), *others][:MAX_SAVED_DIAGNOSES])


def load_all(pool: PoolStore) -> list[tuple[float, Diagnosis]]:
    """Return each saved diagnosis with its age in seconds, newest first."""
    now = time.monotonic()
    return [(now - saved_at, Diagnosis.from_json(values)) for saved_at, values in pool.read("diagnoses") or ()]


def find_most_informative(pool: PoolStore) -> tuple[float, Diagnosis] | None:
    """Return the newest diagnosis with a known cause, or else the newest, so that an inconclusive one hides none."""
    diagnoses = load_all(pool)
    conclusive = [entry for entry in diagnoses if entry[1].cause not in ("unexplained", "incomplete", "none")]
    return next(iter(conclusive or diagnoses), None)


def find_leading_retainer(pool: PoolStore) -> Retainer | None:
    """Return the pool's leak: its variable as `name` and, once it has been traced, its `source_line` and `route`."""
    entry = find_most_informative(pool)
    return entry[1].leading_retainer if entry else None


class TraceRequest(NamedTuple):
    """A request that a serving worker trace `targets`, as the diagnosed worker gets no more traffic."""

    diagnosis: Diagnosis
    targets: list[TraceTarget]
    deadline: float


def write_trace_request(pool: PoolStore, request: TraceRequest) -> None:
    if request.targets and time.monotonic() < request.deadline:
        pool.write("trace", request)


def pop_trace_request(pool: PoolStore) -> TraceRequest | None:
    """Return and remove the pool's trace request. Two workers may rarely both get it, which repeats the result."""
    if not pool.exists("trace") or not (request := pool.read("trace")):
        return None
    pool.remove("trace")
    diagnosis, entries, deadline = request
    targets = [TraceTarget(Retainer(**entry["retainer"]), Locator(**entry["locator"])) for entry in entries]
    return TraceRequest(Diagnosis.from_json(diagnosis), targets, deadline)


def write_request(pool: PoolStore, pid: int) -> None:
    pool.write(f"{pid}.inspect", True)


def is_requested(pool: PoolStore, pid: int) -> bool:
    return pool.exists(f"{pid}.inspect")


def remove_request(pool: PoolStore, pid: int) -> None:
    pool.remove(f"{pid}.inspect")


def write_response(pool: PoolStore, pid: int, outcome: Diagnosis | str) -> None:
    """Store the response to an inspect request. `outcome` is a diagnosis, or the reason why there is none."""
    payload = outcome if isinstance(outcome, str) else dataclasses.asdict(outcome)
    pool.write(f"{pid}.answer", (time.monotonic(), payload))


def read_response(pool: PoolStore, pid: int, requested_at: float) -> Diagnosis | str | None:
    written_at, outcome = pool.read(f"{pid}.answer") or (0, None)
    if outcome is None or written_at < requested_at:
        return None
    return outcome if isinstance(outcome, str) else Diagnosis.from_json(outcome)
