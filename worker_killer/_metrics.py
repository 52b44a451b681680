"""The definition of every metric, which `prometheus` and `opentelemetry` each translate for their own API."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ._coordinator.history import EXIT_LABELS
from ._core.log import escape_text
from ._leaks import diagnosis_store, suspects
from ._leaks.diagnosis.result import Diagnosis
from ._pool.pool_state import PoolState
from ._pool.store import PoolStore, find_pools
from ._pool.worker_record import CAUSES, PUBLIC_STATES, WorkerRecord
from ._system import container
from ._worker.startup import process

PREFIX = "worker_killer_"
MAX_LABEL_LENGTH = 200

Series = dict[tuple[str, ...], float]
"""A metric's values by label values."""


@dataclass
class PoolSnapshot:
    state: PoolState = field(default_factory=PoolState)
    records: list[WorkerRecord] = field(default_factory=list)
    container_used: int = 0
    container_limit: int = 0
    diagnosis: Diagnosis | None = None
    top_route: suspects.Suspect | None = None


def read_snapshot() -> PoolSnapshot | None:
    """Read this worker's pool, or the one of which this process is the master. Return None if there is neither."""
    if process.worker:
        return _read_pool(process.worker.client.store)
    return next((_read_pool(pool) for pool in find_pools() if pool.master_pid == os.getpid()), None)


def _read_pool(pool: PoolStore) -> PoolSnapshot:
    records = pool.read_records()
    pool_usage = sum(record.pss or record.rss for record in records)
    memory = container.read_memory(process.settings.container_memory, lambda: pool_usage)
    _, diagnosis = diagnosis_store.find_most_informative(pool) or (0, None)
    _, top_route = suspects.load_top_suspect(pool)
    return PoolSnapshot(pool.read_state(), records, memory.used, memory.limit, diagnosis, top_route)


class Metric(NamedTuple):
    name: str
    """Without PREFIX, and without the `_total` of a counter."""
    kind: Literal["counter", "gauge", "summary"]
    description: str
    read: Callable[[PoolSnapshot], Series]
    """For a summary, the keys are `("count",)` and `("sum",)`."""
    labels: tuple[str, ...] = ()


def _define_gauge(name: str, description: str, read: Callable[[PoolSnapshot], float]) -> Metric:
    return Metric(name, "gauge", description, lambda pool: {(): read(pool)})


def _define_counter(name: str, description: str) -> Metric:
    return Metric(name, "counter", description, lambda pool: {(): pool.state.totals.get(name, 0)})


def _define_counter_by_reason(name: str, description: str) -> Metric:
    def read(pool: PoolSnapshot) -> Series:
        return {(cause,): pool.state.totals.get(f"{name} {cause}", 0) for cause in CAUSES}

    return Metric(name, "counter", description, read, ("reason",))


def _define_summary(phase: str, description: str) -> Metric:
    def read(pool: PoolSnapshot) -> Series:
        totals = pool.state.totals
        return {("count",): totals.get(f"{phase}_count", 0), ("sum",): totals.get(f"{phase}_seconds", 0)}

    return Metric(f"{phase}_seconds", "summary", description, read)


def _count_crashes(pool: PoolSnapshot) -> Series:
    """Include the common labels at zero, as `increase` does not count a series' first value."""
    totals = pool.state.totals
    seen_labels = [name.removeprefix("crashes ") for name in totals if name.startswith("crashes ")]
    return {(label,): totals.get(f"crashes {label}", 0) for label in (*EXIT_LABELS, *seen_labels)}


def _count_workers(pool: PoolSnapshot) -> Series:
    counts = Counter(record.public_state for record in pool.records)
    return {(state,): counts[state] for state in PUBLIC_STATES}


def _iterate_limits(pool: PoolSnapshot) -> Iterator[tuple[int, int]]:
    """Yield the RSS and the `max_memory` of each worker that has that limit."""
    return ((record.rss, record.max_memory) for record in pool.records if record.max_memory)


def _get_retained_bytes(pool: PoolSnapshot) -> int:
    return max((retainer.bytes for retainer in pool.diagnosis.holders), default=0) if pool.diagnosis else 0


def _read_leak(pool: PoolSnapshot) -> Series:
    """Return at most one series. A retainer that is not the diagnosis's cause is omitted, as it would mislead."""
    if not (diagnosis := pool.diagnosis):
        return {}
    retainer = diagnosis.leading_retainer
    if not retainer or not (diagnosis.cause in ("held", "incomplete") or retainer.native_type):
        return {(diagnosis.cause, "", "", ""): diagnosis.bytes}
    source_line = retainer.source_line or next(iter(retainer.used_in), "")
    labels = (escape_text(text, MAX_LABEL_LENGTH) for text in (retainer.name, source_line, retainer.route or ""))
    return {(diagnosis.cause, *labels): retainer.bytes}


def _read_route_leak(pool: PoolSnapshot) -> Series:
    return {(pool.top_route.route,): pool.top_route.bytes_per_request} if pool.top_route else {}


METRICS = (
    _define_counter_by_reason("recycles", "Workers recycled, by reason"),
    _define_counter_by_reason("dry_run_recycles", "Workers that a dry run would have recycled, by reason"),
    _define_summary("handover", "Time from a recycle decision to the start of the drain"),
    _define_summary("drain", "Duration of drains"),
    _define_summary("pause", "Time in which no worker accepted connections"),
    _define_counter("forced_closes", "Drains that aborted a request, connection or background task"),
    _define_counter("failed_replacements", "Replacements that could not start"),
    Metric("crashes", "counter", "Serving workers that were killed or died", _count_crashes, ("exit",)),
    Metric("workers", "gauge", "Workers in each state", _count_workers, ("state",)),
    _define_gauge(
        "memory_bytes",
        "Resident size of the largest worker",
        lambda pool: max((record.rss for record in pool.records), default=0),
    ),
    _define_gauge(
        "memory_limit_bytes",
        "The lowest max_memory in force, or 0",
        lambda pool: min((limit for _, limit in _iterate_limits(pool)), default=0),
    ),
    _define_gauge(
        "memory_limit_ratio",
        "Highest ratio of RSS to max_memory",
        lambda pool: max((rss / limit for rss, limit in _iterate_limits(pool)), default=0),
    ),
    _define_gauge(
        "pool_memory_bytes", "Pool PSS as last measured for pool_memory, or 0", lambda pool: pool.state.pool_usage
    ),
    _define_gauge("pool_memory_limit_bytes", "The pool_memory in force, or 0", lambda pool: pool.state.pool_limit),
    _define_gauge(
        "container_memory_bytes",
        "Container memory usage, excluding reclaimable caches",
        lambda pool: pool.container_used,
    ),
    _define_gauge(
        "container_memory_limit_bytes",
        "The container's limit, or the machine's memory",
        lambda pool: pool.container_limit,
    ),
    _define_gauge(
        "leak_suspect_bytes", "Bytes of the largest retainer in the latest diagnosis, or 0", _get_retained_bytes
    ),
    Metric(
        "leak_bytes",
        "gauge",
        "Bytes that the leading cause explains in the latest diagnosis",
        _read_leak,
        ("cause", "variable", "source_line", "route"),
    ),
    Metric(
        "route_leak_bytes",
        "gauge",
        "Bytes retained per call by the route report's top suspect",
        _read_route_leak,
        ("route",),
    ),
)
