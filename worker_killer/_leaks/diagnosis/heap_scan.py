"""A breadth-first heap scan that sums the sizes of new objects. An object belongs to its first referrer.

It samples large containers, and leaves out what seldom grows, such as the metadata of classes. `exact_scan` adds those.
"""

import sys
import types
from array import array
from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from . import objects
from .address_set import AddressSet
from .baseline import Baseline
from .objects import LEAVES, TypeInfoCache
from .referents import ReferentFilter
from .sizes import LARGE_OBJECT, MAX_SMALL_BYTES, SizeMeter
from .throttle import Throttle

LARGE_LENGTH = 256  # a longer container is deferred, so that objects shared by its items are found elsewhere first
SAMPLE_SIZE, SAMPLE_NODES = 2000, 20_000  # per large container: sampled items, and their descendants
PILOT_SIZE = 64  # items of a long or preloaded container, which is sampled further only if they lead to new objects
NESTED_LENGTH, NESTED_SAMPLE = 64, 32  # the same for a container inside a sampled item
DENSE_ITEMS, DENSE_SAMPLE = 20_000, 8  # once small new containers have had this many items, they are sampled too
DENSE_METADATA, METADATA_STRIDE = 2000, 8  # After this many new objects that describe code, they are sampled too.
NODE_BYTES, MAX_MEMORY_FRACTION, MIN_MAX_NODES = 44, 0.025, 80_000
MAX_DEPTH = 20_000


@dataclass(eq=False)
class Root:
    """A placeholder node at the top of a tree."""

    kind: Literal["module", "variable", "c", "garbage"]
    name: str = ""
    location: tuple[types.CodeType, int] | None = None
    contents: Any = ()
    """A module's globals, or a list of the children."""


class HeapScan:
    """The tree is kept in parallel arrays: node objects would use memory and trigger garbage collection."""

    def __init__(self, baseline: Baseline, throttle: Throttle, resident: int) -> None:
        """`resident` is the size of the process, which limits that of the tree."""
        self.baseline = baseline
        self.throttle = throttle
        self.kinds = TypeInfoCache()
        self.nodes: list[Any] = []
        self.parents = array("i")
        self.small = array("f")
        """New bytes in Python's arenas: a node's own, and those of its leaves."""
        self.large = array("f")
        """New bytes in malloc's heap, counted like `small`."""
        self.scales: dict[int, float] = {}
        """For a sampled container: how many items each sampled item represents."""
        self.arenas: set[int] = set()
        """The 1 MiB address ranges that contain new small objects."""
        self.codes: list[types.CodeType] = []
        self.chain_ends: list[int] = []
        """Nodes at which the scan reached MAX_DEPTH."""
        self.is_truncated = False
        """True if the tree reached its size limit, so that some nodes were not expanded."""
        self.seen = AddressSet()
        self.meter = SizeMeter(baseline)
        self.filter = ReferentFilter(baseline, self.kinds, self.seen, self.codes)
        self._max_nodes = max(MIN_MAX_NODES, int(resident * MAX_MEMORY_FRACTION / NODE_BYTES))
        self._references = array("I")
        """The reference count of each node."""
        self._repeat_references: dict[int, float] = {}
        """By id, for new objects in a sample: the number of references encountered after the first."""
        self._nested_scale = array("f")
        """The product of the scales above a node, without that of the outermost container."""
        self._depths = array("H")
        self._next = 0
        self._deferred: list[int] = []
        self._in_sample = False
        self._new_items = 0
        """The item count of new containers too small to be deferred."""
        self._metadata_count = 0
        for internal in (self, vars(self), *vars(self).values()):
            self.seen.add(id(internal))

    def is_new(self, value: object) -> bool:
        return not bisect(self.baseline.bounds, id(value)) & 1

    def add_root(self, root: Root) -> int:
        """Add `root`, which is expanded with the other queued nodes, and return its index."""
        self.seen.add(id(root))
        self._append_node(root, -1, 1, 1.0, 0)
        return len(self.nodes) - 1

    def extend_node_limit(self) -> None:
        """Allow further roots to be expanded, even if the tree has reached its limit."""
        self._max_nodes = len(self.nodes) + SAMPLE_NODES

    def _append_node(self, value: object, parent: int, references: int, scale: float, depth: int) -> None:
        self.nodes.append(value)
        self.parents.append(parent)
        self._references.append(references if 0 < references < 1 << 30 else 1)
        self._nested_scale.append(scale)
        self._depths.append(depth)
        self.small.append(0)
        self.large.append(0)

    def expand_queued(self) -> None:
        """Expand all queued nodes, deferring large containers."""
        nodes = self.nodes
        max_nodes = self._max_nodes + 2 * SAMPLE_NODES * self._in_sample
        while self._next < len(nodes):
            if not self._next & 31:
                self.throttle()
                self.is_truncated |= len(nodes) > max_nodes
                if self.throttle.stop_reason or len(nodes) > max_nodes:
                    self._next = len(nodes)
                    return
            self._next += 1
            self._expand(self._next - 1)

    def sample_deferred(self) -> None:
        """Sample the large containers, beginning with those that have the most new items."""
        self._in_sample = True
        new_counts = {index: self._estimate_new_items(index) for index in self._deferred}
        for index in sorted(new_counts, key=lambda index: -new_counts[index]):
            if not self.throttle.stop_reason:
                self._sample_large(index, has_new_items=new_counts[index] > 0)
        self._deferred.clear()
        self._in_sample = False

    def charge(self, index: int, address: int, size: int, multiplier: float = 1.0) -> None:
        if size <= MAX_SMALL_BYTES:
            self.small[index] += (size + 15 & -16) * multiplier
            self.arenas.add(address >> 20)
        else:
            self.large[index] += size * multiplier

    def _add_children(self, parent: int, children: list[Any], scale: float) -> None:
        """Add `children` under `parent`, each representing `scale` objects. This is the hot loop."""
        seen, bounds, leaves = self.seen, self.baseline.bounds, LEAVES
        for child in children:
            if child is None:
                continue
            address, cls = id(child), type(child)
            if cls is str and bisect(bounds, address) & 1:
                continue
            size_of: Callable[[Any], int] | None = leaves.get(id(cls))
            if not size_of and (cls is list or cls is dict or cls is set) and not child:
                size_of = sys.getsizeof
            if size_of:
                is_old = bisect(bounds, address) & 1
                if is_old and cls is not bytearray:
                    continue
                if (size := size_of(child)) < LARGE_OBJECT:  # `children` and `child` each have one reference.
                    self.charge(parent, address, size, (not is_old) * scale / (sys.getrefcount(child) - 2 or 1))
                    continue
            bitmap, offset, bit = seen[address >> 20], address >> 8 & 4095, 1 << (address >> 5 & 7)
            if bitmap[offset] & bit:
                if self._in_sample and not bisect(bounds, address) & 1:
                    repeats = self._repeat_references
                    repeats[address] = repeats.get(address, 0) + self._nested_scale[parent] * scale
            elif not bisect(bounds, address) & 1 or not self.filter.is_inert(child, cls):
                bitmap[offset] |= bit
                references, depth = sys.getrefcount(child) - 2, self._depths[parent] + 1
                self._append_node(child, parent, references, self._nested_scale[parent] * scale, depth)

    def _expand(self, index: int) -> None:
        value = self.nodes[index]
        cls = type(value)
        if cls is Root:
            is_module = value.kind == "module"
            self._add_in_batches(index, self.filter.get_globals(value.contents) if is_module else value.contents[:])
            return
        if self._depths[index] > MAX_DEPTH:
            self.chain_ends.append(index)
            return
        if cls is types.CodeType:
            self.codes.append(value)
        info = self.kinds.get(id(cls)) or self.kinds.get_info(value)
        length = info.container.__len__(value) if info.container else 0
        children = []
        if info.is_metadata and not self._in_sample and self._nested_scale[index] == 1:
            children = self._sample_metadata(index, objects.get_referents(value, info))
        elif length <= DENSE_SAMPLE or not self._try_sample(index, info.container, value, length):
            children = self.filter.get_children(value, info)
            if len(children) <= 2 * LARGE_LENGTH or not self._try_sample(index, list, children, len(children)):
                self._add_children(index, children, 1.0)
        if size := self.meter.get_new_bytes(value, info, len(children)):
            self.charge(index, id(value), size)

    def _sample_metadata(self, index: int, children: list[Any]) -> list[Any]:
        """Add `children`, unless their metadata object is left out of the sample, and return them."""
        self._metadata_count += 1
        if self._metadata_count <= DENSE_METADATA:
            self._add_in_batches(index, children)
        elif objects.is_sampled(METADATA_STRIDE):
            self.scales[index] = METADATA_STRIDE
            self._add_children(index, children, METADATA_STRIDE)
        return children

    def _add_in_batches(self, index: int, children: list[Any]) -> None:
        while len(children) > SAMPLE_SIZE:
            batch = children[-SAMPLE_SIZE:]
            del children[-SAMPLE_SIZE:]
            self._add_children(index, batch, 1.0)
            self.throttle()
        self._add_children(index, children, 1.0)

    def _try_sample(self, index: int, base: Any, container: object, length: int) -> bool:
        """Sample or defer `container` if it is too large to scan fully, and return True in that case."""
        if not self._in_sample and length > LARGE_LENGTH:
            self._deferred.append(index)
            return True
        is_new = not self._in_sample and self.is_new(container)
        self._new_items += length * is_new
        if is_new and self._new_items > DENSE_ITEMS and (length > NESTED_LENGTH or base not in objects.MAPPINGS):
            max_count = DENSE_SAMPLE if self._new_items < 6 * DENSE_ITEMS else 1
        elif self._in_sample and length > NESTED_LENGTH:
            max_count = max(NESTED_SAMPLE, min(SAMPLE_SIZE, length // 500))
        else:
            return False
        columns = objects.sample_items(container, base, max_count)
        self.scales[index] = length / max(1, len(columns[0]))
        for column in columns:
            self._add_children(index, column, self.scales[index])
        self.throttle()
        return True

    def _get_items(self, index: int) -> tuple[Any, Any]:
        """Return the deferred node at `index` as a container and its built-in type."""
        value = self.nodes[index]
        info = self.kinds.get_info(value)
        return (value, info.container) if info.container else (self.filter.get_children(value, info), list)

    def _estimate_new_items(self, index: int) -> float:
        self.throttle()
        container, base = self._get_items(index)
        columns = objects.sample_items(container, base, PILOT_SIZE, PILOT_SIZE)
        return int(base.__len__(container)) * max(sum(map(self.is_new, items)) / (len(items) or 1) for items in columns)

    def _sample_large(self, index: int, *, has_new_items: bool) -> None:
        """Sample the container at `index` in batches, until SAMPLE_NODES descendants are found."""
        container, base = self._get_items(index)
        length = base.__len__(container)
        is_shared = self.filter.shared_pages.has(self.kinds.get_info(container).data_address(container))
        is_pilot = not has_new_items and (length > SAMPLE_SIZE or is_shared)
        columns = objects.sample_items(container, base, *((PILOT_SIZE, PILOT_SIZE) if is_pilot else (SAMPLE_SIZE,)))
        own_small, own_large = self.small[index], self.large[index]
        first_node = len(self.nodes)
        sampled = new_count = 0
        while columns[0] and len(self.nodes) - first_node < SAMPLE_NODES and not self.throttle.stop_reason:
            batch = slice(0, None, max(1, len(columns[0]) // max(8, min(sampled // 2, 200))))
            batches = [column[batch] for column in columns]
            for column in columns:
                del column[batch]
            sampled += len(batches[0])
            new_count += max(sum(map(self.is_new, items)) for items in batches)
            for items in batches:
                self._add_children(index, items, 1.0)
            self.throttle()
            self.expand_queued()
            if len(self.nodes) > self._max_nodes + 2 * SAMPLE_NODES:
                break
            if is_pilot and not columns[0] and any(self.small[first_node:] + self.large[first_node:]):
                is_pilot, columns = False, objects.sample_items(container, base, SAMPLE_SIZE)
        scale = self.scales[index] = length / max(1, sampled)
        self.small[index] = own_small + (self.small[index] - own_small) * scale
        self.large[index] = own_large + (self.large[index] - own_large) * scale
        if container is self.nodes[index] and not own_large:  # an old container's table has grown with its new items
            self.large[index] += self.kinds.get_info(container).size(container) * new_count / max(1, sampled)

    def compute_weights(self) -> array[float]:
        """Return how many objects each node represents: fewer if unsampled items also refer to it."""
        weights = array("f")
        for index, parent in enumerate(self.parents):
            weight = weights[parent] * self.scales.get(parent, 1.0) if parent >= 0 else 1.0
            if weight > 1 and (references := self._references[index]) > 1:
                repeats = self._repeat_references.get(id(self.nodes[index]), 0) / self._nested_scale[index]
                weight = max(1.0, weight * min(1.0, (1 + repeats) / references))
            weights.append(weight)
            if not index & 511:
                self.throttle()
        return weights
