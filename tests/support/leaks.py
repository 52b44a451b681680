"""Send seeded traffic to tests/apps/leaky.py, and read the leak report."""

import asyncio
import json
import random
import re

from ..apps.leak_patterns import PATTERNS, further, known, more, regressions, traced, unseen  # noqa: F401
from .client import read_response
from .server import start, wait_until

NAMES = [
    f"{noun}-{verb}" for noun in ("user", "order", "cart", "item", "file") for verb in ("show", "edit", "list", "find")
]


def get_leaking_route(seed):
    """Return the route that leaky.py selects to leak for `seed`."""
    return f"/{random.Random(seed).sample(NAMES, 5)[0]}/{{id}}"


def send_requests(address, paths, concurrency=16):
    """GET `paths` in a closed loop: each of `concurrency` connections waits for a response before its next request."""
    paths = iter(paths)

    async def run_client():
        writer = None
        for path in paths:
            if not writer:
                reader, writer = await asyncio.open_connection(*address)
            writer.write(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
            status, _, is_reusable = await read_response(reader)
            assert status in (200, 500), (path, status)
            if not is_reusable or status == 500:
                writer.transport.abort()
                writer = None
        if writer:
            writer.transport.abort()

    async def run_clients():
        await asyncio.gather(*(run_client() for _ in range(concurrency)))

    asyncio.run(run_clients())


def generate_paths(seed, requests):
    rng = random.Random(seed)
    return (f"/{rng.choice(NAMES)}/{rng.randrange(10**6)}?token=secret" for _ in range(requests))


def serve_leaky(directory, server_name, seed, pattern, app=None, env=None):
    app = app or ("asgi" if server_name == "uvicorn" else "wsgi")
    env = {"LEAK_SEED": seed, "LEAK_PATTERN": pattern, **(env or {})}
    extra = ["--threads", "16"] if server_name == "gthread" else []
    return start(directory, server_name, entry="bare", app=f"leaky:{app}", env=env, extra=extra)


def read_suspects(server):
    """Return the leak report, after every worker has stored its current statistics."""
    for _ in range(2):
        previous = {record["pid"]: record["updated_at"] for record in server.read_records()}
        wait_until(
            lambda previous=previous: all(r["updated_at"] > previous.get(r["pid"], 0) for r in server.read_records()),
            "each worker has taken a new sample",
        )
    return json.loads(server.run_cli("leaks", "--json").stdout)


def serve_leak_pattern(directory, name, server_name=None, workers=1, options="", **start_options):
    """Serve pattern `name` from tests/apps/leak_patterns. A worker is recycled after 40 MiB of growth."""
    server_name = (
        server_name or {"flask": "gthread", "django": "sync", "fastapi": "UvicornWorker"}[PATTERNS[name].framework]
    )
    env = {"PATTERN": name, "APP_OPTIONS": options, **start_options.pop("env", {})}
    return start(
        directory, server_name, entry="bare", app="leak_patterns.served:app", workers=workers, env=env, **start_options
    )


def send_until_limit(server, timeout=120):
    """Send requests until a worker has reached its limit."""

    def send_batch():
        send_requests(server.address, ["/work", "/other"] * 10, 1)
        return server.read_events("limit")

    return wait_until(send_batch, "a worker reaches its limit", timeout)[0]


def read_diagnoses(server):
    return json.loads(server.run_cli("leaks", "--json", "--diagnoses").stdout)


def classify_diagnosis(name, diagnosis):
    """Compare `diagnosis` with that expected for pattern `name`. Return "right", "wrong holder" or "missed"."""
    expected, retainers = PATTERNS[name].expected, diagnosis["holders"]
    if expected.startswith("cause:"):
        is_match = re.match(expected[6:], f"{diagnosis['cause']} {diagnosis['note']}")
        return "right" if is_match else "wrong holder" if diagnosis["cause"] == "held" else "missed"
    if not retainers:
        return "missed"
    names = (retainers[0]["name"], f"waiting in {retainers[0]['waiting_in']}")
    return "right" if any(re.search(expected, candidate) for candidate in names) else "wrong holder"
