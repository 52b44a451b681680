"""A Unix socket's file, which clients need for as long as the supervisor holds the socket."""

import asyncio
import socket

import pytest

from worker_killer._killers.uvicorn.sockets import keep_file_on_close


def by_path(path):
    return {"path": path}


def already_bound(path):
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    return {"sock": listener}


@pytest.mark.parametrize("address", [by_path, already_bound])
def test_only_uvicorns_socket_file_remains_after_its_server_closes(directory, address):
    async def open_and_close():
        keep_file_on_close(str(directory / "uvicorn"))
        for name in ("earlier", "uvicorn", "later"):
            server = await asyncio.get_running_loop().create_unix_server(
                asyncio.Protocol, **address(str(directory / name))
            )
            server.close()

    asyncio.run(open_and_close())
    assert [path.name for path in directory.iterdir()] == ["uvicorn"]
