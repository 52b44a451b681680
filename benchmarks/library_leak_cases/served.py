"""Serve the case that CASE names: /work/{number} runs it, and /other does nothing. An async case runs in FastAPI."""

import inspect
import itertools
import os

from event_log import on_event

from worker_killer import WorkerKillerMiddleware

from . import CASES, development_former_held_out, development_original, held_out  # noqa: F401

CASE, numbers = CASES[os.environ["CASE"]], itertools.count()
handle = CASE.create()

if inspect.iscoroutinefunction(handle):
    import fastapi

    app = fastapi.FastAPI()
    app.get("/other")(lambda: "ok")

    @app.get("/work/{number}")
    async def work_async():
        for _ in range(CASE.repeat_count):
            await handle(next(numbers))
else:
    import flask

    app = flask.Flask(__name__)
    app.add_url_rule("/other", "other", lambda: "ok")

    @app.get("/work/<number>")
    def work(number):
        for _ in range(CASE.repeat_count):
            handle(next(numbers))
        return "ok"


app = WorkerKillerMiddleware(app, max_growth=CASE.max_growth, check_interval=0.2, on_event=on_event)
