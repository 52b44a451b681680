"""Measure the default options in a simulated 512 MiB container with injected faults: python -m benchmarks.bounded"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from tests.support import server as servers
from tests.support.client import Load
from tests.support.container import MIB, Container
from tests.support.long_clients import LongClients
from tests.support.server import wait_until

SERVER_NAMES = {"gthread": "gunicorn gthread", "uvicorn": "uvicorn --workers", "supervised": "run --bind"}
WORKERS = 4
RATE = 40  # requests per second
BUILT_IN_LEAK_BYTES = 80 * MIB  # per worker, under the server's built-in limit: 4 workers use 80% of the container
TENANT_MIB = 120  # memory used by another process in the container
TENANT_MIB_PER_SECOND = 6


class FaultInjector:
    """Injects long requests, memory pressure, hung imports and frozen workers on a seeded schedule."""

    def __init__(self, server, container, clients, load, seed):
        self._server, self._container, self._clients, self._load = server, container, clients, load
        self._random = random.Random(seed)
        self._schedule = {
            self._start_download: 2.0,
            self._toggle_tenant: 40.0,
            self._hang_next_import: 60.0,
            self._freeze_worker: 100.0,
        }
        self._tenant_target = 0
        self._last_tick = 0.0
        self.frozen = {}
        """Maps a pid to [time of SIGSTOP, time last seen alive]."""

    def tick(self, elapsed):
        for action, scheduled_at in self._schedule.items():
            if elapsed >= scheduled_at:
                self._schedule[action] = scheduled_at + action()
        for path in ("/sse", "/"):  # these clients reconnect, as browsers do
            for _ in range(8 - sum(client.path == path and not client.outcome for client in self._clients)):
                self._clients.open(path)
        max_step = TENANT_MIB_PER_SECOND * (elapsed - self._last_tick)
        self._container.tenant += max(-max_step, min(max_step, self._tenant_target - self._container.tenant))
        self._last_tick = elapsed
        for pid, times in self.frozen.items():
            if servers.is_alive(pid):
                times[1] = time.monotonic()

    def _start_download(self):
        self._clients.open(f"/ndjson/{self._random.randint(10, 40)}")
        return self._random.uniform(5, 15)

    def _toggle_tenant(self):
        self._tenant_target = 0 if self._tenant_target else TENANT_MIB
        return self._random.uniform(40, 70)

    def _hang_next_import(self):
        (self._server.directory / "hang-import").touch()
        return self._random.uniform(90, 130)

    def _freeze_worker(self):
        pid = next(result.pid for result in reversed(self._load.results) if result.pid)
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGSTOP)
            self.frozen[pid] = [time.monotonic()] * 2
        return self._random.uniform(90, 130)

    def was_in_flight_at_freeze(self, result):
        """Return True if the request of `result` was sent in the second before a SIGSTOP and was still open."""
        finished_at = result.scheduled_at + result.latency
        return any(
            -0.05 <= frozen_at - result.scheduled_at <= 1 and frozen_at <= finished_at
            for frozen_at, _ in self.frozen.values()
        )


def run_benchmark(server_name, mode, leak_rate, seconds, seed):
    bytes_per_request = leak_rate * MIB / RATE
    extra = ["--threads", 32, "--keep-alive", 75] if server_name == "gthread" else ["--timeout-keep-alive", 75]
    if mode == "built-in":
        limit = round(BUILT_IN_LEAK_BYTES / bytes_per_request)
        option = "--max-requests" if server_name == "gthread" else "--limit-max-requests"
        extra += [option, limit, f"{option}-jitter", limit // 10]
    start_options = {"entry": "bare" if mode == "built-in" else "middleware", "workers": WORKERS, "extra": extra}
    start_options["env"] = {"APP_CGROUPS": "1"}
    app = "resource_leaks:wsgi" if server_name == "gthread" else "resource_leaks:asgi"
    with (
        tempfile.TemporaryDirectory() as directory,
        Container(directory, 512) as container,
        servers.start(directory, server_name, app=app, **start_options) as server,
        LongClients(server) as clients,
    ):
        wait_until(lambda: len(server.read_events("import")) >= WORKERS, "the workers have started")
        container.track(server.wait_until_listening().wait_until_ready(0 if mode == "built-in" else WORKERS))
        with Load(server.address, RATE, seconds, f"/leak/{bytes_per_request / 1000}", keep_alive=False) as load:
            injector = FaultInjector(server, container, clients, load, seed)
            while (elapsed := time.monotonic() - load.started_at) < seconds and container.usage_fraction < 4:
                injector.tick(elapsed)
                time.sleep(0.1)
        lost = [result for result in load.results if result.error]
        frozen = sum(map(injector.was_in_flight_at_freeze, lost))
        connected = [client for client in clients if client.pid and client.pid not in injector.frozen]
        streams = [client for client in connected if client.path != "/"]
        aborted = [c for c in streams if c.outcome == "aborted" or (c.path == "/sse" and c.outcome == "ended")]
        downloads = [client for client in streams if client.path != "/sse" and client.outcome]
        aborted_by_exited = [
            client for client in aborted if not servers.is_alive(client.pid)
        ]  # a drain logs on completion
        logged_pids = {record.pid for record in server.read_log_events("forced_close")}
        metrics = {
            "peak": container.peak,
            "recycles": len(load.pids - server.get_worker_pids() - injector.frozen.keys()),
            "requests": len(load.results),
            "lost": len(lost) - frozen,
            "lost with a frozen worker": frozen,
            "downloads": len(downloads),
            "downloads cut": sum(client.outcome == "aborted" for client in downloads),
            "streams closed": sum(client.path == "/sse" for client in aborted),
            "not logged": sum(client.pid not in logged_pids for client in aborted_by_exited),
            "hung": len(server.read_events("hang-import")),
            "frozen": len(injector.frozen),
        }
        wall_clock = time.time() - time.monotonic()
        log = server.log + "".join(
            f"lost at {time.ctime(wall_clock + result.scheduled_at)}: {result}\n" for result in lost
        )
        log += "".join(f"froze {pid} at {times[0]}\n" for pid, times in injector.frozen.items())
        return metrics, [(at - load.started_at, fraction) for at, fraction in container.readings], log


def run_busy_threads(leak_rate, seconds):
    """Return the metrics and the log of one gthread worker in 500 MiB, whose 32 threads compete for the GIL."""
    options = {"workers": 1, "extra": ["--threads", 32], "env": {"APP_CGROUPS": "1"}, "entry": "middleware"}
    with (
        tempfile.TemporaryDirectory() as directory,
        Container(directory, 500) as container,
        servers.start(directory, "gthread", app="resource_leaks:wsgi", **options) as server,
    ):
        container.track(server.wait_until_listening().wait_until_ready(1))
        deadline = time.monotonic() + seconds

        def send_requests(_):
            results = []
            while time.monotonic() < deadline and container.usage_fraction < 2:
                results += Load(server.address, 1, 1, f"/busy_leak/{leak_rate}", keep_alive=False).run().results
            return results

        with ThreadPoolExecutor(32) as executor:
            results = [result for results in executor.map(send_requests, range(32)) for result in results]
        metrics = {"peak": container.peak, "recycles": len({result.pid for result in results if result.pid}) - 1}
        return metrics | {"requests": len(results), "lost": sum(bool(result.error) for result in results)}, server.log


def print_metrics(title, metrics):
    metrics = metrics | {"peak": f"{metrics['peak']:.1%}"}
    print(f"{title}: {', '.join(f'{name} {value}' for name, value in metrics.items())}", flush=True)


def plot_memory(directory, leak_rate, path):
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, 3, figsize=(9, 2.6), sharey=True, layout="constrained")
    for panel, (server_name, title) in zip(panels, SERVER_NAMES.items(), strict=True):
        for mode, colour in (("built-in", "#c0392b"), ("worker_killer", "#1f6fb2")):
            for readings_path in directory.glob(f"{server_name}-{mode}-{leak_rate:g}.json"):
                times, fractions = zip(*json.loads(readings_path.read_text()), strict=True)
                panel.plot(times, [100 * fraction for fraction in fractions], color=colour, linewidth=0.8, label=mode)
        panel.axhline(100, color="#777777", linewidth=0.8, linestyle="--")
        panel.set(xlabel="seconds", ylim=(0, 120))
        panel.set_title(title, fontsize=10)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("% of the container")
    panels[0].legend(frameon=False, fontsize=8, loc="lower right")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", nargs="*", default=list(SERVER_NAMES), choices=SERVER_NAMES)
    parser.add_argument("--ways", nargs="+", default=["worker_killer", "built-in"])
    parser.add_argument("--leaks", nargs="+", type=float, default=[4], help="leak rates in MiB per second")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--busy-threads", action="store_true", help="also run one worker with 32 CPU-bound threads")
    parser.add_argument("--spinners", type=int, default=0, help="number of busy processes that compete for the CPU")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="output directory for each run's readings and log; --plot reads it")
    parser.add_argument("--plot", nargs="?", const="memory.png", help="output path for a plot of the first leak rate")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory, ExitStack() as stack:
        for _ in range(arguments.spinners):
            spinner = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(spinner.kill)
        directory = arguments.keep or Path(temporary_directory)
        directory.mkdir(exist_ok=True)
        for leak_rate in arguments.leaks:
            for server_name in arguments.servers:
                for mode in arguments.ways:
                    if (server_name, mode) == ("supervised", "built-in"):  # the built-in limit stops a single uvicorn
                        continue
                    metrics, readings, log = run_benchmark(
                        server_name, mode, leak_rate, arguments.seconds, arguments.seed
                    )
                    (directory / f"{server_name}-{mode}-{leak_rate:g}.json").write_text(json.dumps(readings))
                    (directory / f"{server_name}-{mode}-{leak_rate:g}.log").write_text(log)
                    print_metrics(f"{SERVER_NAMES[server_name]}, {mode}, {leak_rate:g} MiB/s", metrics)
            if arguments.busy_threads:
                metrics, log = run_busy_threads(leak_rate, arguments.seconds)
                (directory / f"busy-threads-{leak_rate:g}.log").write_text(log)
                print_metrics(f"32 busy threads, {leak_rate:g} MiB/s", metrics)
        if arguments.plot:
            plot_memory(directory, arguments.leaks[0], arguments.plot)


if __name__ == "__main__":
    main()
