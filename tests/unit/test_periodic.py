"""Which threads, tasks, timers and children count as periodic work."""

import asyncio
import functools
import itertools
import multiprocessing
import os
import queue
import socket
import sys
import threading
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import anyio
import pytest

from worker_killer._core.cancellation import Token
from worker_killer._worker.background import BackgroundWork
from worker_killer._worker.periodic import find_periodic_jobs

from .helpers import wait_until


def find_jobs(background=None, child_pids=()):
    return list(find_periodic_jobs(background or BackgroundWork(), list(child_pids), {}).values())


def wait_with_timeout(stop, jobs):
    while not stop.wait(60):
        pass


def sleep_in_helper(stop, jobs):
    while not stop.is_set():
        run_job(stop)


def run_job(stop):
    stop.wait(60)


def wait_without_timeout(stop, jobs):
    while not stop.wait():
        pass


def loop_four_times(stop, jobs):
    for _ in range(4):
        stop.wait(60)


def poll_queue(stop, jobs):
    while jobs.get(timeout=60):
        time.sleep(0)


def consume_and_run_job(stop, jobs):
    jobs.put(run_job)
    while job := jobs.get():
        job(stop)


def inspect_thread(function, inspect, *, in_executor=False):
    """Return `inspect()`, called while a daemon thread is blocked in `function`."""
    stop, jobs = threading.Event(), queue.Queue()
    with ThreadPoolExecutor() as executor:
        target, arguments = (executor.submit, (function,)) if in_executor else (function, ())
        (thread := threading.Thread(target=target, args=(*arguments, stop, jobs), daemon=True)).start()
        try:
            wait_until(lambda: stop._cond._waiters or jobs.not_empty._waiters, "the thread is blocked")
            return inspect()
        finally:
            stop.set()
            jobs.put(None)
            thread.join()


@pytest.mark.parametrize(
    ("function", "is_periodic"),
    [
        (wait_with_timeout, True),
        (sleep_in_helper, True),
        (wait_without_timeout, False),
        (loop_four_times, False),
        (poll_queue, False),
        (consume_and_run_job, False),
    ],
)
def test_thread_is_periodic_only_if_a_timer_wakes_its_loop(function, is_periodic):
    assert [function.__name__ in job for job in inspect_thread(function, find_jobs)] == [True] * is_periodic


def test_executor_job_is_not_periodic():
    assert inspect_thread(wait_with_timeout, find_jobs, in_executor=True) == []


@pytest.mark.parametrize(
    ("function", "is_named"), [(consume_and_run_job, True), (poll_queue, False), (wait_with_timeout, False)]
)
def test_daemon_thread_is_named_only_in_the_middle_of_a_job(function, is_named):
    assert (function.__name__ in inspect_thread(function, BackgroundWork().name_interrupted_threads)) == is_named


def test_self_restarting_timer_thread_is_periodic():
    def restart_timer():
        threading.Timer(60, restart_timer).start()

    (background := BackgroundWork()).record_first_request()
    (timer := threading.Timer(60, restart_timer)).start()
    try:
        assert ["restart_timer" in job for job in find_jobs(background)] == [True]
    finally:
        timer.cancel()
        timer.join()  # or a later test would find it


async def sleep_forever():
    while True:
        await asyncio.sleep(60)


async def sleep_in_anyio():
    for _ in itertools.count():
        await anyio.sleep(60)


async def wait_on_token():
    while not await Token().wait_async(60):
        pass


async def generate_ticks():
    while True:
        yield await asyncio.sleep(60)


async def iterate_ticks():
    async for _ in generate_ticks():
        pass


async def set_timer():
    asyncio.get_running_loop().call_later(60, functools.partial(restart_loop_timer))


def restart_loop_timer():
    asyncio.get_running_loop().call_later(60, restart_loop_timer)


async def start_scheduler():
    from apscheduler.schedulers.asyncio import AsyncIOScheduler

    scheduler = AsyncIOScheduler(timezone="UTC")
    scheduler.add_job(os.getpid, "interval", hours=1)
    scheduler.start()


async def import_scheduler():
    import apscheduler.schedulers.asyncio  # noqa: F401


async def cancel_timer():
    asyncio.get_running_loop().call_later(60, restart_loop_timer).cancel()


async def consume_with_retry_delay():
    jobs = asyncio.Queue()
    while True:
        try:
            await asyncio.wait_for(jobs.get(), 60)
        except TimeoutError:
            await asyncio.sleep(1)


async def wait_for_event():
    while True:
        await asyncio.Event().wait()


async def retry_four_times():
    for _ in range(4):
        await asyncio.sleep(60)


async def poll_until_done():
    while os.getpid():
        await asyncio.sleep(60)


def find_jobs_of_tasks(functions, loop_module="asyncio", *, in_request=False):
    async def main():
        (background := BackgroundWork()).record_event_loop()
        if in_request:
            background.record_first_request()
        tasks = [asyncio.create_task(function()) for function in functions]
        for _ in range(5):
            await asyncio.sleep(0)
        assert not any(task.done() and task.exception() for task in tasks)
        return find_jobs(background)

    loop_factory = pytest.importorskip(loop_module).new_event_loop
    return asyncio.run(main(), loop_factory=loop_factory)


@pytest.mark.parametrize("loop_module", ["asyncio", "uvloop", "zuvloop"])
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        *((function, function.__name__) for function in (sleep_forever, sleep_in_anyio, wait_on_token)),
        (poll_until_done, "poll_until_done"),
        (iterate_ticks, "_ticks"),
        (set_timer, "restart_loop_timer"),
        (start_scheduler, "apscheduler"),
        *((one, None) for one in (import_scheduler, cancel_timer, consume_with_retry_delay, wait_for_event)),
        (retry_four_times, None),
    ],
)
def test_startup_task_is_periodic_only_if_a_timer_wakes_it(function, expected, loop_module):
    assert [expected in job for job in find_jobs_of_tasks([function], loop_module)] == [True] * bool(expected)


@pytest.mark.parametrize(("function", "is_periodic"), [(sleep_forever, True), (poll_until_done, False)])
def test_loop_that_a_request_started_is_periodic_only_if_it_cannot_end(function, is_periodic):
    assert len(find_jobs_of_tasks([function], in_request=True)) == is_periodic


def receive_messages(connection):
    while connection.recv(1):
        pass


def iterate_messages(connection):
    with connection.makefile("rb") as file:
        for _ in file:
            pass


def receive_once(connection):
    connection.recv(1)


@pytest.mark.parametrize(("function", "count"), [(receive_messages, 1), (iterate_messages, 1), (receive_once, 0)])
def test_thread_that_loops_over_a_socket_would_handle_each_message_twice(function, count):
    connection, peer = socket.socketpair()
    with connection:
        (thread := threading.Thread(target=function, args=(connection,), daemon=True)).start()
        with peer:
            wait_until(lambda: "recv" in traceback.extract_stack(sys._current_frames()[thread.ident])[-1].line, "recv")
            jobs = find_jobs()
        thread.join()
    assert [function.__name__ in job for job in jobs] == [True] * count


async def read_lines():
    reader = asyncio.StreamReader()
    while await reader.readline():
        pass


@pytest.mark.parametrize("in_request", [False, True])
def test_task_that_loops_over_a_stream_counts_unless_a_request_started_it(in_request):
    assert len(find_jobs_of_tasks([read_lines], in_request=in_request)) == (not in_request)


def test_loops_leaked_by_requests_are_not_periodic():
    assert ["wait_on_token" in job for job in find_jobs_of_tasks([sleep_forever] * 100 + [wait_on_token])] == [True]


def test_sleeping_child_is_periodic_and_a_pool_worker_is_not():
    context = multiprocessing.get_context("spawn")
    (child := context.Process(target=time.sleep, args=(600,))).start()
    try:
        with ProcessPoolExecutor(1, context) as executor:
            pool_pid = executor.submit(os.getpid).result()
            jobs = wait_until(lambda: find_jobs(child_pids=[child.pid, pool_pid]), "the child is found")
        assert [str(child.pid) in job for job in jobs] == [True]
    finally:
        child.kill()
        child.join()
