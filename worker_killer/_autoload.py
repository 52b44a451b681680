"""Enabling the library from the environment alone. The start-up file calls these when one of its variables is set.

They pass no options, so an argument in the app's own code still wins over a variable.
"""

import importlib
import os
import threading
from collections.abc import Callable
from typing import Any

from ._core import settings, units
from ._core.imports import force_eager_imports
from ._middleware import WorkerKillerMiddleware
from ._worker.startup import process

AUTOLOAD = settings.PREFIX + "AUTOLOAD"


def _is_enabled(*, for_jobs: bool = False) -> bool:
    """Return True if WORKER_KILLER_AUTOLOAD is on, or is unset while a limit or a dry run is set."""
    if units.strip_quotes(value := os.environ.get(AUTOLOAD, "")):
        return settings.parse_with_label(AUTOLOAD, value, units.parse_boolean)
    has_job_limit = for_jobs and not units.is_off(os.environ.get(settings.PREFIX + "MAX_JOBS"))
    return has_job_limit or any(settings.limits_in_environment().values()) or settings.resolve({}).dry_run


def preload_gunicorn_modules() -> None:
    """Import the modules that gunicorn's master and workers load on demand. None imports asyncio, for gevent's sake."""
    with force_eager_imports():
        for name in ("_coordinator.masters.gunicorn", "_killers.gunicorn.hook", "_leaks.diagnosis.baseline"):
            importlib.import_module(f"{__package__}.{name}")


def wrap_gunicorn_app(worker: Any) -> None:
    """Have the gunicorn `worker` add the middleware to the app that it is about to load, unless the app has it."""

    def load_app(import_app: Callable[[], Any], interface: str | None) -> Any:
        app = import_app()
        return WorkerKillerMiddleware(app, interface=interface) if interface and not process.is_configured else app

    if _is_enabled():
        with force_eager_imports():
            from ._killers.gunicorn.hook import wrap_app_loading

        wrap_app_loading(worker, load_app)


def wrap_uvicorn_app(config: Any) -> None:
    """Add the middleware to the app that `config` has loaded, unless it has it or runs on a side thread."""
    if not process.is_configured and threading.current_thread() is threading.main_thread() and _is_enabled():
        config.loaded_app = WorkerKillerMiddleware(config.loaded_app, interface="asgi")


def install_celery(worker: Any) -> None:
    """Install the Celery plugin. Celery ignores the receivers if the app has already connected them."""
    if _is_enabled(for_jobs=True):
        with force_eager_imports():
            from .jobs.celery import install

        install(worker.app)
