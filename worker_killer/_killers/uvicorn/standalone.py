"""A uvicorn without `--workers`, which the supervisor or an external process restarts."""

import asyncio
import os
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from ..._core.settings import Settings
from ..._pool.master_info import MasterInfo
from ..._pool.store import PoolStore
from ..._system.sockets import get_inherited_listeners
from .. import stack
from ..process import SupervisorInfo, notify_supervisor
from ..shutdown import run_exit_handlers
from . import sockets
from .adapter import UvicornAdapter

PROGRAM_EXIT_TIMEOUT = 2.0  # seconds after uvicorn's shutdown for the rest of the program to exit by itself


def is_whole_program(server: Any) -> bool:
    """Return True if `server` is the only task on the main thread's event loop."""
    if frame := stack.find_frame(stack.get_main_thread_frame(), "uvicorn.server", "run"):
        return frame.f_locals.get("self") is server
    if threading.current_thread() is not threading.main_thread() or not asyncio._get_running_loop():
        return False
    coroutines: list[Any] = [task.get_coro() for task in asyncio.all_tasks()]
    names = [getattr(coroutine, "__qualname__", "") for coroutine in coroutines]
    return sum(not name.startswith("LifespanOn.") for name in names) == 1


def will_bind_sockets(server: Any) -> bool:
    """Return True if `server` has yet to open sockets of its own, so that it can still be given others."""
    if getattr(server, "started", True) or not asyncio._get_running_loop():
        return False
    frames = [*stack.iter_callers(sys._getframe()), *stack.find_in_tasks("uvicorn.server", "serve")]
    calls = [frame.f_locals for frame in frames if frame.f_code.co_name == "serve"]
    return any(call.get("self") is server and call.get("sockets") is None for call in calls)


class StandaloneAdapter(UvicornAdapter):
    """Under the supervisor it serves on the supervisor's sockets. If there are none yet, it sends its own."""

    def __init__(self, server: Any, master: MasterInfo | None, settings: Settings) -> None:
        super().__init__(server.config, server)
        self.set_external_master(master)
        self.settings = settings
        self.shut_down_at: float | None = None
        self._is_whole_program = is_whole_program(server)
        self._will_bind_sockets = will_bind_sockets(server)
        self._should_send_sockets = False
        self._startup_threads: set[threading.Thread] | None = None
        self._has_sent_sigterm = False

    def call_before_serving(self, callback: Callable[[], None]) -> None:
        if isinstance(self.master, SupervisorInfo) and self._will_bind_sockets:
            self._configure_sockets()
        super().call_before_serving(callback)

    def _configure_sockets(self) -> None:
        inherited = get_inherited_listeners()
        if not inherited:
            self._should_send_sockets = True
            if self.config.uds:
                sockets.keep_file_on_close(self.config.uds)
        elif self._is_whole_program or sockets.is_own_address(self.config, inherited[0]):  # else another server's
            sockets.use_listeners(self.server, inherited)

    def is_accepting(self) -> bool:
        if not super().is_accepting():
            return False
        self._startup_threads = self._startup_threads or set(threading.enumerate())
        if self._should_send_sockets and self.master and not self.disabled_reason:
            self._should_send_sockets = False
            message = f"listeners {sockets.release_socket_path(self.config)}"
            self.master.can_overlap = notify_supervisor(message, sockets.get_listener_descriptors(self.server))
        return True

    def call_after_shutdown(self, callback: Callable[[], Awaitable[None]]) -> None:
        """Have `callback` run on uvicorn's event loop, after the app's lifespan shutdown."""
        shutdown = self.server.shutdown

        async def shut_down_and_call_back(*args: Any, **kwargs: Any) -> None:
            await shutdown(*args, **kwargs)
            await callback()

        self.server.shutdown = shut_down_and_call_back

    def kill(self) -> None:
        async def record_shutdown_time() -> None:
            self.shut_down_at = time.monotonic()

        if self._startup_threads:  # otherwise `supervise` found this server inside its `main`, and handles the exit
            self.call_after_shutdown(record_shutdown_time)
        super().kill()

    def send_heartbeat(self) -> None:
        """Send SIGTERM to a program that does other things too, as uvicorn's shutdown alone does not end it."""
        has_timed_out = self._has_outlived_shutdown(PROGRAM_EXIT_TIMEOUT)
        if has_timed_out and not self._is_whole_program and not self._has_sent_sigterm:
            self._has_sent_sigterm = True
            os.kill(os.getpid(), signal.SIGTERM)

    def is_stuck(self) -> bool:
        """Return True if only threads keep the process alive, while clients wait for its replacement.

        uvicorn's own stop ends threads with the process, so an app's loops often have no other way to end. Threads
        that requests started are work, and get `drain_timeout`.
        """
        threads = {thread for thread in threading.enumerate() if not thread.daemon} - {threading.main_thread()}
        has_only_startup_threads = threads <= (self._startup_threads or set())
        timeout = PROGRAM_EXIT_TIMEOUT if has_only_startup_threads else self.settings.drain_timeout
        return bool(threads) and self._has_outlived_shutdown(timeout) and not self._is_another_worker_serving()

    def _is_another_worker_serving(self) -> bool:
        with suppress(OSError):
            records = PoolStore(self.master.pid).read_records() if self.master else []
            return any(record.is_serving for record in records)
        return False

    def _has_outlived_shutdown(self, seconds: float) -> bool:
        return self.shut_down_at is not None and time.monotonic() - self.shut_down_at > seconds

    def force_exit(self) -> None:
        if self.shut_down_at is not None:
            run_exit_handlers(self.settings.drain_timeout)
        super().force_exit()
