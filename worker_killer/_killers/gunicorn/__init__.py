"""gunicorn: an adapter and a drainer for each worker class, and the config hook."""

import os

from ..._core import log
from ..._core.settings import Settings
from .. import stack
from ..base import ServerAdapter
from .asgi import AsgiAdapter, UvicornWorkerAdapter
from .worker import GunicornAdapter
from .wsgi import GeventAdapter, SyncAdapter, ThreadAdapter

RUNS_WARMUP = True
_ADAPTERS_BY_CLASS: dict[str, type[GunicornAdapter]] = {
    "SyncWorker": SyncAdapter,
    "ThreadWorker": ThreadAdapter,
    "GeventPyWSGIWorker": GunicornAdapter,
    "GeventWorker": GeventAdapter,
    "ASGIWorker": AsgiAdapter,
    "UvicornWorker": UvicornWorkerAdapter,
}


def detect_server(settings: Settings) -> ServerAdapter | None:
    frame = stack.find_main_frame("gunicorn.arbiter", "spawn_worker")
    arbiter, worker = (frame.f_locals.get(name) for name in ("self", "worker")) if frame else (None, None)
    # Straight after the fork the worker has no pid yet. A process that the app forks has another parent.
    if worker is None or worker.ppid != os.getppid():
        return None
    log.use_server_logger("gunicorn.error")
    adapter_classes = (_ADAPTERS_BY_CLASS.get(base.__name__) for base in type(worker).__mro__)
    return next(filter(None, adapter_classes), GunicornAdapter)(arbiter, worker)
