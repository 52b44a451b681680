"""Measure Passenger under 500 requests/s with and without a limit of 100: python -m benchmarks.passenger"""

import shutil
import tempfile
from pathlib import Path

from tests.support.client import Load
from tests.support.other_servers import RECYCLED
from tests.support.server import wait_until


def main():
    print("| limit | recycles | lost | answered per second | p99 in ms |\n|---|---|---|---|---|")
    for limit in (10**9, 100):
        with tempfile.TemporaryDirectory() as directory_name:
            (directory := Path(directory_name)).chmod(0o777)
            env = {"APP_OPTIONS": f"max_requests={limit}"}
            with RECYCLED["Passenger"](directory, env, lambda program, package: shutil.which(program)) as server:
                server.wait_until_listening()
                wait_until(lambda server=server: len(server.read_events("start")) >= 2, "two processes serve", 10)
                load = Load(server.address, rate=500, seconds=20).run()
                seconds = max(result.scheduled_at + result.latency for result in load.results) - load.started_at
                rate, p99 = (len(load.results) - load.lost.total()) / seconds, 1000 * load.get_percentile(0.99)
                cells = (limit, len(server.read_events("exit")), load.lost.total(), f"{rate:.1f}", f"{p99:.1f}")
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
