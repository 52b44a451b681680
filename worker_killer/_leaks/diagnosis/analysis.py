"""Determine why this process has grown, from a heap scan and allocator statistics."""

import gc
import math
import operator
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from ..._core.units import MIB
from .. import heap
from . import baseline as baselines
from . import exact_scan, native, objects, roots, unnamed
from .baseline import Baseline
from .heap_scan import HeapScan
from .names import Namer
from .paths import EVENT_LOOP
from .result import THREADS, Cause, Diagnosis, Retainer, TraceTarget
from .retainers import Candidate, Tree
from .throttle import Throttle

MIN_GROWTH = 4 * MIB
MIN_FILE_GROWTH = 32 * MIB  # less may be the code of libraries that were imported late
MIN_RETAINER_BYTES, MIN_RETAINER_FRACTION, MAX_RETAINERS = 2 * MIB, 0.1, 3
MIN_CAUSE_FRACTION = 0.4  # A cause is reported only if it explains this fraction of the growth.
MIN_THREAD_GROWTH = 50
MAX_THREAD_BYTES = 128 * 1024  # that a thread's stacks can explain
MAX_SERVING_EXACT_NODES = 50_000  # On a larger heap, the exact scan would slow requests for too long.


def diagnose_process(baseline: Baseline, throttle: Throttle) -> tuple[Diagnosis, list[TraceTarget]]:
    """Return a diagnosis, and what a live worker should trace to complete it."""
    analysis = _Analysis(baseline, throttle)
    file_growth = analysis.current.files - analysis.before.files
    if file_growth > max(MIN_FILE_GROWTH, 2 * analysis.growth):
        return Diagnosis(os.getpid(), max(0, analysis.growth) + file_growth, "mapped_files", file_growth), []
    if analysis.growth < MIN_GROWTH:
        return Diagnosis(os.getpid(), max(0, analysis.growth), "none"), []
    with nullcontext() if throttle.is_serving else _disable_collections():
        analysis.scan_heap()
    return analysis.build_diagnosis(), analysis.targets


@contextmanager
def _disable_collections() -> Iterator[None]:
    """The scan's own allocations could otherwise start a collection, and free the garbage that it is to measure."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Analysis:
    def __init__(self, baseline: Baseline, throttle: Throttle) -> None:
        self.before = baseline.stats
        self.current = baselines.read_stats()
        self.growth = self.current.resident - self.before.resident
        self.targets: list[TraceTarget] = []
        self._baseline = baseline
        self._throttle = throttle
        self._new_blocks = max(0, self.current.blocks - self.before.blocks)
        self._new_threads = self.current.threads - self.before.threads
        self._native_owners: list[tuple[Candidate, type]] = []
        self._has_measured_unnamed = False

    def scan_heap(self) -> None:
        """Scan a sample of the heap, and then all of it if the sample leaves most of the growth without a retainer."""
        throttle = self._throttle
        self._scan = scan = HeapScan(self._baseline, throttle, self.current.resident)
        roots.scan_named(scan)
        self._stop_reason = throttle.stop_reason
        self._build_tree()
        if self._stop_reason or sum(candidate.amount for candidate in self._candidates) >= self.growth / 2:
            return
        self._native_owners = native.find_owner_candidates(self._tree, self._weights, self.growth)
        is_worthwhile = (self._misses_objects or scan.is_truncated) and len(scan.nodes) < MAX_SERVING_EXACT_NODES
        if throttle.is_serving and not is_worthwhile:
            return
        exact_scan.measure_nodes(scan)
        if not throttle.stop_reason and not throttle.is_serving:
            self._has_measured_unnamed = unnamed.measure_unnamed(scan, self.current.resident)
        self._stop_reason = throttle.stop_reason
        if not self._stop_reason:  # Otherwise the tree keeps the sample's sizes.
            self._build_tree()

    def _build_tree(self) -> None:
        self._tree = Tree(self._scan, ())  # This releases the previous totals.
        self._weights = weights = self._scan.compute_weights()
        small, large = self._scan.small, self._scan.large
        self._small, self._large = math.sumprod(weights, small), math.sumprod(weights, large)
        sizes = map(operator.add, small, large, strict=True)
        self._tree = Tree(self._scan, map(operator.mul, weights, sizes, strict=True))
        self._extend_chain()
        self._candidates = self._tree.find_candidates(max(MIN_RETAINER_BYTES, MIN_RETAINER_FRACTION * self.growth))

    def _extend_chain(self) -> None:
        """Extrapolate a chain truncated at MAX_DEPTH, up to the size that the allocator statistics allow."""
        scan = self._scan
        for end in [index for index in scan.chain_ends if scan.is_new(scan.nodes[index])][:1]:
            uncounted = min(self.growth, self._malloc_growth + 64 * self._new_blocks) - self._small - self._large
            while uncounted > 0 and end >= 0:
                self._tree.totals[end] += uncounted
                end = scan.parents[end]

    @property
    def _malloc_growth(self) -> int:
        return (self.current.malloc_used or 0) - (self.before.malloc_used or 0)

    def build_diagnosis(self) -> Diagnosis:
        namer = Namer(self._tree)
        retainers = self._build_retainers(namer)
        diagnosis = Diagnosis(os.getpid(), self.growth, "held", sum(one.bytes for one in retainers), retainers)
        diagnosis.stop_reason = self._stop_reason or None
        amounts = self._estimate_other_causes()
        cause = max(amounts, key=lambda cause: amounts[cause])
        if diagnosis.bytes >= max(MIN_CAUSE_FRACTION * self.growth, amounts[cause]):
            return diagnosis
        diagnosis.holders = [retainer for retainer in retainers if retainer.bytes >= self.growth / 4]
        self.targets = self.targets if diagnosis.holders else []
        if amounts[cause] < MIN_CAUSE_FRACTION * self.growth:
            diagnosis.cause = "incomplete" if self._stop_reason else "unexplained"
            diagnosis.bytes = self.growth - sum(retainer.bytes for retainer in diagnosis.holders)
            diagnosis.note = "" if self._stop_reason else self._build_note()
            return diagnosis
        diagnosis.cause, diagnosis.bytes = cause, int(min(amounts[cause], self.growth))
        if cause == "threads":
            diagnosis.note = f"There are {self._new_threads:,} more threads than at startup"
            self._add_thread_retainer(diagnosis, namer)
        elif cause == "native" and self._misses_objects:
            diagnosis.note = "It includes small Python objects, such as strings that an extension never releases"
        elif cause == "native" and not self._has_measured_unnamed:
            diagnosis.note = "Large objects that are garbage, or that C code retains, would look the same"
        if cause in ("native", "mapped"):
            self.targets = self.targets or list(self._iter_native_targets(namer, diagnosis.bytes))
        return diagnosis

    def _add_thread_retainer(self, diagnosis: Diagnosis, namer: Namer) -> None:
        """Put the threads first among the retainers of `diagnosis`, and make them the target of its trace."""
        if target := namer.build_thread_target(self._new_threads):
            others = [retainer for retainer in diagnosis.holders if retainer.name != THREADS]
            target.retainer.bytes = diagnosis.bytes + sum(one.bytes for one in diagnosis.holders if one.name == THREADS)
            diagnosis.holders, self.targets = [target.retainer, *others][:MAX_RETAINERS], [target]

    def _build_retainers(self, namer: Namer) -> list[Retainer]:
        """Return the largest retainers, and make the first one the target of a trace."""
        by_name: dict[str, tuple[Retainer, Candidate]] = {}
        largest = sorted(self._candidates, key=lambda candidate: -candidate.amount)[: 4 * MAX_RETAINERS]
        named = [(namer.build_retainer(candidate), candidate) for candidate in largest]
        # Several containers can retain the same tasks. The event loop's is the least informative.
        for retainer, candidate in sorted(named, key=lambda pair: pair[0].name == EVENT_LOOP):
            if objects.is_own_module(retainer.name):
                continue
            merged, _ = by_name.setdefault(retainer.waiting_in or retainer.name, (retainer, candidate))
            if merged is not retainer:
                merged.bytes += retainer.bytes
                if merged.name == retainer.name and merged.entries is not None:  # sibling containers
                    merged.entries += retainer.entries or 0
        ranked = sorted(by_name.values(), key=lambda pair: -pair[0].bytes)[:MAX_RETAINERS]
        retainers = [retainer for retainer, _ in ranked]
        excess = max(1, sum(retainer.bytes for retainer in retainers) / self.growth)  # a sample can overshoot
        for retainer in retainers:
            retainer.bytes = int(retainer.bytes / excess)
        if ranked and (target := self._build_trace_target(namer, *ranked[0])):
            self.targets = [target]
        return retainers

    def _build_trace_target(self, namer: Namer, retainer: Retainer, candidate: Candidate) -> TraceTarget | None:
        root = self._scan.nodes[candidate.path[0]]
        is_in_many_threads = root.kind == "variable" and len(root.contents) >= MIN_THREAD_GROWTH
        if (is_in_many_threads or retainer.name == THREADS) and (target := namer.build_thread_target(0)):
            return TraceTarget(retainer, target.locator)
        return namer.build_trace_target(retainer, candidate)

    def _iter_native_targets(self, namer: Namer, amount: int) -> Iterator[TraceTarget]:
        for candidate, cls in self._native_owners:
            retainer = namer.build_retainer(candidate)
            retainer.bytes, retainer.native_type = amount, namer.get_type_name(cls)
            target = self._build_trace_target(namer, retainer, candidate)
            if target and not objects.is_own_module(retainer.name):
                yield target

    def _estimate_other_causes(self) -> dict[Cause, float]:
        amounts: dict[Cause, float] = {"garbage": self._tree.sum_roots("garbage")}
        if self._stop_reason or self._scan.is_truncated:
            return amounts
        remainder = self.growth - self._small - self._large
        if self._new_threads >= MIN_THREAD_GROWTH and remainder <= self._new_threads * MAX_THREAD_BYTES:
            return {**amounts, "threads": remainder}
        if self._misses_objects:
            # Once every variable and all garbage have been measured, only C code can refer to the other objects.
            is_native = self._has_measured_unnamed and remainder > 2 * (self._small + self._large)
            return {**amounts, "native": remainder * is_native}
        if self.current.malloc_used is not None:
            freed = max(0, self.current.malloc_used - heap.get_used_bytes())  # by a collection in a serving worker
            amounts["native"] = min(remainder, self._malloc_growth - freed - self._large)
            remainder -= max(0, amounts["native"]) + freed
        if self.current.malloc_free is not None and self.before.malloc_free is not None:
            amounts["fragmentation"] = min(remainder, self.current.malloc_free - self.before.malloc_free)
        amounts["peak"] = min(remainder, len(self._scan.arenas) * MIB - self._small)
        if "fragmentation" in amounts:
            amounts["mapped"] = remainder - max(0, amounts["fragmentation"]) - max(0, amounts["peak"])
            if amounts["native"] >= MIN_CAUSE_FRACTION * self.growth:  # The free space is between the leaked blocks.
                del amounts["fragmentation"]
        return amounts

    @property
    def _misses_objects(self) -> bool:
        """True if far more small objects were allocated than the scan found."""
        return 48 * self._new_blocks - 2 * self._small > self.growth / 10

    def _build_note(self) -> str:
        if self._scan.is_truncated:
            return "The heap has too many objects to visit them all while this worker serves"
        if self._misses_objects:
            return "It is in Python objects that the scan did not reach, such as garbage or the code of late imports"
        if self._small + self._large > self.growth / 2:
            return "It is in Python objects that are spread over many retainers, as is typical of imports and warmup"
        if self.current.malloc_free is None:
            return "No variable holds it, and this allocator gives no figures to tell native memory from fragmentation"
        return ""
