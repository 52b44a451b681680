"""Leaks in real libraries, each from a public bug report. `benchmarks.library_leaks` installs and serves them.

A case is a function that imports its library, and returns a function that handles one request given a unique
number. The comment `# leak` marks the app's line that adds to the retainer, in the cases that have one.
"""

from collections.abc import Callable
from dataclasses import dataclass

CASES = {}


@dataclass
class Case:
    create: Callable
    expected: str
    """A regex for the first retainer's name or, if none is named, for "cause:" plus the cause. Model-labelled."""
    report: str
    requirements: str
    """For pip, separated by spaces."""
    repeat_count: int
    """Calls for each request."""
    max_growth: str


def case(expected, report, requirements, repeat_count=1, max_growth="60MiB"):
    def register(create):
        CASES[create.__name__] = Case(create, expected, report, requirements, repeat_count, max_growth)
        return create

    return register
