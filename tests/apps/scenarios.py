"""A Flask and a Starlette app that run the scenario named in SCENARIO. The library is imported last, as in Django.

/work starts the scenario's work, which continues until the test creates a file named "finish".
"""

import asyncio
import atexit
import contextlib
import fcntl
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent import futures

from event_log import APP_DIRECTORY, on_event, record_event

SCENARIO, FINISH = os.environ["SCENARIO"], APP_DIRECTORY / "finish"
retained = []


def work(worker=None):
    record_event("work started", worker=worker or os.getpid())
    while not FINISH.exists():
        time.sleep(0.02)
    record_event("done")


async def async_work():
    record_event("work started", worker=os.getpid())
    while not FINISH.exists():
        await asyncio.sleep(0.02)
    record_event("done")


def generate_tokens():
    record_event("work started", worker=os.getpid())
    while not FINISH.exists():
        yield b"data: token\n\n"
        time.sleep(0.05)
    yield b"data: [DONE]\n\n"
    record_event("done")


def record_tick():
    record_event("tick", number=int(time.monotonic() * 5))


def tick_forever():
    while True:
        time.sleep(0.21 - time.monotonic() % 0.2)
        record_tick()


async def async_tick_forever():
    while True:
        await asyncio.sleep(0.21 - time.monotonic() % 0.2)
        record_tick()


def tick_on_timer():
    asyncio.get_running_loop().call_later(0.21 - time.monotonic() % 0.2, tick_on_timer)
    record_tick()


async def consume_queue():
    queue = asyncio.Queue()
    while True:
        await queue.get()


def start_scheduler(scheduler_class):
    retained.append(scheduler := scheduler_class(timezone="UTC"))
    scheduler.add_job(lambda: record_event("tick", number=int(time.time())), "cron", second="*")
    scheduler.start()


@contextlib.contextmanager
def run_helper_process():
    """Run a process that binds METRICS_PORT, or exits silently if it cannot. It records a tick every 0.2 s."""
    code = "import os, socket, time, event_log\n"
    code += "listener = socket.create_server(('127.0.0.1', int(os.environ['METRICS_PORT'])))\n"
    code += "while not listener.settimeout(0.2):\n try: listener.accept()\n"
    code += " except TimeoutError: event_log.record_event('tick', number=time.monotonic())"
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.DEVNULL) as helper:
        yield
        helper.terminate()


def on_lifespan_startup(exit_stack):
    match SCENARIO:
        case "metrics port in lifespan":
            open_metrics_port()
        case "periodic task":
            retained.append(asyncio.create_task(async_tick_forever()))
        case "call_later":
            asyncio.get_running_loop().call_later(0.21 - time.monotonic() % 0.2, tick_on_timer)
        case "APScheduler in lifespan":
            start_scheduler(sys.modules["apscheduler.schedulers.asyncio"].AsyncIOScheduler)
        case "idle queue consumer":
            retained.append(asyncio.create_task(consume_queue()))
        case "loop in a child process":
            multiprocessing.get_context("fork").Process(target=run_child_loop, daemon=True).start()
        case "helper process with a port":
            exit_stack.enter_context(run_helper_process())


def run_child_loop():
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    tick_forever()


def open_metrics_port():
    retained.append(socket.create_server(("127.0.0.1", int(os.environ["METRICS_PORT"]))))


def connect_to_database(count, allowed):
    """Take `count` of `allowed` simulated connections: abstract socket names, released when the process exits."""
    for number in range(allowed):
        with contextlib.suppress(OSError):
            if len(retained) < count:
                (connection := socket.socket(socket.AF_UNIX)).bind(f"\0{APP_DIRECTORY}-{number}")
                retained.append(connection)
    if len(retained) < count:
        retained.clear()
        raise OSError("too many connections")


def use_common_libraries():
    import logging.handlers
    import queue

    import sentry_sdk
    import sqlalchemy
    from opentelemetry.sdk import metrics, trace
    from opentelemetry.sdk.metrics.export import ConsoleMetricExporter, PeriodicExportingMetricReader
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter

    sentry_sdk.init(f"http://key@127.0.0.1:{os.environ['METRICS_PORT']}/1", traces_sample_rate=0, shutdown_timeout=0)
    sentry_sdk.capture_message("starts its worker thread")
    retained.append(tracer := trace.TracerProvider())
    tracer.add_span_processor(BatchSpanProcessor(ConsoleSpanExporter()))
    retained.append(metrics.MeterProvider([PeriodicExportingMetricReader(ConsoleMetricExporter())]))
    logging.handlers.QueueListener(queue.Queue()).start()
    retained.append(executor := futures.ThreadPoolExecutor())
    executor.submit(int)
    retained.append(connection := sqlalchemy.create_engine(f"sqlite:///{APP_DIRECTORY}/{os.getpid()}.db").connect())
    connection.exec_driver_sql("pragma journal_mode=wal")
    connection.exec_driver_sql("create table rows (number)")
    connection.exec_driver_sql("insert into rows values (1)")  # keeps the write lock, as in a busy app
    retained.append(socket.create_server(("127.0.0.1", 0)))


def on_import():
    match SCENARIO:
        case "scheduler chosen by a lock":
            retained.append(lock := open(APP_DIRECTORY / "scheduler.lock", "w"))  # noqa: SIM115
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                record_event("work started", worker=os.getpid())
                threading.Thread(target=tick_forever, daemon=True).start()
        case "periodic thread":
            threading.Thread(target=tick_forever, daemon=True).start()
        case "APScheduler":
            from apscheduler.schedulers.background import BackgroundScheduler

            start_scheduler(BackgroundScheduler)
        case "APScheduler in lifespan" | "idle queue consumer":
            import apscheduler.schedulers.asyncio  # noqa: F401
        case "metrics port at import":
            open_metrics_port()
        case "ordinary app":
            use_common_libraries()
        case "five database connections":
            connect_to_database(5, allowed=12)
        case "SIGTERM handler that exits":
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        case "process-wide settings":
            socket.setdefaulttimeout(1)
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
            os.chdir("/")


def start_work():
    match SCENARIO:
        case "thread":
            threading.Thread(target=work).start()
        case "greenlet":
            sys.modules["gevent"].spawn(work)
        case "thread pool":
            futures.ThreadPoolExecutor().submit(work)
        case "process pool":
            retained.append(pool := futures.ProcessPoolExecutor(1))
            pool.submit(work, os.getpid())
        case "thread that never ends":
            record_event("work started", worker=os.getpid())
            record_event("done")
            threading.Thread(target=threading.Event().wait).start()
        case "buffer flushed at exit":
            record_event("work started", worker=os.getpid())
            atexit.register(record_event, "done")
        case "subprocess":
            record_event("work started", worker=os.getpid())
            subprocess.run(["sh", "-c", f"until [ -e {FINISH} ]; do sleep 0.1; done"], check=True)
            record_event("done")
        case _:
            work()


def make_flask():
    import flask

    app = flask.Flask(__name__)

    @app.route("/", methods=["GET", "POST"])
    def get_pid():
        flask.request.get_data()
        return str(os.getpid())

    if SCENARIO == "WebSocket":
        import flask_sock

        @flask_sock.Sock(app).route("/socket")
        def reply_with_pid(websocket):
            while websocket.receive():
                websocket.send(str(os.getpid()))

    @app.route("/work", methods=["GET", "POST"])
    def handle_work():
        if SCENARIO in ("token stream", "download"):
            return flask.Response(
                generate_tokens(), mimetype="text/event-stream" if SCENARIO == "token stream" else "text/csv"
            )
        if SCENARIO == "upload":
            record_event("work started", worker=os.getpid())
            flask.request.get_data()
            record_event("done")
        else:
            start_work()
        return "[DONE]"

    return app


def make_starlette():
    from starlette import applications, background, concurrency, responses, routing

    async def get_pid(request):
        await request.body()
        return responses.Response(str(os.getpid()))

    async def handle_work(request):
        match SCENARIO:
            case "token stream" | "download":
                media_type = "text/event-stream" if SCENARIO == "token stream" else "text/csv"
                return responses.StreamingResponse(generate_tokens(), media_type=media_type)
            case "upload":
                record_event("work started", worker=os.getpid())
                await request.body()
                record_event("done")
            case "BackgroundTask":
                return responses.Response("[DONE]", background=background.BackgroundTask(async_work))
            case "task":
                retained.append(asyncio.create_task(async_work()))
            case "thread" | "thread that never ends":
                start_work()
            case _:
                await concurrency.run_in_threadpool(start_work)
        return responses.Response("[DONE]")

    @contextlib.asynccontextmanager
    async def lifespan(app):
        with contextlib.ExitStack() as exit_stack:
            on_lifespan_startup(exit_stack)
            record_event("lifespan startup")
            yield
            if SCENARIO in ("call_later", "helper process with a port"):
                await asyncio.sleep(0.5)  # so that an overlap with the replacement would last long enough to show
        record_event("lifespan shutdown")

    routes = [
        routing.Route("/", get_pid, methods=["GET", "POST"]),
        routing.Route("/work", handle_work, methods=["GET", "POST"]),
    ]
    return applications.Starlette(routes=routes, lifespan=lifespan)


on_import()
app = make_starlette() if os.environ["INTERFACE"] == "asgi" else make_flask()
if "APP_OPTIONS" in os.environ:
    from worker_killer import WorkerKillerMiddleware

    app = WorkerKillerMiddleware(app, on_event=on_event, **eval(f"dict({os.environ['APP_OPTIONS']})"))
time.sleep(float(os.environ["IMPORT_DURATION"]))
record_event("import")
