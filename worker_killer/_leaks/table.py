"""The pool's windows, laid out as rows for a regression."""

from collections import Counter
from itertools import batched

from .regression import Fit, Row, sum_rows
from .routes import OTHER
from .window_store import Run, Window

MAX_ROUTES = 40
TIME, FREED = 0, 1  # the first columns: seconds, and objects that the collector freed
FINISHED, IN_FLIGHT = range(2)  # then these for each route


class Table:
    def __init__(self, newest_first: list[Run]) -> None:
        newest_first = _drop_startup_runs(newest_first)
        ordered = sorted(newest_first, key=lambda run: run.request_count)
        self.windows = [window for run in ordered for window in run.windows]
        """Sorted by the worker's request count, so the last are from the oldest workers."""
        self.rss_growth = sum(window.rss for window in self.windows)
        self.counts: Counter[str] = Counter()
        for window in self.windows:
            self.counts.update(window.finished)
        self.uncollected: Counter[str] = Counter()
        """Requests per route whose garbage no collection has examined."""
        for run in {run.pid: run for run in reversed(newest_first)}.values():
            self.uncollected.update(run.uncollected)
        self.columns = {name: 2 + 2 * index for index, name in enumerate(self._select_routes())}
        self._rows_by_run = [[self._build_row(window) for window in run.windows] for run in ordered]
        self.rows = [row for rows in self._rows_by_run for row in rows]

    def _select_routes(self) -> list[str]:
        """Return at most MAX_ROUTES routes to fit: the busiest, and those whose windows grew most per request."""
        growth_by_route: Counter[str] = Counter()
        for window in self.windows:
            growth_by_route.update(dict.fromkeys(window.finished, window.heap))
        by_growth = sorted(self.counts, key=lambda name: -growth_by_route[name] / (self.counts[name] + 3))
        mixed = (name for pair in zip(by_growth, dict(self.counts.most_common()), strict=True) for name in pair)
        names = list(dict.fromkeys(mixed))[:MAX_ROUTES]
        return [*names, OTHER] if len(self.counts) > MAX_ROUTES and OTHER not in names else names

    def _build_row(self, window: Window) -> Row:
        x = {TIME: window.seconds}
        if window.freed:
            x[FREED] = window.freed
        self._add_counts(x, window.finished, FINISHED)
        self._add_counts(x, window.in_flight, IN_FLIGHT)
        return Row(window.heap, x)

    def _add_counts(self, x: dict[int, float], counts: dict[str, int], offset: int) -> None:
        for name, count in counts.items():
            if column := self.columns.get(name) or self.columns.get(OTHER):
                x[column + offset] = x.get(column + offset, 0.0) + count

    def merge_rows(self, window_count: int) -> list[Row]:
        """Return the rows, with each `window_count` consecutive windows of a worker summed."""
        return [sum_rows(batch) for rows in self._rows_by_run for batch in batched(rows, window_count, strict=False)]

    def fit(self, rows: list[Row]) -> Fit | None:
        """Return the fit of `rows`, or None if there are too few."""
        used = len({column for row in rows for column, value in row.x.items() if value})
        return Fit(rows, 2 + 2 * len(self.columns)) if len(rows) >= 1.5 * used + 8 else None


def _drop_startup_runs(newest_first: list[Run]) -> list[Run]:
    """Drop each worker's runs before its first finished request, whose imports would look like idle growth."""
    first_busy = {
        run.pid: index for index, run in enumerate(newest_first) if any(window.finished for window in run.windows)
    }
    return [run for index, run in enumerate(newest_first) if index <= first_busy.get(run.pid, index)]
