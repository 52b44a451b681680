"""A Starlette app that gets the middleware through add_middleware, and so constructs it during lifespan."""

import asyncio
import os

from event_log import on_event, record_event
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from worker_killer import WorkerKillerMiddleware


async def run_background_work(seconds):
    await asyncio.sleep(seconds)
    record_event("background work done")


async def get_pid(request):
    await request.body()
    seconds = request.path_params.get("seconds")
    return PlainTextResponse(str(os.getpid()), background=seconds and BackgroundTask(run_background_work, seconds))


app = Starlette(routes=[Route("/", get_pid, methods=["GET", "POST"]), Route("/background/{seconds:int}", get_pid)])
app.add_middleware(WorkerKillerMiddleware, on_event=on_event, **eval(f"dict({os.environ['APP_OPTIONS']})"))
