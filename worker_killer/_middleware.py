"""The middleware: count the request and pass it on."""

import annotationlib
import inspect
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, Any, Unpack

from . import _killers as killers
from ._core import settings
from ._core.counter import counter
from ._core.log import log_error
from ._http import asgi, wsgi
from ._http.asgi import EVENT_SOURCE
from ._http.lifespan import run_lifespan
from ._leaks.routes import COUNTED
from ._worker.startup import process


class WorkerKillerMiddleware:
    """Recycles the worker that serves a WSGI or ASGI app when it reaches a limit, without losing a request."""

    app: Any

    def __new__(cls, app: Any = None, *args: Any, **options: Any) -> WorkerKillerMiddleware:
        # Servers tell the protocols apart by the signature of __call__, so each needs a class of its own.
        if issubclass(cls, _Wsgi | _Asgi):  # a copy
            return super().__new__(cls)
        if cls is not WorkerKillerMiddleware:  # a subclass may take arguments of its own
            options = {name: value for name, value in options.items() if name in settings.OPTIONS}
        try:
            interface = settings.resolve(settings.from_arguments(options)).interface or _detect_interface(app)
        except (TypeError, ValueError) as error:
            _fail_startup(error)
            raise
        return object.__new__(_create_protocol_class(cls, _Asgi if interface == "asgi" else _Wsgi))

    def __init__(self, app: Any, **options: Unpack[settings.Options]) -> None:
        object.__setattr__(self, "app", app)
        options.pop("interface", None)  # it is about this app, not about the worker
        process.configure(settings.from_arguments(options))
        process.attach()
        process.join_pool()
        process.wait_for_server()

    # `app = WorkerKillerMiddleware(app)` must not hide the framework's attributes.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`fastapi run`, `flask` and `litestar` find their app with isinstance().

        A function's type is not claimed, as `inspect` would then look for code that is not there.
        """
        app = vars(self).get("app")
        return app.__class__ if callable(app) and inspect.isfunction(type(app).__call__) else type(self)

    def __getattr__(self, name: str) -> Any:
        if name == "app" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.app, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name != "app" and name not in vars(self) and not name.startswith("__") and hasattr(self.app, name):
            setattr(self.app, name, value)
        else:
            object.__setattr__(self, name, value)

    if TYPE_CHECKING:

        def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


class _Wsgi(WorkerKillerMiddleware):
    def __call__(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        if COUNTED not in environ:
            environ[COUNTED] = True
            if counter.is_excluded is None or not counter.is_excluded(environ.get("PATH_INFO", "")):
                counter.requests += 1
            if counter.requests >= counter.wake_at:
                counter.wake()
            if counter.is_instrumented:
                return wsgi.call_instrumented(self.app, environ, start_response)
        return self.app(environ, start_response)  # type: ignore[no-any-return]


class _Asgi(WorkerKillerMiddleware):
    @inspect.markcoroutinefunction  # Returning the app's own coroutine saves creating and resuming a second one.
    def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> Awaitable[None]:
        if COUNTED not in scope:
            kind = scope["type"]
            if kind == "lifespan":
                return run_lifespan(self.app, scope, receive, send)
            scope[COUNTED] = True
            if counter.is_excluded is None or not _is_excluded(counter.is_excluded, scope):
                counter.requests += 1
            if counter.requests >= counter.wake_at:
                counter.wake()
            if counter.is_instrumented or kind != "http" or EVENT_SOURCE in scope.get("headers", ()):
                return asgi.call_instrumented(self.app, scope, receive, send)
        return self.app(scope, receive, send)  # type: ignore[no-any-return]


def _is_excluded(excluded: Callable[[str], object], scope: asgi.Scope) -> bool:
    """Return True if `excluded` matches the path, with or without the `root_path` that some servers prepend."""
    path = scope.get("path", "")
    return bool(excluded(path) or excluded(path.removeprefix(scope.get("root_path", ""))))


def _create_protocol_class(cls: type, protocol: type[WorkerKillerMiddleware]) -> type[WorkerKillerMiddleware]:
    """Return a class that combines `cls`, which may be the user's subclass, with the `__call__` of `protocol`."""
    if cls is WorkerKillerMiddleware:
        return protocol
    return type(cls.__name__, (cls, protocol), {"__module__": cls.__module__})


def _detect_interface(app: Any) -> str:
    if not callable(app):
        raise TypeError(f"app={app!r} is not a WSGI or ASGI application")
    if isinstance(app, WorkerKillerMiddleware):
        return "asgi" if isinstance(app, _Asgi) else "wsgi"
    if _accepts_arguments(app, 1) and not _accepts_arguments(app, 2) and not _accepts_arguments(app, 3):
        raise TypeError(f"{app!r} is not a WSGI or ASGI app. In Django, wrap `application` instead of using MIDDLEWARE")
    if inspect.iscoroutinefunction(app) or inspect.iscoroutinefunction(type(app).__call__):
        return "asgi"
    accepted = [name for name, count in (("wsgi", 2), ("asgi", 3)) if _accepts_arguments(app, count)]
    if len(accepted) == 2 and not _accepts_arguments(app, 9):  # two arguments and an optional one
        return "wsgi"
    if len(accepted) != 1:
        raise TypeError(f'cannot tell whether {app!r} is WSGI or ASGI: pass interface="wsgi" or interface="asgi"')
    return accepted[0]


def _accepts_arguments(app: Any, count: int) -> bool:
    """Return True if `app` accepts `count` arguments. Annotations may be unresolvable, so they are not evaluated."""
    try:
        inspect.signature(app, annotation_format=annotationlib.Format.STRING).bind(*range(count))
    except TypeError, ValueError:
        return False
    return True


def _fail_startup(error: Exception) -> None:
    """Log `error` and fail start-up. Starlette builds middleware in lifespan, whose exceptions servers ignore."""
    adapter = process.adapter or killers.detect_server(process.settings)
    if adapter and adapter.capabilities.lifespan != "off":
        log_error("setting_invalid", "%s", error)
        adapter.propagate_lifespan_error()
