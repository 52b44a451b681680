"""Monitor the master over many recycles under load: python -m benchmarks.soak [--recycles 1000] [--entry hook]"""

import argparse
import tempfile
import time
from pathlib import Path

import psutil

from tests.support import server as servers
from tests.support.client import Load


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recycles", type=int, default=1000)
    parser.add_argument("--server-name", default="gthread", choices=[*servers.SERVER_NAMES, "supervised"])
    parser.add_argument("--entry", default="middleware", choices=["middleware", "hook", "factory"])
    arguments = parser.parse_args()
    print("| recycles | requests | lost | master's RSS | descriptors | state files |\n|---|---|---|---|---|---|")
    with (
        tempfile.TemporaryDirectory() as directory,
        servers.start(directory, arguments.server_name, "max_requests=10", entry=arguments.entry) as server,
        Load(server.wait_until_ready(2).address, rate=300, seconds=3 * arguments.recycles) as load,
    ):
        master = psutil.Process(server.pid)
        for target_count in (arguments.recycles * tenths // 10 for tenths in (1, 5, 10)):
            while (count := server.read_pool_state().get("totals", {}).get("recycles max_requests", 0)) < target_count:
                if time.monotonic() > load.started_at + load.seconds:
                    raise SystemExit(f"recycling has stalled after {count} recycles")
                time.sleep(0.1)
            file_count, rss = (
                len(list(Path(directory).glob("state/*/*/*"))),
                f"{master.memory_info().rss / 2**20:.1f} MiB",
            )
            cells = (count, len(load.results), load.lost.total(), rss, master.num_fds(), file_count)
            print("|", " | ".join(map(str, cells)), "|", flush=True)
    return 1 if load.lost else 0


if __name__ == "__main__":
    raise SystemExit(main())
