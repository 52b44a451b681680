"""uvicorn fastapi_app:app --workers 2

The same add_middleware call works in Starlette.
"""

import os

from fastapi import FastAPI
from fastapi.responses import StreamingResponse

from worker_killer import WorkerKillerMiddleware, stopping

app = FastAPI()
app.add_middleware(WorkerKillerMiddleware, max_requests=100, max_memory="512MiB")


@app.api_route("/", methods=["GET", "POST"])
async def get_pid() -> int:
    return os.getpid()


@app.get("/events")
async def stream_events() -> StreamingResponse:
    async def generate_events():
        while not await stopping.wait_async(timeout=1):  # the browser reconnects, to another worker
            yield f"data: {os.getpid()}\n\n"

    return StreamingResponse(generate_events(), media_type="text/event-stream")
