"""Measure one uvicorn with only the middleware, per launcher: python -m benchmarks.standalone [LAUNCHER ...]"""

import argparse
import tempfile

import psutil

from tests.support import standalone
from tests.support.client import Load
from tests.support.server import wait_until

RATE = 500
SLOW_IMPORT = {"APP_SETUP": "time.sleep(1)"}


def run_launcher(launcher, options, seconds, env=None):
    with (
        tempfile.TemporaryDirectory() as directory,
        standalone.start(directory, *standalone.LAUNCHERS[launcher], options, env) as server,
    ):
        load = Load(server.wait_until_ready(1).address, RATE, seconds).run()
        if server.read_log_events("recycle"):
            server.wait_until_stable(1)
            wait_until(lambda: standalone.is_supervisor(server.pid), "the first process supervises")
        load.recycles = len(server.get_started_pids()) - 1
        load.first_process_mib = psutil.Process(server.pid).memory_info().rss / 1024**2
        server.process.terminate()
        server.process.wait()
        load.missing_shutdowns = len(server.read_events("lifespan startup")) - len(
            server.read_events("lifespan shutdown")
        )
        return load


def format_cell(load):
    return f"{load.recycles} / {load.lost.total()} / {1000 * load.get_percentile(0.99):,.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "launchers", nargs="*", default=list(standalone.LAUNCHERS), help=", ".join(standalone.LAUNCHERS)
    )
    print("recycles / lost / p99 in ms\n")
    print("| launcher | churn | slow start, no recycling | slow start | start-ups with no shutdown | first pid, MiB |")
    print("|---|---|---|---|---|---|")
    for launcher in parser.parse_args().launchers:
        churn = run_launcher(launcher, "max_requests=100", 8)
        baseline = run_launcher(launcher, "max_age='1h'", 10, SLOW_IMPORT)
        slow = run_launcher(launcher, "max_requests=1000", 10, SLOW_IMPORT)
        cells = [
            *map(format_cell, (churn, baseline, slow)),
            churn.missing_shutdowns + slow.missing_shutdowns,
            f"{slow.first_process_mib:.1f}",
        ]
        print(f"| {launcher} |", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
