"""Divide the objects that no variable leads to into those that C code retains, and garbage.

An object is retained by C code if it has more references than the other such objects account for. References are
counted because a collection would run the app's finalizers.
"""

import gc
import operator
import sys
from array import array
from collections import Counter, deque
from collections.abc import Iterator
from itertools import chain, compress, count, repeat, starmap, tee
from typing import Any

from . import exact_scan
from .address_set import AddressSet
from .heap_scan import HeapScan, Root

BATCH_SIZE = 500
BUCKET_COUNT = 200_003  # a prime, as addresses have a regular stride
MAX_CHECKED_OBJECTS = 15_000
MAX_COPIED_BYTES, MAX_COPIED_FRACTION = 16 * 1024**2, 0.03


def measure_unnamed(scan: HeapScan, resident: int) -> bool:
    """Add a root for each of the two kinds, and return False if the oldest generation had to be left out.

    Every named object must have been seen. This holds the GIL for long.
    """
    # Listing the oldest generation would copy a preloaded heap, unless it is frozen.
    is_preloaded = scan.filter.shared_pages.size > max(MAX_COPIED_BYTES, MAX_COPIED_FRACTION * resident)
    lists_all = not is_preloaded or gc.get_freeze_count() > 0
    unseen = _list_unseen(scan, (None,) if lists_all else (0, 1))
    # An unlisted referrer would look like C code.
    retained, stride = _find_retained_by_c(scan, unseen) if lists_all else ([], 1)
    scan.seen.add(id(retained))
    c_root = scan.add_root(Root("c", contents=retained))
    scan.extend_node_limit()
    scan.expand_queued()
    scan.sample_deferred()
    exact_scan.measure_nodes(scan, c_root)
    garbage_root = scan.add_root(Root("garbage"))
    exact_scan.charge_subgraph(scan, garbage_root, iter(unseen))
    for sizes in (scan.small, scan.large):  # Each checked object represents `stride` objects.
        unchecked = min((stride - 1) * sum(sizes[c_root:garbage_root]), sizes[garbage_root])
        sizes[garbage_root] -= unchecked
        sizes[c_root] += unchecked
    return lists_all


def _list_unseen(scan: HeapScan, generations: tuple[int | None, ...]) -> list[Any]:
    unseen: list[Any] = []
    scan.seen.add(id(unseen))
    interned = sys.intern(f"{__name__} {id(scan)}")  # The dict of interned strings keeps none of them alive.
    for generation in generations:
        tracked = _list_tracked(generation)
        scan.seen.add(id(tracked))
        while tracked and not scan.throttle.stop_reason:  # `tracked` shrinks as `unseen` grows
            batch = [value for value in tracked[-BATCH_SIZE:] if value is not None and not scan.seen.has(id(value))]
            unseen += [value for value in batch if type(value) is not dict or interned not in value]
            del tracked[-BATCH_SIZE:]
            scan.throttle()
    return unseen


def _list_tracked(generation: int | None) -> list[Any]:
    """Return the GC-tracked objects, with None for each tuple, as one under construction must not get a second
    reference. The tuples are removed within one C call, during which threads cannot switch."""
    for_types, for_removal, result = tee(starmap(gc.get_objects, [(generation,)]), 3)
    indexes = compress(count(), map(operator.is_, map(type, chain.from_iterable(for_types)), repeat(tuple)))
    deque(map(operator.setitem, chain.from_iterable(map(repeat, for_removal)), indexes, repeat(None)), maxlen=0)
    return next(result)


def _find_retained_by_c(scan: HeapScan, unseen: list[Any]) -> tuple[list[Any], int]:
    """Return the objects in `unseen` that have external references, and the stride at which they were sampled."""
    # A counter for each object would double the heap, so a first pass counts by bucket.
    balances = array("i", [0]) * BUCKET_COUNT
    for batch in _iter_batches(scan, unseen):
        # `unseen`, `batch` and the call each have one reference.
        for address, reference_count in zip(map(id, batch), list(map(sys.getrefcount, batch)), strict=True):
            balances[address % BUCKET_COUNT] += min(reference_count - 3, 1 << 20)
    for address in _iter_referent_addresses(scan, unseen):
        if not scan.seen.has(address):
            balances[address % BUCKET_COUNT] -= 1
    suspect_indexes = array("I")
    for start, batch in zip(count(0, BATCH_SIZE), _iter_batches(scan, unseen)):
        suspect_indexes.extend(index for index, value in enumerate(batch, start) if balances[id(value) % BUCKET_COUNT])
    batch = []
    stride = len(suspect_indexes) // MAX_CHECKED_OBJECTS + 1
    checked = {id(unseen[index]): index for index in suspect_indexes[::stride]}
    counts = Counter(filter(checked.__contains__, _iter_referent_addresses(scan, unseen)))
    # `unseen` and the call each have one reference.
    return [unseen[index] for key, index in checked.items() if sys.getrefcount(unseen[index]) - 2 > counts[key]], stride


def _iter_batches(scan: HeapScan, values: list[Any]) -> Iterator[list[Any]]:
    for start in range(0, len(values), BATCH_SIZE):
        scan.throttle()
        if scan.throttle.stop_reason:
            return
        yield values[start : start + BATCH_SIZE]


def _iter_referent_addresses(scan: HeapScan, unseen: list[Any]) -> Iterator[int]:
    """Yield the address of each GC-tracked object that `unseen` refers to, also through tuples that it leads to."""
    seen_tuples = AddressSet()
    for referrers in _iter_batches(scan, unseen):
        for referent in filter(gc.is_tracked, chain.from_iterable(map(gc.get_referents, referrers))):
            if type(referent) is not tuple:
                yield id(referent)
            elif not scan.seen.has(id(referent)) and seen_tuples.add(id(referent)):
                referrers.append(referent)
