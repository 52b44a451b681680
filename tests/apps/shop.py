"""A small app for the standalone uvicorn tests. SHOP names the framework and how the middleware is applied.

It imports app.py, which records the import, and fails or blocks if the corresponding flag file exists.
"""

import os
from contextlib import asynccontextmanager

import app as base_app  # noqa: F401
from event_log import fail_if, on_event, record_event, wait_while

from worker_killer import WorkerKillerMiddleware

framework, wrap_mode = os.environ["SHOP"].split()
options = {"on_event": on_event, **eval(f"dict({os.environ.get('SHOP_OPTIONS', '')})")}


@asynccontextmanager
async def lifespan(_):
    import asyncio

    record_event("starting up")
    fail_if("fail-lifespan")
    await asyncio.to_thread(wait_while, "slow-lifespan")
    record_event("lifespan startup")
    yield
    record_event("shutting down")
    await asyncio.to_thread(wait_while, "slow-shutdown")
    record_event("lifespan shutdown")


def get_addresses(scope):
    return {"client": scope["client"], "server": scope["server"]}


if framework == "litestar":
    import litestar

    @litestar.route("/", http_method=["GET", "POST"], status_code=200)
    async def get_pid() -> int:
        return os.getpid()

    app = litestar.Litestar([get_pid], lifespan=[lifespan])
else:
    from starlette.applications import Starlette
    from starlette.responses import JSONResponse
    from starlette.routing import Route

    async def get_pid(_):
        return JSONResponse(os.getpid())

    routes = [
        Route("/", get_pid, methods=["GET", "POST"]),
        Route("/facts", lambda request: JSONResponse(get_addresses(request.scope))),
    ]
    if framework == "fastapi":
        from fastapi import FastAPI as Starlette
    app = Starlette(routes=routes, lifespan=lifespan)

if wrap_mode == "added":
    app.add_middleware(WorkerKillerMiddleware, **options)
elif wrap_mode == "wrapped":
    app = WorkerKillerMiddleware(app, **options)

if __name__ == "__main__":
    import uvicorn

    uvicorn.run(app, port=int(os.environ["PORT"]), access_log=False)
