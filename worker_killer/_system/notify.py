"""systemd's notification protocol, used from a child to the supervisor and from the supervisor to systemd."""

import array
import os
import socket
from collections.abc import Sequence


def resolve_socket_address(name: str) -> str:
    """Return the socket address for `name`, a value of NOTIFY_SOCKET."""
    return "\0" + name[1:] if name.startswith("@") else name


def notify(message: str, descriptors: Sequence[int] = ()) -> bool:
    """Send `message` and `descriptors` to NOTIFY_SOCKET. Return False if nothing listens there."""
    return send(os.environ.get("NOTIFY_SOCKET"), message, descriptors)


def send(name: str | None, message: str, descriptors: Sequence[int] = ()) -> bool:
    if not name:
        return False
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))] if descriptors else []
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.settimeout(1)
            sender.sendmsg([os.fsencode(message)], rights, 0, resolve_socket_address(name))
    except OSError:
        return False
    return True
