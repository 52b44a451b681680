"""The leak patterns that the diagnosis was developed with."""

import asyncio
import atexit
import ctypes
import functools
import gc
import importlib
import logging
import ssl
import threading
import weakref
from typing import ClassVar

from . import pattern, rows, text

render_keys, prices, context_data, by_thread = {}, {}, weakref.WeakKeyDictionary(), threading.local()
finished_tasks, results, contexts, survivors, failures, metrics = [], {}, {}, [], [], []


class Invoice:
    def __init__(self, number):
        self.lines = rows(number)

    @functools.cache  # noqa: B019
    def total(self):
        return sum(line["price"] for line in self.lines)

    def close(self, **_):
        pass


@pattern(r"known\.Invoice\.total$", "geldata/gel#5377", times=5)
def cached_method(number, request):
    Invoice(number).total()


@pattern(r"known\.render_keys$", "django-components/django-components#1607", "django", times=40)
def one_kilobyte(number, request):
    render_keys[f"secret{number}"] = text(number, 1000)


def load_prices():
    prices.update((number, rows(number, 2)) for number in range(100_000))


@pattern(r"known\.results$", "bytedance/deer-flow#1030", prepare=load_prices, times=5)
def beside_a_table(number, request):
    results[f"secret{number}"] = Invoice(number)


@pattern(r"known\.failures$", "RedHatInsights/insights-core#4763", times=5)
def one_in_a_hundred(number, request):
    try:
        body = text(number, 1_600_000 if number % 100 == 0 else 16)
        if number % 100 == 0:
            raise ValueError(len(body))
    except ValueError as error:
        failures.append(error)


@pattern(r"known\.context_data\.data$", "django-components/django-components#1607", "django")
def value_refers_to_its_weak_key(number, request):
    context_data[request] = {"request": request, "rows": rows(number, 200)}


@pattern(r"request_finished\.receivers$", "e-valuation/EvaP#1361", "django")
def signal_receiver(number, request):
    from django.core.signals import request_finished

    lines = rows(number, 500)
    request_finished.connect(lambda **_: lines, sender=Invoice, weak=False)


@pattern(r"finalize\._registry$", "romgar/django-dirtyfields#111", "django", times=200)
def finalizers(number, request):
    weakref.finalize(Invoice, print, end="").atexit = False


@pattern(r"loggerDict$", "tarasko/picows#72", times=200)
def logger_for_each_connection(number, request):
    logging.getLogger("connections").getChild(f"secret{number}")


@pattern(r"\.handlers$", "PaddleHQ/paddle-python-sdk#144", times=200)
def handler_for_each_client(number, request):
    handler = logging.NullHandler()
    handler.account = text(number, 400)
    logging.getLogger("null_logger").handlers.append(handler)


def remember(item, seen=[]):  # noqa: B006
    seen.append(item)


@pattern(r"known\.remember\.<locals>\.seen$", "getnikola/nikola#1532", times=5)
def default_argument(number, request):
    remember(rows(number))


class Validator:
    errors: ClassVar = []

    def check(self, value):
        self.errors.append(value)


@pattern(r"known\.Validator\.errors$", "PyCQA/flake8-bugbear#57", "django", times=5)
def class_attribute(number, request):
    Validator().check(text(number))


@pattern(r"known\.by_thread", "cherrypy/cherrypy#496", times=5)
def thread_local(number, request):
    vars(by_thread).setdefault("served", []).append(rows(number))


@pattern(r"only C code|atexit", "NatLabRockies/gdx-pandas#79", times=5)
def exit_handlers(number, request):
    atexit.register(Invoice(number).close)


async def fetch(number):
    return rows(number, 200)


@pattern(r"known\.finished_tasks$", "pnbruckner/ha-life360#101", "fastapi")
async def finished_tasks_kept(number, request):
    finished_tasks.append(asyncio.create_task(fetch(number)))
    await finished_tasks[-1]


async def subscription(number):
    backlog = rows(number, 200)
    while backlog:
        await asyncio.sleep(3600)


@pattern(r"waiting in subscription at leak_patterns/known\.py", "graphql-python/graphql-ws#16", "fastapi")
def endless_tasks(number, request):
    asyncio.get_running_loop().create_task(subscription(number))


def load_pyplot():
    importlib.import_module("matplotlib").use("agg")
    importlib.import_module("matplotlib.pyplot")


@pattern(r"Gcf\.figs$", "nccgroup/SteppingStones#2", "django", prepare=load_pyplot)
def open_figures(number, request):
    importlib.import_module("matplotlib.pyplot").subplots()[1].plot(range(1000))


def make_histogram():
    metrics.append(importlib.import_module("prometheus_client").Histogram("seconds", "Latency", ["path"]))


@pattern(r"\._metrics$", "perdy/starlette-prometheus#7", "fastapi", times=20, prepare=make_histogram)
def label_for_each_path(number, request):
    metrics[0].labels(f"/secret/{number}").observe(0.1)


@pattern(r"known\.contexts$", "python/cpython#84904")
def tls_contexts(number, request):
    contexts[number] = ssl.create_default_context()


libc = ctypes.CDLL(None)
libc.strdup.restype = ctypes.c_void_p


@pattern("cause:native", "microsoft/picologging#173", prepare=load_prices, times=5)
def never_freed_in_c(number, request):
    libc.strdup(text(number).encode())


@pattern("cause:fragmentation", "pulp/pulpcore#7482", "django")
def holes_in_the_heap(number, request):
    if number == 500:
        blocks = [b"x" * size for _ in range(25_000) for size in (3000, 600)]
        survivors.extend(blocks[1::2])


@pattern("cause:peak", "kurtmckee/feedparser#287")
def past_peak(number, request):
    if number == 500:
        survivors.extend(rows(number, 250_000)[::500])


@pattern("cause:garbage", "vmware/pyvmomi#812", times=5, prepare=lambda: gc.set_threshold(1_000_000))
def uncollected_cycles(number, request):
    invoice = Invoice(number)
    invoice.on_close = invoice.close
