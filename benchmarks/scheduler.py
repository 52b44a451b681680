"""Measure the pause of one worker with a 3 s import and a scheduler in lifespan: python -m benchmarks.scheduler"""

import tempfile
from collections import Counter

from tests.support import scenarios
from tests.support.client import Load
from tests.support.server import ASGI_SERVER_NAMES

LIMIT, RATE, SECONDS, IMPORT_DURATION = 400, 50, 40, 3


def measure_cell(server_name, options, extra=()):
    with (
        tempfile.TemporaryDirectory() as directory,
        scenarios.start(
            directory, server_name, "APScheduler in lifespan", 1, options, extra, import_duration=IMPORT_DURATION
        ) as server,
    ):
        load = Load(server.wait_until_listening().address, RATE, SECONDS).run()
        run_counts = Counter(entry["number"] for entry in server.read_events("tick"))
    duplicate_count = run_counts.total() - len(run_counts)
    return f"{len(load.pids) - 1} / {load.lost.total()} / {duplicate_count} / {load.get_percentile(1):.2f}"


def main():
    print("recycles / lost / jobs run twice / slowest request in s\n")
    print("| server | built-in | worker_killer |\n|---|---|---|")
    for server_name in ASGI_SERVER_NAMES:
        # The built-in limit stops a single uvicorn.
        built_in = "-" if server_name == "uvicorn" else measure_cell(server_name, None, ["--max-requests", LIMIT])
        print(f"| {server_name} | {built_in} | {measure_cell(server_name, f'max_requests={LIMIT}')} |", flush=True)


if __name__ == "__main__":
    main()
