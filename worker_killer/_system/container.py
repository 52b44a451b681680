"""The memory limit and usage of this process's container, or else of the machine."""

import functools
import mmap
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from . import processes

ROOT = Path("/")
"""The root directory for /proc and the cgroup mounts."""

NEARLY_FULL = 0.95
FULL = 0.97
# Seconds of growth that are counted as used already: the duration of an urgent drain, and of an aborted one.
NEARLY_FULL_LEAD = 6.0
FULL_LEAD = 3.0
MACHINE = "the machine"


class ContainerMemory(NamedTuple):
    limit: int
    free: int
    """The limit less usage, counting caches that the kernel can reclaim as free."""
    source: str = ""
    """Where the limit came from."""
    growth: float = 0.0
    """Growth of the usage in bytes per second, excluding workers that start and exit."""
    hard_bound: tuple[int, int] | None = None
    """The `limit` and `free` at which the kernel kills, if `limit` is `memory.high`, which only throttles."""
    node_free: int | None = None
    """The machine's available memory, if `limit` is a container's."""
    tmpfs_size: int = 0
    """The part of the usage that is tmpfs files and shared memory."""
    kernel_size: int = 0
    """The part of the usage that is the kernel's, such as socket and pipe buffers."""

    @property
    def available(self) -> int:
        """The bytes that a new process can have, in both the container and the machine."""
        return self.free if self.node_free is None else min(self.free, self.node_free)

    def use_hard_limit(self) -> ContainerMemory:
        """Return these figures relative to the limit at which the kernel kills."""
        limit, free = self.hard_bound or (self.limit, self.free)
        return self._replace(limit=limit, free=free, hard_bound=None)

    @property
    def used(self) -> int:
        return self.limit - self.free

    def will_exceed(self, fraction: float, within: float) -> bool:
        """Return True if usage will exceed `fraction` of the limit in `within` seconds at the current growth."""
        return self.used + self.growth * within > self.limit * fraction

    @property
    def is_nearly_full(self) -> bool:
        return self.will_exceed(NEARLY_FULL, within=NEARLY_FULL_LEAD)

    @property
    def is_about_to_fill(self) -> bool:
        return self.will_exceed(FULL, within=FULL_LEAD)


class CgroupUsage(NamedTuple):
    total: int
    """Excludes the caches that the kernel can reclaim."""
    tmpfs: int = 0
    kernel: int = 0


class _Bound(NamedTuple):
    """One limit on this process, and the usage that counts against it if that can be seen."""

    limit: int
    usage: CgroupUsage | None
    source: str
    only_throttles: bool = False


class Cgroup(NamedTuple):
    directory: str
    v1: bool
    is_container: bool = False
    """True if this is the highest visible cgroup and not the machine's root, and so covers exactly the container."""


def read_memory(
    declared: int | None = None, pool_usage: Callable[[], int] = lambda: 0, buffer_size: int = 0
) -> ContainerMemory:
    """Return the lowest limit and lowest free size among this process's cgroups and `declared`, or else the machine's.

    `pool_usage()` is the fallback for a limit whose usage cannot be read. `buffer_size` is the kernel memory that is
    known to be in sockets and pipes.
    """
    machine = _read_machine_bound()
    bounds = [bound for bound in _read_container_bounds(declared, buffer_size) if bound.limit < machine.limit]
    fallback = CgroupUsage(0 if all(bound.usage for bound in (machine, *bounds)) else pool_usage())

    def get_limit_and_free(bounds: list[_Bound]) -> tuple[int, int]:
        bounds = bounds or [machine]
        free = min(bound.limit - (bound.usage or fallback).total for bound in bounds)
        return min(bound.limit for bound in bounds), free

    tightest = min(bounds, key=lambda bound: bound.limit, default=machine)
    hard_bounds = [bound for bound in bounds if not bound.only_throttles]
    return ContainerMemory(
        *get_limit_and_free(bounds),
        tightest.source,
        hard_bound=get_limit_and_free(hard_bounds) if hard_bounds != bounds else None,
        node_free=get_limit_and_free([machine])[1] if bounds else None,
        tmpfs_size=(tightest.usage or fallback).tmpfs,
        kernel_size=(tightest.usage or fallback).kernel,
    )


def _read_machine_bound() -> _Bound:
    try:
        memory = psutil.virtual_memory()
    except OSError:  # /proc/meminfo is hidden, as by systemd's ProcSubset=pid
        return _Bound(os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, None, MACHINE)
    return _Bound(memory.total, CgroupUsage(memory.total - memory.available, getattr(memory, "shared", 0)), MACHINE)


def _read_container_bounds(declared: int | None, buffer_size: int) -> Iterator[_Bound]:
    cgroups = get_cgroups()
    for cgroup in cgroups:
        # Under v1 this file is costly, and covers the cgroup's ancestors.
        stat = read_counters(cgroup, "memory.stat") if cgroup.v1 and cgroup is cgroups[0] else None
        if limits := _read_limits(cgroup, stat or {}):
            usage = read_usage(cgroup, stat, buffer_size)
            for name, limit in limits.items():
                yield _Bound(limit, usage, f"the cgroup's {name}", only_throttles=name == "memory.high")
    if declared:
        usage = next((read_usage(cgroup, None, buffer_size) for cgroup in cgroups if cgroup.is_container), None)
        yield _Bound(declared, usage, "container_memory")


def _read_limits(cgroup: Cgroup, stat: dict[str, int]) -> dict[str, int]:
    names = ("memory.limit_in_bytes",) if cgroup.v1 else ("memory.max", "memory.high")
    values = {name: read_number(cgroup, name) for name in names}
    values["hierarchical_memory_limit"] = stat.get("hierarchical_memory_limit")  # of a parent that is not mounted
    return {name: limit for name, limit in values.items() if limit and limit < 2**62}  # above: v1's "unlimited"


def read_usage(cgroup: Cgroup, stat: dict[str, int] | None = None, buffer_size: int = 0) -> CgroupUsage | None:
    usage = read_number(cgroup, "memory.usage_in_bytes" if cgroup.v1 else "memory.current")
    if usage is None:
        return None
    stat = stat or read_counters(cgroup, "memory.stat")  # gVisor has none
    if not cgroup.v1:
        slab_cache = stat.get("slab_reclaimable", 0)
        usage -= stat.get("inactive_file", 0) + stat.get("active_file", 0) + slab_cache
        return CgroupUsage(
            usage, stat.get("shmem", 0), stat.get("sock", 0) + max(0, stat.get("kernel", 0) - slab_cache)
        )
    # v1 has one figure for all kernel memory. It counts as the cache of file names, except where it cannot be that.
    kernel = read_number(cgroup, "memory.kmem.usage_in_bytes") or 0
    is_mostly_buffers = buffer_size > kernel / 2  # then so is the rest, as `buffer_size` lags and omits overhead
    slab_cache = 0 if is_mostly_buffers else min(kernel - buffer_size, read_meminfo("SReclaimable", default=kernel))
    usage -= stat.get("total_inactive_file", 0) + stat.get("total_active_file", 0) + slab_cache
    return CgroupUsage(usage, stat.get("total_shmem", 0), kernel)


def read_number(cgroup: Cgroup, name: str) -> int | None:
    try:
        return int(processes.read_file(f"{cgroup.directory}/{name}"))
    except OSError, ValueError:  # unreadable, or v2's "max"
        return None


def read_counters(cgroup: Cgroup, name: str) -> dict[str, int]:
    """Return the keys and values in the file `name`; empty if it cannot be read."""
    try:
        tokens = processes.read_file(f"{cgroup.directory}/{name}").decode().split()
        return dict(zip(tokens[::2], map(int, tokens[1::2]), strict=True))
    except OSError, ValueError:
        return {}


def read_meminfo(name: str, default: int) -> int:
    """Return the size `name` of /proc/meminfo in bytes, or `default`."""
    with suppress(OSError):
        if match := re.search(rf"\n{name}: +(\d+)", processes.read_file(f"{ROOT}/proc/meminfo").decode()):
            return int(match[1]) * 1024
    return default


def get_cgroups() -> list[Cgroup]:
    """Return this process's memory cgroup and then its mounted ancestors."""
    try:
        return _find_cgroups(ROOT)
    except OSError:  # no descriptor to read them with; the next call retries
        return []


@functools.cache
def _find_cgroups(root: Path) -> list[Cgroup]:
    groups = [line.split(":", 2) for line in _read_lines(root / "proc/self/cgroup")]
    v1_paths = [path for _, controllers, path in groups if "memory" in controllers.split(",")]
    paths = v1_paths or [path for number, _, path in groups if number == "0"]
    v1 = bool(v1_paths)
    mounts = list(_find_memory_mounts(root, v1=v1))
    if not paths or not mounts:  # Heroku, for one, has only a plain file in the usual place
        return [Cgroup(f"{root}/sys/fs/cgroup/memory", v1=True), Cgroup(f"{root}/sys/fs/cgroup", v1=False)]
    for top, point in mounts:
        if Path(paths[0]).is_relative_to(top):
            inside = Path(paths[0]).relative_to(top)
            mounted = root / point.lstrip("/")
            # The machine's own root has no usage file under v2, and under v1 it alone has a release agent.
            is_container = not (mounted / "release_agent").exists()
            below = [Cgroup(str(mounted / level), v1) for level in (inside, *inside.parents)[:-1]]
            return [*below, Cgroup(str(mounted), v1, is_container)]
    return []


def _find_memory_mounts(root: Path, *, v1: bool) -> Iterator[tuple[str, str]]:
    """Yield the root cgroup and the mount point of each mount of the memory controller."""
    for line in _read_lines(root / "proc/self/mountinfo"):
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        has_v1_memory = filesystem[0] == "cgroup" and "memory" in filesystem[-1].split(",")
        if has_v1_memory if v1 else filesystem[0] == "cgroup2":
            yield _unescape(mount[3]), _unescape(mount[4])


def _unescape(text: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), text)


def _read_lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="surrogateescape").splitlines()
    except FileNotFoundError, PermissionError:
        return []
