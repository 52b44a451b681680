"""Run a pattern without a server, and print its diagnosis: standalone NAME GROWTH_MIB [preload|freeze|serving|trace]"""

import asyncio
import dataclasses
import gc
import inspect
import itertools
import json
import os
import re
import sys
import time
from pathlib import Path

from worker_killer._leaks.diagnosis.analysis import diagnose_process
from worker_killer._leaks.diagnosis.baseline import Baseline, read_resident_size
from worker_killer._leaks.diagnosis.throttle import Throttle
from worker_killer._leaks.tracing import trace
from worker_killer._leaks.tracing.calls import CallTracker

from . import PATTERNS, further, known, more, regressions, traced, unseen  # noqa: F401


class Request:
    pass


def read_size(file, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/self/{file}").read_text())[1])


async def handle_request(pattern, numbers):
    for _ in range(pattern.times):
        if inspect.isawaitable(result := pattern.step(next(numbers), Request())):
            await result


async def trace_requests(pattern, numbers, diagnosis, targets):
    trace.OUTER_TIMEOUT, trace.POLL_INTERVAL, trace.REFRESH_CPU_FRACTION = 0.2, 0.02, 1
    calls, deadline = CallTracker(), time.monotonic() + 20
    arguments = (diagnosis, targets, calls, lambda: time.monotonic() > deadline)
    task = asyncio.create_task(asyncio.to_thread(trace.trace_leak, *arguments))
    while not task.done():
        calls.begin(0, tuple, ("", "/work"))
        await handle_request(pattern, numbers)
        calls.end(0)
        await asyncio.sleep(0.01)
    task.result()


async def leak_and_diagnose(pattern, growth, mode):
    baseline, numbers = Baseline(), itertools.count()
    while read_resident_size() - baseline.stats.resident < growth:
        await handle_request(pattern, numbers)
        await asyncio.sleep(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    rss, shared = read_size("status", "VmRSS"), read_size("smaps_rollup", "Shared_Dirty")
    diagnosis, targets = diagnose_process(baseline, Throttle(100, is_serving=mode == "serving"))
    added = read_size("status", "VmHWM") - rss + shared - read_size("smaps_rollup", "Shared_Dirty")
    if mode == "trace" and targets:
        await trace_requests(pattern, numbers, diagnosis, targets)
    fields = {**dataclasses.asdict(diagnosis), "text": str(diagnosis), "memory_overhead": added / rss}
    fields["targets"] = [target.retainer.name for target in targets]
    print(json.dumps(fields), flush=True)
    os._exit(0)  # skips the pattern's exit handlers and tasks


def main(name, growth_mib, mode=None):
    if PATTERNS[name].prepare:
        PATTERNS[name].prepare()
    if mode == "freeze":
        gc.freeze()
    if mode in ("preload", "freeze") and (pid := os.fork()):
        os._exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    asyncio.run(leak_and_diagnose(PATTERNS[name], int(growth_mib) * 1024**2, mode))


main(*sys.argv[1:])
