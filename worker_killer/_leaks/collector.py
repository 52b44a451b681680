"""Track garbage collections to find the requests whose garbage may still be uncollected.

Nothing here starts a collection, and no `gc.callbacks` hook runs our code in the middle of the app's.
"""

import gc
from collections import Counter
from collections.abc import Iterable

YOUNG, MIDDLE, OLD = range(3)


class Collector:
    """A collection frees the garbage of finished requests. A running request's objects are promoted to the next
    generation, and if they become garbage they remain until that generation is collected."""

    def __init__(self) -> None:
        self._stats = gc.get_stats()
        self._min_young_count, self._middle_count, _ = gc.get_count()
        self._young_increase = 0
        self._uncollected: list[Counter[str]] = [Counter(), Counter(), Counter()]
        """For each generation, the number of requests per route whose garbage may be in it."""
        self._freed_count = 0

    def has_run(self) -> bool:
        """Return True if a collection has run since `record_collections`. Cheap enough to call after every request."""
        return gc.get_count()[MIDDLE] != self._middle_count  # Each young collection adds 1; any other resets it.

    def record_collections(self, running: Iterable[str]) -> None:
        """Record the collections that occurred during the `running` routes."""
        before = self._stats
        self._stats = gc.get_stats()
        self._freed_count += sum(
            current["collected"] - previous["collected"] for current, previous in zip(self._stats, before, strict=True)
        )
        oldest = max((index for index in (YOUNG, MIDDLE, OLD) if self._stats[index] != before[index]), default=YOUNG)
        for generation in range(oldest + 1):
            self._uncollected[generation].clear()
        self._uncollected[min(oldest + 1, OLD)].update(running)
        self._min_young_count, self._middle_count, _ = gc.get_count()
        self._young_increase = 0

    def record_finished(self, requests: dict[str, int]) -> None:
        self._uncollected[YOUNG].update(requests)
        young = gc.get_count()[0]
        self._min_young_count = min(self._min_young_count, young)
        self._young_increase = young - self._min_young_count

    def take_freed(self) -> int:
        """Return the number of objects that collections have freed since the last call."""
        freed = self._freed_count
        self._freed_count = 0
        return freed

    def get_uncollected_counts(self) -> dict[str, int]:
        """Return, for each route, an upper bound on the requests whose garbage no collection has examined."""
        young, middle, old = (Counter(dict(counts)) for counts in self._uncollected)
        # A cycle takes at least one object, so there are no more such requests than there are new objects.
        capped = Counter({name: min(count, self._young_increase) for name, count in young.items()})
        return dict(capped + middle + old)
