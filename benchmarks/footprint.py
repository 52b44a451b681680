"""Measure CPU and memory use of the library and its supervisor: python -m benchmarks.footprint [PART ...]"""

import compileall
import os
import re
import resource
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from tests.support import server as servers
from tests.support.client import Load
from tests.support.container import Container, write
from tests.support.server import CLI, Server, wait_for_exit, wait_until

LIMITS = "max_requests=10**9, max_memory='20GiB'"
FRAGMENTED_HEAP_SETUP = (
    "blocks = [b'x' * (4000 + n % 97) for n in range(260_000)]; retained.append(blocks[::2]); del blocks"
)


@contextmanager
def start_server(server_name, options=LIMITS, workers=2, **start_options):
    with (
        tempfile.TemporaryDirectory() as directory,
        servers.start(directory, server_name, options, workers=workers, **start_options) as server,
    ):
        yield server.wait_until_ready(workers)


def read_cpu_seconds(pids):
    """Return the CPU time of the live threads of `pids`, from schedstat, which has nanosecond resolution."""
    files = (path for pid in pids for path in Path(f"/proc/{pid}/task").glob("*/schedstat"))
    return sum(int(path.read_text().split()[0]) for path in files) / 1e9


def measure_cpu_fraction(pids, seconds):
    """Return the mean fraction of a core that each of `pids` uses over `seconds`."""
    before = read_cpu_seconds(pids)
    time.sleep(seconds)
    return (read_cpu_seconds(pids) - before) / seconds / len(pids)


BARE_APP = """
def app(environ, start_response):
    start_response("200 OK", [])
    return [b"ok"]
"""
MIDDLEWARE = "from worker_killer import WorkerKillerMiddleware\napp = WorkerKillerMiddleware(app, max_memory='1GiB')"
MEMORY_VARIANTS = {
    # The app's last lines, gunicorn's configuration file, and the environment.
    "bare": ("", "", {}),
    "psutil alone": ("import psutil; psutil.Process().memory_info()", "", {}),
    "imported in the master, and unused": ("", "import worker_killer.gunicorn", {}),
    "middleware": (MIDDLEWARE, "", {}),
    "hook": ("", "from worker_killer.gunicorn import install\ninstall(globals(), max_memory='1GiB')", {}),
    "variable": ("", "", {"WORKER_KILLER_MAX_MEMORY": "1GiB"}),
}


def measure_pool_memory():
    """Print the anonymous PSS of a gunicorn with two sync workers. File pages would depend on other processes."""

    def read_pool_mib(server):
        for _ in range(50):
            server.get("/")
        time.sleep(3)
        rollups = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in server.get_process_tree())
        return sum(int(re.search(r"Pss_Anon: +(\d+)", rollup)[1]) for rollup in rollups) / 1024

    compileall.compile_dir(servers.ROOT / "worker_killer", quiet=1)  # as installed
    for name, (source, config, env) in MEMORY_VARIANTS.items():
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "bare.py").write_text(BARE_APP + source)
            Path(directory, "gunicorn.conf.py").write_text(config)
            with Server(directory, servers.build_command("sync", 2, "bare:app"), env) as server:
                server.wait_for_log_text("Booting worker", 2)
                text = f"{name}: {read_pool_mib(server.wait_until_listening()):.1f} MiB"
                for pid in [record["pid"] for record in server.read_records()]:
                    server.request_recycle(pid)
                    wait_for_exit(pid)
                print(text, f"and {read_pool_mib(server):.1f} MiB after recycles" if server.read_records() else "")


def measure_import():
    code = """
import psutil, time, {server}
process = psutil.Process(); size, started_at = process.memory_info().rss, time.perf_counter()
from worker_killer import WorkerKillerMiddleware
WorkerKillerMiddleware(lambda environ, start_response: [], max_requests=1000, max_memory="1GiB")
print(1000 * (time.perf_counter() - started_at), (process.memory_info().rss - size) / 2**20)"""
    for server in ("gunicorn.app.wsgiapp", "uvicorn"):
        command = [sys.executable, "-E", "-c", code.format(server=server)]  # -E: with cached bytecode, as installed
        runs = [subprocess.check_output(command).split() for _ in range(9)]
        milliseconds, size = (statistics.median(map(float, column)) for column in zip(*runs, strict=True))
        print(f"import and construction after {server} and psutil: {milliseconds:.0f} ms, {size:.1f} MiB")


def measure_idle():
    heap = {"env": {"APP_SETUP": "retained.append(b'x' * 2048 * MIB)"}}
    small = {"env": {"APP_SETUP": "retained.append(b'x' * 75 * MIB)"}}
    for name, start_options in (
        ("4 workers of 100 MiB", {"workers": 4, **small}),
        ("40 workers", {"workers": 40}),
        ("2 workers of 2 GiB", heap),
        ("4 workers of 100 MiB, pool_memory", {"workers": 4, "options": "pool_memory='20GiB'", **small}),
        ("4 workers of 100 MiB, the default", {"workers": 4, "options": "", **small}),
        ("40 workers, the default", {"workers": 40, "options": ""}),
        ("40 workers, pool_memory", {"workers": 40, "options": "pool_memory='20GiB'"}),
        ("2 workers of 2 GiB, pool_memory", {"options": "pool_memory='20GiB'", **heap}),
    ):
        with start_server("sync", **start_options) as server:
            time.sleep(2)
            cpu_fraction = measure_cpu_fraction(workers := server.get_worker_pids(), 10)
            server.request_recycle(pid := min(workers))
            wait_for_exit(pid)
            recycle_seconds = time.monotonic() - server.read_events("recycle")[0]["at"]
            print(f"{name}: {cpu_fraction:.3%} of a core each when idle; a recycle takes {recycle_seconds:.2f} s")


def measure_idle_pool():
    """Print the CPU usage of a whole idle gunicorn, master included, in a simulated container."""
    for workers, mebibytes, kills_group in ((2, 512, 0), (2, 512, 1), (1, 512, 1), (4, 2048, 1)):
        fractions = {}
        for entry in ("bare", "middleware"):
            options = {"workers": workers, "entry": entry, "app": "resource_leaks:wsgi", "env": {"APP_CGROUPS": "1"}}
            with tempfile.TemporaryDirectory() as directory, Container(directory, mebibytes, mebibytes // 2) as cgroup:
                write(cgroup.root, "sys/fs/cgroup/memory.oom.group", kills_group)
                with servers.start(directory, "gthread", **options) as server:
                    server.wait_until_listening()
                    time.sleep(10)
                    pids = server.get_process_tree()
                    fractions[entry] = measure_cpu_fraction(pids, 20) * len(pids) / workers
        print(
            f"{workers} worker(s) in {mebibytes} MiB, half used, memory.oom.group={kills_group}:",
            f"{fractions['middleware']:.3%} of a core for each worker, {fractions['bare']:.3%} without the library",
        )


def measure_connections():
    resource.setrlimit(resource.RLIMIT_NOFILE, 2 * [resource.getrlimit(resource.RLIMIT_NOFILE)[1]])
    for count in (100, 10_000):
        with (
            start_server("supervised", workers=1, extra=["--timeout-keep-alive", "600"]) as server,
            ExitStack() as stack,
        ):
            pid = int(server.get("/"))
            for _ in range(count):
                connection = stack.enter_context(socket.create_connection(server.address))
                connection.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
                connection.recv(4096)
            initial_fraction, steady_fraction = (
                measure_cpu_fraction([pid], 15),
                measure_cpu_fraction([pid], 15),
            )  # the first interval scans every descriptor
            server.request_recycle(pid)
            wait_until(lambda: server.read_events("drain"), "the worker drains")
            print(f"{count} open connections: {initial_fraction:.2%} and then {steady_fraction:.2%} of a core", end="")
            print(f" serving, {measure_cpu_fraction([pid], 3):.2%} draining")


def measure_leak_report():
    for heap, setup in (("clean", ""), ("fragmented 1 GiB", FRAGMENTED_HEAP_SETUP)):
        with (
            start_server("sync", workers=1, env={"APP_SETUP": setup + BUDGET_TIMING_SETUP}) as server,
            Load(server.address, path="/leak/5"),
        ):
            time.sleep(10)  # until the initial budget is used up
            before = len(server.read_events("spent"))
            time.sleep(10)
            cpu_fraction = sum(entry["seconds"] for entry in server.read_events("spent")[before:]) / 10
        print(f"leak report on a {heap} heap at 500 req/s: {cpu_fraction:.2%} of a core")


# The report charges all work to a budget: windows at measured time, requests above the cost in benchmarks.calls.
BUDGET_TIMING_SETUP = """
from worker_killer._leaks.recorder import Budget
spend = Budget.spend
Budget.spend = lambda self, seconds: (spend(self, seconds), record_event("spent", seconds=seconds))"""


def measure_supervisor():
    with start_server("supervised", workers=1) as server:
        wait_until(lambda: server.read_events("start"), "the library has started")
        cpu_fraction = measure_cpu_fraction([server.pid], 10)
        print(f"supervisor of uvicorn: {cpu_fraction:.3%} of a core, {read_rss_mib(server.pid):.1f} MiB")
        os.kill(int(server.get("/")), signal.SIGSEGV)
        started_at = time.monotonic()
        initial_pids = server.get_worker_pids()
        wait_until(lambda: server.get_worker_pids() - initial_pids, "a new child exists")
        print(f"  after a segfault a new child exists within {1000 * (time.monotonic() - started_at):.0f} ms", end="")
        server.get("/")
        print(f" and serves after {1000 * (time.monotonic() - started_at):.0f} ms")
    for workers in (1, 200):
        arguments = [*CLI, "run", "--workers", workers, "--max-memory", "1GiB", "--", "sleep", "1000"]
        with tempfile.TemporaryDirectory() as directory, Server(directory, arguments) as server:
            server.wait_until_ready(workers)
            cpu_fraction, times = measure_cpu_fraction([server.pid], 10), []
            for _ in range(9):
                started_at = time.monotonic()
                assert len(server.run_cli("list").stdout.splitlines()) == workers + 1
                times.append(1000 * (time.monotonic() - started_at))
            print(
                f"supervisor of {workers} x sleep: {cpu_fraction:.3%} of a core, {read_rss_mib(server.pid):.1f} MiB",
                end="",
            )
            print(f"; list takes {statistics.median(times):.0f} ms")


def read_rss_mib(pid):
    return psutil.Process(pid).memory_info().rss / 2**20


PARTS = {
    "loading": measure_import,
    "memory": measure_pool_memory,
    "idle": measure_idle,
    "idle_pool": measure_idle_pool,
    "connections": measure_connections,
    "leak_report": measure_leak_report,
    "supervisor": measure_supervisor,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
