"""ASGI lifespan, which is where a worker starts."""

from .._worker.startup import process
from .asgi import App, Message, Receive, Scope, Send


async def run_lifespan(app: App, scope: Scope, receive: Receive, send: Send) -> None:
    """Run `warmup` after the app's own start-up, and report a failed start to the coordinator."""
    process.attach(is_serving=True)
    if process.worker:
        process.worker.drain.background.record_event_loop()
    has_responded = False

    async def intercept_send(message: Message) -> None:
        nonlocal has_responded
        has_responded = True
        if message["type"] == "lifespan.startup.complete":
            message = await _warm_up() or message
        if message["type"] == "lifespan.startup.failed":
            process.report_start_error(message.get("message", "").strip() or "lifespan start-up failed")
        await send(message)

    try:
        await app(scope, receive, intercept_send)
    finally:
        if not has_responded and (failure := await _warm_up()):  # the app has no lifespan, as with Django
            await intercept_send(failure)


async def _warm_up() -> Message | None:
    """Run `warmup` on a thread, where blocking calls are allowed. Return a failure message, or None on success."""
    if not process.warmup.get_pending(process.settings):
        return None
    import asyncio
    import traceback

    loop = asyncio.get_running_loop()
    try:
        await asyncio.to_thread(
            process.warmup.run,
            process.settings,
            lambda result: asyncio.run_coroutine_threadsafe(asyncio.wait_for(result, None), loop).result(),
        )
    except Exception:
        return {"type": "lifespan.startup.failed", "message": traceback.format_exc()}
    return None
