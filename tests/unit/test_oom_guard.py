"""The last step before an OOM kill, with fake cgroup files and real child processes whose RSS is faked."""

import math
import os
import signal

import pytest

from worker_killer._coordinator import oom_guard
from worker_killer._pool.store import MemoryStore
from worker_killer._system import buffers, container, memory

from ..support.container import MIB, V2_ROOT_MOUNT, make_v2_files, write, write_cgroup_tree
from .fakes import FakeClock
from .helpers import find_logs, get_events


class GuardedCgroup:
    """A 1000 MiB cgroup with memory.oom.group=1: this process as the master, and workers of 300 and 100 MiB."""

    def __init__(self, root, clock, workers):
        self.root, self.clock, self.workers = root, clock, workers
        self.large_pid, self.small_pid = (worker.pid for worker in workers)
        self.sizes = {os.getpid(): 50, self.large_pid: 300, self.small_pid: 100}
        self.unattributed = self.cache = 0
        write_cgroup_tree(root, "0::/\n", V2_ROOT_MOUNT, {})
        self.write_files({"memory.oom.group": 1, "memory.events": "oom 0\noom_kill 7\n"})
        self.write_files({"cgroup.procs": "\n".join(map(str, self.sizes))})
        self.write_usage()
        self.store = MemoryStore(0)
        self.guard = oom_guard.OomGuard(os.getpid())

    def write_files(self, files):
        for name, text in files.items():
            write(self.root, f"sys/fs/cgroup/{name}", text)

    def write_usage(self):
        used = sum(self.sizes.values()) + self.unattributed + self.cache
        for name, text in make_v2_files("", 1000, used, self.cache).items():
            write(self.root, name, text)

    def update_guard(self, is_enabled=True):
        self.guard.update(self.store, [self.large_pid, self.small_pid], is_enabled=is_enabled)

    def poll_after(self, seconds, pid=None, growth=0):
        """Return the next poll interval after `pid`, or else no process, has gained `growth` MiB in `seconds`."""
        self.clock.now += seconds
        if pid:
            self.sizes[pid] += growth
        else:
            self.unattributed += growth
        self.write_usage()
        return self.guard.poll()

    def find_killed_pids(self):
        """Terminate the workers, and return those that had been sent SIGKILL."""
        for worker in self.workers:
            worker.terminate()
        return [worker.pid for worker in self.workers if worker.wait(20) == -signal.SIGKILL]


@pytest.fixture
def cgroup(tmp_path, monkeypatch, spawn_process):
    monkeypatch.setattr(container, "ROOT", tmp_path)
    monkeypatch.setattr(oom_guard, "time", clock := FakeClock())
    cgroup = GuardedCgroup(tmp_path, clock, [spawn_process(), spawn_process()])
    monkeypatch.setattr(memory, "read_rss", lambda pid: cgroup.sizes[pid] * MIB)
    cgroup.update_guard()
    cgroup.guard.poll()
    return cgroup


def test_growing_worker_is_killed_once_and_a_larger_one_is_not(cgroup, caplog):
    cgroup.poll_after(100, cgroup.large_pid, 400)
    cgroup.poll_after(0.1, cgroup.small_pid, 145)
    cgroup.poll_after(0.001)
    assert cgroup.find_killed_pids() == [cgroup.small_pid]
    assert [log.worker_pid for log in find_logs(caplog, "oom_prevented")] == [cgroup.small_pid]
    successor = oom_guard.OomGuard(os.getpid())  # an elected coordinator may have killed its own process
    assert successor.describe_exit(cgroup.store, cgroup.small_pid, may_be_sigkill=False).label == "oom_prevented"


@pytest.mark.parametrize(("seconds", "growth", "is_killed"), [(1, 535, False), (0.2, 535, True), (60, 547, True)])
def test_margin_follows_the_allocation_rate(cgroup, seconds, growth, is_killed):
    cgroup.poll_after(seconds, cgroup.small_pid, growth)
    assert bool(cgroup.find_killed_pids()) == is_killed


def test_page_cache_counts_as_free(cgroup):
    cgroup.cache = 450
    cgroup.poll_after(0.1, cgroup.small_pid, 100)
    assert not cgroup.find_killed_pids()


def test_growth_that_replaces_page_cache_is_seen_although_the_charged_size_is_constant(cgroup):
    cgroup.cache = 548
    cgroup.poll_after(1)
    cgroup.cache = 0
    cgroup.poll_after(0.2, cgroup.small_pid, 548)
    assert cgroup.find_killed_pids() == [cgroup.small_pid]


@pytest.mark.parametrize("is_master", [False, True], ids=["another tenant", "the master"])
def test_no_worker_is_killed_for_growth_elsewhere(cgroup, is_master):
    cgroup.sizes[cgroup.small_pid] += 5
    cgroup.poll_after(0.2, os.getpid() if is_master else None, 543)
    assert not cgroup.find_killed_pids()


def test_worker_that_fills_an_unlinked_tmpfs_file_is_killed(cgroup, monkeypatch):
    sizes = {cgroup.small_pid: 548 * MIB, cgroup.large_pid: 0}
    monkeypatch.setattr(buffers.BufferScanner, "scan", lambda self: buffers.BufferSizes(sizes[self._pid]))
    cgroup.poll_after(0.2, growth=548)
    assert cgroup.find_killed_pids() == [cgroup.small_pid]


@pytest.mark.parametrize(
    ("files", "swap_kib", "is_enabled", "is_armed"),
    [
        pytest.param({"memory.oom.group": 0}, 0, True, False, id="the kernel kills one process"),
        pytest.param({}, 0, False, False, id="dry run"),
        pytest.param({}, 1024, True, False, id="swap"),
        pytest.param({"memory.swap.max": 0}, 1024, True, True, id="swap is forbidden"),
    ],
)
def test_guard_acts_only_where_the_kernel_would_kill_the_group(cgroup, files, swap_kib, is_enabled, is_armed):
    cgroup.write_files(files)
    write(cgroup.root, "proc/meminfo", f"MemTotal: 1 kB\nSwapFree:   {swap_kib} kB\n")
    cgroup.update_guard(is_enabled)
    assert (cgroup.poll_after(0.2, cgroup.small_pid, 548) < math.inf) == is_armed
    assert bool(cgroup.find_killed_pids()) == is_armed


def test_timeout_is_split_by_the_free_memory(cgroup):
    intervals = []
    for interval in cgroup.guard.split_timeout(1):
        intervals.append(interval)
        cgroup.clock.now += interval
    assert max(intervals) == pytest.approx(550 * MIB / oom_guard.MAX_ALLOCATION_RATE)
    assert sum(intervals) == pytest.approx(1)
    cgroup.update_guard(is_enabled=False)
    assert list(cgroup.guard.split_timeout(1)) == [1]


def test_each_kernel_kill_is_attributed_to_one_prompt_sigkill(cgroup, caplog):
    def describe_exit(pid, exit_code):
        return cgroup.guard.describe_exit(cgroup.store, pid, may_be_sigkill=exit_code == -signal.SIGKILL)

    assert describe_exit(1, -signal.SIGKILL) is None
    cgroup.write_files({"memory.events": "oom_kill 8\n"})
    assert describe_exit(2, -signal.SIGSEGV) is None
    assert describe_exit(3, -signal.SIGKILL).label == "oom_kill"
    assert describe_exit(4, -signal.SIGKILL) is None
    cgroup.write_files({"memory.events": "oom_kill 9\n"})
    cgroup.update_guard()
    cgroup.clock.now += 6
    assert describe_exit(5, -signal.SIGKILL) is None
    assert get_events(caplog) == ["worker_oom_killed"]
