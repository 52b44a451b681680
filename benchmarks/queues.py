"""Measure the CPU time of an empty job, with and without the plugin: python -m benchmarks.queues [QUEUE ...]"""

import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.footprint import read_cpu_seconds
from tests.servers.test_jobs import QueueHarness
from tests.support.server import wait_until

JOB_COUNT, ROUNDS = 3000, 3
QUEUES = ("celery prefork", "rq pool", "dramatiq", "django")


def measure_job_cost(name, env):
    """Return the workers' CPU microseconds per job, from a fifth of the jobs to the last, which excludes start-up."""

    def read_progress(min_job_count):
        time.sleep(0.2)
        cpu_seconds = read_cpu_seconds(server.get_process_tree())
        job_count = (Path(directory) / "event_log").read_bytes().count(b'"job"')
        return job_count >= min_job_count and (cpu_seconds, job_count)

    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        options, env = "max_jobs=10**9, max_memory='100GiB'", {"JOB_LEAK": 0, **env}
        queue = QueueHarness(
            stack.enter_context, Path(directory), lambda program, _: shutil.which(program), name, options, env
        )
        server = queue.enqueue_jobs(JOB_COUNT).start_workers()
        wait_until(lambda: server.read_events("job"), "a job is done", 120)
        start = wait_until(lambda: read_progress(JOB_COUNT // 5), "a fifth of the jobs are done", 300)
        end = wait_until(lambda: read_progress(JOB_COUNT), "the jobs are done", 300)
        return 1e6 * (end[0] - start[0]) / (end[1] - start[1])


def main():
    print("| queue | variant | CPU µs per job | jobs per CPU second, relative to bare |\n|---|---|---|---|")
    for name in sys.argv[1:] or QUEUES:
        variants = {"bare": {"NO_PLUGIN": 1}, "plugin": {}}
        if name.startswith("celery"):
            variants["two empty signal receivers"] = {"NO_PLUGIN": 1, "EMPTY_RECEIVERS": 1}
        # A virtual core's speed drifts. Running the variants concurrently cancels the drift.
        with ThreadPoolExecutor(len(variants)) as pool:
            rounds = [list(pool.map(partial(measure_job_cost, name), variants.values())) for _ in range(ROUNDS)]
        for index, variant in enumerate(variants):
            cost = statistics.median(costs[index] for costs in rounds)
            ratios = ", ".join(f"{costs[0] / costs[index]:.1%}" for costs in rounds)
            print(f"| {name} | {variant} | {cost:,.0f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
