"""The guest's app, for WSGI and ASGI. The path `/ACTION/NUMBER` calls one of ACTIONS, and the response is the pid."""

import asyncio
import mmap
import os
import socket
import tempfile
import time

KIB, MIB = 1024, 1024**2
retained = []
unlinked_file = tempfile.TemporaryFile(dir="/dev/shm", buffering=0)  # noqa: SIM115


def leak_heap(kibibytes):
    retained.append(b"x" * (kibibytes * KIB))


def leak_tmpfs(kibibytes):
    unlinked_file.write(b"x" * (kibibytes * KIB))


def leak_sockets(kibibytes):
    for _ in range(kibibytes // 100):
        retained.append(pair := socket.socketpair())
        pair[0].sendall(b"x" * (100 * KIB))


def leak_pipes(kibibytes):
    for _ in range(kibibytes // 64):
        os.write(os.pipe()[1], b"x" * (64 * KIB))


def allocate_burst(mebibytes):
    chunks = [b"x" * MIB for _ in range(mebibytes)]
    time.sleep(8)
    chunks.clear()


def allocate_forever(chunk_mebibytes):
    while True:
        leak_heap(chunk_mebibytes * KIB)


def populate_forever(chunk_mebibytes):
    """Allocate as fast as the kernel can, as no page is written and no page fault is taken."""
    while True:
        retained.append(mmap.mmap(-1, chunk_mebibytes * MIB, mmap.MAP_PRIVATE | mmap.MAP_POPULATE))


def write_forever(chunk_mebibytes):
    while True:
        leak_tmpfs(chunk_mebibytes * KIB)


ACTIONS = {
    "heap": leak_heap,
    "tmpfs": leak_tmpfs,
    "sockets": leak_sockets,
    "pipes": leak_pipes,
    "burst": allocate_burst,
    "runaway": allocate_forever,
    "populate": populate_forever,
    "spool": write_forever,
}


def handle_request(path):
    _, action, *arguments = path.split("/")
    if action:
        ACTIONS[action](*map(int, arguments))
    return str(os.getpid()).encode()


def wsgi(environ, start_response):
    environ["wsgi.input"].read()
    body = handle_request(environ["PATH_INFO"])
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]


def create_wrapped_wsgi():
    from worker_killer import WorkerKillerMiddleware

    return WorkerKillerMiddleware(wsgi)


async def asgi(scope, receive, send):
    if scope["type"] == "http":
        await receive()
        path = scope["path"]
        body = await asyncio.to_thread(handle_request, path) if "burst" in path else handle_request(path)
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % len(body))]})
        await send({"type": "http.response.body", "body": body})
