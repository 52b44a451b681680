"""The adapter and the drainer for a uvicorn Server, wherever it runs."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

from ..._system.sockets import get_ports
from .. import stack
from ..base import ONE_REQUEST_PER_PROCESS, TEN_MINUTES, Capabilities, Drainer, ServerAdapter, StopHandler
from ..http2 import GoAway
from ..listeners import AsyncioListeners
from ..shutdown import chain_stop_signals, interrupt_sleep


def find_server() -> Any:
    """Return the uvicorn Server that is running on this thread or the main one, or None."""
    frame = stack.find_main_frame("uvicorn.server", "run", "serve") or next(
        stack.find_in_tasks("uvicorn", "serve"), None
    )
    return frame.f_locals.get("self") if frame else None


def _send_go_away(connection: Any, go_away: GoAway) -> None:
    """Send GOAWAY once `connection` is idle. uvicorn's own closes it at once, and so loses a request in transit."""
    transport = connection.transport
    if not transport.is_closing() and not go_away.send(connection, transport.write, idle=not connection.cycles):
        connection.loop.call_later(0.02, _send_go_away, connection, go_away)


class UvicornDrainer(Drainer):
    def __init__(self, adapter: UvicornAdapter) -> None:
        self._adapter = adapter
        self._listeners: AsyncioListeners | None = None

    def get_ports(self) -> set[int]:
        servers = getattr(self._adapter.server, "servers", ())
        return get_ports(listener for server in servers for listener in server.sockets or ())

    def stop_accepting(self) -> None:
        if self._adapter.has_stop_signal and getattr(self._adapter.config, "timeout_lame_duck", None):
            return  # the user wants a stopping server to accept until its load balancer has noticed
        self._listeners = AsyncioListeners(self._adapter.server.servers, self._retire_connections)

    def _retire_connections(self) -> None:
        """On newer releases, also close after the responses that have begun or that bypass the middleware."""
        go_away = GoAway()
        for connection in list(self._adapter.server.server_state.connections):
            if hasattr(connection, "go_away"):
                _send_go_away(connection, go_away)
            elif hasattr(connection, "retire"):
                connection.retire(within=1.0)

    def has_connections(self) -> bool:
        return not self._listeners or self._listeners.has_connections()

    def is_busy(self) -> bool:
        return bool(self._adapter.server.server_state.tasks)

    def count_requests(self) -> int:
        return len(self._adapter.server.server_state.tasks)

    def abort_requests(self) -> None:
        server = self._adapter.server

        def abort_connections() -> None:
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            for task in server.server_state.tasks:
                task.cancel()

        server.servers[0].get_loop().call_soon_threadsafe(abort_connections)

    def close_idle_connections(self) -> None:
        """Disable `--timeout-lame-duck`, which would delay the shutdown that closes them."""
        self._adapter.config.timeout_lame_duck = 0


class UvicornAdapter(ServerAdapter):
    name = "uvicorn"
    supports_import_first = True

    def __init__(self, config: Any, server: Any) -> None:
        self.config = config
        # uvicorn has no timeout for lifespan shutdown, or for the app's threads.
        self.capabilities = Capabilities(config.lifespan, imports_app=True, keeps_alive=True, exit_timeout=TEN_MINUTES)
        if timeout := getattr(config, "timeout_graceful_shutdown", None):
            self.capabilities = dataclasses.replace(
                self.capabilities,
                stop_timeout=timeout,
                builtin_recycle_timeout=timeout,
                custom_graceful_timeout=timeout,
                request_timeout=max(TEN_MINUTES, timeout),
                exit_timeout=max(TEN_MINUTES, timeout),
            )
        self.drainer = UvicornDrainer(self)
        self.has_stop_signal = False
        if config.limit_max_requests == 1:
            self.disabled_reason = ONE_REQUEST_PER_PROCESS
        self.set_server(server)

    def set_server(self, server: Any) -> None:
        self.server = server
        if server:
            self.require_attributes(server, "started", "should_exit", "startup", "server_state")

    def call_before_serving(self, callback: Callable[[], None]) -> None:
        if self.disabled_reason or hasattr(self.server, "lifespan"):  # start-up has already begun
            return callback()
        startup = self.server.startup

        async def call_back_and_start(*args: Any, **kwargs: Any) -> None:
            import asyncio

            await asyncio.to_thread(callback)
            await startup(*args, **kwargs)

        self.server.startup = call_back_and_start

    def is_accepting(self) -> bool:
        has_started = bool(self.server) and getattr(self.server, "started", True)
        if has_started and not self.disabled_reason and self.require_attributes(self.server, "servers"):
            self.require_attributes(self.server.server_state, "connections", "tasks")
        return has_started

    def take_request_limit(self) -> int | None:
        limit: int | None = self.config.limit_max_requests
        self.config.limit_max_requests = None
        if self.server:
            vars(self.server).pop("limit_max_requests", None)  # a cached copy, with uvicorn's jitter
        return limit if limit != sys.maxsize else None

    def propagate_lifespan_error(self) -> None:
        self.config.lifespan = "on"

    def install_stop_handler(self, handler: StopHandler) -> None:
        def handle_stop_signal(*, is_urgent: bool = False) -> bool:
            self.has_stop_signal = True
            return handler(is_urgent=is_urgent)

        for server in getattr(self.server, "servers", [])[:1]:
            server.get_loop().call_soon_threadsafe(chain_stop_signals, handle_stop_signal)

    def is_stopping(self) -> bool:
        return bool(getattr(self.server, "should_exit", False))

    def kill(self) -> None:
        self.server.should_exit = True
        for server in self.server.servers[:1]:
            interrupt_sleep(server.get_loop(), "uvicorn.server", "main_loop")
