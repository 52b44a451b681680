"""hypercorn's asyncio and uvloop workers. Its master refills a slot only after an exit with status 0."""

import asyncio
import os
import sys
from typing import Any

from .._core.settings import Settings
from .._pool.master_info import MasterInfo
from .._system.sockets import get_ports
from . import advice, stack
from .base import ONE_REQUEST_PER_PROCESS, Capabilities, Drainer, ServerAdapter
from .listeners import AsyncioListeners
from .process import SupervisorInfo, find_external_master


def detect_server(settings: Settings) -> ServerAdapter | None:
    frame = stack.find_main_frame("hypercorn", "asyncio_worker", "uvloop_worker", "trio_worker")
    if not frame and not any(stack.find_in_tasks("hypercorn.asyncio.run", "worker_serve")):
        return None
    adapter = HypercornAdapter(None if frame else asyncio.get_running_loop())
    if not frame or frame.f_locals.get("shutdown_event") is None:
        adapter.set_external_master(find_external_master(settings), _format_supervised_command())
    else:
        import multiprocessing

        if getattr(multiprocessing.parent_process(), "pid", None) != os.getppid():  # forked by the app
            return None
        adapter.master = MasterInfo(os.getppid(), str(frame.f_locals["config"].application_path))
    if frame and frame.f_code.co_name == "trio_worker":
        adapter.disabled_reason = "hypercorn's trio worker cannot be drained safely. Use asyncio or uvloop"
    return adapter


def _format_supervised_command() -> str | None:
    if not stack.find_main_frame("hypercorn.__main__", "main"):
        return None
    argv, address = advice.pop_option(sys.orig_argv, "-b", "--bind")
    return advice.format_run_command(address or "127.0.0.1:8000", [*argv, "-b", "fd://{fd}"])


class HypercornDrainer(Drainer):
    def __init__(self, loop: Any, servers: list[Any]) -> None:
        self._loop = loop
        self._servers = servers
        self._listeners: AsyncioListeners | None = None

    def get_ports(self) -> set[int]:
        return get_ports(listener for server in self._servers for listener in server.sockets or ())

    def stop_accepting(self) -> None:
        self._listeners = AsyncioListeners(self._servers)

    def has_connections(self) -> bool:
        self._loop.call_soon_threadsafe(self._expire_idle_connections)
        return not self._listeners or self._listeners.has_connections()

    @staticmethod
    def _expire_idle_connections() -> None:
        for frame in stack.find_in_tasks("hypercorn.asyncio.tcp_server", "_idle_timeout"):
            if (connection := frame.f_locals["self"]).reader.at_eof():
                connection.writer.close()  # its client has gone, and hypercorn would wait out the keep-alive timeout
            protocol = connection.protocol.protocol
            if (type(connection.app).__name__, type(protocol).__name__) == ("WSGIWrapper", "H11Protocol"):
                # hypercorn then sends `Connection: close`, which a WSGI app cannot. On HTTP/2 it would lose a request.
                protocol.keep_alive_requests = connection.config.keep_alive_max_requests

    def is_busy(self) -> bool:
        """Return True while a WSGI response is being written, which can outlast the middleware's call."""
        return any(stack.find_in_tasks("hypercorn.app_wrappers", "handle_http", loop=self._loop))


class HypercornAdapter(ServerAdapter):
    name = "hypercorn"
    # hypercorn's own timeout for lifespan shutdown is 60 s.
    capabilities = Capabilities("auto", tracks_requests=False, imports_app=True, keeps_alive=True, exit_timeout=70.0)

    def __init__(self, loop: Any) -> None:
        """`loop` is None until hypercorn's own worker has created one."""
        self._loop = loop
        self._context: Any = None

    def is_accepting(self) -> bool:
        if self.disabled_reason:
            return True
        if (runner := stack.find_main_frame("asyncio.runners", "run")) and "self" in runner.f_locals:
            self._loop = runner.f_locals["self"].get_loop()
        if not self._loop:
            return False
        for frame in stack.find_in_tasks("hypercorn.asyncio.run", "worker_serve", loop=self._loop):
            if not {"context", "servers", "task_group"} <= {*frame.f_code.co_varnames, *frame.f_code.co_cellvars}:
                return not self.require_attributes(frame, "worker_serve's context and servers")
            if "task_group" in (variables := frame.f_locals):
                self._context = variables["context"]
                self.drainer = HypercornDrainer(self._loop, variables["servers"])
                has_names = self.require_attributes(self._context, "terminate", "terminated", "max_requests")
                if has_names and self._context.max_requests == 1:
                    self.disabled_reason = ONE_REQUEST_PER_PROCESS
                return True
        return False

    def take_request_limit(self) -> int | None:
        if self.disabled_reason:  # the user's own killer applies
            return None
        limit: int | None = self._context.max_requests
        self._context.max_requests = None
        return limit

    def is_stopping(self) -> bool:
        return bool(self._context and not self.disabled_reason and self._context.terminated.is_set())

    def kill(self) -> None:
        asyncio.run_coroutine_threadsafe(self._context.terminate.set(), self._loop)

    def force_exit(self) -> None:
        os._exit(1 if isinstance(self.master, SupervisorInfo) else 0)  # any other status stops hypercorn's master
