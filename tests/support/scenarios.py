"""Run a scenario from tests/apps/scenarios.py through a recycle, and measure the lost work and the latency."""

import http.client
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

from . import server as servers
from .client import Load
from .server import ASGI_SERVER_NAMES, find_free_port, is_alive, wait_until

LIMIT = 40
IMPORT_JOBS = ("scheduler chosen by a lock", "periodic thread", "APScheduler")
LIFESPAN_JOBS = (
    "periodic task",
    "call_later",
    "APScheduler in lifespan",
    "loop in a child process",
    "helper process with a port",
)
PERIODIC = (*IMPORT_JOBS, *LIFESPAN_JOBS)
STOP_FIRST_SCENARIOS = (*IMPORT_JOBS, "metrics port at import")
BACKGROUND_SCENARIOS = (*PERIODIC, "metrics port at import", "metrics port in lifespan", "idle queue consumer")


@dataclass
class Cost:
    lost: int
    """The number of lost requests and work items, plus 1 if a periodic job has stopped."""
    duplicate_count: int
    max_latency: float
    """The maximum request latency, in seconds."""


def start(
    directory,
    server_name,
    scenario,
    workers,
    options=None,
    extra=(),
    entry="middleware",
    app="scenarios:app",
    import_duration=0,
):
    """Serve `scenario` on `server_name`. If `options` is None, the app runs without the library."""
    env = {
        "SCENARIO": scenario,
        "IMPORT_DURATION": import_duration,
        "INTERFACE": "asgi" if server_name in ASGI_SERVER_NAMES else "wsgi",
        "METRICS_PORT": find_free_port(),
    }
    entry = "bare" if options is None else entry
    return servers.start(directory, server_name, options, entry=entry, workers=workers, app=app, extra=extra, env=env)


def request_work(server, scenario):
    """Request /work for `scenario`, and return True if the response is complete."""
    try:
        with closing(server.connect()) as connection:
            connection.timeout = 100
            if scenario == "upload":
                connection.request("POST", "/work", b"half", {"Content-Length": "8"})
                wait_until((server.directory / "finish").exists, "the finish flag exists", 100)
                connection.send(b"more")
            else:
                connection.request("GET" if scenario == "download" else "POST", "/work")
            body = connection.getresponse().read()
            if scenario == "BackgroundTask":  # gunicorn's asgi worker cancels the task if its client disconnects
                pid = wait_until(lambda: server.read_events("work started"), "the task starts")[0]["pid"]
                wait_until(lambda: server.read_events("done") or not is_alive(pid), "the task finishes", 100)
            return b"[DONE]" in body
    except OSError, http.client.HTTPException:
        return False


def measure_recycle_cost(server, scenario, workers, keep_alive=False):
    """Return the Cost of recycling the worker that runs `scenario`, whose work continues briefly after LIMIT."""
    wait_until(lambda: len(server.read_events("import")) >= workers, "the workers have started")
    server.wait_until_listening()
    with ThreadPoolExecutor() as executor:
        try:
            response_future = (
                None if scenario in BACKGROUND_SCENARIOS else executor.submit(request_work, server, scenario)
            )
            if response_future or scenario == "scheduler chosen by a lock":
                pid = wait_until(lambda: server.read_events("work started"), "the work starts")[0]["worker"]
            else:
                pid = server.read_events("import")[0]["pid"]
            once = scenario in ("scheduler chosen by a lock", "helper process with a port")
            load = _run_load_until_recycled(server, pid, keep_alive, once)
        finally:
            (server.directory / "finish").touch()
    lost = load.lost.total()
    if response_future:
        lost += not response_future.result() or not server.read_events("done")
    if scenario in PERIODIC:
        lost += not _is_periodic_job_running(server)
    run_counts = Counter(entry["number"] for entry in server.read_events("tick"))
    return Cost(lost, run_counts.total() - len(run_counts), max(result.latency for result in load.results))


def _run_load_until_recycled(server, pid, keep_alive, once):
    """Load `server` until `pid` is recycled. `once` lowers the rate at the limit, so no later recycle masks a loss."""

    def is_at_limit():
        # The worker may have served two requests before this load.
        return not is_alive(pid) or sum(result.pid == pid for result in load.results) >= LIMIT - 2

    def has_stopped_accepting():
        is_draining = any(event["pid"] == pid for event in server.read_events("drain"))
        return is_draining or not server.get_started_pids() or time.monotonic() > deadline

    with Load(server.address, rate=40, keep_alive=keep_alive) as load:
        wait_until(is_at_limit, "the worker reaches its limit", 90)
        load.send_every_nth = 20 if once else 1
        deadline = time.monotonic() + 10
        wait_until(has_stopped_accepting, "the worker stops accepting")
        time.sleep(2)
        (server.directory / "finish").touch()
        wait_until(lambda: not is_alive(pid), "the worker has exited", 60)
        result_count = len(load.results)
        wait_until(lambda: any(result.pid != pid for result in load.results[result_count:]), "another worker responds")
    return load


def _is_periodic_job_running(server):
    tick_count = len(server.read_events("tick"))
    try:
        return wait_until(lambda: len(server.read_events("tick")) > tick_count, "the periodic job runs", 20)
    except AssertionError:
        return False
