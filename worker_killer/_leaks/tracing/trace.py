"""Run a trace in a serving worker, and add its result to a diagnosis."""

import time
from collections import Counter
from collections.abc import Callable

from ..._core.log import escape_text
from ..._core.threads import sleep
from .. import routes
from ..diagnosis import baseline
from ..diagnosis.result import Diagnosis, Retainer, TraceTarget
from ..diagnosis.source import format_location
from . import line_tracer
from .calls import CallTracker
from .containers import Containers
from .counters import CoroutineCounter, ExitHandlerCounter, ThreadCounter

POLL_INTERVAL = 0.1
REFRESH_CPU_FRACTION = 0.01  # of a core, for resolving a locator again
MAX_CALLS = 12  # The trace ends once this many requests or jobs have added to the container.
MIN_CALLS, MIN_CALLS_DURATION = 3, 5.0  # or this many, once this many seconds have passed since the first
MIN_LINE_FRACTION = 0.3  # of the calls, for a line to be reported
MIN_ROUTE_FRACTION = 0.8  # of that line's calls, for a route to be reported
MIN_INCREASES = 3  # polls at which a container of extension objects must have grown, not counting the first
MAX_SIZE_RATIO = 3  # between the bytes for each new entry in this worker and in the diagnosed one
OUTER_TIMEOUT = 4.0  # seconds without a hit, after which the containers inside the retainer's entries are counted too
_COUNTER_TYPES = {"threads": ThreadCounter, "coroutines": CoroutineCounter, "exit_handlers": ExitHandlerCounter}


class _Target:
    def __init__(self, target: TraceTarget) -> None:
        self.retainer = target.retainer
        self.locator = target.locator
        self.counter = _COUNTER_TYPES.get(target.locator.kind, Containers)(target.locator)
        self._next_refresh_at = 0.0
        self._increases: list[tuple[int, int]] = []
        """The length and the resident size at each poll that found a new maximum length."""

    def refresh(self) -> bool:
        """Resolve the locator if REFRESH_CPU_FRACTION allows. Return True if it matches other containers."""
        if time.monotonic() < self._next_refresh_at:
            return False
        started_at = time.thread_time()
        has_changed = self.counter.refresh()
        self._next_refresh_at = time.monotonic() + (time.thread_time() - started_at) / REFRESH_CPU_FRACTION
        return has_changed

    def grows_with_memory(self, resident: int) -> bool:
        """Return True once the container keeps growing, at about as many bytes for each entry as were diagnosed."""
        self.refresh()
        if (length := self.counter.get_length()) <= (self._increases[-1][0] if self._increases else 0):
            return False
        self._increases.append((length, resident))
        if len(self._increases) <= MIN_INCREASES:
            return False
        # Warmup allocates memory too, so only the later half is compared.
        first_length, first_resident = self._increases[(len(self._increases) - MIN_INCREASES) // 2]
        expected = (length - first_length) * self.retainer.bytes / max(1, self.retainer.entries or 0)
        return expected / MAX_SIZE_RATIO < resident - first_resident < expected * MAX_SIZE_RATIO


def trace_leak(
    diagnosis: Diagnosis, targets: list[TraceTarget], calls: CallTracker, should_stop: Callable[[], bool]
) -> bool:
    """Add to `diagnosis` what this worker observes of `targets`. Return False if that is nothing."""
    candidates = list(map(_Target, targets))
    is_native = bool(targets[0].retainer.native_type)
    if not (target := _wait_for_native_growth(candidates, should_stop) if is_native else candidates[0]):
        return False
    has_line = _trace_lines(target, calls, should_stop) and _apply_hits(target.retainer, calls)
    diagnosis.holders = [target.retainer, *(other for other in diagnosis.holders if other.name != target.retainer.name)]
    return is_native or has_line


def _wait_for_native_growth(candidates: list[_Target], should_stop: Callable[[], bool]) -> _Target | None:
    while not should_stop():
        resident = baseline.read_resident_size()
        if target := next((candidate for candidate in candidates if candidate.grows_with_memory(resident)), None):
            return target
        sleep(POLL_INTERVAL)
    return None


def _trace_lines(target: _Target, calls: CallTracker, should_stop: Callable[[], bool]) -> bool:
    """Collect hits in `calls`. Return False if another tool prevents that."""
    if line_tracer.find_other_tool():
        return False
    routes.track_django_routes()
    tracer = line_tracer.LineTracer(target.locator.name, calls.record_change, target.counter.claim_code)
    tracer.set_length_reader(target.counter.get_length)
    started_at = last_idle_at = time.monotonic()
    try:
        tracer.start()
        while not (should_stop() or tracer.is_exhausted or line_tracer.find_other_tool()):
            tracer.poll()
            if target.refresh():
                tracer.set_length_reader(target.counter.get_length)
            sleep(POLL_INTERVAL)
            calls.flush_background()
            if not calls.call_count:
                last_idle_at = time.monotonic()
                target.locator.includes_nested |= last_idle_at - started_at > OUTER_TIMEOUT
            if calls.call_count >= (MIN_CALLS if time.monotonic() - last_idle_at > MIN_CALLS_DURATION else MAX_CALLS):
                break
    finally:
        line_tracer.stop_monitoring()
    return True


def _apply_hits(retainer: Retainer, calls: CallTracker) -> bool:
    """Set the line and the route of `retainer` from the hits in `calls`. Return False if neither is clear."""
    hits = list(calls.hits)
    for line, count in Counter(line for line, _ in hits).most_common(1):
        if count < max(2, MIN_LINE_FRACTION * calls.call_count):
            break
        if line:
            retainer.source_line = format_location(*line)
            retainer.function = escape_text(line.code.co_name, 80)
        get_name = routes.Names()
        route_counts = Counter(get_name(key) for hit_line, key in hits if hit_line == line and key is not None)
        for route, route_count in route_counts.most_common(1):
            if route_count >= max(count / 2, MIN_ROUTE_FRACTION * route_counts.total()):
                retainer.route = route
    return bool(retainer.source_line or retainer.route)
