"""How the app cooperates with a stop: the `stopping` token and `hold()`."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from typing import TYPE_CHECKING

from .log import log_exceptions

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

# The handler that sets the token runs only when the main thread does. A signal does not wake that thread if it comes
# just before the wait, goes to another thread, or restarts system calls as gunicorn's SIGTERM does.
SIGNAL_CHECK_INTERVAL = 0.5


class Token:
    """A cancellation token: it is set once, and then wakes every waiter.

    It owns no lock: it may be created before gevent patches the process or a master forks it.
    """

    def __init__(self) -> None:
        self._set = False
        self._waiters: dict[object, Callable[[], object]] = {}
        self._callbacks: dict[object, Callable[[], object]] = {}
        self._loop_kept_awake: AbstractEventLoop | None = None

    def is_set(self) -> bool:
        return self._set

    def set(self) -> None:
        """Set the token. Callbacks run on a new thread under a hold, so `drain_timeout` bounds one that blocks."""
        self._set = True
        self._call_all(self._waiters)
        if self._callbacks:
            holds.add(key := object())

            def run() -> None:
                self._call_all(self._callbacks)
                holds.discard(key)

            try:
                threading.Thread(target=run, name="worker_killer callbacks", daemon=True).start()
            except RuntimeError:  # no new thread can be started
                run()

    def _call_all(self, pending: dict[object, Callable[[], object]]) -> None:
        for key in list(pending):
            self._call_once(pending, key)

    def add_callback(self, callback: Callable[[], object]) -> None:
        """Call `callback()` once, from any thread, when the token is set; at once if it already is."""
        self._add(self._callbacks, callback)

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the token is set, or for `timeout` seconds. True if it is set."""
        woken = threading.Event()
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        poll_interval = SIGNAL_CHECK_INTERVAL if _is_main_thread() else 3600
        key = self._add(self._waiters, woken.set)
        try:
            while (remaining := deadline - time.monotonic()) > 0 and not woken.wait(min(remaining, poll_interval)):
                pass
        finally:
            self._waiters.pop(key, None)
        return self._set

    async def wait_async(self, timeout: float | None = None) -> bool:
        """Like `wait`, without blocking the event loop."""
        import asyncio  # not at the top: a gunicorn master must not load it before gevent patches

        loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(woken.set)

        key = self._add(self._waiters, wake)
        if _is_main_thread() and loop is not self._loop_kept_awake:
            self._keep_awake(loop)
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(woken.wait(), timeout)
        finally:
            self._waiters.pop(key, None)
        return self._set

    def _keep_awake(self, loop: AbstractEventLoop) -> None:
        """Wake `loop` periodically so that signal handlers run. One timer serves all waiters."""
        self._loop_kept_awake = loop if self._waiters else None
        if self._waiters:
            loop.call_later(SIGNAL_CHECK_INTERVAL, self._keep_awake, loop, context=Context())  # not a request's context

    def _add(self, pending: dict[object, Callable[[], object]], callback: Callable[[], object]) -> object:
        key = object()
        pending[key] = callback
        if self._set:
            self._call_once(pending, key)
        return key

    @staticmethod
    def _call_once(pending: dict[object, Callable[[], object]], key: object) -> None:
        if (callback := pending.pop(key, None)) is not None:  # of two racing threads, one pops it
            with log_exceptions("a stopping callback"):
                callback()


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


stopping = Token()
holds: set[object] = set()


@contextmanager
def hold() -> Iterator[None]:
    """Keep a draining worker alive, until `drain_timeout`, for work that no request owns."""
    key = object()
    holds.add(key)
    try:
        yield
    finally:
        holds.discard(key)
