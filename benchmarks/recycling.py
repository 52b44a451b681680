"""Compare no recycling, built-in recycling and worker_killer: python -m benchmarks.recycling [SCENARIO ...]"""

import argparse
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.support import server as servers
from tests.support.client import Load
from tests.support.server import ROOT, SERVER_NAMES, wait_until

CPU_BOUND_SETUP = "import time; end = time.process_time() + 1\nwhile time.process_time() < end: pass"
DJANGO_WRAPPER = """
import os
from event_log import record_event
from django.urls import get_resolver
from shop.{interface} import application
exec(os.environ["APP_SETUP"])
load_urls = lambda: get_resolver().url_patterns
if "APP_OPTIONS" in os.environ:
    from worker_killer import WorkerKillerMiddleware
    application = WorkerKillerMiddleware(application, warmup=load_urls, **eval(f"dict({{os.environ['APP_OPTIONS']}})"))
else:
    load_urls()
record_event("import")
"""
DJANGO_VIEW = """
import os
from django.http import HttpResponse
from django.views.decorators.csrf import csrf_exempt
urlpatterns.append(path("", csrf_exempt(lambda request: HttpResponse(str(os.getpid())))))
"""


@dataclass
class Scenario:
    workers: int
    seconds: int
    limit: int
    setup: str = ""
    rate: int = 500
    django: bool = False
    servers: tuple = (*SERVER_NAMES, "supervised")


SCENARIOS = {
    "churn": Scenario(2, 8, 100),
    "slow-start": Scenario(1, 10, 1000, "import time; time.sleep(1)"),
    "django": Scenario(8, 20, 300, CPU_BOUND_SETUP, rate=200, django=True, servers=("sync", "uvicorn")),
}


def create_django_project(directory, interface):
    subprocess.run([sys.executable, "-m", "django", "startproject", "shop", directory], check=True)
    with open(directory / "shop" / "urls.py", "a") as urls:
        urls.write(DJANGO_VIEW)
    (directory / "served.py").write_text(DJANGO_WRAPPER.format(interface=interface))


def run_scenario(scenario, server_name, mode):
    workers = {"uvicorn": max(2, scenario.workers), "supervised": 1}.get(server_name, scenario.workers)
    start_options = {"entry": "bare", "workers": workers, "env": {"APP_SETUP": scenario.setup}}
    if mode == "built-in":
        start_options["extra"] = [
            "--limit-max-requests" if server_name == "uvicorn" else "--max-requests",
            scenario.limit,
        ]
    elif mode != "none":
        start_options["entry"] = "middleware" if mode == "middleware" else servers.get_external_entry(server_name)
    with tempfile.TemporaryDirectory() as directory:
        if scenario.django:
            create_django_project(Path(directory), "asgi" if server_name == "uvicorn" else "wsgi")
            start_options["app"] = "served:application"
        with servers.start(directory, server_name, f"max_requests={scenario.limit}", **start_options) as server:
            wait_until(lambda: len(server.read_events("import")) >= workers, "the workers have started", 120)
            server.wait_until_listening().wait_until_ready(0 if start_options["entry"] == "bare" else workers)
            load = Load(server.address, scenario.rate, scenario.seconds).run()
            load.recycles = len(load.pids - server.get_worker_pids())
            return load


def plot_latency(loads, path):
    from matplotlib import pyplot

    titles = {"none": "No recycling", "built-in": "gunicorn --max-requests 1000", "middleware": "worker_killer"}
    figure, panels = pyplot.subplots(1, 3, figsize=(9, 2.3), sharey=True, layout="constrained")
    for panel, (mode, title), colour in zip(panels, titles.items(), ("#777777", "#c0392b", "#1f6fb2"), strict=True):
        load = loads[mode]
        points = [(result.scheduled_at - load.started_at, 1000 * result.latency) for result in load.results]
        panel.scatter(*zip(*points, strict=True), s=1, color=colour)
        panel.set_title(
            f"{title}\n{load.recycles} recycles, p99 {1000 * load.get_percentile(0.99):,.0f} ms", fontsize=10
        )
        panel.set(xlabel="seconds", yscale="log", ylim=(1, 3000))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("latency, ms")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", default=["churn", "slow-start"], help=", ".join(SCENARIOS))
    parser.add_argument("--servers", nargs="+")
    parser.add_argument(
        "--plot", default=ROOT / "docs" / "latency.png", help="output path for the plot of slow-start on gthread"
    )
    arguments = parser.parse_args()
    for name in arguments.scenarios:
        print(f"\n{name}: recycles / lost / p99 in ms\n")
        print("| workers | no recycling | built-in | middleware | hook or factory |\n|---|---|---|---|---|")
        for server_name in arguments.servers or SCENARIOS[name].servers:
            modes = ("none", "built-in", "middleware", "outer")
            # The built-in limit stops a single uvicorn.
            skipped = ("built-in", "outer") if server_name == "supervised" else ()
            loads = {mode: run_scenario(SCENARIOS[name], server_name, mode) for mode in modes if mode not in skipped}
            cells = (
                f"{load.recycles} / {load.lost.total()} / {1000 * load.get_percentile(0.99):,.1f}" if load else "-"
                for load in map(loads.get, modes)
            )
            print(f"| {server_name} |", " | ".join(cells), "|", flush=True)
            if (name, server_name) == ("slow-start", "gthread"):
                plot_latency(loads, arguments.plot)


if __name__ == "__main__":
    main()
