"""One adapter for each server. Only a server's own adapter touches that server's private names."""

import importlib
import sys
from collections.abc import Callable, Iterator
from types import ModuleType

from .._core.imports import force_eager_imports
from .._core.settings import Settings
from .base import ServerAdapter

# For each module that shows that a server may be running, the adapter module whose `detect_server` decides.
# gunicorn comes before uvicorn, which it may be running.
SERVERS = {
    "gunicorn.arbiter": "gunicorn",
    "uvicorn.server": "uvicorn",
    "hypercorn.config": "hypercorn",
    "daphne.server": "daphne",
    "waitress.server": "waitress",
    "granian.server": "granian",
    "uwsgi": "uwsgi",
    "mod_wsgi": "mod_wsgi",
    "__main__": "passenger",
}


def _import_adapter_modules() -> Iterator[ModuleType]:
    for server_module, name in SERVERS.items():
        if server_module in sys.modules or server_module in sys.builtin_module_names:
            with force_eager_imports():
                module = importlib.import_module(f"{__name__}.{name}")
            yield module


def detect_server(settings: Settings) -> ServerAdapter | None:
    """Return the adapter for the server of which this process is certainly a worker."""
    return next(filter(None, (module.detect_server(settings) for module in _import_adapter_modules())), None)


def will_serve() -> bool:
    """Return True if a server is about to serve from this process, as its launcher module has been imported."""
    return any(getattr(module, "LAUNCHER_MODULE", None) in sys.modules for module in _import_adapter_modules())


def will_warm_up() -> bool:
    """Return True if a loaded server's adapter can run `warmup` between loading the app and accepting."""
    return any(getattr(module, "RUNS_WARMUP", False) for module in _import_adapter_modules())


def call_on_worker_start(callback: Callable[[], None]) -> None:
    """Have `callback` run in each process that begins to serve an app that is already loaded, where a server allows."""
    for module in _import_adapter_modules():
        if hasattr(module, "call_on_worker_start"):
            module.call_on_worker_start(callback)
