"""Measure the cost of one call through each interface, with no server: python -m benchmarks.calls"""

import asyncio
import os
import time
from functools import partial

import psutil

from worker_killer import WorkerKillerMiddleware
from worker_killer._core.counter import counter
from worker_killer._leaks.recorder import Recorder
from worker_killer.jobs import Jobs

CALLS, ROUNDS = 20_000, 25
LIMITS = {"max_requests": 10**12, "max_memory": "100GiB"}
HEADERS = [(b"content-length", b"2"), (b"content-type", b"text/plain; charset=utf-8")]
REQUEST_HEADERS = [(b"host", b"shop"), (b"user-agent", b"curl"), (b"accept", b"*/*"), (b"accept-encoding", b"gzip")]
PROCESS = psutil.Process(os.getpid())


def wsgi(environ, start_response):
    start_response("200 OK", [("Content-Type", "text/plain")])
    return [b"ok"]


async def asgi(scope, receive, send):
    if scope["type"] == "websocket":
        await send({"type": "websocket.accept"})
        for _ in range(10):
            await send({"type": "websocket.send", "text": "ok"})
    else:
        await send({"type": "http.response.start", "status": 200, "headers": HEADERS})
        await send({"type": "http.response.body", "body": b"ok"})


class PassThrough:
    def __init__(self, app):
        self.app = app

    def __call__(self, environ, start_response):
        return self.app(environ, start_response)


class PsutilRecipe(PassThrough):
    def __call__(self, environ, start_response):
        body = self.app(environ, start_response)
        assert PROCESS.memory_info().rss < 2**40
        return body


class AsyncPassThrough(PassThrough):
    async def __call__(self, scope, receive, send):
        await self.app(scope, receive, send)


class AsyncSendWrapper(PassThrough):
    """The minimal middleware that intercepts the response."""

    async def __call__(self, scope, receive, send):
        async def forward_message(message):
            await send(message)

        await self.app(scope, receive, forward_message)


class AsyncPsutilRecipe(PassThrough):
    async def __call__(self, scope, receive, send):
        await self.app(scope, receive, send)
        assert PROCESS.memory_info().rss < 2**40


WORKER_KILLER = partial(WorkerKillerMiddleware, **LIMITS)
WSGI_WRAPPERS = {"empty": PassThrough, "middleware": WORKER_KILLER, "recipe": PsutilRecipe}
ASGI_WRAPPERS = {
    "empty": AsyncPassThrough,
    "watching": AsyncSendWrapper,
    "middleware": WORKER_KILLER,
    "recipe": AsyncPsutilRecipe,
}


def call_wsgi(app):
    def start_response(status, headers): ...

    for _ in range(CALLS):
        app({"PATH_INFO": "/"}, start_response)


def create_asgi_caller(scope_type):
    async def send(message): ...

    async def run_calls(app):
        for _ in range(CALLS):
            await app({"type": scope_type, "method": "GET", "path": "/", "headers": REQUEST_HEADERS}, None, send)

    return lambda app: asyncio.run(run_calls(app))


def measure_call_times(variants):
    """Return microseconds per call for each of `variants`: the minimum of interleaved rounds (mean for "measuring")."""
    times = {name: [] for name in variants}
    for round_index in range(ROUNDS):
        for name, run in variants.items():
            if name != "recipe" or round_index < 3:
                started_at = time.thread_time()
                run()
                times[name].append((time.thread_time() - started_at) / CALLS * 1e6)
    return {
        name: sum(durations) / len(durations) if name == "measuring" else min(durations)
        for name, durations in times.items()
    }


def wrap_with_recorder(run):
    recorder = Recorder(0, lambda evidence: None)

    def run_recorded():
        counter.set_tracking(tracks_calls=False, recorder=recorder)
        run()
        counter.set_tracking(tracks_calls=False, recorder=None)

    return run_recorded


def measure_job_cost():
    jobs = Jobs(**LIMITS)

    def run():
        for _ in range(CALLS):
            with jobs.running("job"):
                pass

    return measure_call_times({"job": run})["job"]


def main():
    job_cost = measure_job_cost()  # first, or this process would count as a web worker
    print("| µs per call | bare app | empty middleware | one that sees the response | worker_killer |", end="")
    print(" measuring a leak | psutil recipe |\n|---|---|---|---|---|---|---|")
    for name, app, call, wrappers in (
        ("WSGI", wsgi, call_wsgi, WSGI_WRAPPERS),
        ("ASGI", asgi, create_asgi_caller("http"), ASGI_WRAPPERS),
        ("WebSocket, 10 messages", asgi, create_asgi_caller("websocket"), ASGI_WRAPPERS),
    ):
        runs = {mode: partial(call, wrap(app)) for mode, wrap in {"bare": lambda app: app, **wrappers}.items()}
        durations = measure_call_times({**runs, "measuring": wrap_with_recorder(runs["middleware"])})
        modes = ("bare", "empty", "watching", "middleware", "measuring", "recipe")
        print(
            f"| {name} |",
            " | ".join(f"{durations[mode]:.2f}" if mode in durations else "" for mode in modes),
            "|",
            flush=True,
        )
    print(f"| `Jobs.running` | | | | {job_cost:.2f} | | |")


if __name__ == "__main__":
    main()
