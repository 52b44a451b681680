"""Instrumented ASGI calls: streams, and every call while the worker drains or the leak report is measuring."""

import inspect
import sys
import time
from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import suppress
from typing import Any

from .._core.counter import counter
from .._core.log import log_error
from .._leaks import routes

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]

EVENT_SOURCE = (b"accept", b"text/event-stream")
"""The header with which a GET comes from an EventSource, or from a client that reconnects as one does."""
CLEANUP_TIMEOUT = 1.0  # seconds for the app to notice a close before its task is cancelled


async def call_instrumented(app: App, scope: Scope, receive: Receive, send: Send) -> None:
    key = id(scope)
    recorder = counter.recorder
    stream = None
    if counter.closes_connections and scope["type"] == "http" and scope.get("http_version", "1.1") < "2":
        send = _add_close_header(send)
    is_websocket = scope["type"] == "websocket"
    if is_websocket or (EVENT_SOURCE in scope.get("headers", ()) and scope.get("method") == "GET"):
        asyncio = sys.modules.get("asyncio")
        if asyncio and asyncio._get_running_loop() and (task := asyncio.current_task()):  # not trio
            stream = _ClosableStream(task, send, is_websocket)
            send = stream.send
    if recorder:
        recorder.begin(key, routes.get_asgi_route, scope)
    counter.running_calls.add(key)
    try:
        await app(scope, receive, send)
    except BaseException as error:
        if not stream or not stream.is_closed_by_drain:
            raise
        if not _is_disconnect_error(error):
            log_error("stream_cleanup_failed", "the app raised an exception after a drain closed a stream", error=error)
    finally:
        counter.running_calls.discard(key)
        if stream:
            stream.unregister()
        if recorder:
            recorder.end(key)


def _add_close_header(server_send: Send) -> Send:
    async def send(message: Message) -> None:
        if message["type"] == "http.response.start":
            others = [header for header in message.get("headers", ()) if header[0].lower() != b"connection"]
            message = {**message, "headers": [*others, (b"connection", b"close")]}
        await server_send(message)

    return send


class _StreamClosed(ConnectionResetError):
    """Raised by `send` after a drain has closed the stream."""


async def _raise_stream_closed() -> None:
    raise _StreamClosed("the worker is being recycled")


def _is_disconnect_error(error: BaseException) -> bool:
    """Return True if `error` only reports that the stream has closed, as a framework's disconnect exception does."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_disconnect_error, error.exceptions))
    if isinstance(error, _StreamClosed | sys.modules["asyncio"].CancelledError):
        return True
    return any("Disconnect" in kind.__name__ for kind in type(error).__mro__)


class _ClosableStream:
    """Wraps the server's `send`, so that a draining worker can close a WebSocket or an event stream."""

    __slots__ = ("_closing", "_is_open", "_server_send", "_task", "is_closed_by_drain", "is_websocket", "opened")

    def __init__(self, task: Any, server_send: Send, is_websocket: bool) -> None:
        self._task = task
        self._server_send = server_send
        self._is_open = self.is_websocket = is_websocket
        self.opened = time.monotonic()
        self.is_closed_by_drain = False
        if is_websocket:
            counter.streams.add(self)

    @inspect.markcoroutinefunction  # Returning the server's awaitable saves a coroutine for each message.
    def send(self, message: Message) -> Awaitable[None]:
        if self.is_closed_by_drain:
            return _raise_stream_closed()
        if message["type"] != "websocket.send":
            message = self._track_message(message)
        return self._server_send(message)

    def _track_message(self, message: Message) -> Message:
        """Register or unregister the stream if `message` opens or closes it, and return the message to send."""
        match message["type"]:
            case "http.response.start":
                headers = list(message.get("headers", ()))  # it may be an iterator
                if any(_is_event_stream(name, value) for name, value in headers):
                    self._is_open = True
                    counter.streams.add(self)
                return {**message, "headers": headers}
            case "http.response.body" if not message.get("more_body"):
                self._mark_closed()  # what follows is background work
            case "websocket.close":
                self._mark_closed()
        return message

    def _mark_closed(self) -> None:
        self._is_open = False
        counter.streams.discard(self)

    def unregister(self) -> None:
        self._is_open, self._task = False, None
        counter.streams.discard(self)

    def close(self) -> None:
        """Close the stream cleanly. It may be called from any thread."""
        counter.streams.discard(self)
        if task := self._task:
            self._closing = sys.modules["asyncio"].run_coroutine_threadsafe(self._send_close(), task.get_loop())

    async def _send_close(self) -> None:
        if not self._is_open:  # it has ended meanwhile
            return
        self.is_closed_by_drain = True
        self._task.get_loop().call_later(CLEANUP_TIMEOUT, lambda: self._task and self._task.cancel())
        final_message: Message = {"type": "http.response.body", "body": b"", "more_body": False}
        if self.is_websocket:
            final_message = {"type": "websocket.close", "code": counter.restart_code, "reason": "worker recycled"}
        with suppress(Exception):  # the client has already disconnected
            await self._server_send(final_message)


def _is_event_stream(name: bytes, value: bytes) -> bool:
    return name.lower() == b"content-type" and value.lower().startswith(b"text/event-stream")
