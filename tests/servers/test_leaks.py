"""The leak report, on real servers."""

import json
import os
import random
import sys
import tracemalloc
from itertools import islice
from pathlib import Path

import pytest

from worker_killer._core.events import Sample
from worker_killer._leaks import recorder, window_store
from worker_killer._leaks.report import OUTSIDE_HEAP
from worker_killer._pool.store import PoolStore

from ..support import server as servers
from ..support.leaks import generate_paths, get_leaking_route, read_suspects, send_requests, serve_leaky
from ..support.server import Server, wait_until


def wait_for_top_suspect(server, max_relative_error):
    """Send requests until the top suspect has a relative standard error below `max_relative_error`; return it."""
    paths = generate_paths(1, 10**6)
    send_requests(server.address, islice(paths, 10_000))

    def poll_report():
        send_requests(server.address, islice(paths, 10_000))
        return [
            suspect
            for suspect in read_suspects(server)[:1]
            if suspect["error"] < max_relative_error * suspect["bytes_per_request"]
        ]

    return wait_until(poll_report, "the report has a suspect within max_relative_error", 180)[0]


@pytest.mark.parametrize(
    ("server_name", "app"),
    [("sync", "wsgi"), ("gthread", "wsgi"), ("gevent", "wsgi"), ("uvicorn", "asgi"), ("uvicorn", "threaded")],
)
def test_leaking_route_among_twenty_is_ranked_first(manage_server, directory, server_name, app):
    server = manage_server(serve_leaky(directory, server_name, 1, "block", app)).wait_until_ready(2)
    top_suspect = wait_for_top_suspect(server, max_relative_error=0.05)
    assert (top_suspect["route"], top_suspect["bytes_per_request"]) == (
        get_leaking_route(1),
        pytest.approx(16_000, rel=0.25),
    )
    assert "█" in server.run_cli("leaks", server.pid).stdout
    assert not [path for path in directory.glob("state/*/*/leaks*") if "secret" in path.read_text()]


def test_no_suspect_without_a_leak(manage_server, directory):
    server = manage_server(serve_leaky(directory, "gthread", 1, "none")).wait_until_ready(2)
    send_requests(server.address, generate_paths(1, 20_000))
    assert read_suspects(server) == []


def test_growth_without_requests_is_reported(manage_server, directory):
    server = manage_server(serve_leaky(directory, "sync", 1, "background")).wait_until_ready(2)
    wait_until(
        lambda: "grows without requests" in server.run_cli("leaks").stdout, "the report shows growth without requests"
    )
    assert read_suspects(server) == []


def test_report_names_no_route_without_heap_statistics(manage_server, directory):
    env = {"APP_SETUP": "import psutil; del psutil.heap_info, psutil.heap_trim"}
    server = manage_server(serve_leaky(directory, "gthread", 1, "every route", env=env)).wait_until_ready(2)
    paths = generate_paths(1, 10**6)

    def poll_report():
        send_requests(server.address, islice(paths, 1000))
        return OUTSIDE_HEAP in (output := server.run_cli("leaks").stdout) and output

    assert "no heap figures" in wait_until(poll_report, "the report shows the RSS growth")


def test_path_token_reaches_neither_the_log_nor_the_state_files(serve, directory):
    server = serve("sync", "max_memory='1GiB', check_interval=0.05", workers=1)
    rng = random.Random(1)

    def poll_report():
        send_requests(server.address, (rng.choice(["/leak/200", "/qwertyuiopasdfgh"]) for _ in range(100)), 1)
        return json.loads(server.run_cli("leaks", "--json").stdout)

    assert wait_until(poll_report, "the report has a suspect")[0]["route"] == "/leak/{id}"
    server.request_recycle(int(server.get("/")))
    server.wait_for_log_text("suspect: /leak/{id} keeps")
    windows = "".join(path.read_text() for path in directory.glob("state/*/*/leaks*"))
    assert '"/{id}"' in windows
    assert "qwerty" not in server.log + windows


@pytest.mark.parametrize(
    ("server_name", "app"),
    [
        ("gthread", "flask"),
        ("gthread", "django_wsgi"),
        ("uvicorn", "django_asgi"),
        ("uvicorn", "fastapi"),
        ("uvicorn", "starlette"),
    ],
)
def test_two_leaking_routes_rank_first_by_template_across_recycles(manage_server, directory, server_name, app):
    server = manage_server(
        servers.start(directory, server_name, entry="bare", app=f"frameworks:{app}_app")
    ).wait_until_ready(2)
    rng = random.Random(21)

    def send_batch():
        kinds = ("leaks", "raises", "spikes", "clean")
        send_requests(server.address, (f"/shop/{rng.choice(kinds)}/name{rng.random()}" for _ in range(500)), 4)

    def get_recycles_with_suspect():
        return [event for event in server.read_events("recycle") if event["suspect"]]

    def get_top_two_routes():
        suspects = json.loads(server.run_cli("leaks", "--json").stdout)
        return len(suspects) >= 2 and [suspect["route"] for suspect in suspects[:2]]

    event = wait_until(lambda: send_batch() or get_recycles_with_suspect(), "a recycle names a suspect", 120)[0]
    assert event["suspect"].startswith("/shop/leaks/{name} keeps ")
    assert f"suspect: {event['suspect']}" in server.log
    assert wait_until(lambda: get_top_two_routes() or send_batch(), "the report has two suspects", 120) == [
        "/shop/leaks/{name}",
        "/shop/raises/{name}",
    ]


def test_leaking_job_is_reported_by_name(manage_server, directory):
    code = """
import random, time
from worker_killer import supervise
from worker_killer.jobs import Jobs
def main():
    jobs, retained = Jobs(max_memory="80MiB"), []
    while jobs.wanted():
        with jobs.running(name := random.choice(["mail", "resize", "index"])):
            retained.append(name == "resize" and b"x" * 50_000)
            time.sleep(0.002)
supervise(main)"""
    server = manage_server(Server(directory, [sys.executable, "-c", code]))
    server.wait_for_log_text("suspect: resize keeps 4")


@pytest.mark.parametrize("options", ["max_memory='1GiB', leak_report='no'", "max_requests=1000000"])
def test_report_is_disabled_by_option_or_without_a_memory_limit(serve, directory, options):
    server = serve("sync", options, workers=1)
    for _ in range(3):
        send_requests(server.address, ["/leak/100"] * 100)
        assert read_suspects(server) == []
    assert "the leak report is off" in server.run_cli("leaks").stdout
    assert not list(directory.glob("state/*/*/leaks"))


def test_distinct_urls_leave_memory_and_files_bounded(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKER_KILLER_STATE_DIR", str(tmp_path))
    monkeypatch.setattr(recorder.Budget, "has_remaining", True)  # Otherwise most requests are not sampled.
    pool, digits_to_letters = PoolStore(os.getpid()), str.maketrans("0123456789", "abcdefghij")
    leak_recorder = recorder.Recorder(0, lambda run: window_store.append_run(pool, run))
    for number in range(200_000):
        if number % 5000 == 0:
            assert leak_recorder.tick(Sample(number, number / 5000, (number + 5000) * 1000))
        if number == 150_000:
            tracemalloc.start()
        segment = str(number).translate(digits_to_letters)
        leak_recorder.begin(number, tuple, (f"/{segment}", f"/{segment[-3:]}"))
        leak_recorder.end(number)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2_000_000
    assert sum(path.stat().st_size for path in Path(pool.directory).iterdir()) < 700_000
    assert (
        0
        < len({name for run in window_store.read_runs(pool) for window in run.windows for name in window.finished})
        <= 201
    )
