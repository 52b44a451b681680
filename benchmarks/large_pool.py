"""A pool whose workers are all over their limit: python -m benchmarks.large_pool [WORKER_COUNT ...]"""

import sys
import tempfile
import time
from pathlib import Path

from tests.support import server as servers
from tests.support.client import Load
from tests.support.server import wait_until

DURATION = 40
REQUEST_RATE = 64


def read_cpu_time(pid, *, skip_main_thread=False):
    """Return the CPU seconds of the threads of `pid`, from the scheduler's own nanoseconds."""
    paths = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return (
        sum(int(path.read_text().split()[0]) for path in paths if not skip_main_thread or path.parent.name != str(pid))
        / 1e9
    )


def measure_pool(worker_count):
    """Return the workers replaced, the requests lost, and the CPU use of the master and of a queued worker's thread."""
    with (
        tempfile.TemporaryDirectory() as directory,
        servers.start(directory, "sync", "max_requests=10", workers=worker_count) as server,
    ):
        wait_until(lambda: len(server.get_started_pids()) == worker_count, "the workers have started", 300)
        first_pids = server.get_worker_pids()
        cpu_times = {pid: read_cpu_time(pid, skip_main_thread=True) for pid in first_pids}
        master_cpu_time, started_at = read_cpu_time(server.pid), time.monotonic()
        worker_shares = []
        with Load(server.address, REQUEST_RATE) as load:
            for pid in first_pids:
                server.request_recycle(pid)
            time.sleep(min(2, worker_count / 16))
            for record in server.read_records():
                if record["state"] == "waiting" and record["pid"] in cpu_times:
                    used = read_cpu_time(record["pid"], skip_main_thread=True) - cpu_times[record["pid"]]
                    worker_shares.append(used / (time.monotonic() - started_at))
            time.sleep(started_at + DURATION - time.monotonic())
            master_share = (read_cpu_time(server.pid) - master_cpu_time) / DURATION
            first_count = len(first_pids - server.get_worker_pids())
            exits = [event["at"] for event in server.read_events("exit")]
        last_exit_at = max(event["at"] for event in server.read_events("exit") if event["pid"] in first_pids)
        return (
            first_count,
            last_exit_at - started_at,
            len(exits),
            load.lost.total(),
            master_share,
            max(worker_shares, default=0),
        )


def measure_built_in_master(worker_count, recycle_count):
    """Return the CPU use of a master that forks `recycle_count` workers in DURATION, without the library."""
    with (
        tempfile.TemporaryDirectory() as directory,
        servers.start(directory, "sync", entry="bare", workers=worker_count, extra=["--max-requests", "1"]) as server,
    ):
        wait_until(lambda: len(server.read_events("import")) == worker_count, "the workers have started", 300)
        cpu_time = read_cpu_time(server.pid)
        Load(server.address, recycle_count / DURATION, DURATION).run()
        return (read_cpu_time(server.pid) - cpu_time) / DURATION


if __name__ == "__main__":
    print("| workers | replaced | the last after, s | recycles | lost | master | queued worker | built-in master |")
    print("|---|---|---|---|---|---|---|---|")
    for count in map(int, sys.argv[1:] or (16, 32, 64)):
        results = measure_pool(count)
        row = (count, *results, measure_built_in_master(count, recycle_count=results[2]))
        print("| {} | {} | {:.1f} | {} | {} | {:.1%} | {:.2%} | {:.1%} |".format(*row), flush=True)
