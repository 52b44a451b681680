"""waitress, under a supervisor."""

import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from .._core.counter import Stream
from .._core.settings import Settings
from .._system.sockets import get_ports
from . import advice, stack
from .base import EVENT_STREAM, Capabilities, Drainer, ServerAdapter, StopHandler, is_event_stream
from .process import find_external_master
from .shutdown import chain_stop_signals

LAUNCHER_MODULE = "waitress.server"


def detect_server(settings: Settings) -> ServerAdapter | None:
    if not (frame := stack.find_main_frame("waitress.wasyncore", "loop")):
        return None
    adapter = WaitressAdapter(frame.f_locals.get("map") or {})
    command = advice.format_run_command(f"HOST:{min(adapter.drainer.get_ports(), default=8080)}")
    command += ", once that calls waitress.serve(app, sockets=[worker_killer.supervisor.listener()])"
    adapter.set_external_master(find_external_master(settings), command)
    return adapter


class WaitressDrainer(Drainer):
    def __init__(self, servers: list[Any]) -> None:
        self._servers = servers
        self._is_paused = False
        self._closed_channels: set[Any] = set()

    def get_ports(self) -> set[int]:
        return get_ports(server.socket for server in self._servers)

    def close_after_responses(self) -> None:
        for server in self._servers:

            def add_task(channel: Any, original_add_task: Any = server.add_task) -> None:
                channel.requests[0].headers["CONNECTION"] = "close"  # from the app, this header would be an error
                original_add_task(channel)

            server.add_task = add_task

    def stop_accepting(self) -> None:
        self._servers[0].trigger.pull_trigger(self._pause_servers)

    def _pause_servers(self) -> None:
        for server in self._servers:
            server.accepting = False
            server.handle_connect_event = lambda: None  # the loop may already have seen the listener ready
        self._is_paused = True

    def _get_channels(self) -> list[Any]:
        return [channel for server in self._servers for channel in list(server.active_channels.values())]

    def has_connections(self) -> bool:
        return not self._is_paused or bool(self._get_channels())

    def is_busy(self) -> bool:
        """Return True also while a request arrives, as waitress reads a whole body before it calls the app."""
        return any(
            channel.requests or channel.total_outbufs_len or getattr(channel.request, "headers_finished", False)
            for channel in self._get_channels()
            if channel not in self._closed_channels
        )

    def get_streams(self) -> Iterator[Stream]:
        for top_frame in sys._current_frames().values():
            frame = stack.find_frame(top_frame, "waitress.task", "execute")
            task = frame.f_locals["self"] if frame else None
            if task and task.channel not in self._closed_channels and _serves_event_source(task):
                opened_at = time.monotonic() - (time.time() - task.start_time)
                yield Stream(opened_at, False, partial(self._close_stream, task, task.channel))

    def _close_stream(self, task: Any, channel: Any) -> None:
        disconnect_error = sys.modules["waitress.channel"].ClientDisconnected

        def raise_disconnect(data: bytes) -> None:
            raise disconnect_error

        if channel not in self._closed_channels:
            self._closed_channels.add(channel)
            with channel.outbuf_lock, suppress(disconnect_error):
                if channel.total_outbufs_len < channel.adj.outbuf_high_watermark:  # or the last chunk would block
                    task.finish()
                channel.write_soon, channel.close_when_flushed = raise_disconnect, True
            channel.server.pull_trigger()


class WaitressAdapter(ServerAdapter):
    name = "waitress"
    capabilities = Capabilities(imports_app=True, keeps_alive=True, exit_timeout=30.0)
    drainer: WaitressDrainer

    def __init__(self, socket_map: dict[int, Any]) -> None:
        self._socket_map = socket_map
        self._servers = [item for item in list(socket_map.values()) if hasattr(item, "application")]
        self.drainer = WaitressDrainer(self._servers)
        for server in self._servers or [None]:
            self.require_attributes(server, "active_channels", "add_task", "accepting", "trigger")

    def install_stop_handler(self, handler: StopHandler) -> None:
        if not self.disabled_reason:
            self._servers[0].trigger.pull_trigger(lambda: chain_stop_signals(handler))

    def kill(self) -> None:
        self._servers[0].trigger.pull_trigger(self._socket_map.clear)  # the loop ends when it has no sockets


def _serves_event_source(task: Any) -> bool:
    is_event_source = task.request.command == "GET" and task.request.headers.get("ACCEPT") == EVENT_STREAM
    return is_event_source and is_event_stream(task.response_headers)
