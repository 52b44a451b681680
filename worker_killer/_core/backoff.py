"""Exponential backoff."""


def compute_backoff(failure_count: int, *, initial: float, maximum: float) -> float:
    """Return 0 with no failure, `initial` after one, and twice as much after each further one, up to `maximum`."""
    if failure_count < 1:
        return 0.0
    exponent = min(failure_count - 1, 30)
    return min(initial * 2.0**exponent, maximum)
