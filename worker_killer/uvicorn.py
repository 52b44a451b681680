"""The uvicorn factory: `WORKER_KILLER_APP=main:app uvicorn --factory worker_killer.uvicorn:create_app`."""

import os
from typing import Any

from ._core import settings
from ._middleware import WorkerKillerMiddleware
from ._worker.startup import process

__all__ = ["create_app"]


def create_app() -> WorkerKillerMiddleware:
    """Load the app that WORKER_KILLER_APP names, as "main:app" or "main:create_app()", with limits from variables."""
    from uvicorn.importer import ImportFromStringError, import_from_string

    name = os.environ.get("WORKER_KILLER_APP", "").strip()
    if ":" not in name:
        raise TypeError(f"WORKER_KILLER_APP={name!r} is not valid: name the app to serve, such as main:app")

    def load() -> Any:
        target = import_from_string(name.removesuffix("()"))
        return target() if name.endswith("()") else target

    try:
        process.configure(settings.limits_in_environment())
    except ValueError as error:  # uvicorn reports a factory's TypeError and stops, but restarts after any other
        raise TypeError(error) from None
    try:
        return WorkerKillerMiddleware(process.load(load), interface="asgi")
    except ImportFromStringError as error:
        raise TypeError(f"WORKER_KILLER_APP={name!r} is not valid: {error}") from None
