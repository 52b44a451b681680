"""Heap scan roots: modules, and then thread stacks."""

import sys
import types
from collections import Counter
from typing import Any

from . import objects
from .heap_scan import HeapScan, Root
from .objects import Module
from .shared_pages import SharedPages

MAX_COPIES = 3
THREAD_MODULES = ("threading", "concurrent.futures.thread")  # They lead to what each thread uses, but do not own it.


def scan_named(scan: HeapScan) -> None:
    """Scan the objects that are reachable from a global or local variable."""
    modules = _filter_imported(objects.list_modules(), scan.filter.shared_pages)
    for _, module, members in modules:
        scan.seen.add(id(module))
        scan.seen.add(id(members))
    others = [module for module in modules if not objects.is_own_module(module[0])]
    _add_modules(scan, [module for module in others if module[0] not in THREAD_MODULES])
    _add_modules(scan, [module for module in others if module[0] in THREAD_MODULES])
    for (name, code), (line, values) in _collect_stack_variables(scan).items():
        scan.seen.add(id(values))
        scan.add_root(Root("variable", name, (code, line), values))
    scan.expand_queued()
    # This library refers to the server and the app, so its modules are scanned last.
    _add_modules(scan, [module for module in modules if objects.is_own_module(module[0])])
    scan.sample_deferred()


def _filter_imported(modules: list[Module], shared_pages: SharedPages) -> list[Module]:
    """Return `modules` without those created repeatedly from one file, or none. Those are data in `sys.modules`."""
    origins = {id(members): _get_origin(members) for _, module, members in modules if not shared_pages.has(id(module))}
    copies = Counter(origins.values())
    return [one for one in modules if one[0] == "__main__" or copies[origins.get(id(one[2]), "")] <= MAX_COPIES]


def _get_origin(members: dict[Any, Any]) -> str | int | None:
    if type(file := dict.get(members, "__file__")) is str:
        return file
    return None if dict.get(members, "__spec__") is None else id(members)


def _add_modules(scan: HeapScan, modules: list[Module]) -> None:
    for name, _, members in modules:
        scan.add_root(Root("module", name, contents=members))
    scan.expand_queued()


def _collect_stack_variables(scan: HeapScan) -> dict[tuple[str, types.CodeType], tuple[int, list[Any]]]:
    """Return locals grouped by name and code across threads. Outer frames come first, as they pass values down."""
    variables: dict[tuple[str, types.CodeType], tuple[int, list[Any]]] = {}
    for innermost in sys._current_frames().values():
        for frame in reversed(list(objects.iter_frames(innermost))):
            for name, value in objects.get_locals(frame):
                variables.setdefault((name, frame.f_code), (frame.f_lineno or 0, []))[1].append(value)
        scan.throttle()
    return variables
