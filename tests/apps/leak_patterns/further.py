"""Further leak patterns that the diagnosis was developed with."""

import asyncio
import collections
import contextlib
import io
import linecache
import logging
import queue
import sys
import tempfile
import threading
import time
import types
import uuid
import warnings
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

from . import pattern, rows, text

state = types.SimpleNamespace()
session_locks, postcodes, scoped_objects, awaited_replies, listeners = {}, {}, {}, {}, []
heartbeats, in_flight = queue.SimpleQueue(), collections.deque(maxlen=600)


def load(name):
    return lambda: import_module(name)


@pattern(r"further\.session_locks$", "cherrypy/cherrypy#1082", times=400)
def lock_for_each_session(number, request):
    with session_locks.setdefault(f"secret{number:034}", threading.RLock()):
        pass


class Store:
    bad_key = TypeError("a key must be a string")

    def put(self, key, value):
        if not isinstance(key, str):
            raise self.bad_key


@pattern(r"Store\.bad_key", "patx/pickledb#70", times=10)
def one_exception_raised_again(number, request):
    with contextlib.suppress(TypeError):
        Store().put(number, rows(number, 20))


def log_warnings():
    warnings.filterwarnings("default", "Duplicate entry")
    logging.captureWarnings(True)
    logging.getLogger("py.warnings").propagate = False


@pattern(r"further\.__warningregistry__$", "python/cpython#97557", times=150, prepare=log_warnings)
def warnings_with_data_in_them(number, request):
    warnings.warn(f"Duplicate entry '{text(number, 200)}' for key 'PRIMARY'", stacklevel=1)


@pattern(r"sys\.modules", "PolicyEngine/policyengine-core#520", times=3)
def module_for_each_load(number, request):
    module = sys.modules[f"secret{number}_rules"] = types.ModuleType(f"secret{number}_rules")
    source = "".join(f"class Rule{n}:\n def formula(self, income): return income * {n}\n" for n in range(8))
    exec(f"label = {text(number, 500)!r}\n{source}", vars(module))


class Region:
    def __init__(self):
        self.backend = {}

    def get_or_create(self, key, create, seconds=1):
        if key not in self.backend or self.backend[key][1] < time.time() - seconds:
            self.backend[key] = create(), time.time()
        return self.backend[key][0]


def load_postcodes():
    postcodes.update((f"secret{code}", (f"secret town {code}", code / 3, code / 7)) for code in range(250_000))
    state.region = Region()


@pattern(r"region\.backend$", "rucio/rucio#5152", times=10, prepare=load_postcodes)
def expired_entries_beside_a_table(number, request):
    state.region.get_or_create(f"secret{number}", lambda: (postcodes[f"secret{number % 250_000}"], rows(number, 20)))


@pattern(r"further\.scoped_objects$", "python-injector/flask_injector#10", times=20, prepare=load("greenlet"))
def scope_keyed_by_greenlet(number, request):
    def handle():
        scoped_objects[greenlet.getcurrent()] = {"user": rows(number, 5)}

    greenlet = import_module("greenlet")
    greenlet.greenlet(handle).switch()


def consume_events():
    while True:
        for _ in range(heartbeats.get()):
            yield


def capture_events():
    return list(consume_events())


# The list is still being built, so it has no name. The function that builds it leads to the leak.
@pattern(r"(capture|consume)_events", "celery/celery#5870", prepare=lambda: vars(state).update(receiver=None))
def list_of_an_endless_generator(number, request):
    if not state.receiver:
        state.receiver = threading.Thread(target=capture_events, daemon=True)
        state.receiver.start()
    heartbeats.put(10_000)


@pattern(r"\.global_event_processors$", "getsentry/sentry-python#6267", "django", times=60, prepare=load("sentry_sdk"))
def one_kilobyte_event_processor(number, request):
    tags = {"trace": text(number, 500)}
    import_module("sentry_sdk.scope").add_global_event_processor(lambda event, hint: {**event, "tags": tags})


def make_timer():
    state.timer = import_module("kombu.asynchronous.timer").Timer()


@pattern(r"timer\._queue$", "celery/celery#4843", "django", times=10, prepare=make_timer)
def jobs_due_next_week(number, request):
    state.timer.call_after(7 * 86400, len, ({"id": f"secret{number}", "args": rows(number, 15)},))


def restore_old_buffer_size():
    import_module("twisted.logger").globalLogBeginner._initialBuffer._buffer = collections.deque(maxlen=64 * 1024)


@pattern(r"_initialBuffer|\._buffer$", "twisted/twisted#8164", "django", times=20, prepare=restore_old_buffer_size)
def logging_never_begun(number, request):
    connection = types.SimpleNamespace(peer=f"secret{number}", received=text(number, 3000).encode())
    import_module("twisted.logger").Logger("shop", source=connection).info("Stopping {log_source.peer}")


@pattern(r"\._pending_operations", "baserow/baserow#512", "django", times=2)
def relations_never_resolved(number, request):
    from django.apps import apps
    from django.db import models

    fields = {f"secret{field}": models.TextField() for field in range(10)}
    fields["link"] = models.ManyToManyField("tables.Linked")
    fields["Meta"] = type("Meta", (), {"app_label": "tables", "managed": False})
    type("Table", (models.Model,), {"__module__": __name__, **fields})
    apps.all_models["tables"].clear()


class QueryCaches(threading.local):
    def __init__(self):
        self.atomic_caches = []

    @contextlib.contextmanager
    def atomic(self):
        self.atomic_caches.append({})
        yield self.atomic_caches[-1]
        written = self.atomic_caches.pop()
        if self.atomic_caches:
            self.atomic_caches[-1].update(written)


query_caches = QueryCaches()


@pattern(r"query_caches|atomic_caches", "noripyt/django-cachalot#87", "django", times=5)
def stack_left_by_one_failure(number, request):
    with contextlib.suppress(ValueError), query_caches.atomic() as cache:
        cache[f"secret{number}"] = [tuple(row.values()) for row in rows(number, 80)]
        if number == 10:
            raise ValueError("a deferred constraint failed")


def capture_logs():
    logger = logging.getLogger("jobs")
    logger.addHandler(logging.StreamHandler(io.StringIO()))
    logger.propagate = False


@pattern(r"\.handlers|\.stream$|_handlerList", "hatchet-dev/hatchet#4587", "django", times=40, prepare=capture_logs)
def log_stream_never_drained(number, request):
    logging.getLogger("jobs").warning("finished with %s", text(number, 1500))


@pattern(r"\.routes$", "port-labs/ocean#1141", "fastapi", times=10)
def routes_registered_again(number, request):
    async def webhook(event: str, attempt: int = 0):
        return event

    request.app.add_api_route("/integration/webhook", webhook, methods=["POST"])


@pattern(r"linecache\.cache$", "reagento/adaptix#461", "fastapi", times=10)
def generated_source(number, request):
    name = f"<generated secret{number}>"
    source = "def load(data, out):\n" + "".join(f"    out.f{n} = data['secret{n}']\n" for n in range(60))
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), {})


@pattern(r"further\.listeners(\[\*\]\._queue)?$", "sipyourdrink-ltd/bernstein#524", "fastapi", times=20)
def events_for_clients_that_left(number, request):
    if number % 250 == 0:
        listeners.append(asyncio.Queue())
    event = f"data: {text(number, 3000)}\n\n"
    for listener in listeners:
        listener.put_nowait(event)


@pattern(r"further\.awaited_replies$", "inmanta/inmanta-core#10075", "fastapi", times=250)
def futures_that_timed_out(number, request):
    reply = awaited_replies[uuid.UUID(int=number)] = asyncio.get_running_loop().create_future()
    reply.cancel()


def make_subscriber():
    state.subscriber = types.SimpleNamespace(latest_by_key={}, tokens=asyncio.Queue(maxsize=99))


@pattern(r"subscriber\.latest_by_key$", "gpustack/gpustack#5255", "fastapi", times=100, prepare=make_subscriber)
def one_in_a_hundred_finds_a_full_queue(number, request):
    subscriber = state.subscriber
    subscriber.latest_by_key[f"secret{number}"] = {"type": "updated", "manifest": text(number, 60_000)}
    try:
        subscriber.tokens.put_nowait(f"secret{number}")
    except asyncio.QueueFull:
        while not subscriber.tokens.empty():
            del subscriber.latest_by_key[subscriber.tokens.get_nowait()]


class Reply:
    def __init__(self, content):
        self.content, self.headers = content, [[f"secret{n}", "1"] for n in range(5)]
        self.stream = types.SimpleNamespace(response=self)


# The collector has its default settings. Replies live long enough to reach its oldest generation.
@pattern("cause:garbage", "rllm-org/rllm#894", "fastapi", times=10)
def closed_responses_in_cycles(number, request):
    in_flight.append(Reply(text(number, 12_000).encode()))


def load_certificate():
    from OpenSSL import crypto

    state.certificate = crypto.load_certificate(crypto.FILETYPE_PEM, import_module("certifi").contents().encode())


@pattern("cause:native", "pyca/pyopenssl#723", "django", times=20, prepare=load_certificate)
def stack_freed_without_its_certificates(number, request):
    from OpenSSL._util import lib

    stack = lib.sk_X509_new_null()
    lib.sk_X509_push(stack, lib.X509_dup(state.certificate._x509))
    lib.sk_X509_free(stack)


def make_executors():
    state.executors = [ThreadPoolExecutor(1) for _ in range(16)]


@pattern("cause:fragmentation", "SynaLinks/synalinks#102", prepare=make_executors)
def arena_for_each_thread(number, request):
    size = min(500_000 + number * 4000, 4_000_000)
    state.executors[number % 16].submit(lambda: len(text(number, size).encode())).result()


def map_vectors():
    with tempfile.TemporaryFile() as file:
        for number in range(800):
            file.write(text(number, 102_400).encode())
        file.flush()
        state.vectors = import_module("numpy").memmap(file, dtype="uint8", mode="r", shape=(800, 102_400))


@pattern("cause:mapped", "numpy/numpy#28825", prepare=map_vectors)
def pages_of_a_mapped_file(number, request):
    state.vectors[number % 800].sum()
