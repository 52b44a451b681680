"""daphne, under a supervisor."""

import sys
from typing import Any

from .._core.settings import Settings
from . import advice, stack
from .base import Capabilities, Drainer, ServerAdapter, StopHandler
from .process import find_external_master
from .shutdown import chain_stop_signals

LAUNCHER_MODULE = "daphne.cli"


def detect_server(settings: Settings) -> ServerAdapter | None:
    if not (frame := stack.find_main_frame("daphne.server", "run")):
        return None
    adapter = DaphneAdapter(sys.modules["twisted.internet.reactor"], frame.f_locals["self"])
    adapter.set_external_master(find_external_master(settings), _format_supervised_command())
    return adapter


def _format_supervised_command() -> str | None:
    if not stack.find_main_frame("daphne.cli", "run"):
        return None
    argv, host = advice.pop_option(sys.orig_argv, "-b", "--bind")
    argv, port = advice.pop_option(argv, "-p", "--port")
    argv, path = advice.pop_option(argv, "-u", "--unix-socket")
    address = f"unix:{path}" if path else f"{host or '127.0.0.1'}:{port or 8000}"
    return advice.format_run_command(address, [*argv, "--fd", "{fd}"])


class DaphneDrainer(Drainer):
    def __init__(self, reactor: Any, server: Any) -> None:
        self._reactor = reactor
        self._server = server
        self._is_paused = False

    def get_ports(self) -> set[int]:
        return {port for _, port in getattr(self._server, "listening_addresses", ())}

    def stop_accepting(self) -> None:
        from twisted.internet.interfaces import IListeningPort

        def pause_ports() -> None:
            for port in filter(IListeningPort.providedBy, self._reactor.getReaders()):
                port.stopReading()
            self._is_paused = True

        self._reactor.callFromThread(pause_ports)

    def has_connections(self) -> bool:
        from twisted.internet.tcp import Connection

        selectables = (*self._reactor.getReaders(), *self._reactor.getWriters())
        return not self._is_paused or any(isinstance(item, Connection) for item in selectables)

    def is_busy(self) -> bool:
        """Return True while a body arrives, which precedes the app's call, or a response is still being written."""
        requests = list(self._server.connections.values())
        is_receiving = any("application_instance" not in item and "disconnected" not in item for item in requests)
        return is_receiving or bool(self._reactor.getWriters())


class DaphneAdapter(ServerAdapter):
    name = "daphne"
    capabilities = Capabilities(
        tracks_requests=False,
        imports_app=True,
        keeps_alive=True,
        restart_code=4012,  # its WebSocket library refuses to send any of the protocol's own codes but 1000
        exit_timeout=30.0,
    )

    def __init__(self, reactor: Any, server: Any) -> None:
        self._reactor = reactor
        self._server = server
        self.drainer = DaphneDrainer(reactor, server)

    def is_accepting(self) -> bool:
        if is_running := bool(self._reactor.running):
            self.require_attributes(self._server, "connections")
        return is_running

    def install_stop_handler(self, handler: StopHandler) -> None:
        self._reactor.callFromThread(chain_stop_signals, handler)

    def kill(self) -> None:
        self._reactor.callFromThread(self._reactor.stop)
