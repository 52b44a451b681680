"""How many imports of the app and how many drains one recycle takes: python -m benchmarks.startups"""

import random
import tempfile

from tests.support import server as servers
from tests.support.server import GUNICORN, wait_until

RECYCLE_COUNT = 16
SETUPS = [
    *((server_name, entry, 4) for server_name in GUNICORN for entry in ("middleware", "environment", "hook")),
    *(("uvicorn", entry, count) for count in (4, 1) for entry in ("middleware", "environment", "factory")),
    ("supervised", "middleware", 4),
    ("gthread", "elected", 4),
]


def measure_per_recycle(server_name, entry, worker_count):
    """Recycle randomly chosen workers one by one, and return the imports and the drains per recycle."""
    seeded = random.Random(1)
    with (
        tempfile.TemporaryDirectory() as directory,
        servers.start(directory, server_name, "max_age='1h'", entry=entry, workers=worker_count) as server,
    ):

        def get_serving_pids():
            pids = sorted(record["pid"] for record in server.read_records() if record["state"] == "running")
            return len(pids) == worker_count and not server.read_pool_state().get("is_replacing") and pids

        for _ in range(RECYCLE_COUNT):
            server.request_recycle(pid := seeded.choice(wait_until(get_serving_pids, "the pool is at its size")))
            wait_until(
                lambda pid=pid: all(record["pid"] != pid for record in server.read_records()), "the worker has exited"
            )
        wait_until(get_serving_pids, "the pool is at its size")
        drain_count = server.read_pool_state()["totals"]["drain_count"]
        return (len(server.read_events("import")) - worker_count) / RECYCLE_COUNT, drain_count / RECYCLE_COUNT


if __name__ == "__main__":
    print("| server | entry | workers | imports per recycle | drains per recycle |\n|---|---|---|---|---|")
    for setup in SETUPS:
        print("| {} | {} | {} | {:.2f} | {:.2f} |".format(*setup, *measure_per_recycle(*setup)), flush=True)
