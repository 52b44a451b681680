"""The metrics' definitions, both translations of them, and the files that refer to them by name."""

import json
import os
import re

import pytest
import yaml
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from prometheus_client import Gauge

from worker_killer import _metrics, opentelemetry, prometheus
from worker_killer._leaks.diagnosis.result import Diagnosis, Retainer
from worker_killer._leaks.suspects import Suspect
from worker_killer._pool.pool_state import PoolState
from worker_killer._pool.worker_record import State, WorkerRecord
from worker_killer._system import prometheus_files

from .helpers import ROOT

TARGET_LABELS = {"job", "instance"}  # Prometheus adds these.


@pytest.fixture
def pool(monkeypatch):
    """Return the snapshot that both exporters read, in which every metric has a series."""
    retainer = Retainer("shop.cache", 900, "dict", source_line="shop/views.py:42", route="/invoices/{number}")
    snapshot = _metrics.PoolSnapshot(
        PoolState(totals={"recycles max_memory": 3, "pause_count": 2, "pause_seconds": 1.5}),
        [WorkerRecord(os.getpid(), 1, state=State.SERVING, rss=100, max_memory=400)],
        diagnosis=Diagnosis(1, 1000, "held", 900, [retainer]),
        top_route=Suspect("/thumbnails", 5000, 10, 100),
    )
    for module in (prometheus, opentelemetry):
        monkeypatch.setattr(module, "read_snapshot", lambda: snapshot)
    opentelemetry._read_snapshot_if_reporter.cache_clear()
    return snapshot


def collect_samples():
    return [sample for family in prometheus.PoolCollector().collect() for sample in family.samples]


def test_opentelemetry_and_prometheus_export_the_same_series(pool):
    provider = MeterProvider([reader := InMemoryMetricReader()], shutdown_on_exit=False)
    opentelemetry.register_metrics(provider)
    exported = {
        (metric.name + "_total" * getattr(metric.data, "is_monotonic", False), *point.attributes.items()): point.value
        for metric in reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        for point in metric.data.data_points
    }
    assert exported == {(sample.name, *sample.labels.items()): sample.value for sample in collect_samples()}
    assert exported["worker_killer_recycles_total", ("reason", "max_memory")] == 3
    assert exported["worker_killer_pause_seconds_sum",] == 1.5
    assert exported["worker_killer_route_leak_bytes", ("route", "/thumbnails")] == 5000


@pytest.mark.parametrize(
    ("cause", "fields", "expected"),
    [
        ("held", {"source_line": "a.py:1", "route": "/a", "used_in": ["b.py:2"]}, ("app.x", "a.py:1", "/a", 100)),
        ("held", {"used_in": ["b.py:2", "c.py:3"]}, ("app.x", "b.py:2", "", 100)),
        ("native", {"native_type": "Table"}, ("app.x", "", "", 100)),
        ("fragmentation", {"source_line": "a.py:1"}, ("", "", "", 800)),
        ("held", {"route": "\n" + "x" * 500}, ("app.x", "", "\\n" + "x" * 195 + "...", 100)),
    ],
)
def test_leak_has_one_series_with_bounded_labels(pool, cause, fields, expected):
    retainers = [Retainer("app.small", 50, "list"), Retainer("app.x", 100, "list", **fields)]
    pool.diagnosis = Diagnosis(1, 1000, cause, 800, retainers)
    (sample,) = (sample for sample in collect_samples() if sample.name == "worker_killer_leak_bytes")
    assert (*sample.labels.values(), sample.value) == (cause, *expected)


def check_query(expression, template=""):
    """Assert that the metrics, labels and label values in `expression`, and the labels in `template`, exist."""
    samples = collect_samples()
    selectors = re.findall(r"\b(worker_killer_\w+)(?:\{(.*?)\})?", expression)
    assert selectors, expression
    label_names = set(TARGET_LABELS)
    for name, matchers in selectors:
        series = [sample.labels for sample in samples if sample.name == name]
        assert series, name
        label_names.update(*series)
        for label, values in re.findall(r'(\w+)=~?"(.*?)"', matchers):
            assert label in TARGET_LABELS or set(values.split("|")) <= {labels[label] for labels in series}, expression
    for grouping in re.findall(r"\bby \((.*?)\)", expression):
        assert set(grouping.split(", ")) <= label_names, expression
        label_names = set(grouping.split(", "))
    assert set(re.findall(r"(?:\$labels\.|\{\{)(\w+)", template)) <= label_names, template


def test_alert_rules_use_only_existing_metrics_and_labels(pool):
    (group,) = yaml.safe_load((ROOT / "examples/alerts.yml").read_text())["groups"]
    assert group["rules"]
    for rule in group["rules"]:
        check_query(rule["expr"], text := " ".join(rule["annotations"].values()))
        assert "worker-killer" not in text


def test_dashboard_uses_only_existing_metrics_and_labels(pool):
    dashboard = json.loads((ROOT / "examples/dashboard.json").read_text())
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    variables = [variable for variable in dashboard["templating"]["list"] if variable["type"] == "query"]
    assert targets and variables
    for target in targets:
        check_query(target["expr"], target.get("legendFormat", ""))
    for variable in variables:
        check_query(variable["query"])


def test_every_metric_is_documented_with_its_labels():
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/metrics.md").read_text(), re.MULTILINE)
    assert set(re.findall(r"`(.*?)`", " ".join(cells))) == {
        metric.name + "_total" * (metric.kind == "counter") + f"{{{', '.join(metric.labels)}}}" * bool(metric.labels)
        for metric in _metrics.METRICS
    }


def test_live_gauge_modes_match_those_of_prometheus_client():
    assert set(prometheus_files.LIVE_GAUGE_MODES) == {mode for mode in Gauge._MULTIPROC_MODES if "live" in mode}
