"""More leak patterns that the diagnosis was developed with."""

import asyncio
import collections
import contextvars
import ctypes
import gc
import importlib
import json
import logging
import os
import queue
import tempfile
import threading
import time
import types
from unittest import mock

from . import pattern, rows, text

shared = types.SimpleNamespace()
counters, samples, uploads, models, channel = {}, [], [], [], mock.Mock()
active_scope = contextvars.ContextVar("active_scope", default=None)


def load(*names):
    return lambda: [importlib.import_module(name) for name in names]


class Limiter:
    def __init__(self):
        self._hits = collections.defaultdict(collections.deque)

    def allow(self, address):
        self._hits[address].append(time.time())


limiter = Limiter()


@pattern(r"more\.limiter\._hits$", "HKUDS/Vibe-Trading#1039", "fastapi", times=200)
def bucket_for_each_address(number, request):
    limiter.allow(f"secret{number}")


@pattern(r"more\.counters$", "BasedHardware/omi#9798", "fastapi", times=500)
def short_strings(number, request):
    counters[f"rate_limit:secret:{number}"] = json.dumps({"timestamp": number, "remaining": 9})


def rate_limited(view):
    storage = collections.defaultdict(list)

    def limited(address):
        storage[address].append(time.time())
        return view()

    return limited


dashboard = rate_limited(str)


@pattern(r"dashboard\.<locals>\.storage$", "IBM/mcp-context-forge#4607", times=500)
def state_in_a_decorator(number, request):
    dashboard(f"secret{number}")


def make_sessions():
    from sqlalchemy import create_engine, orm

    shared.sessions = orm.scoped_session(orm.sessionmaker(create_engine("sqlite://")), lambda: shared.scope)


@pattern(r"sessions\.registry\.registry$", "sqlalchemy/sqlalchemy#8340", "fastapi", times=50, prepare=make_sessions)
def scoped_sessions(number, request):
    shared.scope = number
    shared.sessions().close()


def make_tracer():
    from opentelemetry.sdk.trace import TracerProvider, export
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    provider = TracerProvider()
    provider.add_span_processor(export.SimpleSpanProcessor(InMemorySpanExporter()))
    importlib.import_module("opentelemetry.trace").set_tracer_provider(provider)
    shared.tracer = provider.get_tracer("shop")


@pattern(r"\._finished_spans$", "google/adk-python#6692", "fastapi", times=50, prepare=make_tracer)
def spans_in_memory(number, request):
    shared.tracer.start_span("query", attributes={"sql": text(number, 500)}).end()


class Exporter:
    def __init__(self):
        self.unsent = queue.Queue()
        threading.Thread(target=self.send, daemon=True).start()

    def send(self):
        while self.unsent.get():
            time.sleep(1)


@pattern(
    r"unsent\.queue$",
    "census-instrumentation/opencensus-python#590",
    times=10,
    prepare=lambda: vars(shared).update(exporter=Exporter()),
)
def slow_consumer(number, request):
    shared.exporter.unsent.put(rows(number))


class Scope:
    def __init__(self, span):
        self.span, self.to_restore = span, active_scope.get()


@pattern(r"active_scope|to_restore", "lightstep/lightstep-tracer-python#74", "django", times=20)
def scopes_never_closed(number, request):
    active_scope.set(Scope(rows(number, 10)))


class Processor:
    def __init__(self, number):
        self.batch = [None] * 30_000

    def after_fork(self):
        self.batch.clear()


@pattern(r"only C code|\(C code\)", "open-telemetry/opentelemetry-python#4422")
def fork_handlers(number, request):
    os.register_at_fork(after_in_child=Processor(number).after_fork)


@pattern(r"more\.samples$", "numpy/numpy#15746", prepare=load("numpy"))
def views_of_large_arrays(number, request):
    samples.append(importlib.import_module("numpy").arange(30_000)[:50])


class Cell(list):
    def __init__(self, lattice):
        self.lattice = lattice


@pattern(r"only C code|\(C code\)", "numpy/numpy#1601", prepare=load("numpy"))
def cycles_through_an_object_array(number, request):
    lattice = types.SimpleNamespace(cells=importlib.import_module("numpy").empty(1000, dtype=object))
    for index in range(1000):
        lattice.cells[index] = Cell(lattice)


@pattern("cause:garbage", "python-pillow/Pillow#5797", "django", prepare=gc.disable)
def class_for_each_call(number, request):
    class ArrayData:
        interface = types.MappingProxyType({"data": text(number, 200_000)})


@pattern(r"more\.channel\.", "python/cpython#106823", times=100)
def mock_left_in_production(number, request):
    channel.publish(text(number, 800))


def log_queries():
    from django.db import connection

    connection.force_debug_cursor = True
    importlib.import_module("django.core.signals").request_started.disconnect(
        importlib.import_module("django.db").reset_queries
    )


@pattern(r"\.queries_log$", "Uninett/nav#97", "django", times=10, prepare=log_queries)
def query_log(number, request):
    with importlib.import_module("django.db").connection.cursor() as cursor:
        cursor.execute(f"select length('{text(number)}')")


@pattern(r"more\.uploads$", "jschneier/django-storages#106", "django")
def spooled_files(number, request):
    uploads.append(tempfile.SpooledTemporaryFile(max_size=10**7))  # noqa: SIM115
    uploads[-1].write(text(number, 200_000).encode())


@pattern(r"more\.models$", "pydantic/pydantic#11958", "fastapi", times=5)
def model_for_each_request(number, request):
    fields = {f"secret{field}": (int, 0) for field in range(10)}
    models.append(importlib.import_module("pydantic").create_model(f"secret{number}", **fields))


async def wait_for_close(reply):
    await shared.closed.wait()


@pattern(
    r"closed\._waiters$",
    "permitio/fastapi_websocket_rpc#15",
    "fastapi",
    times=10,
    prepare=lambda: vars(shared).update(closed=asyncio.Event()),
)
def waiters_on_an_event(number, request):
    asyncio.get_running_loop().create_task(wait_for_close(rows(number)))


@pattern(r"shared\.forever", "python/cpython#155143", "fastapi", times=10)
def callbacks_on_a_long_future(number, request):
    if not number:
        shared.forever = asyncio.get_running_loop().create_future()
    shared.forever.add_done_callback(lambda _, reply=rows(number): reply)  # noqa: B008


@pattern(r"\.filters$", "wazuh/wazuh#4463", times=50)
def filter_for_each_request(number, request):
    logging.getLogger("cluster").filters.append(logging.Filter(text(number, 2000)))


class Group:
    default = None

    def __init__(self):
        self.members = set()


Group.default = Group()


@pattern(r"Group\.default\.members$", "rfk/threading2#1", "django")
def ended_threads(number, request):
    thread = threading.Thread(target=lambda: setattr(thread, "result", rows(number, 500)))
    Group.default.members.add(thread)
    thread.start()
    thread.join()


def watch(report):
    time.sleep(3600)


@pattern(r"threading\._active$|watch\.<locals>\.report$", "googleapis/python-ndb#343")
def threads_that_stay(number, request):
    threading.Thread(target=watch, args=(text(number, 400_000),), daemon=True).start()


@pattern(r"only C code|\(C code\)", "numpy/numpy#10066", times=500)
def reference_never_released(number, request):
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(slice(number + 1000, [number + 2000])))


libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)


@pattern("cause:mapped", "python-greenlet/greenlet#328", times=10)
def chunks_never_unmapped(number, request):
    ctypes.memset(libc.mmap(None, 16384, 3, 0x22, -1, 0), 1, 16384)
