"""Leak patterns written blind, after the reports that general searches returned first."""

import asyncio
import collections
import contextlib
import ctypes
import functools
import logging
import queue
import socketserver
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from types import SimpleNamespace

from . import pattern, rows, text

site, request_config, active_contexts = SimpleNamespace(), threading.local(), threading.local()
request_traces, units_of_work, vendors, recent_ids = {}, {}, {}, []
task_pool, context_local = SimpleNamespace(work_requests={}), SimpleNamespace(_context_refs=[])


def keep(**makers):
    return lambda: vars(site).update({name: make() for name, make in makers.items()})


@pattern(r"task_pool\.work_requests\b", "celery/celery#486", times=80)
def one_kilobyte_work_request(number, request):
    work = task_pool.work_requests[number] = SimpleNamespace(target=len, args=(text(number, 600),), kwargs={})
    work.result = work.target(*work.args, **work.kwargs)


closing = keep(connection_lost=lambda: import_module("twisted.internet.defer").Deferred())


@pattern(r"site\.connection_lost\b", "fiorix/cyclone#8", times=30, prepare=closing)
def requests_on_a_kept_alive_connection(number, request):
    message = SimpleNamespace(uri=f"/secret/{number}", headers={f"x-{n}": text(number, 64) for n in range(12)})
    site.connection_lost.addCallback(lambda reason: message.headers.clear())


class MetricsServer(socketserver.ThreadingMixIn, socketserver.BaseServer):
    def __init__(self):
        super().__init__(None, lambda *_: None)
        self._threads = []  # As in Python 3.7, which never dropped the ended ones.


@pattern(r"metrics\._threads\b", "prometheus/client_python#356", times=30, prepare=keep(metrics=MetricsServer))
def handler_threads_kept_for_joining(number, request):
    site.metrics.process_request(None, f"secret{number}")


@pattern(r"got_request_exception\b|_signals\[\*\]\.receivers\b", "getsentry/raven-python#147", times=3)
def apps_connected_to_a_signal(number, request):
    flask = import_module("flask")
    app = flask.Flask(__name__)
    app.config["TENANT"] = rows(number, 30)
    flask.got_request_exception.connect(lambda sender, **_: app.logger.error("failed"), app, weak=False)


def upload_parts(parts):
    while True:
        part = parts.get()
        part.count(b"\n")
        parts.task_done()


@pattern(r"upload_parts(\.<locals>\.part)?$|threading\._active$", "minio/minio-py#602")
def idle_uploaders_with_their_last_part(number, request):
    for _ in range(3 if number % 5 == 0 else 0):
        threading.Thread(target=upload_parts, args=(parts := queue.Queue(),), daemon=True).start()
        parts.put(text(number, 250_000).encode())
        parts.join()


def start_importer():
    flask, sqlalchemy = import_module("flask"), import_module("sqlalchemy")

    def record(connection, cursor, statement, parameters, context, many):
        flask.g.setdefault("_sqlalchemy_queries", []).append((statement, parameters, "secret.py:1"))

    site.engine = sqlalchemy.create_engine("sqlite://")
    sqlalchemy.event.listen(site.engine, "after_cursor_execute", record)
    site.importer = ThreadPoolExecutor(1, initializer=lambda: flask.Flask(__name__).app_context().push())


@pattern(r"_sqlalchemy_queries|_cv_app\b|app_ctx", "pallets-eco/flask-sqlalchemy#524", times=8, prepare=start_importer)
def queries_recorded_on_a_lasting_context(number, request):
    def insert():
        with site.engine.connect() as connection:
            connection.exec_driver_sql("select " + ",".join("?" * 40), tuple(text(number, 160) for _ in range(40)))

    site.importer.submit(insert).result()


database = keep(engine=lambda: import_module("sqlalchemy").create_engine("sqlite://"))


@pattern(r"unseen\.units_of_work\b", "sqlalchemy-continuum/sqlalchemy-continuum#131", times=10, prepare=database)
def units_cleared_by_the_wrong_key(number, request):
    with import_module("sqlalchemy.orm").Session(site.engine) as session:
        units_of_work[session.connection()] = SimpleNamespace(versions=rows(number, 15))
        session.commit()
        units_of_work.pop(session.bind, None)


@pattern(r"context_local\._context_refs\b", "django/asgiref#158", "django", times=700)
def dead_weak_references(number, request):
    context_local._context_refs.append(weakref.ref(threading.Thread.__new__(threading.Thread)))


def export_table(number):
    request_config.environ = {"controller": SimpleNamespace(response=SimpleNamespace(body=text(number, 6_000_000)))}


ten_threads = keep(threads=lambda: [ThreadPoolExecutor(1) for _ in range(10)])


@pattern(r"unseen\.request_config\b|\.controller\b|\.response\.body$", "ckan/ckan#1847", "django", prepare=ten_threads)
def last_response_of_each_thread(number, request):
    if number % 60 == 59:
        site.threads[number // 60 % 10].submit(export_table, number).result()


@pattern(r"unseen\.request_traces\b", "mixcloud/django-speedbar#2", "django", times=4)
def traces_keyed_by_thread(number, request):
    thread = threading.Thread(target=lambda: request_traces.setdefault(threading.current_thread(), rows(number)))
    thread.start()
    thread.join()


def memoize(method):
    results = {}
    return functools.wraps(method)(lambda *args: results.get(args) or results.setdefault(args, method(*args)))


class Compressor:
    def __init__(self, content):
        self.content = content

    @memoize
    def split_contents(self):
        return [("file", line, {"rel": "stylesheet"}) for line in self.content.splitlines()]


@pattern(r"(split_contents|memoize)\b.*\.results\b", "django-compressor/django-compressor#139", "django", times=8)
def memoized_by_a_new_instance(number, request):
    Compressor("".join(f'<link href="/secret/{number}/{n}.css">\n' for n in range(30))).split_contents()


class PanelHandler(logging.Handler):
    def __init__(self):
        super().__init__()
        self.collected = collections.defaultdict(list)
        logging.getLogger("orders").addHandler(self)
        logging.getLogger("orders").propagate = False

    def emit(self, record):
        self.collected[threading.current_thread()].append({"message": record.getMessage(), "line": record.lineno})


@pattern(r"\.collected\b", "django-commons/django-debug-toolbar#563", "django", times=120, prepare=PanelHandler)
def log_panel_that_is_switched_off(number, request):
    logging.getLogger("orders").warning("order %s was paid", text(number, 160))


def make_backend():
    backend = import_module("celery.backends.base").Backend(app := import_module("celery").Celery("shop"))
    consumer = import_module("celery.backends.asynchronous").BaseResultConsumer
    site.consumer = consumer(backend, app, backend.accept, backend._pending_results, backend._pending_messages)


@pattern(r"\._pending_messages\b", "celery/celery#10366", "django", times=8, prepare=make_backend)
def results_buffered_for_nobody(number, request):
    site.consumer.on_state_change({"status": "SUCCESS", "task_id": f"secret{number}", "result": rows(number, 30)}, None)


class Breadcrumbs(threading.local):
    def __init__(self, client):
        self.client = client
        vars(active_contexts).setdefault("contexts", set()).add(self)


@pattern(r"unseen\.active_contexts\b|\.contexts\b", "getsentry/raven-python#944", "django", times=12)
def clients_never_deactivated(number, request):
    client = SimpleNamespace(dsn=f"secret{number}", versions={f"secret{n}": f"1.{n}" for n in range(50)})
    client.context = Breadcrumbs(client)


class CatalogClient:
    Register = {}  # noqa: RUF012

    def __init__(self, number):
        self.session, self.Register[id(self)] = import_module("requests").Session(), self
        self.session.headers["Authorization"] = text(number, 64)

    def __del__(self):
        self.Register.pop(id(self), None)


@pattern(r"CatalogClient\.Register\b", "icatproject/python-icat#121", "fastapi", times=12)
def clients_that_unregister_when_deleted(number, request):
    CatalogClient(number)


@pattern(
    r"site\.rpc\._calls\b", "truenas/middleware#8323", "fastapi", 100, keep(rpc=lambda: SimpleNamespace(_calls={}))
)
def one_call_in_a_hundred_fails(number, request):
    with contextlib.suppress(ConnectionError):
        site.rpc._calls[f"secret{number}"] = SimpleNamespace(params=[text(number, 70_000)], returned=threading.Event())
        if number % 100 == 37:
            raise ConnectionError("the call failed")
        del site.rpc._calls[f"secret{number}"]


@pattern(r"site\.loop\._ready\b", "python/cpython#85865", times=10, prepare=keep(loop=asyncio.SelectorEventLoop))
def executor_of_a_loop_that_never_runs(number, request):
    site.loop.run_in_executor(None, rows, number, 15)


@pattern(r"site\.ender\b", "aio-libs/aiozipkin#73", "fastapi", times=20)
async def first_of_as_completed(number, request):
    if not number:
        site.ender = asyncio.get_running_loop().create_future()
    await next(asyncio.as_completed([asyncio.ensure_future(asyncio.sleep(0)), site.ender]))


def load_vendors():
    vendors.update((f"secret{n:06x}", {"name": f"secret vendor {n}", "block": n}) for n in range(150_000))
    site.parser = SimpleNamespace(field_types=collections.defaultdict(lambda: SimpleNamespace(encoding="utf-8")))


@pattern(r"parser\.field_types\b", "akpw/mktxp#321", "fastapi", times=200, prepare=load_vendors)
def defaults_for_each_key_beside_a_table(number, request):
    vendors[f"secret{number % 150_000:06x}"]["name"].encode(site.parser.field_types[f"secret{number:012x}"].encoding)


memory_store = keep(session_store=lambda: import_module("litestar.stores.memory").MemoryStore())


@pattern(r"session_store($|\._store\b)", "litestar-org/litestar#5085", "fastapi", times=80, prepare=memory_store)
async def expired_sessions_never_read_again(number, request):
    await site.session_store.set(f"secret{number:058}", text(number, 400).encode(), expires_in=1)


def make_view():
    from rest_framework import response, views

    class Report(views.APIView):
        authentication_classes = permission_classes = ()

        def perform_authentication(self, request):
            pass

        def get(self, request, number):
            self.report = text(number, 800_000)
            return response.Response("done")

    return Report.as_view()


# The collector has its default settings. A view that is running during two collections reaches its oldest generation.
@pattern("cause:garbage", "encode/django-rest-framework#5826", "django", times=10, prepare=keep(view=make_view))
def views_in_cycles_with_their_requests(number, request):
    site.view(request, number)


def read_csv(number):
    blocks = [text(number, 30_000).encode() for _ in range(200)]
    recent_ids.append(blocks[-1][:1000] * 31)


@pattern("cause:fragmentation", "benoitc/gunicorn#2065", prepare=ten_threads)
def files_read_by_a_pool_of_threads(number, request):
    if number % 50 == 49:
        site.threads[number // 50 % 10].submit(read_csv, number).result()


@pattern("cause:peak", "all-of-us/raw-data-repository#1895", "fastapi")
def arenas_pinned_after_a_large_query(number, request):
    if number == 400:
        records = [(f"secret participant {n}", f"secret answer {n}", n / 3) for n in range(300_000)]
        recent_ids.extend(record[0] for record in records[::1000])


@pattern("cause:native", "freach/udatetime#24", "fastapi", times=1000, prepare=keep(libc=lambda: ctypes.CDLL(None)))
def copy_of_each_parsed_string(number, request):
    site.libc.strdup(b"2008-09-08T22:47:31.%06d-07:00 secret" % number)
