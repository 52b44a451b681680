"""Count, by line and route, the requests or jobs that leave a container longer than they found it."""

from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..._core.counter import CallRecorder
from ..._core.log import log_exceptions
from ..routes import Key

if TYPE_CHECKING:
    from .line_tracer import Line

MAX_RUNNING_CALLS = 10_000


@dataclass
class _Call:
    request: tuple[Callable[[Any], Key], Any] | None = None
    """The function that finds the route, and its argument. None once the call has ended."""
    changes: Counter[Line | None] = field(default_factory=Counter)


_current_call: ContextVar[_Call | None] = ContextVar("worker_killer traced call", default=None)
"""A context variable, as a framework may run a request's code on another thread."""


class CallTracker:
    """A CallRecorder. Calls are counted rather than entries, so that one import or bulk load cannot outvote a leak."""

    def __init__(self) -> None:
        self.next_recorder: CallRecorder | None = None
        """The route report's recorder, to which every call is passed on."""
        self.hits: list[tuple[Line | None, Key | None]] = []
        """One for each call and line that added to the container."""
        self.call_count = 0
        """The calls that have hits."""
        self._running: dict[int, _Call] = {}
        self._background = _Call()

    def begin(self, key: int, find_route: Callable[[Any], Key], request: Any) -> None:
        if len(self._running) < MAX_RUNNING_CALLS:
            self._running[key] = call = _Call((find_route, request))
            _current_call.set(call)
        if recorder := self.next_recorder:
            recorder.begin(key, find_route, request)

    def end(self, key: int) -> None:
        if recorder := self.next_recorder:
            recorder.end(key)
        if (call := self._running.pop(key, None)) and call.request:
            (find_route, request), call.request = call.request, None
            if call.changes:
                with log_exceptions("naming a route"):
                    self._add_hits(call, find_route(request))

    def record_change(self, line: Line | None, change: int) -> None:
        call = _current_call.get()
        (call if call and call.request else self._background).changes[line] += change

    def flush_background(self) -> None:
        """Count the changes made outside any request or job since the last flush as one call."""
        call, self._background = self._background, _Call()
        self._add_hits(call, None)

    def _add_hits(self, call: _Call, route: Key | None) -> None:
        changes = dict(call.changes)
        if sum(changes.values()) > 0:
            self.hits += [(line, route) for line, change in changes.items() if change > 0]
            self.call_count += 1
