"""Twenty routes for the leak report to classify. LEAK_SEED selects five; the first leaks according to LEAK_PATTERN.

The second allocates 2 MB temporarily, the third is slow, the fourth initializes on first use, and the fifth fills a
bounded cache.
"""

import asyncio
import os
import random
import threading
import time

import flask
from fastapi import FastAPI
from fastapi.responses import PlainTextResponse

from tests.support.leaks import NAMES
from worker_killer import WorkerKillerMiddleware

PATTERN, LEAK_BYTES = os.environ["LEAK_PATTERN"], 16_000
LEAKING_ROUTE, SPIKING_ROUTE, SLOW_ROUTE, LAZY_ROUTE, CACHED_ROUTE = random.Random(int(os.environ["LEAK_SEED"])).sample(
    NAMES, 5
)
retained, cache, lazy, rng = [], {}, [], random.Random()


def create_cycle():
    node = {"payload": b"x" * (LEAK_BYTES - 200)}
    node["self"] = node
    return node


PATTERNS = {
    "block": lambda: b"x" * LEAK_BYTES,
    "small block": lambda: b"x" * (LEAK_BYTES // 16),
    "small objects": lambda: [f"{rng.random():.20f}" for _ in range(LEAK_BYTES // 88)],  # 80 bytes and a pointer each
    "one in 10": lambda: b"x" * (10 * LEAK_BYTES) if rng.random() < 0.1 else None,
    "one in 100": lambda: b"x" * (100 * LEAK_BYTES) if rng.random() < 0.01 else None,
    "cycles": create_cycle,
    "slow": lambda: b"x" * LEAK_BYTES,
}


def run_route(name, number):
    """Do the work of route `name` for id `number`, yielding the seconds to sleep wherever the request would block."""
    if name == LEAKING_ROUTE and PATTERN in PATTERNS:
        yield from [0.03] * (PATTERN == "slow")
        retained.append(PATTERNS[PATTERN]())
        yield from [0.03] * (PATTERN == "slow")
    elif name == LEAKING_ROUTE and PATTERN == "garbage":
        create_cycle()
    elif name == SPIKING_ROUTE:
        temporary_block = b"x" * 2_000_000
        yield 0.002
        del temporary_block
    elif name == SLOW_ROUTE:
        yield 0.01
    elif name == LAZY_ROUTE and not lazy:
        lazy.append(b"x" * 5_000_000)
    elif name == CACHED_ROUTE:
        cache[number % 100] = b"x" * LEAK_BYTES
    if PATTERN == "every route":
        retained.append(b"x" * (LEAK_BYTES // 8))


def make_views(name):
    def view(id: int):
        for seconds in run_route(name, id):
            time.sleep(seconds)
        return "ok"

    async def async_view(id: int):
        for seconds in run_route(name, id):
            await asyncio.sleep(seconds)
        return "ok"

    return view, async_view


def leak_in_background():
    while True:
        retained.append(b"x" * 20_000)
        time.sleep(0.01)


if PATTERN == "background":
    threading.Thread(target=leak_in_background, daemon=True).start()
exec(os.environ.get("APP_SETUP", ""))

wsgi, asgi, threaded = flask.Flask(__name__), FastAPI(), FastAPI()
for name in NAMES:
    view, async_view = make_views(name)
    wsgi.add_url_rule(f"/{name}/<int:id>", name, view)
    asgi.get(f"/{name}/{{id}}", response_class=PlainTextResponse)(async_view)
    threaded.get(f"/{name}/{{id}}", response_class=PlainTextResponse)(view)
wsgi, asgi, threaded = (WorkerKillerMiddleware(app, max_memory="4GiB") for app in (wsgi, asgi, threaded))
