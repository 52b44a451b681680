"""Closing listening sockets without dropping a connection."""

import select
import socket
import struct
import time
from collections.abc import Callable, Sequence
from typing import Any

from .._core.log import log_exceptions


class AsyncioListeners:
    """Closes an event loop's servers, and reports when their last connection or TLS handshake has ended."""

    def __init__(self, servers: Sequence[Any], on_closed: Callable[[], None] = lambda: None) -> None:
        import asyncio

        self.closed = asyncio.run_coroutine_threadsafe(self._close(list(servers), on_closed), servers[0].get_loop())

    def has_connections(self) -> bool:
        return not self.closed.done()

    @staticmethod
    async def _close(servers: list[Any], on_closed: Callable[[], None]) -> None:
        import asyncio

        async def wait_closed(server: Any) -> None:
            """Wrap uvloop's coroutine, which has no frame and would be classified as one of the app's tasks."""
            await server.wait_closed()

        # uvloop's wait_closed() waits for connections only if it was called before close().
        close_tasks = [asyncio.ensure_future(wait_closed(server)) for server in servers]
        for server in servers:
            for listener in server.sockets:
                server.get_loop().remove_reader(listener.fileno())
        # asyncio drops a connection whose server closes between accepting it and building its transport.
        for _ in range(3):
            await asyncio.sleep(0)
        for server in servers:
            server.close()
        with log_exceptions("notifying open connections of the drain"):
            on_closed()
        await asyncio.wait(close_tasks)


def drain_accept_queue(listeners: Sequence[Any], is_stopped: Callable[[], bool]) -> None:
    """Wait until the server has accepted all connections queued on `listeners`, since closing them would reset those.

    For SO_REUSEPORT on Linux. A socket filter drops new SYN packets; clients retransmit them a second later, and
    reach another worker.
    """
    import ctypes

    load_byte, jump_if_set, return_value, tcp_flags, syn, so_attach_filter = 0x30, 0x45, 0x06, 13, 0x02, 26
    drop, accept = (return_value, 0, 0, 0), (return_value, 0, 0, 0xFFFFFFFF)
    program = [(load_byte, 0, 0, tcp_flags), (jump_if_set, 0, 1, syn), drop, accept]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    for listener in listeners:
        listener.setsockopt(socket.SOL_SOCKET, so_attach_filter, struct.pack("HP", 4, ctypes.addressof(code)))
    time.sleep(0.1)  # for handshakes already under way
    while not is_stopped() and select.select([listener.fileno() for listener in listeners], [], [], 0)[0]:
        time.sleep(0.01)
