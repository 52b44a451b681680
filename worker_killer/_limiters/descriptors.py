"""A worker that has run out of file descriptors can neither accept a connection nor measure itself."""

import os
from contextlib import ExitStack

from .._core.events import Sample
from .._core.units import format_duration
from .._system import processes
from .base import Limit

MIN_FREE_DESCRIPTORS = 3  # one or two are released between requests, however many have leaked
MIN_DURATION = 4.0  # seconds, so that a burst of connections does not cause a recycle


class OutOfDescriptors(Limit):
    cause = "descriptors"

    def __init__(self) -> None:
        self._exhausted_since: float | None = None

    def __call__(self, sample: Sample, /) -> str | None:
        if _can_open(MIN_FREE_DESCRIPTORS):
            self._exhausted_since = None
            return None
        if self._exhausted_since is None:
            self._exhausted_since = sample.age
        duration = sample.age - self._exhausted_since
        reason = f"no file descriptor has been available for {format_duration(duration)}"
        return reason if duration >= MIN_DURATION else None


def _can_open(count: int) -> bool:
    try:
        with ExitStack() as stack:
            for _ in range(count):
                stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return not processes.lacks_descriptors(error)
    return True
