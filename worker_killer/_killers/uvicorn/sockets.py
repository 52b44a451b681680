"""Passing listening sockets between uvicorn and our supervisor, with no change to uvicorn's command."""

import asyncio
import os
import socket
from typing import Any


class LifespanStub:
    """For a second call of `Server.startup`, which must only add listeners."""

    should_exit = False

    def __init__(self, state: object) -> None:
        self.state = state

    async def startup(self) -> None:
        pass


def use_listeners(server: Any, descriptors: list[int]) -> None:
    """Make `server` listen on `descriptors` instead of binding. uvicorn reads `config.fd` after lifespan start-up."""
    config = server.config
    first, *others = descriptors
    config.fd = first
    config.uds = None  # or it would delete the file as it exits
    main_loop = server.main_loop

    async def add_listeners_and_run() -> None:
        """Also listen on the remaining descriptors, as a hostname can resolve to several addresses."""
        servers, lifespan = server.servers, server.lifespan
        server.lifespan = LifespanStub(lifespan.state)
        try:
            await type(server).startup(server, sockets=[socket.socket(fileno=os.dup(other)) for other in others])
        finally:
            server.lifespan = lifespan
        server.servers = servers + server.servers
        await main_loop()

    if others:
        server.main_loop = add_listeners_and_run


def is_own_address(config: Any, descriptor: int) -> bool:
    """Return True if `descriptor` is bound to the address in `config`."""
    with socket.socket(fileno=os.dup(descriptor)) as listener:
        address = listener.getsockname()
    return bool(address == config.uds if config.uds else isinstance(address, tuple) and address[1] == config.port)


def keep_file_on_close(path: str) -> None:
    """Prevent uvloop and asyncio from deleting the Unix socket at `path` when they stop accepting on it."""
    loop: Any = asyncio.get_running_loop()
    create = loop.create_unix_server

    async def create_unix_server(*args: Any, **options: Any) -> Any:
        bound = options.get("sock")  # from 0.59, uvicorn binds the socket itself
        if path == (bound.getsockname() if bound else options.get("path")):
            del loop.create_unix_server
            options["cleanup_socket"] = False
        return await create(*args, **options)

    loop.create_unix_server = create_unix_server


def get_listener_descriptors(server: Any) -> list[int]:
    return [listener.fileno() for asyncio_server in server.servers for listener in asyncio_server.sockets]


def release_socket_path(config: Any) -> str:
    """Return the path of uvicorn's Unix socket, and clear it in `config` so that only the supervisor deletes it."""
    path, config.uds = config.uds, None
    return os.path.abspath(path) if path else ""
