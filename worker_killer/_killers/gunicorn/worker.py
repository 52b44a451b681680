"""What the adapters and drainers of all of gunicorn's worker classes share."""

import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..._core.log import log_exceptions
from ..._core.threads import start_thread
from ..._pool.master_info import MasterInfo
from ..._system import processes, sources
from ..._system.sockets import get_ports
from ..base import ONE_REQUEST_PER_PROCESS, TEN_MINUTES, Capabilities, Drainer, ServerAdapter, StopHandler
from ..listeners import drain_accept_queue
from ..shutdown import chain_signal


class GunicornDrainer(Drainer):
    def __init__(self, adapter: GunicornAdapter) -> None:
        self.worker = adapter.worker
        self.is_paused = False
        self._has_own_listeners = not adapter.capabilities.keeps_backlog
        self._is_stopping = adapter.is_stopping

    def get_ports(self) -> set[int]:
        return get_ports(self.worker.sockets)

    def stop_accepting(self) -> None:
        if not self._has_own_listeners or not processes.LINUX:
            return self.pause_accepting()
        # A worker that is full may not reach its backlog until the drain's timeout has closed its streams.
        start_thread(self._pause_when_backlog_is_empty)

    def _pause_when_backlog_is_empty(self) -> None:
        with log_exceptions("emptying this worker's backlog"):
            drain_accept_queue(self.worker.sockets, self._is_stopping)
        if not self._is_stopping():
            self.pause_accepting()

    def pause_accepting(self) -> None:
        """Make the worker's loop stop accepting, and call `mark_paused` once it has."""

    def mark_paused(self) -> None:
        """Take a listener of this worker's own out of its SO_REUSEPORT group, or the kernel would keep choosing it."""
        for listener in self.worker.sockets if self._has_own_listeners else ():
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RD)
        self.is_paused = True


class GunicornAdapter(ServerAdapter):
    """Used directly for a worker class that has no known drain, which is then never recycled."""

    worker_class = ""
    private_names: tuple[str, ...] = ()
    tracks_requests = True
    drainer_class: Callable[[Any], Drainer] = GunicornDrainer

    def __init__(self, arbiter: Any, worker: Any) -> None:
        cfg = worker.cfg
        self.worker = worker
        self.name = f"gunicorn {self.worker_class or type(worker).__name__}"
        self.master = MasterInfo(
            worker.ppid, cfg.proc_name, can_overlap=True, size=cfg.workers, is_first_worker=worker.age == 1
        )
        graceful_timeout, timeout = cfg.graceful_timeout, cfg.timeout or TEN_MINUTES
        # Under --reuse-port each worker binds a listener of its own, unless it inherits one through fd://.
        inherits_listener = any(isinstance(address, int) for address in cfg.address)
        self.capabilities = Capabilities(
            lifespan=self.get_lifespan_mode(),
            tracks_requests=self.tracks_requests,
            imports_app=not cfg.preload_app,
            keeps_alive=self.worker_class != "sync",
            keeps_backlog=inherits_listener or bool(getattr(arbiter, "LISTENERS", True)),
            stop_timeout=graceful_timeout,
            builtin_recycle_timeout=self.get_builtin_recycle_timeout(graceful_timeout, timeout),
            request_timeout=max(TEN_MINUTES, graceful_timeout, timeout),
            custom_graceful_timeout=graceful_timeout * (graceful_timeout > cfg.settings["graceful_timeout"].default),
            exit_timeout=max(graceful_timeout, timeout, 5.0),  # the master lets a worker wait `timeout` for its threads
        )
        self.drainer = self.drainer_class(self)
        self._stop_handler: Callable[[], bool] = lambda: False
        sources.register_app_module(getattr(worker.app, "app_uri", None) or "")  # a custom application has none
        if cfg.max_requests == 1:
            self.disabled_reason = ONE_REQUEST_PER_PROCESS
        if not self.worker_class:
            self.disabled_reason = "this worker class cannot be drained safely. Use another, or pass your own killer"

    def get_lifespan_mode(self) -> str:
        return "off"

    def get_builtin_recycle_timeout(self, graceful_timeout: float, timeout: float) -> float:
        """Return how long a request may run on after `--max-requests` is reached."""
        return graceful_timeout

    def call_before_serving(self, callback: Callable[[], None]) -> None:
        worker, run = self.worker, self.worker.run

        def start() -> None:
            self.require_attributes(worker, "alive", "tmp", "sockets", "max_requests", *self.private_names)
            self.patch_worker()
            callback()

        def start_and_run() -> None:
            worker.booted = False  # so that gunicorn treats a failure here like a failed import
            start()
            worker.booted = True
            run()

        if worker.booted:
            start()
        else:
            worker.run = start_and_run

    def patch_worker(self) -> None:
        """Chain SIGTERM, after the app has set its own handlers. This needs the middleware to be built in time."""
        chain_signal(signal.SIGTERM, lambda: self._stop_handler())
        signal.siginterrupt(signal.SIGTERM, False)  # as gunicorn had it

    def take_request_limit(self) -> int | None:
        limit: int = self.worker.max_requests
        self.worker.max_requests = sys.maxsize
        return limit if limit != sys.maxsize else None

    def install_stop_handler(self, handler: StopHandler) -> None:
        self._stop_handler = handler

    def is_stopping(self) -> bool:
        return not getattr(self.worker, "alive", True)

    def kill(self) -> None:
        self.worker.alive = False

    def send_heartbeat(self) -> None:
        with suppress(ValueError, OSError):  # the file is closed during the exit
            self.worker.tmp.notify()
