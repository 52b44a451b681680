"""Turning the coordinator's decisions into each worker's command file."""

import dataclasses
from collections.abc import Collection, Mapping

from .._pool.commands import Command, DrainOrder
from .._pool.encoding import decode
from .._pool.store import PoolStore
from .._pool.wakeup import WakeupSocket
from .load_shedding import Shedding
from .records import RecordReader
from .scheduling import Plan, Snapshot

NO_COMMAND = Command()


class CommandWriter:
    def __init__(self, records: RecordReader, wakeup: WakeupSocket) -> None:
        self._records = records
        self._wakeup = wakeup
        self._commands: dict[int, Command] = {}

    def retain(self, live_pids: Collection[int]) -> None:
        self._commands = {pid: command for pid, command in self._commands.items() if pid in live_pids}

    def add_failure(self, pid: int, total: int, reason: str) -> None:
        """Have the worker `pid` report the pool's `total`th failed replacement, with the next `send`."""
        command = self._commands.get(pid, NO_COMMAND)
        self._commands[pid] = dataclasses.replace(command, failure_total=total, failure_reason=reason)
        self._records.file_names.discard(f"{pid}.command")

    def send(
        self, pool: Snapshot, plan: Plan, sheddings: Mapping[int, Shedding], store: PoolStore, *, is_late: bool
    ) -> None:
        """Write each command that has changed or whose file has been deleted, and wake its worker."""
        involved_pids = {*plan.drain_orders, *pool.drain_pids, *pool.outgoing_pids, *sheddings}
        for record in pool.records:
            file_name = f"{record.pid}.command"
            has_file = file_name in self._records.file_names
            if has_file and record.pid not in self._commands:  # an earlier coordinator wrote it
                self._commands[record.pid] = decode(Command, store.read_files(file_name)[0]) or NO_COMMAND
            previous = self._commands.get(record.pid, NO_COMMAND)
            blocked_reason = plan.blocked_reasons.get(record.pid, "")
            is_involved = record.pid in involved_pids or previous.is_replacement_late
            if not is_involved and previous.blocked_reason == blocked_reason and (has_file or previous is NO_COMMAND):
                continue
            drain = plan.drain_orders.get(record.pid, previous.drain)
            if not drain and record.pid in pool.drain_pids:
                drain = DrainOrder(is_stop_first=True)
            if drain and record.is_serving and pool.is_urgent(record):
                drain = dataclasses.replace(drain, is_urgent=True)
            shedding = sheddings.get(record.pid, Shedding())
            command = self._commands[record.pid] = Command(
                drain,
                blocked_reason,
                max(shedding.level, previous.shed_level),
                shedding.reason or previous.shed_reason,
                previous.failure_total,
                previous.failure_reason,
                is_late and record is pool.pending and record.pid in pool.outgoing_pids,
            )
            if command != previous or not has_file:
                store.write(file_name, command)
                self._wakeup.wake(record.wakeup_address)
