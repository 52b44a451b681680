"""The wrapper itself, with no server."""

import asyncio
import copy
import functools
import inspect
import subprocess
import sys

import flask
import pytest

from worker_killer import WorkerKillerMiddleware
from worker_killer import _middleware as middleware
from worker_killer._core.counter import counter
from worker_killer._worker import startup


@pytest.fixture(autouse=True)
def unattached(monkeypatch):
    """Keep the test process from becoming a worker."""
    monkeypatch.setattr(middleware, "process", startup.Process())
    monkeypatch.setattr(counter, "is_excluded", None)
    monkeypatch.setattr(counter, "wake", lambda: None)
    counter.reset()
    yield
    counter.reset()


BODY = [b"ok"]


def wsgi(environ, start_response):
    return BODY


async def asgi(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": iter([(b"Connection", b"keep-alive")])})


class AsgiObject:
    async def __call__(self, *args): ...


def call(app, **scope):
    sent = []

    async def send(message):
        sent.append(message)

    asyncio.run(app({"type": "http", "path": "/", **scope}, None, send))
    return sent


@pytest.mark.parametrize("app", [asgi, AsgiObject(), functools.partial(asgi), lambda scope, receive, send: None])
def test_asgi_apps_get_a_coroutine_call(app):
    assert inspect.iscoroutinefunction(WorkerKillerMiddleware(app).__call__)


@pytest.mark.parametrize("app", [wsgi, flask.Flask("x"), flask.Flask("x").wsgi_app, lambda environ, start, extra=1: []])
def test_wsgi_apps_get_a_plain_call(app):
    assert not inspect.iscoroutinefunction(WorkerKillerMiddleware(app).__call__)


def test_app_may_be_annotated_with_names_that_only_a_type_checker_imports():
    def app(environ: WSGIEnvironment, start_response: StartResponse):  # noqa: F821
        return BODY

    assert WorkerKillerMiddleware(app)({}, None) is BODY


def test_ambiguous_app_needs_the_interface():
    with pytest.raises(TypeError, match='interface="wsgi"'):
        WorkerKillerMiddleware(lambda *args: BODY)
    assert WorkerKillerMiddleware(lambda *args: BODY, interface="wsgi")({}, None) is BODY


def test_use_in_djangos_middleware_list_is_rejected_with_advice():
    async def get_response(request): ...

    with pytest.raises(TypeError, match="wrap `application`"):
        WorkerKillerMiddleware(get_response)


def test_wrapping_twice_counts_once_and_leaves_the_body_alone():
    inner = WorkerKillerMiddleware(wsgi)
    assert WorkerKillerMiddleware(lambda environ, start: inner(environ, start))({}, None) is BODY
    call(WorkerKillerMiddleware(WorkerKillerMiddleware(asgi)))
    assert (counter.requests, counter.running_calls) == (2, set())


def test_subclass_serves_both_protocols_and_may_override_the_call():
    class Plain(WorkerKillerMiddleware):
        pass

    class Labelled(WorkerKillerMiddleware):
        def __init__(self, app, label):
            super().__init__(app, max_requests=5)
            self.label = label

        def __call__(self, environ, start_response):
            return [self.label, *super().__call__(environ, start_response)]

    assert Plain(wsgi)({}, None) is BODY
    assert isinstance(Plain(asgi), Plain)
    assert call(Plain(asgi))[0]["status"] == 200
    assert Labelled(wsgi, label=b"mine")({}, None) == [b"mine", b"ok"]
    assert counter.requests == 3


def test_middleware_reports_the_apps_class_unless_it_is_a_function():
    assert isinstance(WorkerKillerMiddleware(WorkerKillerMiddleware(flask.Flask("x"))), flask.Flask)
    assert isinstance(WorkerKillerMiddleware(AsgiObject()), WorkerKillerMiddleware)
    for app in (wsgi, asgi, functools.partial(asgi), flask.Flask("x").wsgi_app):
        assert not isinstance(WorkerKillerMiddleware(app), type(app))


def test_frameworks_attributes_stay_reachable():
    app = flask.Flask("x")
    wrapped = WorkerKillerMiddleware(app)
    wrapped.secret_key = "set afterwards"
    assert (app.secret_key, wrapped.url_map, copy.copy(wrapped).app) == ("set afterwards", app.url_map, app)


@pytest.mark.parametrize(("version", "value"), [("1.1", b"close"), ("2", b"keep-alive")])
def test_draining_worker_closes_http_1_connections(version, value):
    counter.close_connections()
    (start,) = call(WorkerKillerMiddleware(asgi), http_version=version)
    assert [header[1] for header in start["headers"]] == [value]


def test_excluded_path_is_matched_with_and_without_the_root_path():
    app = WorkerKillerMiddleware(asgi, exclude="/health, /api/ready")
    for path in ("/api/health", "/api/ready", "/api/orders"):
        call(app, path=path, root_path="/api")
    assert counter.requests == 1


def test_ordinary_request_gets_the_servers_unwrapped_send():
    async def app(scope, receive, send):
        seen.append(send)

    seen, posted = [], {"type": "http", "method": "POST", "headers": [(b"accept", b"text/html")]}
    asyncio.run(WorkerKillerMiddleware(app)(posted, None, print))
    assert seen == [print]


def close_stream_of(clean_up, method="GET"):
    """Run an endless event stream, and close whatever the middleware offers to. Returns the last message."""
    sent = []

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        if not counter.streams:
            return
        next(iter(counter.streams)).close()
        try:
            while True:
                await asyncio.sleep(0)
                await send({"type": "http.response.body", "body": b"event", "more_body": True})
        finally:
            clean_up()

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": method, "headers": [(b"accept", b"text/event-stream")]}
    asyncio.run(WorkerKillerMiddleware(app)(scope, None, send))
    return sent[-1]


def test_only_a_get_from_an_event_source_is_closed_as_if_complete(caplog):
    assert close_stream_of(lambda: None) == {"type": "http.response.body", "body": b"", "more_body": False}
    assert close_stream_of(lambda: None, method="POST")["type"] == "http.response.start"
    assert caplog.records == []


def test_app_exception_after_a_drain_closes_its_stream_is_logged(caplog):
    close_stream_of(lambda: 1 / 0)
    (record,) = caplog.records
    assert (record.event, record.exc_info[0]) == ("stream_cleanup_failed", ZeroDivisionError)


def test_tracked_body_is_closed_once_and_ends_the_call_even_if_never_closed():
    class Body(list):
        closes = 0

        def close(self):
            self.closes += 1

    counter.set_tracking(tracks_calls=True, recorder=None)
    body = Body([b"ok"])
    app = WorkerKillerMiddleware(lambda environ, start: body)
    result = app({}, None)
    assert (list(result), len(result), len(counter.running_calls)) == ([b"ok"], 1, 1)
    result.close(), result.close()
    assert (body.closes, counter.running_calls) == (1, set())
    app({}, None)
    assert not counter.running_calls


def test_on_windows_requests_pass_through_with_one_message():
    code = """
import asyncio, inspect, logging, psutil, random, signal, sys, os
sys.platform, sys.modules["fcntl"] = "win32", None
del os.register_at_fork, os.geteuid, signal.SIGTTIN, signal.SIGTTOU, signal.SIGIO, signal.SIGHUP
from worker_killer import WorkerKillerMiddleware as M
app = M(M(lambda environ, start: [b"ok"], max_requests=1))
assert [app({}, None) for _ in range(3)] == [[b"ok"]] * 3
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=30)
    assert (result.returncode, result.stderr.count("\n"), "Windows" in result.stderr) == (0, 1, True)
