"""The library's daemon threads, which are parked at a safe point before the interpreter shuts down.

Python freezes a daemon thread wherever it happens to be. If that is inside an import or a log call, the thread keeps
a lock that the shutdown needs, and the process deadlocks.
"""

import atexit
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

PARK_TIMEOUT = 5.0  # seconds, as a user's callback may never return

_running_threads: set[threading.Thread] = set()
_is_shutting_down = False
final_callbacks: list[Callable[[], object]] = []
"""Called after the `atexit` handlers, when only the interpreter's teardown is left. They must not raise."""


def start_thread(target: Callable[[], object], purpose: str = "") -> threading.Thread:
    """Run `target` on a daemon thread, which the interpreter's shutdown waits for unless it is inside `idle()`."""

    def run() -> None:
        _mark_running(thread)
        try:
            target()
        finally:
            _running_threads.discard(thread)

    thread = threading.Thread(target=run, name=f"worker_killer {purpose}".strip(), daemon=True)
    thread.start()
    return thread


@contextmanager
def idle() -> Iterator[None]:
    """Wrap a blocking call made with no lock held. During interpreter shutdown, leaving the block sleeps forever."""
    thread = threading.current_thread()
    is_library_thread = thread in _running_threads
    _running_threads.discard(thread)
    try:
        yield
    finally:
        if is_library_thread:
            _mark_running(thread)


def sleep(seconds: float) -> None:
    with idle():
        time.sleep(seconds)


def _mark_running(thread: threading.Thread) -> None:
    _running_threads.add(thread)  # before the check, so that the shutdown either sees this thread or is seen by it
    while _is_shutting_down:
        _running_threads.discard(thread)
        time.sleep(3600)


class _ShutdownBarrier:
    """Parks the threads when it is released, which `atexit` does only after all handlers have run.

    A handler of its own could run earlier than one of the app's that hangs, and that one must still be timed out.
    """

    def __del__(self) -> None:
        global _is_shutting_down
        main_thread = threading.main_thread()
        if main_thread.is_alive() or threading.current_thread() is not main_thread:
            return  # not a shutdown: multiprocessing clears the handlers after a fork, and a forced exit runs them
        _is_shutting_down = True
        deadline = time.monotonic() + PARK_TIMEOUT
        while _running_threads and time.monotonic() < deadline:
            time.sleep(0.001)
        for callback in final_callbacks:
            callback()


atexit.register(lambda barrier: None, _ShutdownBarrier())
if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(after_in_child=_running_threads.clear)
    os.register_at_fork(after_in_child=final_callbacks.clear)
