"""uvicorn: with `--workers`, or as a single process."""

import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from ..._core import log
from ..._core.imports import force_eager_imports
from ..._core.settings import Settings
from ..._pool.master_info import MasterInfo
from ..._system import sources
from .. import advice, stack
from ..base import ServerAdapter
from .adapter import UvicornAdapter, find_server

LAUNCHER_MODULE = "uvicorn.main"
RUNS_WARMUP = True
MASTER_MODULE = "uvicorn.supervisors.multiprocess"


def detect_server(settings: Settings) -> ServerAdapter | None:
    if not (server := find_server()):
        return None
    log.use_server_logger("uvicorn.error")
    app = os.environ.get("WORKER_KILLER_APP") or server.config.app
    if isinstance(app, str):
        sources.register_app_module(app)
    is_worker = _is_worker()
    has_old_master = server.config.workers > 1 and not hasattr(sys.modules.get(MASTER_MODULE), "Process")
    if not is_worker and not server.config.should_reload and not has_old_master:
        with force_eager_imports():
            from .self_supervising import create_standalone_adapter  # which loads the supervisor

        return create_standalone_adapter(server, settings)
    adapter = UvicornAdapter(server.config, server)
    if is_worker:
        is_first_worker = sys.modules["multiprocessing"].current_process().name.endswith("-1")
        adapter.master = MasterInfo(
            os.getppid(), str(app), can_overlap=True, size=server.config.workers, is_first_worker=is_first_worker
        )
    elif has_old_master:
        adapter.disabled_reason = "this release of uvicorn restarts no worker. Upgrade uvicorn to 0.30.2 or newer"
    else:
        adapter.disabled_reason = f"the reloader would not restart this process. {advice.format_reload_advice()}"
    return adapter


def call_on_worker_start(callback: Callable[[], None]) -> None:
    """Have `callback` run as a server starts. With lifespan off, nothing else of ours runs before it binds."""
    server_class = sys.modules["uvicorn.server"].Server
    if not (serve := getattr(server_class, "_serve", None)):
        return

    async def call_back_and_serve(*args: Any, **kwargs: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            callback()
        await serve(*args, **kwargs)

    server_class._serve = call_back_and_serve


def _is_worker() -> bool:
    """Return True in a child of uvicorn's master, but not in a process that such a child forked."""
    if not (frame := stack.find_main_frame(MASTER_MODULE, "target")):
        return False
    import multiprocessing

    parent, process = multiprocessing.parent_process(), multiprocessing.current_process()
    is_own_frame = getattr(frame.f_locals.get("self"), "process", None) is process
    return is_own_frame and parent is not None and parent.pid == os.getppid()
