"""Serve a leaking app under load and print its recycles and leak report. Run by scripts/demo."""

import random
import sys
import tempfile
import time

from tests.support.client import Load
from tests.support.server import ROOT, Server, build_command

SECONDS, RATE = 20, 300


def main():
    print(f"Serving examples/leaky_app.py on gunicorn with max_memory=100MiB: {RATE} requests/s for {SECONDS} s.\n")
    arguments, routes = build_command("gthread", app="leaky_app:app"), ("invoices", "reports", "products", "users")
    with tempfile.TemporaryDirectory() as directory, Server(directory, arguments, cwd=ROOT / "examples") as server:
        printed_count = 0
        with Load(
            server.wait_until_ready(2).address, RATE, path=lambda number: f"/{random.choice(routes)}/{number}"
        ) as load:
            while len(load.results) < SECONDS * RATE:
                lines = [line.partition("worker_killer: ")[2] for line in server.log.split("\n")[:-1]]
                for line in filter(None, lines[printed_count:]):
                    print(line, flush=True)
                printed_count = len(lines)
                time.sleep(0.2)
        print(f"\n$ worker-killer list\n{server.run_cli('list').stdout}")
        leaks = server.run_cli("leaks").stdout
        recycled_count, lost = len(load.pids - server.get_worker_pids()), load.lost.total()
    p99 = 1000 * load.get_percentile(0.99)
    print(f"{recycled_count} workers replaced, p99 {p99:.1f} ms, {lost} of {len(load.results)} requests lost")
    print(f"\n$ worker-killer leaks\n{leaks}", end="")
    return 1 if lost or not recycled_count or "leaky_app.rendered" not in leaks else 0


if __name__ == "__main__":
    sys.exit(main())
