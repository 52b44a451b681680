"""The state that the request path shares with the lifecycle, as plain attributes that need no lock or call."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol


class CallRecorder(Protocol):
    """Is notified of each request or job while the leak report is measuring. `key` identifies the call."""

    def begin(self, key: int, find_route: Callable[[Any], Any], request: Any) -> None: ...

    def end(self, key: int) -> None: ...


class OpenStream(Protocol):
    """An open WebSocket, or the response to an EventSource."""

    @property
    def opened(self) -> float: ...

    @property
    def is_websocket(self) -> bool: ...

    @property
    def close(self) -> Callable[[], None]: ...


class Stream(NamedTuple):
    """An OpenStream that a server's adapter has found."""

    opened: float
    is_websocket: bool
    close: Callable[[], None]
    """Closes the stream cleanly. It may be called from any thread."""


class RequestCounter:
    """A singleton, since the middleware imports it by name. A forked child calls `reset`."""

    def __init__(self) -> None:
        self.is_excluded: Callable[[str], object] | None = None
        self.wake: Callable[[], None] = lambda: None
        """Called by the request that brings `requests` to `wake_at`."""
        self.reset()

    def reset(self) -> None:
        self.requests = 0
        self.wake_at: float = 0
        self.counts_jobs = False
        self.has_first_call = False
        """True once a request or job has woken the lifecycle. Until then `wake_at` stays at 0."""
        self.running_calls: set[int] = set()
        """The keys of in-flight calls. It is complete only if `tracks_calls` is True."""
        self.closes_connections = False
        """True if responses must have the header `Connection: close`."""
        self.streams: set[OpenStream] = set()
        self.restart_code = 1012
        """The WebSocket close code that tells a client to reconnect."""
        self.set_tracking(tracks_calls=False, recorder=None)

    def set_tracking(self, *, tracks_calls: bool, recorder: CallRecorder | None) -> None:
        self.tracks_calls = tracks_calls
        """True if the middleware tracks in-flight calls, because the server does not report them."""
        self.recorder = recorder
        """Set while the leak report is measuring."""
        self.is_instrumented = tracks_calls or self.closes_connections or recorder is not None
        """True if the middleware must do more for each call than increment `requests`."""

    def close_connections(self) -> None:
        self.closes_connections = self.is_instrumented = True

    @property
    def unit(self) -> str:
        return "jobs" if self.counts_jobs else "requests"


counter = RequestCounter()
