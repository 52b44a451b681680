"""Count the instructions of one call with callgrind, whatever the machine's load: python -m benchmarks.instructions

The counts exclude the kernel and every thread but the one that serves. They also exclude the leak report's
heap readings, which are limited to 0.6% of a core.
"""

import gc
import http.client
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from contextlib import closing
from functools import partial
from pathlib import Path

import flask
import uvicorn

from benchmarks import calls
from tests.support.server import wait_until
from worker_killer._leaks.recorder import Budget

CALL_COUNT = 200
MODES = ("bare", "empty", "watching", "middleware", "measuring")


def count_instructions(label, run, dump):
    """Run `run` once as a warmup, and once between two calls of `dump`."""
    run()
    dump()
    run()
    dump()
    print(label, flush=True)


def count_modes(name, call, app, wrappers, dump=os.getpgrp):
    """`dump` must call `getpgrp` on the measured thread, which makes callgrind write that thread's count."""
    runs = {mode: partial(call, wrappers.get(mode, lambda app: app)(app)) for mode in ("bare", *wrappers)}
    runs["measuring"] = calls.wrap_with_recorder(runs["middleware"])
    for mode in filter(runs.__contains__, MODES):
        count_instructions(f"{name}:{mode}", runs[mode], dump)


def count_uvicorn_requests():
    """Serve on this thread, and send keep-alive requests from another."""

    def send_requests(app):
        server.config.loaded_app = app  # Each new connection reads it.
        with closing(http.client.HTTPConnection(*listener.getsockname())) as connection:
            for _ in range(CALL_COUNT):
                connection.request("GET", "/", headers={"User-Agent": "curl", "Accept": "*/*"})
                connection.getresponse().read()

    def dump_on_server_thread():
        is_done = threading.Event()
        server.servers[0].get_loop().call_soon_threadsafe(lambda: (os.getpgrp(), is_done.set()))
        is_done.wait()

    def run_client():
        try:
            wait_until(lambda: server.started, "uvicorn has started", 600)
            count_modes("ASGI on uvicorn", send_requests, calls.asgi, calls.ASGI_WRAPPERS, dump_on_server_thread)
        finally:
            server.should_exit = True

    server = uvicorn.Server(uvicorn.Config(calls.asgi, lifespan="off", log_level="error", timeout_keep_alive=600))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=run_client).start()
        server.run([listener])


def call_flask(app):
    environ = {"REQUEST_METHOD": "GET", "PATH_INFO": "/", "SERVER_NAME": "shop", "SERVER_PORT": "80"}
    for _ in range(CALL_COUNT):
        list(app({**environ, "wsgi.url_scheme": "http"}, lambda status, headers: None))


def count_all():
    calls.CALLS, Budget.has_remaining = CALL_COUNT, False
    gc.disable()  # One collection would add more than the differences between the modes.
    count_modes("WSGI", calls.call_wsgi, calls.wsgi, calls.WSGI_WRAPPERS)
    (flask_app := flask.Flask(__name__)).get("/")(lambda: "ok")
    count_modes("Flask", call_flask, flask_app, calls.WSGI_WRAPPERS)
    count_modes("ASGI", calls.create_asgi_caller("http"), calls.asgi, calls.ASGI_WRAPPERS)
    count_modes("WebSocket, 10 messages", calls.create_asgi_caller("websocket"), calls.asgi, calls.ASGI_WRAPPERS)
    count_uvicorn_requests()


def main():
    rows = defaultdict(dict)
    with tempfile.TemporaryDirectory() as directory:
        options = ["--dump-before=getpgrp", "--separate-threads=yes", f"--callgrind-out-file={directory}/out"]
        command = ["valgrind", "-q", "--tool=callgrind", *options, sys.executable, "-m", __spec__.name, "--child"]
        labels = subprocess.check_output(command, text=True, env={**os.environ, "PYTHONHASHSEED": "0"}).splitlines()
        for index, label in enumerate(labels):
            name, mode = label.split(":")
            dump = Path(directory, f"out.{2 * index + 2}-01").read_text()
            rows[name][mode] = f"{int(re.search(r'^totals: (\d+)', dump, re.MULTILINE)[1]) // CALL_COUNT:,}"
    print("| instructions per call | bare app | empty middleware | one that sees the response |", end="")
    print(" worker_killer | measuring a leak |\n|---|---|---|---|---|---|")
    for name, cells in rows.items():
        print(f"| {name} |", " | ".join(cells.get(mode, "") for mode in MODES), "|")


if __name__ == "__main__":
    count_all() if "--child" in sys.argv else main()
