"""The kernel's OOM killer: how many processes it has killed, and how close it is to killing a whole cgroup."""

from contextlib import suppress

from . import container, processes

RECLAIM_FRACTION = 0.95  # of a limit; below this, the kernel has no need to reclaim caches


def read_kill_count() -> int:
    """Return the OOM kills in this process's cgroup, or on the machine if no cgroup counts them."""
    for cgroup in container.get_cgroups():
        counters = container.read_counters(cgroup, "memory.oom_control" if cgroup.v1 else "memory.events")
        if "oom_kill" in counters:
            return counters["oom_kill"]
    return container.read_counters(container.Cgroup(f"{container.ROOT}/proc", v1=False), "vmstat").get("oom_kill", 0)


def read_group_limits() -> dict[container.Cgroup, int]:
    """Return each `memory.max` at which the kernel would kill this process's whole cgroup, by `memory.oom.group`.

    The result is empty while the cgroup can swap, as the kernel then swaps at that limit instead.
    """
    cgroups = container.get_cgroups()
    limits, kills_group = {}, False
    for cgroup in cgroups:
        kills_group = kills_group or bool(container.read_number(cgroup, "memory.oom.group"))
        if kills_group and (limit := container.read_number(cgroup, "memory.max")):
            limits[cgroup] = limit
    return {} if limits and _can_swap(cgroups) else limits


def _can_swap(cgroups: list[container.Cgroup]) -> bool:
    is_forbidden = any(container.read_number(cgroup, "memory.swap.max") == 0 for cgroup in cgroups)
    return not is_forbidden and container.read_meminfo("SwapFree", default=0) > 0


class FreeSizeReader:
    """Reads the bytes that can be allocated before one of `limits` is reached. Caches count as free."""

    def __init__(self, limits: dict[container.Cgroup, int]) -> None:
        self.limits = limits
        self._idle_usages: dict[container.Cgroup, int] | None = None
        """The last values of `memory.current`, unless the kernel could replace caches without changing them."""
        self._free_size = 0

    def read(self) -> int:
        usages = {cgroup: container.read_number(cgroup, "memory.current") or 0 for cgroup in self.limits}
        if usages != self._idle_usages:  # otherwise skip `memory.stat`, which is most of an idle poll's cost
            limits = self.limits.items()
            self._free_size = min(limit - (container.read_usage(cgroup) or (0,))[0] for cgroup, limit in limits)
            is_reclaiming = any(usages[cgroup] > limit * RECLAIM_FRACTION for cgroup, limit in limits)
            self._idle_usages = None if is_reclaiming else usages
        return self._free_size


def read_cgroup_pids() -> list[int]:
    with suppress(OSError, ValueError, IndexError):
        return list(map(int, processes.read_file(f"{container.get_cgroups()[0].directory}/cgroup.procs").split()))
    return []
