import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from worker_killer._core.cancellation import Token, holds

from .helpers import wait_until


def test_token_wakes_every_waiting_thread_and_task():
    token = Token()

    async def tasks():
        return await asyncio.gather(*(token.wait_async() for _ in range(50)))

    with ThreadPoolExecutor(22) as threads:
        waiting = [threads.submit(token.wait) for _ in range(20)]
        loops = [threads.submit(asyncio.run, tasks()) for _ in range(2)]
        token.set()
        assert all(future.result(20) for future in waiting)
        assert all(all(future.result(20)) for future in loops)
    assert token.wait(0)
    assert asyncio.run(token.wait_async())


def test_timed_out_waits_leave_no_waiter():
    token = Token()
    assert not token.wait(0.001)
    assert not asyncio.run(token.wait_async(0.001))
    assert not token._waiters


def test_each_callback_runs_once_independently_of_the_others():
    token, calls = Token(), []
    token.add_callback(lambda: 1 / 0)
    adder = threading.Thread(target=lambda: [token.add_callback(lambda n=n: calls.append(n)) for n in range(5000)])
    adder.start()
    token.set(), token.set()
    adder.join()
    wait_until(lambda: not holds, "the callbacks have run")
    assert sorted(calls) == list(range(5000))


def test_waiting_yields_under_gevent_patched_after_import():
    code = """
from worker_killer import stopping
import gevent.monkey; gevent.monkey.patch_all()
waiters = [gevent.spawn(stopping.wait) for _ in range(10)]
gevent.spawn_later(0.05, stopping.set)
assert all(waiter.get() for waiter in waiters)
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=30)


@pytest.mark.parametrize("wait", ["stopping.wait()", "asyncio.run(stopping.wait_async())"])
def test_main_thread_that_waits_runs_the_handler_of_a_signal_that_did_not_wake_it(wait):
    code = f"""
import _thread, asyncio, signal, threading
from worker_killer import stopping
signal.signal(signal.SIGTERM, lambda *_: _thread.start_new_thread(stopping.set, ()))
threading.Timer(0.2, signal.raise_signal, [signal.SIGTERM]).start()  # to the timer's own thread
{wait}"""
    assert subprocess.run([sys.executable, "-c", code], timeout=20).returncode == 0
