"""Recycle leaking workers so that clients never notice."""

from typing import TYPE_CHECKING

from ._core.imports import force_eager_imports

with force_eager_imports():
    from ._core.cancellation import hold, stopping
    from ._core.events import Event, Killer, Limiter
    from ._middleware import WorkerKillerMiddleware
    from ._worker.startup import retire

if TYPE_CHECKING:
    from ._supervise import supervise

__all__ = ["Event", "Killer", "Limiter", "WorkerKillerMiddleware", "hold", "retire", "stopping", "supervise"]


def __getattr__(name: str) -> object:
    if name != "supervise":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._supervise import supervise  # which web workers need not load

    return supervise
