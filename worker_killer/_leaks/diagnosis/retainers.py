"""Select the nodes of a heap scan that retain most of the growth."""

import threading
import types
from array import array
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from . import objects
from .heap_scan import HeapScan

MANY_ENTRIES = 32  # A larger container is itself the retainer, unless one entry has most of its size.
MIN_CHAIN_LENGTH = 8  # occurrences of one type on a path
MAX_PATH_LENGTH = 100


class Candidate(NamedTuple):
    path: list[int]  # node indexes, root first
    amount: float
    chain_of: type | None = None


class Tree:
    """The total of `amounts` for each node's subtree."""

    def __init__(self, scan: HeapScan, amounts: Iterable[float]) -> None:
        self.scan = scan
        self.totals = totals = array("f")
        for index, amount in enumerate(amounts):
            totals.append(amount)
            if not index & 1023:
                scan.throttle()
        self.roots: list[int] = []
        parents = scan.parents
        for index in range(len(totals) - 1, -1, -1):
            if (parent := parents[index]) >= 0:
                totals[parent] += totals[index]
            else:
                self.roots.append(index)
            if not index & 1023:
                scan.throttle()

    def sum_roots(self, *kinds: str) -> float:
        return sum(self.totals[root] for root in self.roots if self.scan.nodes[root].kind in kinds)

    def get_path(self, index: int, max_length: int = MAX_PATH_LENGTH) -> list[int]:
        """Return the last `max_length` nodes of the path from a root to the node at `index`."""
        path: list[int] = []
        while index >= 0 and len(path) < max_length:
            path.append(index)
            index = self.scan.parents[index]
        return path[::-1]

    def find_candidates(self, min_amount: float) -> list[Candidate]:
        """Return the deepest paths whose subtrees total at least `min_amount`."""
        large_children: dict[int, list[int]] = {}
        for index, total in enumerate(self.totals):
            if total >= min_amount:
                large_children.setdefault(self.scan.parents[index], []).append(index)
            if not index & 2047:
                self.scan.throttle()
        paths = [[root] for root in large_children.get(-1, ()) if self.scan.nodes[root].kind != "garbage"]
        candidates: list[Candidate] = []
        while paths:
            path = paths.pop()
            if chain := self._detect_chain(path):
                candidates = [candidate for candidate in candidates if chain.path[-1] not in candidate.path] + [chain]
                paths = [other for other in paths if chain.path[-1] not in other]
                continue
            children = self._select_children(path, large_children.get(path[-1], []))
            paths += [[*path, child] for child in children]
            remainder = self.totals[path[-1]] - sum(self.totals[child] for child in children)
            if remainder >= min_amount:
                candidates.append(Candidate(self._trim_path(path), remainder))
        return candidates

    def _select_children(self, path: list[int], children: list[int]) -> list[int]:
        length = self.get_length(path)
        if length is not None and len(children) >= 3:
            return []
        if (length or 0) > MANY_ENTRIES or path[-1] in self.scan.scales:
            return [child for child in children if self.totals[child] > self.totals[path[-1]] / 2]
        return children

    def get_length(self, path: list[int]) -> int | None:
        """Return the length of the container at the end of `path`, or None for other objects and a `__dict__`."""
        value = self.scan.nodes[path[-1]]
        container = self.scan.kinds.get_info(value).container
        return container.__len__(value) if container and not self._is_namespace(path) else None

    def _is_namespace(self, path: list[int]) -> bool:
        value = self.scan.nodes[path[-1]]
        if len(path) <= 2 or type(value) is not dict:
            return False
        grandparent, parent = (self.scan.nodes[index] for index in path[-3:-1])
        # A `threading.local` has a dict of each thread's `__dict__`.
        is_thread_local = objects.is_instance(grandparent if type(parent) is dict else parent, threading.local)
        return is_thread_local or objects.get_dict(parent) is value

    def _detect_chain(self, path: list[int]) -> Candidate | None:
        nodes = self.scan.nodes
        links = [offset for offset in range(1, len(path)) if not self._is_namespace(path[: offset + 1])]
        counts = Counter(id(type(nodes[path[offset]])) for offset in links)
        for offset in links:
            cls = type(nodes[path[offset]])
            if counts[id(cls)] >= MIN_CHAIN_LENGTH or len(path) > MAX_PATH_LENGTH:
                return Candidate(path[: offset + 1], self.totals[path[offset]], cls)
        return None

    def _trim_path(self, path: list[int]) -> list[int]:
        """Shorten `path` so that a large item is reported as its container, and a `__dict__` or cell as its owner."""
        while len(path) > 2:
            is_item = self.get_length(path[:-1]) is not None and (self.get_length(path) or 0) <= MANY_ENTRIES
            is_argument = len(path) > 3 and type(self.scan.nodes[path[-3]]) is types.FunctionType
            if not self._is_namespace(path) and (is_argument or not is_item):
                break
            path = path[:-1]
        return path
