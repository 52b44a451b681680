"""The pool's store of windows: two files of JSON lines, the older of which is dropped when the newer is full."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from .._pool.store import PoolStore

FILE, OLDER_FILE = "leaks", "leaks-older"
FILE_SIZE = 320 * 1024


class Window(NamedTuple):
    seconds: float
    heap: int
    """Change in the C allocator's bytes in use."""
    rss: int
    """Change in the resident size."""
    finished: dict[str, int]
    in_flight: dict[str, int]
    """Change in the in-flight requests, whose memory is temporary."""
    freed: int = 0
    """Objects that the cycle collector freed."""


@dataclass
class Run:
    """The windows that one worker recorded between two samples."""

    request_count: int
    """The worker's request count at the end of the run."""
    heap_visible: bool
    windows: list[Window]
    pid: int = 0
    uncollected: dict[str, int] = field(default_factory=dict)
    """The worker's requests so far, by route, whose garbage no collection has examined."""


def append_run(pool: PoolStore, run: Run) -> None:
    names: dict[str, int] = {}

    def pack_counts(counts: dict[str, int]) -> list[int]:
        return [part for name, count in counts.items() for part in (names.setdefault(name, len(names)), count)]

    rows = [
        [round(seconds, 4), heap, rss, pack_counts(finished), pack_counts(in_flight), freed]
        for seconds, heap, rss, finished, in_flight, freed in run.windows
    ]
    fields = [run.request_count, run.heap_visible, run.pid, pack_counts(run.uncollected), list(names), rows]
    pool.append_line(FILE, OLDER_FILE, json.dumps(fields, separators=(",", ":")), FILE_SIZE)


def read_runs(pool: PoolStore) -> Iterator[Run]:
    """Yield the stored runs, newest first."""
    for line in reversed(b"".join(pool.read_files(OLDER_FILE, FILE)).splitlines()):
        with suppress(ValueError):  # a partly written line
            yield _parse_run(line)


def _parse_run(line: bytes) -> Run:
    request_count, heap_visible, pid, uncollected, names, rows = json.loads(line)

    def unpack_counts(packed: list[int]) -> dict[str, int]:
        return {names[index]: count for index, count in zip(packed[::2], packed[1::2], strict=True)}

    windows = [
        Window(seconds, heap, rss, unpack_counts(finished), unpack_counts(in_flight), freed)
        for seconds, heap, rss, finished, in_flight, freed in rows
    ]
    return Run(request_count, heap_visible, windows, pid, unpack_counts(uncollected))
