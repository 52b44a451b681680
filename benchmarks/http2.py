"""Count HTTP/2 requests lost with built-in recycling and with worker_killer: python -m benchmarks.http2"""

import tempfile
from pathlib import Path

from tests.support import server as servers
from tests.support.client import create_certificate
from tests.support.http2 import Http2Load, get_server_options
from tests.support.server import wait_until

LIMIT, RATE, SECONDS = 100, 200, 10


def run_benchmark(server_name, use_middleware):
    with tempfile.TemporaryDirectory() as directory:
        pem, tls = create_certificate(Path(directory))
        built_in_limit = (
            [] if use_middleware else ["--limit-max-requests" if server_name == "uvicorn" else "--max-requests", LIMIT]
        )
        start_options = {
            "entry": "middleware" if use_middleware else "bare",
            "extra": [*get_server_options(server_name, pem), *built_in_limit],
        }
        with servers.start(directory, server_name, f"max_requests={LIMIT}", **start_options) as server:
            wait_until(lambda: len(server.read_events("import")) >= 2, "the workers have started")
            wait_until(lambda: not Http2Load(server.address, 1, 1, tls=tls).run().lost, "the server responds")
            load = Http2Load(server.address, RATE, SECONDS, tls=tls).run()
            return f"{len(load.pids - server.get_worker_pids())} / {load.lost.total()}"


if __name__ == "__main__":
    print(f"recycles / lost of {RATE * SECONDS}\n\n| workers | built-in | middleware |\n|---|---|---|")
    for name in ("gthread", "gevent", "asgi", "uvicorn"):
        print(
            f"| {name} | {run_benchmark(name, use_middleware=False)} | {run_benchmark(name, use_middleware=True)} |",
            flush=True,
        )
