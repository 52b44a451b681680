import json
import linecache
import os
import signal

import pytest
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.parser import text_string_to_metric_families

from ..support.client import MAX_CONCURRENCY, Load
from ..support.server import APPS, wait_until

SETUP = """
import prometheus_client, worker_killer.prometheus as ours
registry = prometheus_client.CollectorRegistry()
registry.register(ours.PoolCollector())
"""


def scrape_metrics(server):
    families = text_string_to_metric_families(server.get("/metrics"))
    return {(s.name.removeprefix("worker_killer_"), *s.labels.values()): s.value for f in families for s in f.samples}


def test_any_worker_reports_pool_metrics_and_series_and_files_stay_bounded(serve, directory):
    options = "max_requests=3, max_memory='1GiB', pool_memory='2GiB', jitter=0, check_interval=0.02"
    server = serve("sync", options, entry="hook", env={"APP_SETUP": SETUP}, extra=["--preload"])
    before = scrape_metrics(server)
    with Load(server.address, rate=100, seconds=200, max_concurrency=MAX_CONCURRENCY) as load:
        wait_until(lambda: len(server.read_events("exit")) >= 60, "60 workers have been recycled", 180)
    server.wait_until_stable(2, stable_duration=0.5)
    exit_count, after = len(server.read_events("exit")), scrape_metrics(server)
    assert not load.lost
    assert after.keys() == before.keys()
    for name in (("recycles_total", "max_requests"), ("handover_seconds_count",), ("drain_seconds_count",)):
        assert exit_count <= after[name] <= exit_count + 1  # the scrape itself may trigger a recycle
    assert (after["memory_limit_bytes",], after["pool_memory_limit_bytes",]) == (2**30, 2**31)
    assert after["memory_limit_ratio",] == after["memory_bytes",] / 2**30 > 0
    assert after["pool_memory_bytes",] > 0
    assert len(list(directory.glob("state/*/*/*"))) <= 12


@pytest.mark.smoke
def test_forced_closes_and_failed_replacements_are_counted(serve, directory):
    server = serve("gthread", "drain_timeout=0.1", entry="hook", env={"APP_SETUP": SETUP}, workers=1)
    (directory / "fail-import").touch()
    server.request_recycle(int(server.get("/start_hold/1000")))
    server.wait_for_log_event("replacement_failed")
    (directory / "fail-import").unlink()
    wait_until(lambda: server.read_events("exit"), "the old worker has drained")
    metrics = scrape_metrics(server)
    assert (metrics["forced_closes_total",], metrics["recycles_total", "command"]) == (1, 1)
    assert metrics["failed_replacements_total",] == len(server.read_events("replacement_failed"))


MULTIPROCESS_SETUP = """
import prometheus_client, prometheus_client.multiprocess, worker_killer.prometheus as ours
registry = prometheus_client.CollectorRegistry()
prometheus_client.multiprocess.MultiProcessCollector(registry)
%s.register(ours.PoolCollector())
"""


@pytest.mark.parametrize("registry", ["prometheus_client.REGISTRY", "registry"])
def test_multiprocess_mode_has_each_series_once_and_counts_a_crash(serve, directory, registry):
    server = serve("sync", "", env={"APP_SETUP": MULTIPROCESS_SETUP % registry, "PROMETHEUS_MULTIPROC_DIR": directory})
    os.kill(min(server.wait_until_stable(2)), signal.SIGKILL)
    metrics = scrape_metrics(server.wait_until_ready(3))
    assert server.get("/metrics").count('crashes_total{exit="SIGKILL"}') == metrics["crashes_total", "SIGKILL"] == 1
    assert 0 < metrics["container_memory_bytes",] < metrics["container_memory_limit_bytes",]


LIVE_GAUGE_SETUP = """
os.environ["PROMETHEUS_MULTIPROC_DIR"] = os.getcwd()  # in the worker only
import prometheus_client
prometheus_client.Gauge("connections", "", multiprocess_mode="livesum").set(10)
prometheus_client.Counter("starts", "").inc()
"""


@pytest.mark.parametrize(("server_name", "workers"), [("uvicorn", 2), ("uvicorn", 1), ("sync", 2)])
def test_live_gauges_of_a_recycled_or_killed_worker_are_removed(serve, directory, server_name, workers):
    def read_values():
        families = MultiProcessCollector(None, directory).collect()
        return {family.name: family.samples[0].value for family in families}

    server = serve(server_name, "", env={"APP_SETUP": LIVE_GAUGE_SETUP}, workers=workers)
    assert read_values() == {"connections": 10 * workers, "starts": workers}
    for count, end_worker in enumerate((server.request_recycle, lambda pid: os.kill(pid, signal.SIGKILL)), 1):
        end_worker(int(server.get("/")))
        expected = {"connections": 10 * workers, "starts": workers + count}
        server.wait_until_ready(workers + count)
        wait_until(lambda expected=expected: read_values() == expected, "only live workers' gauges remain")


def test_dry_run_counts_each_worker_once(serve):
    options = "max_requests=2, max_age=3, jitter=0, dry_run=True, check_interval=0.05"
    server = serve("sync", options, env={"APP_SETUP": SETUP}, workers=1)
    wait_until(lambda: scrape_metrics(server)["dry_run_recycles_total", "max_requests"], "the recycle is counted")
    server.wait_for_log_event("dry_run_recycle", count=2)
    server.assert_no_recycle(samples=2)
    counts = {key: value for key, value in scrape_metrics(server).items() if value and "recycles" in key[0]}
    assert counts == {("dry_run_recycles_total", "max_requests"): 1}


def test_pause_is_exported(serve):
    server = serve("sync", "overlap=False", env={"APP_SETUP": SETUP}, workers=1)
    server.request_recycle(int(server.get("/")))
    server.wait_until_ready(2)
    wait_until(lambda: scrape_metrics(server)["pause_seconds_count",] == 1, "the pause is counted")
    (entry,) = json.loads(server.run_cli("history", "--json").stdout)
    assert 0 < scrape_metrics(server)["pause_seconds_sum",] == pytest.approx(entry["pause_seconds"], abs=0.01)


OPENTELEMETRY_SETUP = """
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from worker_killer.opentelemetry import register_metrics
register_metrics(MeterProvider([reader := InMemoryMetricReader()]))
def export_metrics():
    while not time.sleep(0.1):
        data = reader.get_metrics_data()
        metrics = data.resource_metrics[0].scope_metrics[0].metrics if data else []
        recycles = [metric for metric in metrics if metric.name == "worker_killer_recycles"]
        record_event("export", recycles=[sum(point.value for point in metric.data.data_points) for metric in recycles])
threading.Thread(target=export_metrics, daemon=True).start()
"""


def test_one_worker_exports_the_pool_through_opentelemetry(serve):
    def read_latest_exports():
        latest = {event["pid"]: event["recycles"] for event in server.read_events("export")}
        return sorted(latest.get(pid, [-1]) for pid in server.get_worker_pids())

    server = serve("sync", "", env={"APP_SETUP": OPENTELEMETRY_SETUP})
    wait_until(lambda: read_latest_exports() == [[], [0]], "one worker exports")
    server.request_recycle(min(server.get_worker_pids()))
    wait_until(lambda: read_latest_exports() == [[], [1]], "the replacement exports, and the previous reporter stops")


def test_top_leak_suspect_is_exported_and_logged_at_later_recycles(serve):
    server = serve("gthread", "max_memory='100MiB', check_interval=0.1", env={"APP_SETUP": SETUP})
    assert scrape_metrics(server)["leak_suspect_bytes",] == 0
    server.get("/leak/120000")
    size = wait_until(lambda: scrape_metrics(server)["leak_suspect_bytes",], "the diagnosis completes")
    assert size == pytest.approx(120e6, rel=0.1)
    server.wait_until_stable(2)
    assert server.run_cli("inspect", "app:wsgi").returncode == 0  # inspects a new worker, which has no growth
    assert "is retained by app.retained" in server.run_cli("leaks").stdout

    def find_traced_labels():
        server.get("/leak/1")
        return [key[1:] for key in scrape_metrics(server) if key[0] == "leak_bytes" and key[2]]

    ((cause, route, source_line, variable),) = wait_until(find_traced_labels, "a live worker has traced the leak")
    assert (cause, variable, route) == ("held", "app.retained", "/leak/{id}")
    assert linecache.getline(str(APPS / "app.py"), int(source_line.split(":")[1])).startswith("    retained.append(")
    server.get("/leak/120000")
    server.wait_for_log_text("suspect: app.retained, which retained 114.")
    assert f"added to by {source_line}, on {route} [event=recycle" in server.log
