"""Fake cgroup file trees, and a simulated container that tracks a real pool's memory. No real cgroup is modified."""

import re
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

MIB = 1024**2
V1_UNLIMITED = 9223372036854771712
V2_MOUNT = "30 25 0:26 {root} /sys/fs/cgroup rw - cgroup2 cgroup2 rw,nsdelegate\n"
V1_MOUNT = "31 25 0:27 {root} /sys/fs/cgroup/memory rw shared:9 - cgroup cgroup rw,memory\n"
OTHER_MOUNTS = "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n29 25 0:25 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n"
V2_ROOT_MOUNT = V2_MOUNT.format(root="/")


def make_v2_files(path, limit, used=0, cache=0, slab=0, high=None):
    stat = f"anon 1\ninactive_file {cache // 2 * MIB}\nactive_file {cache // 2 * MIB}\nslab_reclaimable {slab * MIB}\n"
    files = {"max": limit * MIB if limit else "max", "high": high * MIB if high else "max"}
    files |= {"current": used * MIB, "stat": stat}
    return {f"sys/fs/cgroup/{path}/memory.{name}": text for name, text in files.items()}


def make_v1_files(path, limit, used=0, cache=0, inherited=None):
    own_limit = limit * MIB if limit else V1_UNLIMITED
    stat = f"inactive_file 0\ntotal_inactive_file {cache * MIB}\ntotal_active_file 0\n"
    stat += f"hierarchical_memory_limit {inherited * MIB if inherited else own_limit}\n"
    files = {"limit_in_bytes": own_limit, "usage_in_bytes": used * MIB, "stat": stat}
    return {f"sys/fs/cgroup/memory/{path}/memory.{name}": text for name, text in files.items()}


def write(root, name, text):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / "write.tmp").write_text(str(text))
    (root / "write.tmp").rename(root / name)


def write_cgroup_tree(root, cgroup, mounts, files):
    for name, text in {"proc/self/cgroup": cgroup, "proc/self/mountinfo": OTHER_MOUNTS + mounts, **files}.items():
        write(root, name, text)


def _read_address_space(pid):
    """Return the virtual size of `pid` and its resident file-backed pages, which a real fork does not inherit."""
    size, _, files, *_ = Path(f"/proc/{pid}/statm").read_text().split()
    return size, files


def read_charged_bytes(pid):
    """Return the unreclaimable bytes that a cgroup would charge to `pid`."""
    with suppress(OSError, psutil.Error):
        if _read_address_space(pid) == _read_address_space(psutil.Process(pid).ppid()):
            return 0  # between vfork and exec a child reports its parent's memory
        rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
        return 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", rollup)))
    return 0


class Container:
    """A simulated cgroup. Create it before the server, then call `track(server)`. `visible=False` hides it."""

    def __init__(self, directory, mebibytes, tenant=0, visible=True):
        self.root, self.limit = Path(directory, "root"), mebibytes * MIB
        self.tenant = tenant
        """MiB used by other processes in the container."""
        self.readings = []
        """Pairs of monotonic time and usage as a fraction of the limit."""
        self._stop = threading.Event()
        self._thread = None
        write_cgroup_tree(
            self.root,
            "0::/\n",
            V2_ROOT_MOUNT if visible else "",
            make_v2_files("", mebibytes, tenant) if visible else {},
        )
        self._visible = visible

    def __enter__(self):
        return self

    def __exit__(self, *exc):
        self._stop.set()
        if self._thread:
            self._thread.join()

    def track(self, server):
        self._thread = threading.Thread(target=self._sample_usage, args=(server.pid,))
        self._thread.start()
        return server

    @property
    def peak(self):
        return max(fraction for _, fraction in self.readings)

    @property
    def usage_fraction(self):
        return self.readings[-1][1] if self.readings else 0

    def _sample_usage(self, master):
        pids, next_scan_at = {master}, 0
        while not self._stop.wait(0.1):
            if time.monotonic() >= next_scan_at:
                next_scan_at = time.monotonic() + 0.25
                pids = set(filter(psutil.pid_exists, pids))  # orphan processes still count
                with suppress(psutil.Error):
                    pids.update(child.pid for child in psutil.Process(master).children(recursive=True))
            used = sum(map(read_charged_bytes, pids)) + int(self.tenant * MIB)
            self.readings.append((time.monotonic(), used / self.limit))
            if self._visible:
                write(self.root, "sys/fs/cgroup/memory.current", used)
