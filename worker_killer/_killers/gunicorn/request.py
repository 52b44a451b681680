"""A request that one of gunicorn's WSGI workers is running, as seen on its stack."""

import errno
import select
import socket
import struct
import time
from contextlib import suppress
from datetime import datetime
from types import FrameType
from typing import Any

from ..._core.counter import Stream
from .. import stack
from ..base import EVENT_STREAM, is_event_stream

WEBSOCKET_CLOSE = struct.pack("!BBH", 0x88, 2, 1012)


class Request:
    def __init__(self, top: FrameType | None, handler: FrameType) -> None:
        self._top = top
        names = handler.f_locals
        self._environ = names.get("environ") or {}
        self._response: Any = names.get("resp")
        self._started: datetime = names.get("request_start") or datetime.now()

    @classmethod
    def from_stack(cls, top: FrameType | None) -> Request | None:
        handler = stack.find_frame(top, "gunicorn.workers", "handle_request", "handle_http2_request")
        return cls(top, handler) if handler else None

    @property
    def is_disconnected(self) -> bool:
        return getattr(self._response, "write", None) is _raise_broken_pipe

    def get_stream(self) -> Stream | None:
        """Return this request as a `Stream` if it is an open WebSocket or an EventSource response."""
        if not self._response or self.is_disconnected or self._environ.get("REQUEST_METHOD") != "GET":
            return None
        opened = time.monotonic() - (datetime.now() - self._started).total_seconds()
        # A WebSocket library takes the socket over, and gunicorn sends no response of its own.
        if self._environ.get("HTTP_UPGRADE", "").lower() == "websocket" and not self._response.headers_sent:
            return Stream(opened, True, self._close_websocket)
        if self._environ.get("HTTP_ACCEPT") == EVENT_STREAM and is_event_stream(self._response.headers):
            return Stream(opened, False, self._close_events)
        return None

    def _close_websocket(self) -> None:
        self._response.write = _raise_broken_pipe
        with suppress(OSError, ValueError):  # the client has disconnected, and the app may have closed its socket
            if _is_writable(self._response.sock):
                self._response.sock.send(WEBSOCKET_CLOSE)
            self._response.sock.shutdown(socket.SHUT_RDWR)

    def _close_events(self) -> None:
        self._response.write = _raise_broken_pipe
        with suppress(OSError, ValueError):  # the client has disconnected, and the app may have closed its socket
            writing = stack.find_frame(self._top, "gunicorn.http.wsgi", "write")  # the last chunk would split another
            if not writing and _is_writable(self._response.sock):
                self._response.close()
            self._response.sock.shutdown(socket.SHUT_RDWR)


def _raise_broken_pipe(data: bytes) -> None:
    raise BrokenPipeError(errno.EPIPE, "the worker is being recycled")


def _is_writable(connection: Any) -> bool:
    """Return True if a write to `connection` would not block."""
    poller = select.poll()
    poller.register(connection, select.POLLOUT)
    return bool(poller.poll(0))
