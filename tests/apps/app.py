"""The app that the tests serve, as WSGI and as ASGI. A path names an action and its argument: /leak/256.

APP_SETUP is code to run on import. If APP_OPTIONS is set, the app is wrapped, with those keyword arguments.
"""

import mmap
import os
import sys
import threading
import time
from pathlib import Path  # noqa: F401 (for APP_SETUP and APP_OPTIONS)

from event_log import fail_if, on_event, record_event, wait_while

MIB = 1024**2
retained = []

record_event("import")
fail_if("fail-import")
wait_while("slow-import")
exec(os.environ.get("APP_SETUP", ""))


def leak(kilobytes):
    retained.append(b"x" * int(kilobytes * 1000))


def leak_slowly(mebibytes):
    def run():
        for _ in range(int(mebibytes)):
            retained.append(b"x" * MIB)
            time.sleep(0.02)

    threading.Thread(target=run, daemon=True).start()


def spike(mebibytes):
    """Allocate `mebibytes` until the "spike" flag file is removed, so that the test's limiter can sample it."""
    block = b"x" * int(mebibytes * MIB)
    wait_while("spike")
    return len(block)


def reserve(mebibytes):
    retained.append(mmap.mmap(-1, int(mebibytes * MIB), flags=mmap.MAP_PRIVATE))


def fragment(count):
    blocks = [b"x" * (8000 + number % 2) for number in range(int(count))]
    retained.append(blocks[::50])


def dirty(_):
    for block in retained:
        block[::4096] = b"y" * len(block[::4096])


def retire(_):
    sys.modules["worker_killer"].retire("the test asked")


def start_hold(seconds):
    def run():
        with sys.modules["worker_killer"].hold():
            time.sleep(seconds)
            record_event("hold finished")

    threading.Thread(target=run, daemon=True).start()


def fork(seconds):
    if os.fork() == 0:
        wsgi({"PATH_INFO": "/retire"}, lambda *response: None)
        time.sleep(seconds)
        record_event("fork done")
        os._exit(0)


def run_action(path):
    """Run the action that `path` names, if any. Return the name and argument parsed from `path`."""
    name, _, argument = path.strip("/").partition("/")
    argument = float(argument or 0)
    if name in ("leak", "leak_slowly", "spike", "reserve", "fragment", "dirty", "retire", "start_hold", "fork"):
        globals()[name](argument)
    return name, argument


def wsgi(environ, start_response):
    if length := int(environ.get("CONTENT_LENGTH") or 0):
        environ["wsgi.input"].read(length)
    name, argument = run_action(environ["PATH_INFO"])
    pid = str(os.getpid()).encode()
    if name in ("events", "polite"):
        start_response("200 OK", [("Content-Type", "text/event-stream")])
        return generate_events(pid, argument, name == "polite")
    if name == "metrics":  # for a test whose APP_SETUP creates the registry
        return sys.modules["prometheus_client"].make_wsgi_app(globals()["registry"])(environ, start_response)
    if name == "sleep":
        record_event("sleeping")
        time.sleep(argument)
    start_response("200 OK", [("Content-Type", "text/plain"), ("Content-Length", str(len(pid)))])
    return [pid]


def generate_events(pid, interval, should_stop_on_drain):
    while True:
        yield pid + b"\n"
        if not should_stop_on_drain:
            time.sleep(interval)
        elif sys.modules["worker_killer"].stopping.wait():
            yield b"goodbye\n"
            return


async def asgi(scope, receive, send):
    import asyncio

    pid = str(os.getpid()).encode()
    if scope["type"] == "lifespan":
        return await lifespan(receive, send)
    if scope["type"] == "websocket":
        await receive()
        await send({"type": "websocket.accept"})
        while (await receive())["type"] != "websocket.disconnect":
            await send({"type": "websocket.send", "text": pid.decode()})
        return None
    while (await receive()).get("more_body"):
        pass
    name, argument = run_action(scope["path"])
    if name in ("events", "polite"):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        while True:
            await send({"type": "http.response.body", "body": pid + b"\n", "more_body": True})
            if name == "events":
                await asyncio.sleep(argument)
            elif await sys.modules["worker_killer"].stopping.wait_async():
                return await send({"type": "http.response.body", "body": b"goodbye\n"})
    if name == "sleep":
        record_event("sleeping")
        await asyncio.sleep(argument)
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % len(pid))]})
    await send({"type": "http.response.body", "body": pid})


async def lifespan(receive, send):
    await receive()
    try:
        fail_if("fail-lifespan")
    except RuntimeError as error:
        return await send({"type": "lifespan.startup.failed", "message": str(error)})
    record_event("lifespan startup")
    await send({"type": "lifespan.startup.complete"})
    await receive()
    record_event("lifespan shutdown")
    await send({"type": "lifespan.shutdown.complete"})


if "APP_OPTIONS" in os.environ:
    from worker_killer import WorkerKillerMiddleware

    options = {"on_event": on_event, **eval(f"dict({os.environ['APP_OPTIONS']})")}
    wsgi = WorkerKillerMiddleware(wsgi, **options)
    asgi = WorkerKillerMiddleware(asgi, **options)
