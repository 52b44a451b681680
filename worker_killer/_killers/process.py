"""A process that is no known server's worker. It may exit only if something else restarts it."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from .._core.settings import Settings
from .._pool.master_info import MasterInfo
from .._system.notify import notify, resolve_socket_address
from .._system.sockets import get_inherited_listeners
from .base import Capabilities, ServerAdapter

HEARTBEAT_INTERVAL = 2.0


def is_supervised() -> bool:
    """Return True if this process is a direct child of the library's supervisor."""
    return os.environ.get("WORKER_KILLER_SUPERVISOR") == str(os.getppid())


def notify_supervisor(message: str, descriptors: Sequence[int] = ()) -> bool:
    """Send `message` to the library's supervisor from any of its descendants. Return False if there is none."""
    return "WORKER_KILLER_SUPERVISOR" in os.environ and notify(f"WORKER_KILLER={message}", descriptors)


def get_program_name() -> str:
    return os.path.basename(sys.argv[0])


def _send_heartbeats(address: str) -> None:
    """Send heartbeats to `address` on a dedicated socket, so a slow callback or EMFILE does not look like a hang."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as control_socket:
        while True:
            with suppress(OSError):
                control_socket.sendto(b"WORKER_KILLER=alive", resolve_socket_address(address))
            time.sleep(HEARTBEAT_INTERVAL)


@dataclass
class SupervisorInfo(MasterInfo):
    """The library's supervisor, as its child sees it. Two children can overlap only if it owns their socket."""

    kills_at_drain_timeout: bool = True

    @classmethod
    def from_environment(cls) -> SupervisorInfo:
        return cls(os.getppid(), os.environ.get("WORKER_KILLER_NAME", ""), can_overlap=bool(get_inherited_listeners()))

    def notify(self, message: str) -> None:
        notify_supervisor(message)
        # Clients wait on the supervisor's socket if this child freezes.
        if message == "running" and self.can_overlap and (address := os.environ.get("NOTIFY_SOCKET")):
            threading.Thread(target=_send_heartbeats, args=(address,), name="worker_killer", daemon=True).start()


def find_external_master(settings: Settings) -> MasterInfo | None:
    """Return whatever restarts a process that has no master of its own."""
    if is_supervised():
        return SupervisorInfo.from_environment()
    return MasterInfo(os.getpid(), get_program_name()) if settings.supervised else None


class ProcessAdapter(ServerAdapter):
    """Sends this process SIGTERM. An unknown server cannot be made to stop accepting, so it may lose requests."""

    capabilities = Capabilities(tracks_requests=False)

    def __init__(self, settings: Settings) -> None:
        self.set_external_master(find_external_master(settings))

    def kill(self) -> None:
        os.kill(os.getpid(), signal.SIGTERM)
