"""Send requests to a third-party app until its workers have been recycled, and measure the cost."""

import http.client
import json
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.server import ROOT, Server, wait_until

from .third_party import APPS, LEAK_SOURCE

REQUEST_INTERVAL = 0.1


@dataclass
class Cost:
    recycle_count: int
    request_count: int
    lost_count: int
    start_duration: float
    max_pause: float
    """Seconds with no worker accepting, from the pool's history."""
    max_latency: float
    peak_memory: int
    """The PSS of the whole process tree, in bytes."""
    strategy: str


@contextmanager
def serve_app(name, env, leak_size=0):
    """Yield the running Server and its Launch. With `leak_size`, each request retains that many bytes."""
    bin_directory = APPS[name].install()
    with (
        tempfile.TemporaryDirectory() as directory,
        APPS[name].prepare(bin_directory, Path(directory), bool(leak_size)) as launch,
    ):
        Path(directory, "planted.py").write_text(LEAK_SOURCE.format(size=leak_size))
        env = {"HOME": directory, "DO_NOT_TRACK": "true", "PYTHONPATH": f"{directory}:{ROOT}", **launch.env, **env}
        with Server(directory, launch.argv, env | {"PATH": f"{bin_directory}:{os.defpath}"}) as server:
            try:
                server.wait_for_log_event("worker_started", launch.workers, timeout=180)
                yield server, launch
            except BaseException:
                print(server.log[-8000:])
                raise


def send_request(server, launch):
    """Return the latency of one request on a new connection, or None if it failed. It is never retried."""
    started_at = time.monotonic()
    with suppress(OSError, http.client.HTTPException), closing(server.connect()) as connection:
        body = json.dumps(launch.body) if launch.body else None
        connection.request("POST" if body else "GET", launch.path, body, launch.headers)
        response = connection.getresponse()
        if response.status == 200 and launch.expected_text in response.read():
            return time.monotonic() - started_at
    return None


def send_requests_until(server, launch, condition, client_count=2):
    """Return the latencies of `client_count` sequential clients, and the peak PSS, until `condition()` is true."""
    latencies, peak_memory, is_finished = [], 0, False

    def run_client():
        while not is_finished:
            latencies.append(send_request(server, launch))
            time.sleep(REQUEST_INTERVAL)

    def sample_and_check():
        nonlocal peak_memory
        with suppress(psutil.Error):
            tree = [root := psutil.Process(server.pid), *root.children(recursive=True)]
            peak_memory = max(peak_memory, sum(process.memory_full_info().pss for process in tree))
        time.sleep(0.5)
        return condition()

    with ThreadPoolExecutor() as executor:
        futures = [executor.submit(run_client) for _ in range(client_count)]
        try:
            wait_until(sample_and_check, "the workers have been recycled", 600)
        finally:
            is_finished = True
    for future in futures:
        future.result()
    return latencies, peak_memory


def measure_recycles(name, recycle_count=3, max_requests=60, log_path=None):
    with serve_app(name, {"WORKER_KILLER_MAX_REQUESTS": max_requests}) as (server, launch):
        start_duration = time.time() - psutil.Process(server.pid).create_time()

        def is_finished():
            finished_count = server.read_pool_state().get("totals", {}).get("drain_count", 0)
            return min(finished_count, len(server.get_started_pids()) - launch.workers) >= recycle_count

        send_request(server, launch)  # an app may import much at its first request
        latencies, peak_memory = send_requests_until(server, launch, is_finished)
        history = json.loads(server.run_cli("history", "--json").stdout)
        if log_path:
            Path(log_path).write_text(server.log)
        return Cost(
            sum(entry["cause"] == "max_requests" for entry in history),
            len(latencies),
            latencies.count(None),
            start_duration,
            max(entry["pause_seconds"] for entry in history),
            max(filter(None, latencies)),
            peak_memory,
            server.read_log_events("worker_started")[-1].line.split(", ")[1].partition(":")[0],
        )
