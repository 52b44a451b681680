"""Resolve a `Locator` to containers in this process, and read their length without running the app's code."""

import functools
import gc
import operator
import sys
from array import array
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any

from ..diagnosis import objects
from ..diagnosis.objects import TypeInfoCache
from ..diagnosis.paths import LRU_CACHE
from ..diagnosis.result import Locator
from .counters import Counter

MAX_OBJECTS = 1000  # that one step of a locator may match
MAX_CONTAINERS = 32  # as each one adds to the cost of every event
NESTED_DEPTH = 3
_SKIPPED_TYPES = (*objects.CODE_TYPES, str, bytes, int, float)


class Containers(Counter):
    """The containers that `locator` matches. They may not exist yet in a new worker, so `refresh` is repeated."""

    def __init__(self, locator: Locator) -> None:
        super().__init__(locator)
        self._kinds = TypeInfoCache()
        self._ids: set[int] = set()

    def refresh(self) -> bool:
        is_assigned = self._locator.kind != "container"
        matches = self._find_roots()
        for attribute, type_name in self._locator.steps[: -1 if is_assigned else None]:
            children = (child for value in matches for child in self._get_children(value, attribute))
            typed = (child for child in children if type_name in self._kinds.get_info(child).class_names)
            matches = list({id(child): child for child, _ in zip(typed, range(MAX_OBJECTS), strict=False)}.values())
        outer_ids = set(map(id, matches))
        if self._locator.includes_nested and not is_assigned:
            matches = list(self._iter_nested(matches))
        get_reader = self._get_variable_reader if is_assigned else self._get_length_reader
        readers = {id(value): reader for value in matches if (reader := get_reader(value))}
        ids = set(sorted(readers, key=lambda key: (key not in outer_ids, -readers[key]()))[:MAX_CONTAINERS])
        if ids == self._ids:
            return False
        self._ids = ids
        selected = [readers[address] for address in ids]
        self.get_length = selected[0] if len(selected) == 1 else lambda: sum(map(operator.call, selected))
        return True

    def _find_roots(self) -> list[Any]:
        if not self._locator.function:
            return [sys.modules.get(self._locator.root)]
        frames = (frame for innermost in sys._current_frames().values() for frame in objects.iter_frames(innermost))
        matching = (frame for frame in frames if frame.f_code.co_qualname == self._locator.function)
        return [value for frame in matching for name, value in objects.get_locals(frame) if name == self._locator.root]

    def _get_children(self, value: Any, attribute: str | None) -> list[Any]:
        if attribute:
            child = dict.get(objects.get_dict(value) or {}, attribute)
            return [dict(objects.iter_slots(value)).get(attribute) if child is None else child]
        info = self._kinds.get_info(value)
        if info.container:
            return [item for column in objects.sample_items(value, info.container, MAX_OBJECTS) for item in column]
        members = objects.get_entries(objects.get_dict(value) or {}, MAX_OBJECTS)
        return [*(member for _, member in members), *objects.get_referents(value, info)[:MAX_OBJECTS]]

    def _iter_nested(self, values: list[Any]) -> Iterator[Any]:
        """Yield `values`, and their items and attributes to NESTED_DEPTH."""
        yield from values
        for _ in range(NESTED_DEPTH):
            values = [child for value in values[: 2 * MAX_CONTAINERS] for child in self._get_children(value, None)]
            values = [value for value in values if not objects.is_instance(value, _SKIPPED_TYPES)][:MAX_OBJECTS]
            yield from values

    def _get_length_reader(self, value: Any) -> Callable[[], int] | None:
        info = self._kinds.get_info(value)
        if type(value) is LRU_CACHE:
            return lambda: LRU_CACHE.cache_info(value).currsize
        if type(value) is SimpleQueue:
            return value.qsize
        if info.container:
            return functools.partial(info.container.__len__, value)
        return (
            functools.partial(info.size, value)
            if info.is_stream or objects.is_instance(value, (bytearray, array))
            else None
        )

    def _get_variable_reader(self, owner: Any) -> Callable[[], int] | None:
        """Return a reader for the size of the value, or the length of the chain, at the last step from `owner`."""
        attribute, type_name = self._locator.steps[-1]
        members, container = objects.get_dict(owner) or {}, self._kinds.get_info(owner).container
        if container and container.__len__(owner) > MAX_CONTAINERS:
            return None

        def get_values() -> list[Any]:
            values = (
                [dict.get(members, attribute)] if dict.__contains__(members, attribute) else gc.get_referents(owner)
            )
            return [value for value in values if type_name in self._kinds.get_info(value).class_names]

        if self._locator.kind == "value":
            return lambda: sum(self._kinds.get_info(value).size(value) for value in get_values())
        # A chain keeps its earlier heads alive, so an id that comes back means that links have been removed.
        lengths: dict[tuple[int, ...], int] = {}
        return lambda: lengths.setdefault(tuple(map(id, get_values())), len(lengths))
