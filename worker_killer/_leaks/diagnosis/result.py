"""The result of a diagnosis, and its text for the log and the command line."""

from dataclasses import dataclass, field
from typing import Any, Literal

from ..._core.units import format_size

Cause = Literal[
    "held", "garbage", "native", "mapped", "mapped_files", "fragmentation", "peak", "threads",
    "unexplained", "incomplete", "none",
]  # fmt: skip

THREADS = "threading._active"
_MEMRAY = "Find where it is allocated with `memray run --native`"
_EXPLANATIONS: dict[Cause, tuple[str, str]] = {
    "garbage": (
        "is garbage in reference cycles, waiting for a collection",
        "Break the cycles, or see whether the collector is disabled or its thresholds are raised",
    ),
    "native": ("is native memory, which C code allocated", _MEMRAY),
    "mapped": ("is native memory outside malloc's heap, which an extension or `mmap` mapped", _MEMRAY),
    "mapped_files": (
        "is pages of mapped files, which the kernel can drop",
        "That is no leak: use max_growth or pool_memory, which do not count them",
    ),
    "fragmentation": (
        "is fragmentation: free space between live blocks in malloc's heap",
        "Try MALLOC_ARENA_MAX=2 or jemalloc, or let recycling deal with it",
    ),
    "peak": (
        "is left from a past peak of small objects, whose few survivors keep Python's arenas in use",
        "Build large results in batches",
    ),
    "threads": ("is attributed to threads that were started and never exited", "List them with `py-spy dump`"),
    "unexplained": ("is unexplained", "Record a worker with `memray run --native`"),
}


@dataclass
class Retainer:
    name: str
    bytes: int
    type: str
    entries: int | None = None
    entry_type: str | None = None
    used_in: list[str] = field(default_factory=list)
    waiting_in: str | None = None
    """Where the tasks or greenlets that it retains are suspended."""

    source_line: str | None = None
    """The app's "file:line" that a trace saw add to it."""
    function: str | None = None
    """The function that contains `source_line`."""
    route: str | None = None
    """The route or job during which a trace saw it grow."""
    native_type: str | None = None
    """The type of its extension objects, if `bytes` is native memory that has grown with their number."""

    def __str__(self) -> str:
        details = self.type
        if self.entries is not None:
            details += f", {self.entries:,} {'entry' if self.entries == 1 else 'entries'}"
            details += f" of {self.entry_type}" if self.entry_type else ""
        parts = [f"{self.name} ({details})"]
        if self.waiting_in:
            parts.append(f"waiting in {self.waiting_in}")
        if self.source_line:
            parts.append(f"added to by {self.source_line} in {self.function}")
        elif self.used_in and not self.waiting_in:
            parts.append(f"used in {', '.join(self.used_in)}")
        if self.route:
            parts.append(f"on {self.route}")
        return ", ".join(parts)


@dataclass
class Locator:
    """The path to a retainer, by which another worker of the pool finds its own copy. It has no key or value."""

    root: str
    """The name of a module, or of a local variable of `function`."""
    function: str | None
    steps: list[tuple[str | None, str]]
    """For each object: the attribute that refers to it, or None for any item or referent, and its type's name."""
    name: str
    """The identifier that the code which uses the retainer is expected to have."""
    includes_nested: bool
    """True if the retainer has few entries, so that it is probably those that grow."""
    kind: Literal["container", "value", "chain", "threads", "coroutines", "exit_handlers"] = "container"
    """A value or a chain grows by assignment. Threads have their class in `root` and their target in `function`;
    coroutines have their file and their function there."""


@dataclass
class TraceTarget:
    retainer: Retainer
    locator: Locator


@dataclass
class Diagnosis:
    pid: int
    gained: int
    """Growth in bytes since the baseline."""
    cause: Cause
    bytes: int = 0
    """The bytes of `gained` that `cause` accounts for."""
    holders: list[Retainer] = field(default_factory=list)
    note: str = ""
    stop_reason: str | None = None
    """Why the heap scan stopped before it was complete. What it had found by then is still reported."""

    def __str__(self) -> str:
        summary = f"pid {self.pid} grew by {format_size(self.gained)}"
        if self.cause == "none":
            return f"{summary}, which is too little to explain"
        parts = list(map(_format_holder, self.holders))
        sentences = [self.note] if self.note else []
        if self.stop_reason:
            sentences.append(f"The heap scan is incomplete: {self.stop_reason}")
        if self.cause == "incomplete":
            parts.append(f"{format_size(self.bytes)} was not reached")
        elif self.cause != "held":
            explanation, advice = _EXPLANATIONS[self.cause]
            parts.insert(0, f"{format_size(self.bytes)} {explanation}")
            if self.cause == "threads" and self.holders and self.holders[0].name == THREADS:
                parts[1] = f"they are in {self.holders[0]}"
            elif not any(retainer.native_type for retainer in self.holders):
                sentences.append(advice)
        return ". ".join([f"{summary}: {'; '.join(parts)}", *sentences])

    @property
    def leading_retainer(self) -> Retainer | None:
        return max(self.holders, key=lambda retainer: retainer.bytes, default=None)

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Diagnosis:
        diagnosis = cls(**values)
        diagnosis.holders = [Retainer(**retainer) for retainer in values["holders"]]
        return diagnosis


def _format_holder(retainer: Retainer) -> str:
    if retainer.native_type:
        return f"it grows with the {retainer.native_type} objects in {retainer}"
    return f"{format_size(retainer.bytes)} is retained by {retainer}"
