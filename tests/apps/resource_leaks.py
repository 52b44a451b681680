"""app.py, plus actions that retain memory, connections and descriptors. Streaming responses start with the pid."""

import mmap
import os
import resource
import subprocess
import sys
import time
from contextlib import suppress

from event_log import APP_DIRECTORY, on_event, record_event

OPTIONS = os.environ.pop("APP_OPTIONS", None)
MIB = 1024**2
MAP_LOCKED = 0x2000
HELPER_CODE = (
    "import sys, time; retained = [b'x' * 2**20 for line in sys.stdin for _ in range(int(line))]; time.sleep(600)"
)


def consume_flag(flag):
    """Delete the file named `flag`. Return True only in the process that deleted it."""
    with suppress(FileNotFoundError):
        (APP_DIRECTORY / flag).unlink()
        record_event(flag)
        return True


def hang_if(flag):
    if consume_flag(flag):
        time.sleep(3600)


hang_if("hang-import")
import app  # noqa: E402

helper = (
    subprocess.Popen([sys.executable, "-c", HELPER_CODE], stdin=subprocess.PIPE) if "APP_HELPER" in os.environ else None
)


def child_leak(mebibytes):
    helper.stdin.write(b"%d\n" % mebibytes)
    helper.stdin.flush()


def map_file(mebibytes):
    with open(APP_DIRECTORY / "mapped", "w+b") as file:
        file.truncate(int(mebibytes * MIB))
        # Some machines reclaim clean pages even without memory pressure. Only root may lock this many.
        flags = mmap.MAP_SHARED | (0 if os.geteuid() else MAP_LOCKED)
        app.retained.append(mapped := mmap.mmap(file.fileno(), 0, flags, mmap.PROT_READ))
    mapped[::4096]


def leak_descriptors(_):
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    for _ in range(20):  # retry, to take descriptors that another thread had open temporarily
        with suppress(OSError):
            while True:
                os.open(os.devnull, os.O_RDONLY)
        time.sleep(0.01)


last_leaked_at = []


def busy_leak(mebibytes_per_second):
    """Run Python code for 0.5 s, and leak for the time since any request last did."""
    now = time.monotonic()
    previous, last_leaked_at[:] = max(last_leaked_at, default=now), [now]
    app.retained.append(b"x" * int((now - previous) * mebibytes_per_second * MIB))
    while time.monotonic() < now + 0.5:
        pass


ACTIONS = {action.__name__: action for action in (child_leak, map_file, leak_descriptors, busy_leak)}
CONTENT_TYPES = {"sse": "text/event-stream", "ndjson": "application/x-ndjson", "runaway": "text/plain"}


def run_action(path):
    name, _, argument = path.strip("/").partition("/")
    if name in ACTIONS:
        ACTIONS[name](float(argument or 0))
    return name, float(argument or 0)


def generate_lines(name, argument):
    """Yield the pid for each 0.1 s tick. `argument` is MiB/s for /runaway, else the duration in seconds (0: no end)."""
    retained = []
    deadline = time.monotonic() + argument if argument and name != "runaway" else float("inf")
    while time.monotonic() < deadline:
        if name == "runaway":
            retained.append(b"x" * int(argument * MIB / 10))
        yield b"%d\n" % os.getpid()


def wsgi(environ, start_response):
    name, argument = run_action(environ["PATH_INFO"])
    if name not in CONTENT_TYPES:
        return app.wsgi(environ, start_response)
    start_response("200 OK", [("Content-Type", CONTENT_TYPES[name])])
    return (time.sleep(0.1) or line for line in generate_lines(name, argument))


async def asgi(scope, receive, send):
    import asyncio

    name, argument = run_action(scope.get("path", ""))
    if name not in CONTENT_TYPES:
        return await app.asgi(scope, receive, send)
    await receive()
    is_disconnected = asyncio.ensure_future(receive())
    await send(
        {"type": "http.response.start", "status": 200, "headers": [(b"content-type", CONTENT_TYPES[name].encode())]}
    )
    try:
        for line in generate_lines(name, argument):
            await send({"type": "http.response.body", "body": line, "more_body": True})
            await asyncio.sleep(0.1)
            if is_disconnected.done():
                return
        await send({"type": "http.response.body", "body": b""})
    finally:
        is_disconnected.cancel()


if OPTIONS is not None:
    from worker_killer import WorkerKillerMiddleware

    options = {"on_event": on_event, **eval(f"dict({OPTIONS})")}
    wsgi = WorkerKillerMiddleware(wsgi, **options)
    asgi = WorkerKillerMiddleware(asgi, **options)
