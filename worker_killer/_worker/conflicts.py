"""Finding what rules out a replacement beside this worker: an exclusive lock, a fixed port or a periodic job."""

import os
from contextlib import suppress

import psutil

from .._core.log import escape_text
from .._core.threads import sleep
from .._pool.store import get_state_root
from .._pool.worker_record import WorkerRecord
from .._system import processes
from .._system.descriptors import find_exclusive_locks
from .._system.sockets import get_own_listening_ports
from .background import BackgroundWork
from .periodic import find_periodic_jobs

CONFIRMATION_COUNT = 4  # readings, a tenth of a second apart, that distinguish a held lock from a brief write
FIRST_EPHEMERAL_PORT = 32768  # from here on, the kernel has probably chosen the port, and would choose another


class ConflictDetector:
    """Each finding maps to its owner: a child's pid, or for this process the path, the port or the activity itself."""

    def __init__(self, background: BackgroundWork, master_pid: int) -> None:
        self._background = background
        self._master_pid = master_pid
        self._confirmed_locks: set[str] = set()
        self._jobs: dict[object, str] = {}
        self._import_owners: set[object] | None = None

    def record_import(self) -> None:
        """Record what exists before lifespan start-up. A conflict that it owns rules out import-first."""
        own_pid = [os.getpid()]
        self._import_owners = {*self._find_locks(own_pid).values(), *self._find_ports([]).values()}
        self._import_owners |= {*self._background.list_activities(), *_list_descendants()}

    def update_record(self, record: WorkerRecord, *, check_periodic_jobs: bool) -> None:
        """Put the conflicts of this process and its descendants in `record`."""
        descendants = _list_descendants()
        locks = self._find_held_locks([os.getpid(), *descendants])
        ports = {port: owner for port, owner in self._find_ports(descendants).items() if port not in record.ports}
        fixed_ports = {port: owner for port, owner in ports.items() if port < FIRST_EPHEMERAL_PORT}
        self._jobs = find_periodic_jobs(self._background, descendants, self._jobs) if check_periodic_jobs else {}
        if locks:
            record.conflict = f"holds an exclusive lock on {escape_text(min(locks))}"
        else:
            record.conflict = f"listens on port {min(fixed_ports)}" if fixed_ports else ""
        record.ephemeral_port = min(ports.keys() - fixed_ports.keys(), default=None)
        record.periodic_job = escape_text(min(self._jobs.values(), default=""))
        owners = {*locks.values(), *fixed_ports.values(), *self._jobs}
        record.can_import_first = self._import_owners is not None and not owners & self._import_owners

    def _find_held_locks(self, pids: list[int]) -> dict[str, object]:
        locks = self._find_locks(pids)
        for _ in range(CONFIRMATION_COUNT):
            if locks.keys() - self._confirmed_locks:
                sleep(0.1)
                locks = {path: owner for path, owner in self._find_locks(pids).items() if path in locks}
        self._confirmed_locks = set(locks)
        return locks

    def _find_locks(self, pids: list[int]) -> dict[str, object]:
        locks = {path: path if pid == os.getpid() else pid for pid in pids for path in find_exclusive_locks(pid)}
        return {path: owner for path, owner in locks.items() if not path.startswith(get_state_root())}

    def _find_ports(self, descendants: list[int]) -> dict[int, object]:
        ports: dict[int, object] = {port: pid for pid in descendants for port in _get_listening_ports(pid)}
        for port in _get_listening_ports(os.getpid()) if ports else ():  # a forked child has inherited these
            ports.pop(port, None)
        return ports | {port: f"port {port}" for port in get_own_listening_ports(self._master_pid)}


def _list_descendants() -> list[int]:
    return processes.get_children(os.getpid(), recursive=True)


def _get_listening_ports(pid: int) -> set[int]:
    with suppress(OSError, psutil.Error):
        connections = psutil.Process(pid).net_connections("tcp")
        return {item.laddr.port for item in connections if item.laddr and item.status == psutil.CONN_LISTEN}
    return set()
