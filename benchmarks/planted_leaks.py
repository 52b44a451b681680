"""Diagnose leaks planted in real apps, on the default limit: python -m benchmarks.planted_leaks [RUNS] [APP]...

With --inspect, measure instead what `worker-killer inspect` costs an idle worker, before and after it has leaked.
"""

import json
import re
import sys
import time
from pathlib import Path

import psutil

from tests.support.server import is_alive

from .apps.measure import send_request, send_requests_until, serve_app

# By app: the container's size in MiB, and the bytes that each request retains.
SIZES = {"datasette": (256, 200_000), "wagtail": (512, 500_000), "mlflow": (2048, 10**6), "litellm": (2048, 10**6)}
INSPECTED_LEAK_MIB, INSPECTED_REQUEST_COUNT = 100, 100
LATE_IMPORT_PATHS = {"litellm": "/openapi.json"}  # It imports every optional router, which doubles the new objects.


def diagnose_first_recycle(name, env=None):
    """Return the diagnosis that the first recycled worker left, or the reason why it left none."""
    container_mib, leak_size = SIZES[name]
    env = {"WORKER_KILLER_AUTOLOAD": "1", "WORKER_KILLER_CONTAINER_MEMORY": f"{container_mib}MiB", **(env or {})}
    with serve_app(name, env, leak_size) as (server, launch):

        def has_ended():
            recycles = server.read_log_events("recycle")
            has_result = server.read_log_events("diagnosis") or server.read_log_events("diagnosis_skipped")
            return recycles and (has_result or not is_alive(recycles[0].pid))

        send_requests_until(server, launch, has_ended)
        pid = server.read_log_events("recycle")[0].pid
        diagnoses = json.loads(server.run_cli("leaks", "--diagnoses", "--json").stdout)
        skips = [record.line for record in server.read_log_events("diagnosis_skipped")]
        return next((one["text"] for one in diagnoses if one["pid"] == pid), f"no diagnosis: {skips}")


def measure_inspect(server, pid):
    """Return table cells: the worker's RSS, and the CPU time and peak RSS that one `inspect` adds, and its output."""
    time.sleep(3)  # for the app's background tasks to end
    process = psutil.Process(pid)
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets VmHWM
    rss, cpu_time = process.memory_info().rss, sum(process.cpu_times()[:2])
    output = server.run_cli("inspect", pid).stdout.strip()
    cpu_time = sum(process.cpu_times()[:2]) - cpu_time
    peak_rss = 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
    return f"{rss / 2**20:.0f} MiB | {cpu_time:.2f} s | {peak_rss / rss - 1:.1%} | {output}"


def print_inspect_costs(name):
    leak_size = INSPECTED_LEAK_MIB * 2**20 // INSPECTED_REQUEST_COUNT
    with serve_app(name, {"WORKER_KILLER_MAX_MEMORY": "4GiB"}, leak_size) as (server, launch):
        pid = server.get_started_pids()[0]
        states = [("idle", None, 3), ("late imports", LATE_IMPORT_PATHS.get(name), 0)]
        for label, path, request_count in (*states, ("leaked", None, INSPECTED_REQUEST_COUNT)):
            if path:
                server.get(path)
            assert all(send_request(server, launch) for _ in range(request_count))
            print(f"| {name} | {label} | {measure_inspect(server, pid)} |", flush=True)


def main_inspect(run_count="3", *names):
    print("| app | state | RSS | CPU | more memory | answer |")
    for name in names or ["litellm"]:
        for _ in range(int(run_count)):
            print_inspect_costs(name)


def main(run_count="5", *names, env=None):
    for name in names or SIZES:
        for _ in range(int(run_count)):
            text = diagnose_first_recycle(name, env)
            is_named = text.partition("is retained by ")[2].startswith("planted.retained ")
            print(f"| {name} | {'named' if is_named else 'missed'} | {text} |", flush=True)


if __name__ == "__main__":
    (main_inspect if "--inspect" in sys.argv else main)(*(word for word in sys.argv[1:] if word != "--inspect"))
