"""Leak patterns modelled on public bug reports, and controls that grow without a leak. `served` runs one."""

from collections.abc import Callable
from dataclasses import dataclass

PATTERNS = {}


@dataclass
class LeakPattern:
    step: Callable
    """Called with a unique number and the framework's request."""
    expected: str
    """A regex for the first retainer's name, or "cause:" and a regex for the cause."""
    report: str
    """The GitHub issue or pull request whose mechanism it follows."""
    framework: str
    times: int
    """Calls for each request."""
    prepare: Callable | None
    """Runs at import."""


def pattern(expected, report, framework="flask", times=1, prepare=None):
    def register(step):
        PATTERNS[step.__name__] = LeakPattern(step, expected, report, framework, times, prepare)
        return step

    return register


def text(number, size=20_000):
    return f"secret{number:010}" * (size // 16)


def rows(number, count=50):
    return [{"id": number * 1000 + row, "name": f"secret {number} {row}", "price": row / 7} for row in range(count)]
