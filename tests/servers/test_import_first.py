"""The import-first strategy, and what the log and the history say about pauses."""

import json
import os
import signal
import time

import pytest

from ..support import standalone
from ..support.client import Load
from ..support.server import ASGI_SERVER_NAMES, Server, build_command, is_alive, wait_for_exit, wait_until

# Lifespan start-up, which calls `fail_if`, takes a lock that only one worker can hold.
SETUP = """
import fcntl
def take_lock():
    retained.append(lock := open(os.environ["APP_DIRECTORY"] + "/lock", "w"))
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        record_event("locked")
    except BlockingIOError:
        record_event("lock is taken")
original_fail_if = fail_if
def fail_if(flag):
    original_fail_if(flag)
    take_lock()
"""
TIMER_JOB_CODE = "import asyncio\ndef run(): asyncio.get_running_loop().call_later(600, run)"
# gunicorn's 30 s for lifespan start-up become 2 s, which is less than the predecessor's shutdown.
LATE_MIDDLEWARE_APP = """
import asyncio, contextlib, time, worker_killer
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
wait_for, state = asyncio.wait_for, "not started"
asyncio.wait_for = lambda awaitable, timeout: wait_for(awaitable, 2 if timeout == 30 else timeout)
def run_job():
    asyncio.get_running_loop().call_later(600, run_job)
@contextlib.asynccontextmanager
async def lifespan(app):
    global state
    await asyncio.sleep(0.1)
    run_job()
    state = "started"
    yield
    time.sleep(2.5)
app = Starlette(lifespan=lifespan)
app.add_route("/", lambda request: PlainTextResponse(state))
app.add_middleware(worker_killer.WorkerKillerMiddleware, max_age="1h")
"""


def start_pool(serve, server_name, options="max_age='1h'", workers=1, **start_options):
    return serve(server_name, options, workers=workers, env={"APP_SETUP": SETUP}, **start_options)


def get_times(server, kind):
    return [entry["at"] for entry in server.read_events(kind)]


@pytest.mark.compat
@pytest.mark.parametrize(
    ("server_name", "workers", "entry"),
    [*((name, 1, "middleware") for name in ASGI_SERVER_NAMES), ("uvicorn", 2, "middleware"), ("uvicorn", 1, "factory")],
)
@pytest.mark.smoke(only=lambda server_name, workers, entry: entry == "factory")
def test_replacement_imports_first_and_starts_after_the_exit(serve, server_name, workers, entry):
    server = start_pool(serve, server_name, workers=workers, entry=entry)
    with Load(server.address, rate=40) as load:
        for count in (1, 2):
            server.request_recycle(server.read_events("locked")[-1]["pid"])
            server.wait_until_ready(workers + count)
            assert len(server.read_events("locked")) == count + 1
            assert get_times(server, "import")[-1] < get_times(server, "lifespan shutdown")[-1]
    assert not load.lost
    assert len(server.read_events("import")) == workers + 2
    assert "import-first" in server.read_log_events("worker_started")[-1].line
    assert len(server.read_log_events("pause_expected")) == (workers == 1)
    if workers == 1:
        server.wait_for_log_event("service_paused", 2)
        assert json.loads(server.run_cli("history", "--json").stdout)[0]["pause_seconds"] > 0
    else:
        assert not server.read_log_events("service_paused")


def test_app_with_late_built_middleware_is_recycled_import_first(manage_server, directory):
    (directory / "job.py").write_text(TIMER_JOB_CODE)
    setup = "import event_log, job\nevent_log.fail_if = lambda flag: job.run()"  # which lifespan start-up calls
    server = manage_server(standalone.start(directory, env={"APP_SETUP": setup})).wait_until_ready(1)
    server.request_recycle(server.pid)
    server.wait_until_ready(2)
    assert get_times(server, "import")[1] < get_times(server, "lifespan shutdown")[0]
    assert get_times(server, "lifespan shutdown")[0] < get_times(server, "lifespan startup")[1]


def test_wait_for_the_predecessor_does_not_count_towards_gunicorns_lifespan_timeout(manage_server, directory):
    (directory / "late.py").write_text(LATE_MIDDLEWARE_APP)
    server = manage_server(Server(directory, build_command("asgi", 1, "late:app")))
    server.wait_for_log_event("worker_started")
    server.request_recycle(server.read_records()[0]["pid"])
    server.wait_for_log_event("worker_started", 2)
    assert server.read_log_events("waiting_for_predecessor")
    assert server.get("/") == "started"


def test_replacement_does_not_wait_for_the_teardown_of_a_predecessor_with_only_a_job(serve, directory):
    (directory / "job.py").write_text(TIMER_JOB_CODE)
    setup = "import job\nfail_if = lambda flag: job.run()\n"  # which lifespan start-up calls
    # The teardown begins by flushing standard output, which then blocks.
    setup += "flush = lambda self, sleep=time.sleep, is_finalizing=sys.is_finalizing: is_finalizing() and sleep(600)\n"
    setup += "sys.stdout = type('Output', (), {'flush': flush, 'write': sys.stdout.write})()"
    server = serve("UvicornWorker", workers=1, env={"APP_SETUP": setup})
    server.request_recycle(old_pid := int(server.get("/")))
    server.wait_for_log_event("worker_started", 2, timeout=20)  # gunicorn would kill the predecessor after 30 s
    assert is_alive(old_pid)


@pytest.mark.parametrize("server_name", ["UvicornWorker", "uvicorn"])
def test_old_worker_serves_until_a_replacement_has_imported(serve, directory, server_name):
    server = start_pool(serve, server_name)
    (directory / "fail-import").touch()
    server.request_recycle(old_pid := int(server.get("/")))
    server.wait_for_log_event("replacement_failed", 2)
    assert (int(server.get("/")), server.read_events("drain")) == (old_pid, [])
    (directory / "fail-import").unlink()
    server.wait_until_ready(2)
    assert not server.read_events("lock is taken")


@pytest.mark.parametrize("fault", ["replacement killed", "server stopped"])
@pytest.mark.parametrize("server_name", ["asgi", "UvicornWorker", "uvicorn"])
def test_fault_while_the_replacement_waits_starts_no_second_copy(serve, server_name, fault):
    server = start_pool(serve, server_name)
    server.request_recycle(int(server.get("/start_hold/3")))
    waiting_pid = server.wait_for_log_event("waiting_for_predecessor").pid
    if fault == "replacement killed":
        os.kill(waiting_pid, signal.SIGKILL)
        server.wait_until_ready(2)
    else:
        server.process.terminate()
        wait_until(lambda: not server.get_process_tree(), "all processes have exited", 20)
    assert not server.read_events("lock is taken")


def test_dry_run_announces_the_pause(serve):
    server = start_pool(serve, "uvicorn", "dry_run=True")
    assert "import-first" in server.wait_for_log_event("pause_expected").line


def test_start_line_is_corrected_when_a_conflict_appears(serve, directory):
    setup = (
        "import fcntl\ndef take_lock(_): retained.append(open('lock', 'w')); fcntl.flock(retained[0], fcntl.LOCK_EX)\n"
    )
    setup += "record_event = take_lock"  # which /sleep calls
    server = serve("gthread", workers=1, env={"APP_SETUP": setup})
    assert "start-first" in server.wait_for_log_event("worker_started").line
    server.get("/sleep/0")
    server.request_recycle(server.get_started_pids()[0])
    assert "stop-first" in server.wait_for_log_event("strategy_changed").line
    assert f"{directory}/lock" in server.wait_for_log_event("pause_expected").line


JOB_THREAD_CODE = """
import contextlib, queue, threading, worker_killer
from event_log import wait_while
def consume_jobs():
    while jobs.get():
        with {context}:
            wait_while("slow-job")
(jobs := queue.Queue()).put(True)
threading.Thread(target=consume_jobs, name="mailer", daemon=True).start()
"""


@pytest.mark.parametrize("has_hold", [True, False])
def test_last_worker_accepts_during_a_hold_and_names_a_job_without_one(serve, directory, has_hold):
    (directory / "slow-job").touch()
    code = JOB_THREAD_CODE.format(context="worker_killer.hold()" if has_hold else "contextlib.nullcontext()")
    (directory / "mailer.py").write_text(code)
    server = serve("gthread", "overlap=False", workers=1, env={"APP_SETUP": "import mailer"})
    server.request_recycle(old_pid := int(server.get("/")))
    if has_hold:
        wait_until(lambda: server.read_events("recycle"), "the worker is queued")
        time.sleep(4)
        assert (int(server.get("/")), server.read_events("drain")) == (old_pid, [])
        (directory / "slow-job").unlink()
    wait_for_exit(old_pid)
    expected = [] if has_hold else [True]
    assert ["'mailer'" in record.line for record in server.read_log_events("thread_interrupted")] == expected


def test_endless_task_is_named_and_delays_only_the_first_recycle(serve):
    setup = "import asyncio\nasync def flush_logs():\n while os.getpid(): await asyncio.sleep(1)\n"
    setup += "def start_task(): retained.append(asyncio.create_task(flush_logs()))\n"
    setup += "original = record_event\n"
    setup += "record_event = lambda kind: start_task() if kind == 'sleeping' else original(kind)"
    server = serve("UvicornWorker", "drain_timeout=2", workers=1, env={"APP_SETUP": setup})
    for count in (2, 3):
        server.request_recycle(old_pid := int(server.get("/sleep/0")))
        wait_for_exit(old_pid)
        server.wait_until_ready(count)
    assert ["flush_logs" in record.line for record in server.read_log_events("forced_close")] == [True]
