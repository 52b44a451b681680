"""The cost of a diagnosis on a 1 GiB heap: python -m benchmarks.diagnosis [walk] [guppy] [inspect] [trace]"""

import itertools
import logging
import multiprocessing
import os
import resource
import sys
import tempfile
import time
import timeit

import psutil

from tests.support.client import Load
from tests.support.server import ROOT, Server, build_command

MIB = 1024**2
HEAP_LAYOUTS = ("invoice_dict", "string_list", "tree_of_small_lists", "linked_chain")


def measure_heap_scan(layout, tool):
    from benchmarks.apps import large_heap
    from worker_killer._leaks.diagnosis.analysis import diagnose_process
    from worker_killer._leaks.diagnosis.baseline import Baseline
    from worker_killer._leaks.diagnosis.throttle import Throttle

    class TimedThrottle(Throttle):
        max_interval = resumed_at = 0.0

        def __call__(self):
            self.max_interval = max(self.max_interval, time.thread_time() - self.resumed_at) if self.resumed_at else 0
            super().__call__()
            self.resumed_at = time.thread_time()

    baseline, throttle = Baseline(), TimedThrottle(600, is_serving=False)
    large_heap.get_wsgi_application()
    large_heap.fill_heap(layout)
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # reset the peak RSS
    rss, started_at = psutil.Process().memory_info().rss, time.process_time()
    if tool == "guppy":
        from guppy import hpy

        output = hpy().heap().byrcs[0].byid[0].shpaths and "a path"
    else:
        output = diagnose_process(baseline, throttle)[0]
        throttle()
    seconds = time.process_time() - started_at
    extra_bytes = max(0, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - rss)
    cells = (
        tool,
        layout,
        f"{rss / MIB:.0f} MiB",
        f"{seconds:.2f} s",
        f"{extra_bytes / MIB:.0f} MiB ({extra_bytes / rss:.1%})",
    )
    print("|", " | ".join(cells), f"| {throttle.max_interval * 1000:.0f} ms | {output} |", flush=True)
    os._exit(0)  # skip the slow deallocation of the heap


def measure_inspect(server_name):
    env = {"PYTHONPATH": f"{ROOT}:{ROOT}/benchmarks/apps", "ASGI": "1" * (server_name == "UvicornWorker")}
    arguments = [*build_command(server_name, 1, "large_heap:app"), "--timeout", "300"]
    with tempfile.TemporaryDirectory() as directory, Server(directory, arguments, env) as server:
        server.wait_until_ready(1).get("/fill")
        with Load(server.address, rate=20) as load:
            time.sleep(5)
            started_at = time.monotonic()
            output = server.run_cli("inspect", server.pid).stdout
            finished_at = time.monotonic()
    assert "large_heap.retained" in output and not load.lost, (output, load.lost)
    max_before = max(
        result.latency for result in load.results if load.started_at + 1 < result.scheduled_at < started_at
    )
    max_during = max(result.latency for result in load.results if started_at <= result.scheduled_at < finished_at)
    duration = finished_at - started_at
    print(
        f"| {server_name} | {duration:.1f} s | {max_before * 1000:.0f} ms | {max_during * 1000:.0f} ms |",
        flush=True,
    )


def measure_trace():
    """Print the CPU time of a Django request that renders a template: untraced, and in each stage of a trace."""
    import django
    from django.conf import settings

    settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"])
    django.setup()
    from django.http import HttpResponse
    from django.template import Context, Engine
    from django.test import Client
    from django.urls import path

    from worker_killer._leaks.tracing import line_tracer

    template = Engine().from_string("{% for row in rows %}<li>{{ row|add:1 }}</li>{% endfor %}")
    client, numbers = Client(), itertools.count()

    def export_invoice(request):
        logging.getLogger(f"invoice{next(numbers)}")
        return HttpResponse(template.render(Context({"rows": range(20)})))

    def measure_request():
        return min(timeit.repeat(lambda: client.get("/"), timer=time.thread_time, number=5, repeat=20)) / 5

    globals()["urlpatterns"] = [path("", export_invoice)]
    print(f"| no trace | {(untraced := measure_request()) * 1000:.2f} ms |")
    for label, name in (("functions that have the name", "loggerDict"), ("all functions", "unused_name")):
        tracer = line_tracer.LineTracer(name, lambda line, change: None)
        tracer.set_length_reader(logging.root.manager.loggerDict.__len__)
        tracer.start()
        for _ in range(10):
            client.get("/")
            tracer.poll()
        seconds = measure_request()
        line_tracer.stop_monitoring()
        assert not tracer.is_exhausted
        print(f"| {label} | {seconds * 1000:.2f} ms ({seconds / untraced:.2f} times) |")


def main():
    parts = sys.argv[1:] or ("walk", "guppy", "inspect", "trace")
    print("| tool | heap | resident | CPU | more memory | longest stretch without a pause | answer |")
    for tool, layout in [*(("walk", layout) for layout in HEAP_LAYOUTS), ("guppy", HEAP_LAYOUTS[0])]:
        if tool in parts:
            process = multiprocessing.Process(target=measure_heap_scan, args=(layout, tool))
            process.start()
            process.join()
    print("| worker | inspect takes | slowest request before | slowest request meanwhile |")
    for server_name in ("sync", "gthread", "gevent", "UvicornWorker") if "inspect" in parts else ():
        measure_inspect(server_name)
    if "trace" in parts:
        measure_trace()


if __name__ == "__main__":
    main()
