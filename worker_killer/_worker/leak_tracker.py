"""Running the route report and the diagnosis for one worker."""

import math
from contextlib import suppress

from .._core.counter import RequestCounter
from .._core.events import Sample
from .._core.log import escape_text, log_exceptions
from .._core.units import format_size
from .._leaks import diagnosis_store, window_store
from .._leaks.recorder import Recorder
from .._limiters.sampler import MemorySampler
from .._pool.store import PoolStore
from .._pool.worker_record import MEMORY_CAUSES, RecycleReason
from .diagnoser import Diagnoser
from .reporter import Reporter

STORE_INTERVAL = 0.5  # the minimum time between two writes of window_store
EARLY_COUNTS = (250, 500, 1000, 2000, 4000)  # so that a busy worker's growth is seen before its first timed sample


class LeakTracker:
    def __init__(
        self, store: PoolStore | None, sampler: MemorySampler, counter: RequestCounter, reporter: Reporter
    ) -> None:
        """Without a `store`, the leak report is off."""
        self._store = store
        self._sampler = sampler
        self._counter = counter
        self._reporter = reporter
        self._recorder = Recorder(sampler.record.baseline_rss, self._store_evidence) if store else None
        self.diagnoser = Diagnoser(store, sampler, counter, reporter) if store else None
        self._next_store_age = 0.0
        sampler.record.reports_leaks = store is not None
        counter.set_tracking(tracks_calls=counter.tracks_calls, recorder=None)

    @property
    def next_count(self) -> float:
        """The request count at which `update` should next be called."""
        if not self._recorder:
            return math.inf
        return next((count for count in EARLY_COUNTS if count > self._sampler.record.requests), math.inf)

    def update(self, sample: Sample) -> None:
        """Store what was recorded, and have requests recorded for as long as memory grows."""
        if not self._recorder or not self.diagnoser:
            return
        with log_exceptions("the diagnosis"), suppress(OSError):
            self.diagnoser.handle_requests()
        call_tracker = self.diagnoser.call_tracker
        is_paused = self.diagnoser.is_running  # what a diagnosis allocates must not be attributed to a route
        if sample.age >= self._next_store_age or not self._counter.recorder or is_paused or call_tracker:
            self._next_store_age = sample.age + STORE_INTERVAL
            with log_exceptions("the leak report"):
                recorder = self._recorder if self._recorder.tick(sample, paused=is_paused) else None
                if call_tracker:
                    call_tracker.next_recorder = recorder
                self._counter.set_tracking(tracks_calls=self._counter.tracks_calls, recorder=call_tracker or recorder)

    def find_suspect_route(self, sample: Sample) -> str | None:
        """Return the pool's likeliest leak. The analysis takes a moment, so a nearly full container skips it."""
        with log_exceptions("the leak report"), suppress(OSError):
            if self._recorder and self._store:
                from .._leaks.report import find_top_suspect

                self._recorder.flush(sample)
                return None if self._sampler.read_container_memory().is_nearly_full else find_top_suspect(self._store)
        return None

    def format_suspect(self, reason: RecycleReason) -> str | None:
        """Return the suspect route, or else the last diagnosis's variable, line and route."""
        if not self._reporter.suspect and reason.cause in MEMORY_CAUSES and self._store:
            with suppress(OSError):
                if retainer := diagnosis_store.find_leading_retainer(self._store):
                    text = f"{retainer.name}, which retained {format_size(retainer.bytes)} at the last diagnosis"
                    text += f", added to by {retainer.source_line}" if retainer.source_line else ""
                    return escape_text(f"{text}, on {retainer.route}" if retainer.route else text, 600)
        return self._reporter.suspect

    def _store_evidence(self, run: window_store.Run) -> None:
        if self._store:
            with suppress(OSError):
                window_store.append_run(self._store, run)
