"""Instrumented WSGI calls: those that the leak report measures, and those tracked until their body closes."""

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from .._core.counter import counter
from .._leaks import routes

App = Callable[[dict[str, Any], Any], Iterable[bytes]]


def call_instrumented(app: App, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
    """Call `app`, and record the call for the leak report. The body is wrapped only if calls must be tracked."""
    key, recorder, is_tracked = id(environ), counter.recorder, counter.tracks_calls
    if is_tracked:
        counter.running_calls.add(key)
    if recorder:
        recorder.begin(key, routes.get_wsgi_route, environ)
        if "flask" in sys.modules:
            start_response = partial(_record_route_and_start, environ, start_response)
    try:
        body = app(environ, start_response)
    except BaseException:
        counter.running_calls.discard(key)
        raise
    finally:
        if recorder:
            recorder.end(key)
    if not is_tracked:
        return body
    return _SizedBody(body, environ) if hasattr(body, "__len__") else _Body(body, environ)


def _record_route_and_start(environ: dict[str, Any], start_response: Any, /, *response: Any, **kwargs: Any) -> Any:
    try:  # noqa: SIM105 (`suppress` costs more than the call)
        environ[routes.ROUTE] = routes.get_wsgi_route(environ)
    except Exception:  # Recorder.end repeats the call, and logs the exception.
        pass
    return start_response(*response, **kwargs)


class _Body:
    """Unregisters the call when the body is closed or garbage-collected, as some servers never call close()."""

    def __init__(self, body: Iterable[bytes], environ: dict[str, Any]) -> None:
        self._body = body
        self._environ = environ  # kept, so that no other call can have its id
        self._is_open = True

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._body)

    def close(self) -> None:
        try:
            if self._is_open and hasattr(self._body, "close"):
                self._body.close()
        finally:
            self.__del__()

    def __del__(self) -> None:
        if self._is_open:
            self._is_open = False
            counter.running_calls.discard(id(self._environ))


class _SizedBody(_Body):
    def __len__(self) -> int:
        return len(self._body)  # type: ignore[arg-type]
