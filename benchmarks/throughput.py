"""Measure hello-world throughput under wrk, relative to the bare app: python -m benchmarks.throughput [--sets N]"""

import argparse
import os
import re
import statistics
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from benchmarks.footprint import read_cpu_seconds
from tests.support import server as servers
from worker_killer._leaks.recorder import FLAT_REQUESTS

ROWS = [
    ("gthread", "wsgi", "/"),
    ("sync", "flask", "/"),
    ("gthread", "wsgi", "/file"),
    ("gthread", "wsgi", "/stream"),
    ("uvicorn", "asgi", "/"),
    ("uvicorn", "fastapi", "/"),
    ("uvicorn", "asgi", "/stream"),
]
MODES = ("bare again", "empty", "watching", "middleware", "outer", "measuring", "sustained", "recipe")
SECONDS = 3
SUSTAINED_SECONDS = 12  # several of the recorder's duty cycles


def start_server(stack, server_name, app, mode):
    """Start a server with one worker pinned to core 0; wrk runs on core 1."""
    directory = stack.enter_context(tempfile.TemporaryDirectory())
    entry = servers.get_external_entry(server_name) if mode == "outer" else "bare"
    env = {"WRAP": mode, "WORKER_KILLER_SUPERVISED": server_name == "uvicorn"}
    options = "max_requests=10**12, max_memory='100GiB'"
    os.sched_setaffinity(0, {0})
    server = servers.start(
        directory, server_name, options, entry=entry, workers=1, app=f"benchmarks.hello:{app}", env=env
    )
    os.sched_setaffinity(0, {1})
    return stack.enter_context(server).wait_until_listening()


def run_wrk(server, path, seconds):
    """Run wrk against `path` for `seconds` and return the number of responses."""
    command = ["wrk", "-t1", "-c8", f"-d{seconds}s", f"http://127.0.0.1:{server.port}{path}"]
    response_count = int(re.search(r"(\d+) requests in", subprocess.check_output(command, text=True))[1])
    assert response_count, f"the server sent no response in {seconds} s"
    return response_count


def warm_up(server, path, mode):
    """Send requests until the leak recorder has seen FLAT_REQUESTS without growth, or has used up its burst."""
    response_count = run_wrk(server, path, 1)
    while mode in ("middleware", "outer", "sustained") and response_count < 1.5 * FLAT_REQUESTS:
        response_count += run_wrk(server, path, 1)


def measure_rate(server, path, mode):
    """Return requests per second of server CPU time."""
    before = read_cpu_seconds(pids := server.get_process_tree())
    return run_wrk(server, path, SUSTAINED_SECONDS if mode == "sustained" else SECONDS) / (
        read_cpu_seconds(pids) - before
    )


def measure_modes(server_name, app, path, modes):
    """Start new servers and return [bare rate, wrapped rate] for each of `modes`."""
    with ExitStack() as stack:
        running = {mode: start_server(stack, server_name, app, mode) for mode in ["bare", *modes]}
        for mode, server in running.items():
            warm_up(server, path, mode)
        # A virtual core's speed drifts. Running both servers on it concurrently cancels the drift.
        with ThreadPoolExecutor(2) as pool:
            return {
                mode: list(pool.map(measure_rate, [running["bare"], running[mode]], [path] * 2, [mode] * 2))
                for mode in modes
            }


def format_throughput_ratio(sets, mode):
    pairs = [rates[mode] for rates in sets]
    return f"{statistics.median(wrapped / bare for bare, wrapped in pairs):.1%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=3, help="number of server sets; speed varies between processes")
    parser.add_argument("--rows", type=int, nargs="+", default=range(len(ROWS)))
    parser.add_argument("--modes", nargs="+", default=MODES[1:], choices=MODES[1:])
    arguments = parser.parse_args()
    print("| app | bare, requests per CPU second | bare again | empty middleware | one that sees the response", end="")
    print(" | middleware | hook or factory | measuring a leak | sustained | psutil recipe |\n" + "|---" * 10 + "|")
    for server_name, app, path in (ROWS[number] for number in arguments.rows):
        modes = ["bare again", *(mode for mode in arguments.modes if mode != "watching" or server_name == "uvicorn")]
        sets = [measure_modes(server_name, app, path, modes) for _ in range(arguments.sets)]
        bare = statistics.median(rates["bare again"][0] for rates in sets)
        ratios = (format_throughput_ratio(sets, mode) if mode in modes else "" for mode in MODES)
        print(f"| {server_name}, {app} {path} | {bare:,.0f} |", " | ".join(ratios), "|", flush=True)


if __name__ == "__main__":
    main()
