"""What the built-in limits share. Each is a `Limiter`: given a sample, it returns why to recycle the worker."""

import math

from .._core.events import Sample
from .._core.units import MemoryFraction


class Limit:
    """A `Limiter` with a name. `str()` returns its part of the worker's start line."""

    cause: str
    """One of CAUSES."""

    def __call__(self, sample: Sample, /) -> str | None:
        raise NotImplementedError

    def is_early_recycle(self, sample: Sample) -> bool:
        """Return True if a replacement would reach this limit at once too. Called when the limit is reached."""
        return False


def get_lowest_limit(limits: tuple[float, ...], total: float = 0) -> float:
    """Return the lowest of `limits`, with percentages taken of `total`; infinity if there is none."""
    return min((limit * total if isinstance(limit, MemoryFraction) else limit for limit in limits), default=math.inf)
