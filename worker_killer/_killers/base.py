"""What a worker's lifecycle needs from its server: an adapter, a drainer and the server's capabilities."""

import os
import signal
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from .._core.counter import Stream
from .._pool.master_info import MasterInfo
from . import advice

ONE_REQUEST_PER_PROCESS = "the server's own limit of 1 starts a process for each request, which is left to the server"
TEN_MINUTES = 600.0
EVENT_STREAM = "text/event-stream"


@dataclass(frozen=True)
class Capabilities:
    """The fixed properties of a server. Timeouts are in seconds; the defaults suit a server that has none."""

    lifespan: str = "off"
    """Whether the server runs ASGI lifespan: "off", "auto", or "on" if it requires the app to support it."""
    tracks_requests: bool = True
    """False makes the middleware track each request to its end, as `Drainer.is_busy` cannot tell."""
    imports_app: bool = False
    """A new worker imports the app from disk, so a syntax error there would keep it from starting."""
    keeps_alive: bool = False
    """The server holds idle connections open."""
    keeps_backlog: bool = True
    """New connections queue, rather than fail, while no worker is accepting."""
    restart_code: int = 1012
    """The WebSocket close code for "service restart"."""
    stop_timeout: float = TEN_MINUTES
    """The time that a worker has after the server's stop signal."""
    builtin_recycle_timeout: float = TEN_MINUTES
    """The time that a running request has when the server recycles a worker by its own option."""
    request_timeout: float = TEN_MINUTES
    """Ten minutes, or the longest of the server's timeouts."""
    custom_graceful_timeout: float = 0.0
    """The server's timeout for a graceful stop, if the user has raised it."""
    exit_timeout: float | None = None
    """The time from `ServerAdapter.kill` until the exit is forced. None leaves that to the server."""


class StopHandler(Protocol):
    """Handles the server's stop signal. It returns True to defer the signal, which `is_urgent` forbids."""

    def __call__(self, *, is_urgent: bool = False) -> bool: ...


class Drainer:
    """Stops a server from accepting, and reports what is still open. The defaults suit a server that drains itself."""

    def get_ports(self) -> set[int]:
        """Return the TCP ports on which the server listens."""
        return set()

    def close_after_responses(self) -> None:
        """Make each later WSGI response close its connection. The ASGI middleware does so itself."""

    def stop_accepting(self) -> None:
        """Accept no new connections. This must not block for long."""

    def has_connections(self) -> bool:
        """Return True if a connection is still open, or could yet be accepted."""
        return False

    def is_busy(self) -> bool:
        """Return True if a request is running."""
        return False

    def count_requests(self) -> int:
        """Return the number of running requests, streams included; at most 1 if the server does not count them."""
        return int(self.is_busy())

    def get_streams(self) -> Iterable[Stream]:
        """Return the open streams that the ASGI middleware does not track."""
        return ()

    def abort_requests(self) -> None:
        """Drop the running requests, if the server's shutdown would wait for them."""

    def close_idle_connections(self) -> None:
        """Close the remaining connections, if the server's shutdown would wait for them."""


class ServerAdapter:
    """Starts and stops a worker in the way that its server expects.

    Methods are called on the lifecycle's thread (a greenlet under gevent) unless their docstring says otherwise.
    """

    name = "this process"
    master: MasterInfo | None = None
    disabled_reason: str | None = None
    """Why this worker must never be recycled, with the fix. It must be set if there is no master."""
    capabilities = Capabilities()
    supports_import_first = False
    """`call_before_serving` runs between the import and lifespan start-up, and its callback may block."""
    drainer: Drainer | None = Drainer()
    """None leaves open connections, running requests and background tasks to `kill`."""

    def set_external_master(self, master: MasterInfo | None, command: str | None = None) -> None:
        """Use `master`, which restarts a server that has none of its own. Without one, disable recycling.

        `command` is the advice in that case, if the server needs more than `worker-killer run` before its own.
        """
        self.master = master
        self.disabled_reason = self.disabled_reason or (None if master else advice.format_no_master_advice(command))

    def require_attributes(self, owner: object, *names: str) -> bool:
        """Return True if `owner` has all `names`. Otherwise a release has moved one, and recycling is disabled."""
        if missing := [name for name in names if not hasattr(owner, name)]:
            self.disabled_reason = (
                f"this release of {self.name} has no {type(owner).__name__}.{missing[0]}, which a safe recycle needs."
                " Upgrade worker_killer, or use the server's own recycling"
            )
        return not missing

    # Start-up

    def call_before_serving(self, callback: Callable[[], None]) -> None:
        """Have `callback` run once the app is loaded and, if possible, before the first request is accepted."""
        callback()

    def is_accepting(self) -> bool:
        return True

    def take_request_limit(self) -> int | None:
        """Disable the server's own request limit, and return it."""
        return None

    def propagate_lifespan_error(self) -> None:
        """Make the exception that is about to leave a lifespan call stop the worker, instead of being ignored."""

    def extend_lifespan_timeout(self, seconds: float) -> None:
        """Give a running lifespan start-up `seconds` more, as the library has blocked the event loop for that long."""

    # The server's own stop

    def install_stop_handler(self, handler: StopHandler) -> None:
        """Have the server's stop signal call `handler` first."""

    def resume_stop(self) -> None:
        """Deliver a deferred stop signal."""
        os.kill(os.getpid(), signal.SIGTERM)

    def is_stopping(self) -> bool:
        """Return True if the server has begun its own shutdown."""
        return False

    # A recycle

    def may_drain(self) -> bool:
        """Return False while the worker must wait for a job to end."""
        return True

    def prepare_for_drain(self) -> ServerAdapter:
        """Return the adapter to drain with, which is another one if a server has since started in this process."""
        return self

    def kill(self) -> None:
        """Begin the server's graceful exit of this worker."""
        raise NotImplementedError

    def is_stuck(self) -> bool:
        """Return True if, after `kill`, the exit waits only for work that has been abandoned."""
        return False

    def send_heartbeat(self) -> None:
        """Show the master that this worker is alive, while the server's own loop no longer does."""

    def force_exit(self) -> None:
        os._exit(1)


def is_event_stream(headers: Iterable[tuple[str, str]]) -> bool:
    return any(name.lower() == "content-type" and value.lower().startswith(EVENT_STREAM) for name, value in headers)
