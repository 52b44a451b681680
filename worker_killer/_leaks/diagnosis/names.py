"""Describe a retainer: its name, type, contents and the source lines that use it."""

import atexit
import re
import sys
import types
from collections import Counter
from queue import SimpleQueue
from typing import Any

from ..._core.log import escape_text
from ..._system.sources import is_app_source
from . import objects, threads
from .objects import get_type_attr
from .paths import EVENT_LOOP, LRU_CACHE, Path
from .result import THREADS, Locator, Retainer, TraceTarget
from .retainers import MANY_ENTRIES, Candidate, Tree
from .source import Locations, Source, format_location, is_generated

MAX_LOCATIONS = 3
MIN_THREAD_FRACTION = 0.25  # of the new threads, for one kind to be named: a client may start several kinds
_IMMUTABLE_TYPES = {"str", "bytes", "tuple", "frozenset", "frozendict", "ndarray"}


class Namer:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._scan = tree.scan
        running = [node.location[0] for node in map(self._scan.nodes.__getitem__, tree.roots) if node.location]
        self._source = Source([*self._scan.codes, *running], self._scan.throttle)

    def get_type_name(self, cls: type) -> str:
        """Return the name of the first class in the MRO of `cls` whose name is not derived from data."""
        for base in get_type_attr(cls, "__mro__"):
            name = str.__str__(get_type_attr(base, "__name__"))
            if objects.is_c_type(base) or self._source.has_class(name):
                return escape_text(name, 60)
        return "object"

    def build_retainer(self, candidate: Candidate) -> Retainer:
        values = [self._scan.nodes[index] for index in candidate.path]
        if len(values) > 1 and type(values[-2]) is LRU_CACHE:  # its own dictionary
            values.pop()
        path = Path(values[0], values[1:], self._source, self._scan.kinds)
        used_in = list(dict.fromkeys(format_location(code, line) for code, line in path.used_in))[:MAX_LOCATIONS]
        type_name = self.get_type_name(type(values[-1]))
        retainer = Retainer(escape_text(path.name, 200), int(candidate.amount), type_name, used_in=used_in)
        if candidate.chain_of:
            retainer.type = f"chain of {self.get_type_name(candidate.chain_of)}"
        elif len(values) == 1:
            members = (self._scan.nodes[index] for index in self._find_large_children(candidate.path[0]))
            retainer.type = f"mostly {self._find_common_type(list(members)) or 'small objects'}"
        else:
            self._count_entries(retainer, values[-1])
        locations = self._find_suspension_points(candidate)
        for code, line in sorted(locations, key=lambda location: not is_app_source(location[0].co_filename))[:1]:
            retainer.waiting_in = f"{escape_text(code.co_qualname, 80)} at {format_location(code, line)}"
        modules = (dict.get(objects.get_dict(type(value)) or {}, "__module__") for value in values[1:][-3:])
        if retainer.waiting_in and any(map(objects.is_own_module, modules)):  # tasks retained by the drain
            retainer.name = EVENT_LOOP
            retainer.used_in = []
        return retainer

    def build_trace_target(self, retainer: Retainer, candidate: Candidate) -> TraceTarget | None:
        """Return how a live worker finds `retainer`, or None if it has no variable or no length to observe."""
        root, *values = (self._scan.nodes[index] for index in candidate.path)
        has_variable = root.kind in ("module", "variable") and values
        # A task adds its own timer or future, so the line that creates the task is traced.
        is_filled_by_tasks = retainer.name.startswith(EVENT_LOOP) or retainer.entry_type == "Future"
        if retainer.waiting_in and (is_filled_by_tasks or not has_variable):
            code, _ = self._find_suspension_points(candidate)[0]
            locator = Locator(code.co_filename, code.co_qualname, [], code.co_name, False, "coroutines")
            return TraceTarget(retainer, locator)
        if root.kind == "c" and values and _is_exit_handler_list(values[-1]):
            return TraceTarget(retainer, Locator("atexit", None, [], "atexit", False, "exit_handlers"))
        if not has_variable or retainer.name == EVENT_LOOP:
            return None
        if not root.location:
            values.insert(0, sys.modules.get(root.name))
        steps = []
        owner, *descendants = values
        for value in descendants:
            if value is not objects.get_dict(owner):  # A `__dict__` may not exist in another worker.
                attribute = next(filter(self._source.has_name, objects.find_attribute_names(owner, value)), None)
                steps.append((attribute, self.get_type_name(type(value))))
                owner = value
        function = root.location[0].co_qualname if root.location else None
        name = re.findall(r"\w+", retainer.name)[-1]
        includes_nested = (retainer.entries or 0) <= MANY_ENTRIES and not retainer.native_type
        locator = Locator(root.name, function, steps, name, includes_nested)
        if steps and (
            candidate.chain_of or (retainer.type in _IMMUTABLE_TYPES and not (retainer.entries and includes_nested))
        ):
            locator.kind = "chain" if candidate.chain_of else "value"
        return TraceTarget(retainer, locator)

    def build_thread_target(self, new_count: int) -> TraceTarget | None:
        """Return the most common kind of thread, unless most of the `new_count` threads were started by C code."""
        running = threads.list_threads()
        by_kind: dict[tuple[int, int], list[Any]] = {}
        for thread in running:
            by_kind.setdefault((id(type(thread)), id(threads.get_callback_code(thread))), []).append(thread)
        members = max(by_kind.values(), key=len)
        if len(members) < MIN_THREAD_FRACTION * new_count:
            return None
        code = threads.get_callback_code(members[0])
        function = code.co_qualname if code and not is_generated(code) else None
        locator = Locator(self.get_type_name(type(members[0])), function, [], "_limbo", False, "threads")
        return TraceTarget(Retainer(THREADS, 0, "dict", len(members), self._find_common_type(members)), locator)

    def _find_large_children(self, parent: int) -> list[int]:
        """Return the larger children of `parent` among the next 50,000 nodes."""
        parents = self._scan.parents
        children = [node for node in range(parent + 1, min(parent + 50_000, len(parents))) if parents[node] == parent]
        total = sum(self._tree.totals[index] for index in children)
        return [index for index in children if self._tree.totals[index] > total / len(children) / 2]

    def _count_entries(self, retainer: Retainer, value: Any) -> None:
        if container := self._scan.kinds.get_info(value).container:
            retainer.entries = container.__len__(value)
            *keys, items = objects.sample_items(value, container, 200)
            items = [item[0] for item in items] if _is_exit_handler_list(value) else items
            retainer.entry_type = self._find_common_type(items) or self._find_common_type(keys[0] if keys else [])
        elif type(value) is LRU_CACHE:
            retainer.type = "lru_cache"
            retainer.entries = LRU_CACHE.cache_info(value).currsize
        elif type(value) is SimpleQueue:
            retainer.entries = value.qsize()

    def _find_common_type(self, items: list[Any]) -> str | None:
        classes = {id(type(item)): type(item) for item in items if item is not None}
        counts = Counter(id(type(item)) for item in items if item is not None)
        if not counts:
            return None
        cls = classes[counts.most_common(1)[0][0]]
        codes = Counter(threads.get_callback_code(item) for item in items if type(item) is cls)
        for code, count in codes.most_common(1):
            if code and count > codes.total() / 2 and not is_generated(code):
                return f"{self.get_type_name(cls)} {escape_text(code.co_qualname, 80)}"
        return self.get_type_name(cls)

    def _find_suspension_points(self, candidate: Candidate) -> Locations:
        """Return where the tasks, generators or greenlets with over a third of `candidate` wait, outermost first."""
        scan = self._scan
        suspendable = {key for key, info in scan.kinds.items() if info.frame}
        amounts: Counter[tuple[types.CodeType, int]] = Counter()
        for index in range(candidate.path[-1], len(scan.nodes)):
            if not index & 511:
                scan.throttle()
            value = scan.nodes[index]
            if id(type(value)) in suspendable and self._is_descendant(index, candidate.path[-1]):
                get_frame = scan.kinds.get_info(value).frame
                frames = list(objects.iter_frames(get_frame(value) if get_frame else None))
                for frame in [frame for frame in frames if is_app_source(frame.f_code.co_filename)][:1] or frames[:1]:
                    amounts[frame.f_code, frame.f_lineno or 0] += int(self._tree.totals[index])
        return [location for location, amount in amounts.most_common() if amount > candidate.amount / 3]

    def _is_descendant(self, index: int, ancestor: int) -> bool:
        for _ in range(50):
            if index <= ancestor:
                break
            index = self._scan.parents[index]
        return index == ancestor


def _is_exit_handler_list(value: Any) -> bool:
    """Return True for the list in which `atexit` keeps a function, its arguments and its keywords for each handler."""
    if type(value) is not list or len(value) != atexit._ncallbacks():
        return False
    return all(type(item) is tuple and len(item) == 3 and type(item[1]) is tuple for item in value)
