"""Datagrams that wake a worker or a coordinator, so that neither polls. They carry no state, and may be lost."""

import os
import select
from _socket import AF_UNIX, SOCK_DGRAM, socket
from contextlib import suppress

from _worker_killer_startup import bind_socket, resolve_address

from .._core.threads import idle

MAX_MESSAGES = 1000  # read at once, so that a flood cannot stall a master


class WakeupSocket:
    """Opened once, so that it still works in a process that has run out of file descriptors."""

    def __init__(self, address: str = "", bound_socket: socket | None = None) -> None:
        """Use `bound_socket`, or else bind `address`, which by default is a unique name."""
        self.address = address or f"worker-killer-{os.getpid()}-{os.urandom(6).hex()}"
        self.socket = bound_socket or bind_socket(self.address)

    def wake(self, address: str, message: str = "") -> bool:
        """Send `message` to the socket named `address`. Return False if no process has that socket open."""
        try:
            self.socket.sendto(os.fsencode(message), resolve_address(address))
        except BlockingIOError:  # its queue is full, so it will wake anyway
            pass
        except OSError, ValueError:
            return False
        return True

    def receive(self) -> set[str]:
        """Return the messages that have arrived, without waiting."""
        messages = set()
        with suppress(OSError):
            for _ in range(MAX_MESSAGES):
                messages.add(os.fsdecode(self.socket.recv(4096)))
        return messages

    def wait(self, timeout: float) -> bool:
        """Wait for up to `timeout` seconds, and return True if any message has arrived."""
        poller = select.poll()  # looked up now, as gevent may have patched it
        poller.register(self.socket.fileno(), select.POLLIN)
        with idle():
            poller.poll(1000 * max(timeout, 0.001))
        return bool(self.receive())

    def close(self) -> None:
        self.socket.close()


def is_bound(address: str) -> bool:
    """Return True if a process has the socket named `address` open, without waking that process."""
    probe = socket(AF_UNIX, SOCK_DGRAM)
    try:
        return probe.connect_ex(resolve_address(address)) == 0
    finally:
        probe.close()
