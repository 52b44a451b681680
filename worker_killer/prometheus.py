"""Metrics for the whole pool, from any one of its workers: `REGISTRY.register(PoolCollector())`."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector, CollectorRegistry

from ._core.log import is_first_occurrence, log_exceptions
from ._metrics import METRICS, PREFIX, PoolSnapshot, read_snapshot
from ._system import prometheus_files

__all__ = ["PoolCollector"]


class PoolCollector(Collector):
    """Reads pool state at each scrape. No label names a worker, so recycling adds no series."""

    def __init__(self) -> None:
        if prometheus_files.get_directory() and is_first_occurrence("multiprocess mode"):
            _join_multiprocess_registries(self)

    def describe(self) -> Iterator[Metric]:
        return _build_families(PoolSnapshot())

    def collect(self) -> Iterator[Metric]:
        with log_exceptions("reading pool state for metrics"):
            if pool := read_snapshot():
                return iter(list(_build_families(pool)))
        return iter(())  # zeros would look like a counter's reset


def _join_multiprocess_registries(collector: PoolCollector) -> None:
    """Add `collector` to each multiprocess registry. Exporters create one per scrape, and never read `REGISTRY`."""
    collect = CollectorRegistry.collect

    def collect_with_pool_metrics(registry: CollectorRegistry) -> Iterator[Metric]:
        yield from collect(registry)
        kinds = set(map(type, registry._collector_to_names))
        if MultiProcessCollector in kinds and not any(issubclass(kind, PoolCollector) for kind in kinds):
            yield from collector.collect()

    CollectorRegistry.collect = collect_with_pool_metrics  # type: ignore[method-assign, assignment]


def _build_families(pool: PoolSnapshot) -> Iterator[Metric]:
    for metric in METRICS:
        name, series = PREFIX + metric.name, metric.read(pool)
        if metric.kind == "summary":
            yield SummaryMetricFamily(name, metric.description, int(series["count",]), series["sum",])
            continue
        family_type = CounterMetricFamily if metric.kind == "counter" else GaugeMetricFamily
        family = family_type(name, metric.description, labels=metric.labels)
        for label_values, value in series.items():
            family.add_metric(label_values, value)
        yield family
