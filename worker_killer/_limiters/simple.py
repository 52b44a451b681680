"""The limits on request or job count and on age, and the user's custom limiters."""

from .._core.callbacks import CallbackRunner
from .._core.events import Limiter, Sample
from .._core.log import escape_text, log_exceptions
from .._core.units import format_duration
from .base import Limit


class MaxCount(Limit):
    """`max_requests`, or `max_jobs`."""

    def __init__(self, limit: float, unit: str) -> None:
        self.cause = f"max_{unit}"
        self.limit = max(1, round(limit))

    def __str__(self) -> str:
        return f"{self.cause}={self.limit}"

    def __call__(self, sample: Sample, /) -> str | None:
        if sample.requests < self.limit:
            return None
        return f"{sample.requests} reached the limit of {self.limit}"


class MaxAge(Limit):
    cause = "max_age"

    def __init__(self, limit: float) -> None:
        self.limit = limit

    def __str__(self) -> str:
        return f"max_age={format_duration(self.limit)}"

    def __call__(self, sample: Sample, /) -> str | None:
        if sample.age < self.limit:
            return None
        return f"{format_duration(sample.age)} reached the limit of {format_duration(self.limit)}"


class CustomLimiters(Limit):
    """The `limiters` option. An exception is logged. While a limiter blocks, none is called again."""

    cause = "limiter"

    def __init__(self, limiters: tuple[Limiter, ...], runner: CallbackRunner) -> None:
        self._runner = runner
        self._reason: str | None = None
        self._limiters = limiters
        self._sample_count = 0

    def __str__(self) -> str:
        return f"limiters={len(self._limiters)}"

    def __call__(self, sample: Sample, /) -> str | None:
        self._sample_count += 1
        if not self._runner.is_stuck:
            self._runner.run(lambda: self._call_limiters(sample))
        reason = self._reason
        if reason:
            self._reason = None
        return reason

    def _call_limiters(self, sample: Sample) -> None:
        for limiter in self._limiters:
            with log_exceptions(f"limiter {getattr(limiter, '__name__', type(limiter).__name__)}"):
                if reason := limiter(sample):
                    self._reason = escape_text(reason)
                    return

    def is_early_recycle(self, sample: Sample) -> bool:
        return self._sample_count == 1
