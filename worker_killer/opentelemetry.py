"""The pool's metrics through OpenTelemetry's API: call `register_metrics()` in each worker."""

import functools
import os
import time
from collections.abc import Iterable

from opentelemetry import metrics

from ._core.log import log_exceptions
from ._metrics import METRICS, PREFIX, Metric, PoolSnapshot, read_snapshot

__all__ = ["register_metrics"]

SNAPSHOT_MAX_AGE = 0.25  # seconds for which the callbacks of one collection share a reading


def register_metrics(meter_provider: metrics.MeterProvider | None = None) -> None:
    """Create an observable instrument for each metric on `meter_provider`, by default the global one.

    The instruments have the Prometheus names and no unit, so that a translation to Prometheus adds no suffix but a
    counter's `_total`. For the same reason a summary's `_count` and `_sum` are up-down counters.
    """
    meter = metrics.get_meter("worker_killer", meter_provider=meter_provider)
    for metric in METRICS:
        name, description = PREFIX + metric.name, metric.description
        if metric.kind == "summary":
            for part in ("count", "sum"):
                callback = functools.partial(_observe_summary, metric, part)
                meter.create_observable_up_down_counter(f"{name}_{part}", [callback], description=description)
        elif metric.kind == "counter":
            meter.create_observable_counter(name, [functools.partial(_observe, metric)], description=description)
        else:
            meter.create_observable_gauge(name, [functools.partial(_observe, metric)], description=description)


def _observe(metric: Metric, options: metrics.CallbackOptions) -> Iterable[metrics.Observation]:
    series = metric.read(pool) if (pool := _get_snapshot()) else {}
    return [metrics.Observation(value, dict(zip(metric.labels, key, strict=True))) for key, value in series.items()]


def _observe_summary(metric: Metric, part: str, options: metrics.CallbackOptions) -> Iterable[metrics.Observation]:
    return [metrics.Observation(metric.read(pool)[part,])] if (pool := _get_snapshot()) else []


def _get_snapshot() -> PoolSnapshot | None:
    return _read_snapshot_if_reporter(os.getpid(), time.monotonic() // SNAPSHOT_MAX_AGE)


@functools.lru_cache(maxsize=1)
def _read_snapshot_if_reporter(pid: int, time_slot: float) -> PoolSnapshot | None:
    """Return the pool's snapshot if `pid` is its newest serving worker. Every worker exports, but one must report."""
    with log_exceptions("reading pool state for metrics"):
        if (pool := read_snapshot()) and pool.records:
            reporter = max(pool.records, key=lambda record: (record.is_serving, record.start_ticks, record.pid))
            return pool if reporter.pid == pid else None
    return None
