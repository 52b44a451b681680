"""Routes that retain memory, and each one's fraction of the growth."""

from dataclasses import astuple, dataclass, replace

from .._core.units import format_size
from .._pool.store import PoolStore


@dataclass(frozen=True)
class Suspect:
    route: str
    bytes_per_request: int
    error: int
    """The standard error of `bytes_per_request`."""
    requests: int
    share: float = 0.0
    """This route's fraction of the measured RSS growth."""

    def __str__(self) -> str:
        return f"{self.route} keeps {format_size(self.bytes_per_request)} per call"

    @property
    def retained_bytes(self) -> int:
        return self.bytes_per_request * self.requests


def rank_suspects(suspects: list[Suspect], heap_growth: float, rss_growth: float) -> list[Suspect]:
    """Return `suspects` by retained bytes, descending, scaled so that their sum exceeds neither growth.

    An excess is garbage or untouched pages. It may belong to any one suspect, so it widens each one's `error`.
    """
    total_bytes = sum(suspect.retained_bytes for suspect in suspects)
    excess = max(0, total_bytes - min(heap_growth, rss_growth))
    ranked = []
    for suspect in sorted(suspects, key=lambda suspect: -suspect.retained_bytes):
        size = int(suspect.bytes_per_request * (1 - excess / total_bytes))
        error = max(suspect.error, round(excess / suspect.requests / 2))
        share = int(1000 * size * suspect.requests / rss_growth) / 1000
        ranked.append(replace(suspect, bytes_per_request=size, error=error, share=share))
    return ranked


def save_top_suspect(pool: PoolStore, expires_at: float, suspect: Suspect | None) -> None:
    pool.write("suspect", (expires_at, suspect and astuple(suspect)))


def load_top_suspect(pool: PoolStore) -> tuple[float, Suspect | None]:
    """Return the time at which the saved result should be recomputed, and that result."""
    expires_at, fields = pool.read("suspect") or (0, None)
    return expires_at, Suspect(*fields) if fields else None
