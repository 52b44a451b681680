"""The values that user code is given, and the two interfaces it may implement."""

from dataclasses import dataclass
from typing import Literal, Protocol

Kind = Literal[
    "start", "limit", "recycle", "drain", "forced_close", "exit", "replacement_late", "replacement_failed", "diagnosis"
]


@dataclass(frozen=True, slots=True)
class Sample:
    """One measurement of a worker."""

    requests: int
    age: float
    """Seconds since the worker started serving."""
    memory: int
    """Resident size in bytes."""


@dataclass(frozen=True, slots=True)
class Event:
    """Something that happened to a worker, as given to `on_event`."""

    kind: Kind
    pid: int
    reason: str
    sample: Sample
    suspect: str | None = None
    """The leak report's top suspect, once the worker has reached a limit."""
    variable: str | None = None
    """For a `diagnosis`: the variable that retains the most memory."""
    source_line: str | None = None
    """For a `diagnosis`: the app's "file:line" that adds to `variable`, once it has been traced."""
    route: str | None = None
    """For a `diagnosis`: the route or job that adds to `variable`, once it has been traced."""


class Limiter(Protocol):
    """A callable that returns the reason to recycle the worker that `sample` describes, or None."""

    def __call__(self, sample: Sample, /) -> str | None: ...


class Killer(Protocol):
    """Terminates this worker. `kill` is called once, outside the request path, and again later if it raises."""

    def kill(self) -> None: ...
