"""The coordinator's view of the workers' records."""

from collections.abc import Collection

from .._pool.encoding import decode
from .._pool.store import PoolStore
from .._pool.worker_record import WorkerRecord
from .._system import processes


class RecordReader:
    """Decodes only the records that have changed, and remembers a live worker whose file has been deleted."""

    def __init__(self) -> None:
        self.by_pid: dict[int, WorkerRecord] = {}
        self.file_names: set[str] = set()
        """The store's files at the last `refresh`."""
        self._contents: dict[int, bytes] = {}

    def refresh(self, store: PoolStore, pids: Collection[int] | None = None) -> list[WorkerRecord]:
        """Read the records of `pids`, by default all, and return those that have changed."""
        self.file_names = set(store.list_names())
        if pids is None:
            pids = [int(stem) for name in self.file_names if (stem := name.removesuffix(".worker")).isdecimal()]
        changed = []
        for pid, content in zip(pids, store.read_files(*(f"{pid}.worker" for pid in pids)), strict=True):
            if content != self._contents.get(pid) and (record := decode(WorkerRecord, content)) and record.pid == pid:
                self._contents[pid] = content
                self.by_pid[pid] = record
                changed.append(record)
        return changed

    def find_exited_pids(self, live_pids: Collection[int]) -> list[int]:
        """Return the pids of the records whose process has exited. `live_pids` need no check."""
        unknown = [record for pid, record in self.by_pid.items() if pid not in live_pids]
        return [record.pid for record in unknown if processes.get_start_ticks(record.pid) != record.start_ticks]

    def remove(self, store: PoolStore, pid: int) -> None:
        """Delete the files of the worker `pid`, and forget its record."""
        store.remove(*(name for name in self.file_names if name.startswith(f"{pid}.")))
        self._contents.pop(pid, None)
        self.by_pid.pop(pid, None)
