"""gunicorn config hooks. The master imports this module, so it must not import asyncio."""

import sys
from collections.abc import Callable
from typing import Any

from ..._coordinator.masters import gunicorn as master
from ..._core.log import log_warning, use_server_logger
from .. import stack

LoadApp = Callable[[Callable[[], Any], str | None], Any]
"""Takes a function that loads the app, and the app's interface if known. Returns the app to serve."""


def install(namespace: dict[str, Any], load_app: LoadApp) -> None:
    """Add a `pre_fork` hook to the config `namespace`, and a `nworkers_changed` hook that restores it if replaced."""

    def wrap_pre_fork(user_hook: Callable[[Any, Any], None] | None) -> Callable[[Any, Any], None]:
        def pre_fork(arbiter: Any, worker: Any) -> None:
            master.attach(arbiter)
            wrap_app_loading(worker, load_app)
            if user_hook:
                user_hook(arbiter, worker)

        installed_hooks.append(pre_fork)
        return pre_fork

    def nworkers_changed(arbiter: Any, new: int, old: int | None) -> None:
        sys.modules.pop("worker_killer.gunicorn", None)  # or, as `-c python:`, HUP would not read it again
        if arbiter.cfg.pre_fork not in installed_hooks:
            use_server_logger("gunicorn.error")
            log_warning(
                "config_hook_replaced",
                "a later line of the gunicorn config replaced the pre_fork hook. Both will run;"
                " make install(globals(), ...) the last line",
            )
            arbiter.cfg.set("pre_fork", wrap_pre_fork(arbiter.cfg.pre_fork))
        if user_nworkers_changed:
            user_nworkers_changed(arbiter, new, old)

    installed_hooks: list[object] = []
    user_nworkers_changed = namespace.get("nworkers_changed")
    namespace.update(pre_fork=wrap_pre_fork(namespace.get("pre_fork")), nworkers_changed=nworkers_changed)


def wrap_app_loading(worker: Any, load_app: LoadApp) -> None:
    load_wsgi, classes = worker.load_wsgi, {base.__name__ for base in type(worker).__mro__}
    attribute = "asgi" if "ASGIWorker" in classes else "wsgi"

    def load() -> Any:
        load_wsgi()
        return getattr(worker, attribute)

    interface = None  # aiohttp and Tornado, for example, have applications of their own kind
    if classes & {"ASGIWorker", "UvicornWorker"}:
        interface = "asgi"
    elif classes & {"SyncWorker", "ThreadWorker", "AsyncWorker"}:
        interface = "wsgi"
    worker.load_wsgi = lambda: setattr(worker, attribute, load_app(load, interface))


def default_config(module: str) -> dict[str, Any] | None:
    """Return the settings in ./gunicorn.conf.py if gunicorn is skipping that file to load `module` as its config."""
    frame = stack.find_frame(sys._getframe(), "gunicorn.app.base", "get_config_from_module_name")
    if not frame or frame.f_locals.get("module_name") != module:
        return None
    app, path = frame.f_locals["self"], sys.modules["gunicorn.config"].get_default_config_file()
    found = app.get_config_from_filename(path) if path else {}
    return {name: value for name, value in found.items() if name in app.cfg.settings}
