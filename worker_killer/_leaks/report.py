"""Estimate the bytes that each route retains in malloc's heap, from the recorded windows."""

import statistics
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from .._core.units import MIB, format_size
from .._pool.store import PoolStore
from . import window_store
from .regression import Fit, Row, sum_rows
from .suspects import Suspect, load_top_suspect, rank_suspects, save_top_suspect
from .table import FREED, IN_FLIGHT, TIME, Table
from .window_store import Run

MIN_Z_SCORE = 5.0  # standard errors; with 40 routes, chance alone exceeds this about once in 100,000 reports
MIN_RECENT_Z_SCORE = 3.0  # standard errors, in the last third of the windows alone
MIN_GROWTH = 256 * 1024  # bytes of RSS
MIN_RETAINED = 4 * MIB  # by one route; less may be warmup
MIN_EXPLAINED_FRACTION = 0.2  # No route is reported unless the suspects explain this fraction of the RSS growth.
GARBAGE_MARGIN = 1.25  # the factor by which a route must exceed all the garbage that could be its own
MAX_GROWTH_RATIO = 2.0  # times the heap's growth: a fit that claims this is wrong, as on an overloaded worker
MIN_SHARING_ROUTES = 5  # Fewer routes that all retain memory are reported one by one.
IDLE_RISE_COUNT = 6  # windows with RSS growth, among twice as many of the latest idle ones
MERGED_WINDOW_COUNT = 4  # windows in one row of the second fit, for slow requests and for leaks in some calls only

NO_GROWTH = "no growth seen"
IDLE_GROWTH = "grows without requests"
OUTSIDE_HEAP = "most of the RSS growth is not in blocks that malloc has allocated, so it is attributed to no route"
UNCLEAR = "no clear suspect among the routes or jobs"


@dataclass
class Report:
    conclusion: str
    suspects: list[Suspect] = field(default_factory=list)
    requests: int = 0
    growth: int = 0
    """RSS growth in bytes over the measured requests."""
    heap_visible: bool = True


def find_top_suspect(pool: PoolStore) -> str | None:
    """Return the top suspect route for a recycle's log record. The result is cached to limit CPU use to 0.2%."""
    expires_at, suspect = load_top_suspect(pool)
    if time.monotonic() >= expires_at:
        started_at = time.thread_time()
        suspects = build_report(window_store.read_runs(pool), max_windows=1200).suspects
        suspect = suspects[0] if suspects else None
        cache_duration = (time.thread_time() - started_at) * (500 if suspect else 100)
        save_top_suspect(pool, time.monotonic() + cache_duration, suspect)
    return str(suspect) if suspect else None


def build_report(newest_first: Iterable[Run], max_windows: int = 6000) -> Report:
    runs, count = [], 0
    for run in newest_first:
        runs.append(run)
        if (count := count + len(run.windows)) >= max_windows:
            break
    if not runs:
        return Report(NO_GROWTH)
    table = Table(runs)
    suspects, conclusion = _find_suspects_and_conclusion(table)
    return Report(conclusion, suspects, table.counts.total(), table.rss_growth, all(run.heap_visible for run in runs))


def _find_suspects_and_conclusion(table: Table) -> tuple[list[Suspect], str]:
    if table.rss_growth <= MIN_GROWTH:
        return [], NO_GROWTH
    idle = [window.rss for window in table.windows if not window.finished and not window.in_flight]
    is_growing_while_idle = sum(change > 0 for change in idle[-2 * IDLE_RISE_COUNT :]) >= IDLE_RISE_COUNT
    if is_growing_while_idle and sum(idle) - max(idle) > max(table.rss_growth / 2, MIN_GROWTH):
        return [], IDLE_GROWTH
    if table.rss_growth < MIN_RETAINED:
        return [], UNCLEAR
    if sum(window.heap for window in table.windows) < MIN_EXPLAINED_FRACTION * table.rss_growth:
        return [], OUTSIDE_HEAP
    if not table.counts or not (fit := table.fit(table.rows)):
        return [], UNCLEAR
    min_explained = max(MIN_EXPLAINED_FRACTION * table.rss_growth, MIN_RETAINED)
    analysis = _Analysis(table, fit)
    suspects = rank_suspects(analysis.find_suspects(), analysis.heap_growth, table.rss_growth)
    if sum(suspect.retained_bytes for suspect in suspects) >= min_explained:
        return suspects, str(suspects[0])
    if analysis.heap_growth >= min_explained and analysis.is_growth_by_time():
        return [], IDLE_GROWTH
    if analysis.heap_growth >= min_explained and analysis.is_shared_leak:
        size = format_size(min(analysis.heap_growth, table.rss_growth) / table.counts.total())
        return [], f"every route keeps memory, {size} per call on average: look at shared code, such as middleware"
    return [], UNCLEAR


class _Analysis:
    """A route's net allocation is a leak, or garbage that a later collection frees. Short windows cannot distinguish
    them, so a route is reported only if its net allocation exceeds all the garbage."""

    def __init__(self, table: Table, fit: Fit) -> None:
        self._table = table
        self._window_fit = fit
        self._totals = totals = sum_rows(fit.rows).x
        in_flight = [column + IN_FLIGHT for column in table.columns.values()]
        self.heap_growth = sum(row.y for row in fit.rows)
        """Excludes the memory of the requests that were in flight at the first or the last reading."""
        self.heap_growth -= sum(fit.coefficients[column] * totals.get(column, 0) for column in in_flight)
        self._garbage = self._estimate_garbage()
        self.is_shared_leak = False
        """Set by `find_suspects` if every frequent route retains memory."""

    def find_suspects(self) -> list[Suspect]:
        """Fit single windows; then, while growth is unexplained, merged ones, and those after a cache has filled."""
        suspects, table = self._find_significant(self._window_fit), self._table
        for rows in (table.merge_rows(MERGED_WINDOW_COUNT), _get_last_third(table.rows)):
            if sum(suspect.retained_bytes for suspect in suspects) < 0.8 * self.heap_growth and (
                fit := table.fit(rows)
            ):
                suspects = list({suspect.route: suspect for suspect in self._find_significant(fit) + suspects}.values())
        return suspects

    def is_growth_by_time(self) -> bool:
        fit = self._window_fit
        size = fit.coefficients[TIME] * self._totals[TIME]
        is_plausible = self.heap_growth / 2 + self._garbage < size < MAX_GROWTH_RATIO * self.heap_growth
        return is_plausible and _is_significant(fit, TIME, MIN_Z_SCORE) and self._is_persistent(fit, TIME)

    def _estimate_garbage(self) -> float:
        """Estimate garbage bytes from the collector's count, or from the routes' net allocation less the growth."""
        fit, totals = self._window_fit, self._totals
        counted = totals.get(FREED, 0) * max(0, -fit.coefficients[FREED])
        columns = [column for column in self._table.columns.values() if column in totals]
        significant = [column for column in columns if fit.coefficients[column] > 3 * fit.get_standard_error(column)]
        net_bytes = sum(fit.coefficients[column] * totals[column] for column in significant)
        largest_spike = max(0, -min(fit.residuals)) if not counted else 0  # It may predate the first reading.
        return max(counted, net_bytes - self.heap_growth - largest_spike)

    def _find_significant(self, fit: Fit) -> list[Suspect]:
        """Return the routes whose retention in `fit` is significant, persistent and more than garbage."""
        table = self._table
        fit, floor = self._remove_shared_growth(fit)
        suspects, undecided = [], 0.0
        for name, column in table.columns.items():
            count, per_request = table.counts[name], fit.coefficients[column] - floor
            if count < 5 or not MIN_RETAINED < per_request * count < MAX_GROWTH_RATIO * self.heap_growth:
                continue
            error = fit.get_robust_error(column)
            if per_request <= MIN_Z_SCORE * error or not self._is_persistent(fit, column):
                continue
            lower_bound = (per_request - 2 * error) * count
            max_garbage = self._garbage + min(table.uncollected[name], count) * per_request
            if lower_bound > GARBAGE_MARGIN * max_garbage:
                suspects.append((lower_bound - max_garbage, Suspect(name, round(per_request), round(error), count)))
            else:
                undecided = max(undecided, lower_bound - max_garbage)
        # A small leak is not named ahead of a larger one that has yet to clear the margin.
        return [suspect for excess, suspect in suspects if excess > undecided]

    def _remove_shared_growth(self, fit: Fit) -> tuple[Fit, float]:
        """Return the fit to use, and the bytes per request that are common to the routes, and so implicate none.

        At a steady request rate, growth with time is collinear with growth on every request. The fit then omits time.
        """
        could_be_time = MIN_Z_SCORE * fit.get_standard_error(TIME) * self._totals[TIME] > self.heap_growth
        if omits_time := could_be_time and not _is_significant(fit, TIME, MIN_Z_SCORE):
            rows = [Row(row.y, {column: x for column, x in row.x.items() if column != TIME}) for row in fit.rows]
            fit = Fit(rows, len(fit.coefficients))
        counts = {column: self._totals.get(column, 0) for column in self._table.columns.values()}
        frequent = [column for column, count in counts.items() if count >= max(counts.values()) / 10]
        median = max(0, statistics.median_low(fit.coefficients[column] for column in frequent))
        max_garbage = self._garbage + self._table.uncollected.total() * median
        is_shared = len(frequent) > 1 and all(
            fit.coefficients[column] > median / 4 and _is_significant(fit, column, MIN_RECENT_Z_SCORE)
            for column in frequent
        )
        min_shared_bytes = max(self.heap_growth / 2, GARBAGE_MARGIN * max_garbage)
        if is_shared and median * self._table.counts.total() > min_shared_bytes:
            self.is_shared_leak |= self._is_persistent(fit, max(frequent, key=counts.__getitem__))
        return fit, median if omits_time or (is_shared and len(frequent) >= MIN_SHARING_ROUTES) else 0

    def _is_persistent(self, fit: Fit, column: int) -> bool:
        """Return True if `column`, a route or time, still retains memory in the oldest workers, unlike a full cache."""
        rate, rows = fit.coefficients[column], fit.rows
        recent = self._table.fit(_get_last_third(rows))
        if not recent or recent.coefficients[column] < 0.6 * rate:
            return False
        # The last rows are too few for a fit of their own: compare `rate` with zero on them.
        start = len(rows) * 11 // 12
        retained = [rate * row.x.get(column, 0) for row in rows[start:]]
        max_residual = fit.outlier_threshold + max(retained)
        loss_difference = sum(
            min(abs(residual + size), max_residual) ** 2 - min(abs(residual), max_residual) ** 2
            for residual, size in zip(fit.residuals[start:], retained, strict=True)
        )
        return loss_difference >= 0 and _is_significant(recent, column, MIN_RECENT_Z_SCORE)


def _get_last_third(rows: list[Row]) -> list[Row]:
    return rows[len(rows) * 2 // 3 :]


def _is_significant(fit: Fit, column: int, min_z_score: float) -> bool:
    return fit.coefficients[column] > min_z_score * fit.get_robust_error(column)
