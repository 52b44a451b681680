"""This process's own sockets."""

import _socket
import os
import socket
import stat
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from .descriptors import iter_descriptors


def get_inherited_listeners() -> list[int]:
    """Return the descriptors of the listening sockets that the supervisor keeps open."""
    return [int(number) for number in os.environ.get("WORKER_KILLER_FD", "").split(",") if number]


def get_ports(listeners: Iterable[Any]) -> set[int]:
    """Return the TCP ports of `listeners`, skipping closed sockets."""
    ports = set()
    for listener in listeners:
        with suppress(OSError):
            if isinstance(address := listener.getsockname(), tuple):
                ports.add(address[1])
    return ports


def get_own_listening_ports(master: int) -> set[int]:
    """Return the ports that this process listens on, except for sockets inherited from the pid `master`."""
    ports = set()
    for wrapper, status in _iter_sockets():
        with suppress(OSError):
            if wrapper.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN) and not _is_inherited(status, master):
                ports |= get_ports([wrapper])
    return ports


def reset_on_close(ports: set[int]) -> None:
    """Set SO_LINGER so that each connection accepted on `ports` is reset when it closes."""
    for wrapper, _ in _iter_sockets():
        with suppress(OSError):
            if get_ports([wrapper]) & ports and wrapper.getpeername():
                wrapper.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def reconnect_datagram_sockets(old_address: str, new_address: str) -> None:
    """Connect each Unix datagram socket that is connected to `old_address` to `new_address` instead."""
    for wrapper, _ in _iter_sockets():
        with suppress(OSError):
            if wrapper.family == socket.AF_UNIX and os.fsdecode(wrapper.getpeername()) == old_address:
                wrapper.connect(new_address)


def _is_inherited(status: os.stat_result, master: int) -> bool:
    if status.st_uid != os.geteuid():  # made before this process changed user
        return True
    return master != os.getpid() and any(os.path.samestat(status, other) for _, other in iter_descriptors(master))


def _iter_sockets() -> Iterator[tuple[Any, os.stat_result]]:
    """Yield a temporary wrapper of each open socket. SOCK_NONBLOCK stops Python from applying a default timeout."""
    kind = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)
    for number, status in iter_descriptors(os.getpid()):
        if stat.S_ISSOCK(status.st_mode):
            try:
                wrapper = _socket.socket(-1, kind, 0, number)
            except OSError:  # closed since
                continue
            try:
                yield wrapper, status
            finally:
                wrapper.detach()
