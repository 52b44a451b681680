"""The gunicorn config hook: `install(globals(), ...)` last in a config file, or `-c python:worker_killer.gunicorn`.

On SIGHUP a master imports this file from disk again, against the other modules that it has already loaded. After an
upgrade those belong to an earlier release, so the private names used here must keep their spelling.
"""

from collections.abc import Callable, Mapping
from typing import Any, Unpack

from ._core import settings
from ._killers.gunicorn import hook
from ._middleware import WorkerKillerMiddleware
from ._worker.startup import process

__all__ = ["install"]


def install(namespace: dict[str, Any], **options: Unpack[settings.Options]) -> None:
    """Recycle this server's workers, whatever app they load. `namespace` is the config file's `globals()`."""
    parsed_options = settings.from_arguments(options)
    settings.resolve(parsed_options)  # so that a bad variable stops the master too
    _install(namespace, parsed_options)


def _install(namespace: dict[str, Any], parsed_options: Mapping[str, Any]) -> None:
    def load_app(load: Callable[[], Any], interface: str | None) -> Any:
        """Load the app in a new worker, and wrap it in the middleware unless it already is."""
        process.configure(parsed_options)
        app = process.load(load)
        if not interface or isinstance(app, WorkerKillerMiddleware):
            return app
        return WorkerKillerMiddleware(app, interface=interface)

    hook.install(namespace, load_app)


if (_config := hook.default_config(__name__)) is not None:
    globals().update(_config)
    _install(globals(), settings.limits_in_environment())
