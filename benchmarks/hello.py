"""The apps that benchmarks.throughput serves. The WRAP environment variable selects the middleware."""

import math
import os
import tempfile
import time
from types import SimpleNamespace

from fastapi import FastAPI
from flask import Flask

from benchmarks import calls
from worker_killer._leaks import recorder

download = tempfile.NamedTemporaryFile()  # noqa: SIM115
download.truncate(2**20)


def wsgi(environ, start_response):
    if environ["PATH_INFO"] == "/file":
        start_response("200 OK", [("Content-Length", str(2**20))])
        return environ["wsgi.file_wrapper"](open(download.name, "rb"))
    if environ["PATH_INFO"] == "/stream":
        start_response("200 OK", [])
        return (b"chunk" for _ in range(100))
    start_response("200 OK", [("Content-Type", "text/plain"), ("Content-Length", "2")])
    return [b"ok"]


async def asgi(scope, receive, send):
    if scope["type"] == "http" and scope["path"] == "/stream":
        await send({"type": "http.response.start", "status": 200})
        for remaining in reversed(range(100)):
            await send({"type": "http.response.body", "body": b"chunk", "more_body": remaining > 0})
    elif scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200, "headers": calls.HEADERS})
        await send({"type": "http.response.body", "body": b"ok"})


flask, fastapi = Flask(__name__), FastAPI()
flask.get("/")(lambda: "ok")


@fastapi.get("/")
async def get_index():
    return "ok"


if (mode := os.environ["WRAP"]) in ("measuring", "sustained"):  # as in a worker whose RSS never stops growing
    mode, recorder.MIN_RSS_RISE = "middleware", -math.inf
    # The recorder's budget is a fraction of elapsed time. For a saturated worker with its own core that is CPU time.
    recorder.time = SimpleNamespace(monotonic=time.process_time, thread_time=time.thread_time)
if wrap := calls.WSGI_WRAPPERS.get(mode):
    wsgi, flask = wrap(wsgi), wrap(flask)
if wrap := calls.ASGI_WRAPPERS.get(mode):
    asgi, fastapi = wrap(asgi), wrap(fastapi)
