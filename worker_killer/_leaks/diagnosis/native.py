"""Find the containers of extension objects, whose native memory Python cannot see.

One scan cannot tell which of them grow, so none is reported until a live worker has seen it grow with the memory.
"""

from array import array
from collections import Counter

from .retainers import Candidate, Tree

MAX_CANDIDATES = 5
MIN_ENTRIES = 4
MAX_DISTANCE = 8  # references from a container to an extension object
MIN_ENTRY_BYTES = 1024


def find_owner_candidates(tree: Tree, weights: array[float], amount: int) -> list[tuple[Candidate, type]]:
    """Return containers that could own `amount` native bytes, each with the type of its extension objects."""
    scan = tree.scan
    extension_types = {key: info.c_base for key, info in scan.kinds.items() if info.is_extension}
    classes = {id(cls): cls for cls in extension_types.values()}
    counts: Counter[tuple[int, int]] = Counter()
    new_counts: Counter[tuple[int, int]] = Counter()
    for index, weight in enumerate(weights):
        if not index & 511:
            scan.throttle()
        if (cls := extension_types.get(id(type(scan.nodes[index])))) is not None:
            for ancestor in tree.get_path(scan.parents[index], MAX_DISTANCE):
                if scan.kinds.get_info(scan.nodes[ancestor]).container:
                    counts[ancestor, id(cls)] += round(weight)
                    new_counts[ancestor, id(cls)] += round(weight) * scan.is_new(scan.nodes[index])
    candidates: dict[int, tuple[Candidate, type]] = {}
    # A few new objects can all be on old pages, so old ones are ranked lower but not excluded.
    for index, class_id in sorted(counts, key=lambda key: (-new_counts[key], -counts[key], -key[0])):
        scan.throttle()
        path = tree.get_path(index)
        length = tree.get_length(path) or 0
        is_plausible = MIN_ENTRIES <= length <= min(4 * counts[index, class_id], amount / MIN_ENTRY_BYTES)
        if is_plausible and scan.parents[path[0]] < 0 and not issubclass(type(scan.nodes[index]), tuple | frozenset):
            candidates.setdefault(index, (Candidate(path, amount), classes[class_id]))
            if len(candidates) == MAX_CANDIDATES:
                break
    return list(candidates.values())
