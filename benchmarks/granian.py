"""Compare granian's memory limit with max_memory on a slow-starting app: python -m benchmarks.granian"""

import sys
import tempfile

from tests.support import server as servers
from tests.support.client import Load

SLOW_START_ENV = {"APP_SETUP": "import time; time.sleep(1)"}
LIMIT_MIB, RATE, SECONDS, PATH = 120, 500, 30, "/leak/30"
GRANIAN = [sys.executable, "-m", "granian", "--interface", "asgi", "--port", "{port}", "app:asgi"]
BUILT_IN_LIMIT = ["--workers-max-rss", LIMIT_MIB, "--rss-sample-interval", "1"]
VARIANTS = {
    "granian, no recycling": lambda directory: servers.Server(directory, GRANIAN, SLOW_START_ENV),
    "granian `--workers-max-rss`": lambda directory: servers.Server(
        directory, [*GRANIAN, *BUILT_IN_LIMIT], SLOW_START_ENV
    ),
    "UvicornWorker with `max_memory`": lambda directory: servers.start(
        directory, "UvicornWorker", f"max_memory='{LIMIT_MIB}MiB'", workers=1, env=SLOW_START_ENV
    ),
}

if __name__ == "__main__":
    print(f"| | recycles | lost of {RATE * SECONDS:,} | p99, ms |\n|---|---|---|---|")
    for name, start_server in VARIANTS.items():
        with tempfile.TemporaryDirectory() as directory, start_server(directory) as server:
            load = Load(server.wait_until_listening().address, RATE, SECONDS, PATH).run()
            cells = (len(load.pids) - 1, load.lost.total(), f"{1000 * load.get_percentile(0.99):,.1f}")
            print(f"| {name} |", " | ".join(map(str, cells)), "|", flush=True)
