"""Replace the estimates of a heap scan with exact sizes.

Objects without a node are marked, and charged to the node above them. So this takes time but almost no memory.
"""

import sys
from bisect import bisect
from collections.abc import Iterator
from typing import Any

from . import objects
from .heap_scan import LARGE_LENGTH, HeapScan, Root
from .objects import LEAVES
from .sizes import LARGE_OBJECT, SizeMeter


def measure_nodes(scan: HeapScan, first_index: int = 0) -> None:
    """Charge each node from `first_index` with its own bytes, and those of everything below it that has no node."""
    scan.meter = SizeMeter(scan.baseline)
    for index in range(first_index, len(scan.nodes)):
        value = scan.nodes[index]
        if not index & 31:
            scan.throttle()
            if scan.throttle.stop_reason:
                return
        scan.small[index] = scan.large[index] = 0
        if type(value) is not Root:
            charge_subgraph(scan, index, _charge_object(scan, index, value))
        elif value.kind == "module":
            charge_subgraph(scan, index, iter(scan.filter.get_namespace_values(value.contents)))
        else:
            charge_subgraph(scan, index, iter(value.contents))
    scan.scales = dict.fromkeys(scan.scales, 1.0)
    scan.chain_ends.clear()
    scan.is_truncated = False


def _charge_object(scan: HeapScan, index: int, value: Any) -> Iterator[Any]:
    """Charge the node at `index` with the bytes of `value` alone, and return the referents of `value`."""
    info = scan.kinds.get(id(type(value))) or scan.kinds.get_info(value)
    if info.is_class and scan.filter.shared_pages.size and not scan.is_new(value):
        namespace = objects.get_dict(value) or {}
        scan.seen.add(id(namespace))
        return iter([*scan.filter.get_namespace_values(namespace), *objects.get_type_attr(value, "__bases__")])
    is_long = info.container and info.container.__len__(value) > LARGE_LENGTH
    referents = [] if is_long else objects.get_referents(value, info)
    if size := scan.meter.get_new_bytes(value, info, len(referents)):
        scan.charge(index, id(value), size)
    if not is_long:
        return iter(referents + objects.get_hidden_data(value, len(referents)))
    # Nothing has been added to a table that is still shared, and reading its items would copy them.
    return iter(()) if scan.filter.shared_pages.has(info.data_address(value)) else objects.iter_referents(value, info)


def charge_subgraph(scan: HeapScan, index: int, children: Iterator[Any]) -> None:
    """Charge the node at `index` with every unseen object that is reachable from `children`."""
    seen, bounds, is_unused = scan.seen, scan.baseline.bounds, scan.filter.shared_pages.is_unused
    stack = [children]
    step_count = 0
    while stack:
        for child in stack[-1]:
            if not (step_count := step_count + 1) & 255:
                scan.throttle()
                if scan.throttle.stop_reason:
                    return
            address = id(child)
            if (size_of := LEAVES.get(id(type(child)))) and (size := size_of(child)) < LARGE_OBJECT:
                if not bisect(bounds, address) & 1:  # `child` and the list of referents each have one reference.
                    scan.charge(index, address, size, 1 / max(1, sys.getrefcount(child) - 2))
            elif not is_unused(child) and seen.add(address):
                stack.append(_charge_object(scan, index, child))
                break
        else:
            stack.pop()
