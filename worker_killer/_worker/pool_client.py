"""One worker's side of its pool: it publishes the worker's record, and reads the pool's state and its own command."""

import dataclasses
import logging
import time
from contextlib import suppress

from _worker_killer_startup import get_master_address

from .._coordinator.masters.elected_worker import LEASE_TIMEOUT, Election
from .._core.log import log_event, log_info, log_warning
from .._pool.commands import Command
from .._pool.encoding import decode
from .._pool.master_info import MasterInfo
from .._pool.pool_state import PoolState
from .._pool.store import MemoryStore, PoolStore, find_pools
from .._pool.wakeup import WakeupSocket
from .._pool.worker_record import WorkerRecord
from .._system import processes
from .status import Status

SYNC_INTERVAL = 1.0  # the maximum time between two updates of a worker's record, which are its heartbeat
MASTER_TIMEOUT = 60.0  # seconds for which a master that listens may fail to coordinate, before the workers do
STORE_TIMEOUT = 5.0  # seconds for which the store may be unusable, before the worker becomes a pool by itself
DESCRIPTORS_TIMEOUT = 2.0  # the same for a worker without file descriptors, which fails its clients meanwhile
REJOIN_INTERVAL = 0.9


class PoolClient:
    def __init__(self, pid: int, master: MasterInfo | None) -> None:
        """Join the pool of `master`. Without one, the worker is a pool by itself."""
        self.master = master or MasterInfo(pid, "")
        self.status = Status()
        self.wakeup = WakeupSocket()
        self.own_record = WorkerRecord(pid, processes.get_start_ticks(pid) or 0, self.master.name)
        self.own_record.started_at = self._master_seen_at = self._joined_at = time.monotonic()
        self.own_record.wakeup_address = self.wakeup.address
        self.own_record.master_stops_on_sigterm = self.master.stops_on_sigterm
        self.pool_state = PoolState()
        self.command = Command()
        self.is_detached = False
        """The record is no longer this object's to write."""
        self.store_error: OSError | None = None
        """Why the master's store is not in use."""
        self._master_address = get_master_address(self.master.pid)
        self._shared_store = PoolStore(master.pid) if master else MemoryStore(pid)
        self._failing_since: float | None = None
        self._announced: object = None
        self._use_store(self._shared_store)
        try:
            if master:
                find_pools()  # removes the directories of masters that have exited
            self._write_record(self.store)
        except OSError as error:
            self._leave_shared_store(error)
        self.has_master_coordinator = self._wake_master()

    @property
    def shared_store(self) -> PoolStore | None:
        """The store, if other processes can read it."""
        return None if isinstance(self.store, MemoryStore) else self.store

    @property
    def pool_size(self) -> int:
        """The number of slots; 0 if it is not known yet."""
        return self.pool_state.size or self.master.size

    def refresh_pool_state(self) -> None:
        with suppress(OSError):
            self.pool_state = self.store.read_state()

    def publish(self) -> None:
        """Write the record, and wake the coordinator if it has a change to act on."""
        with suppress(OSError):
            self._publish_record()

    def _publish_record(self) -> None:
        record = self.own_record
        if not self.is_detached:
            self._write_record(self.store)
        progress = (record.predecessor_pid, record.state, bool(record.drain_result))
        significant = (progress, record.not_before, record.exceeds_memory_limit)
        if significant != self._announced:
            self._announced = significant
            if not self._wake_master():
                self.wakeup.wake(self.store.read_state().coordinator_address)

    def synchronize(self) -> float:
        """Publish the record, coordinate if elected, and read the command. Return the seconds until the next call."""
        delay = SYNC_INTERVAL
        if self.store_error and time.monotonic() - self._joined_at > REJOIN_INTERVAL:
            self._rejoin()
        try:
            self._publish_record()
            self.pool_state = self.store.read_state()
            if not self.is_detached and not self._is_master_coordinating():
                delay = min(delay, self._election.step(self.pool_state))
            (content,) = self.store.read_files(f"{self.own_record.pid}.command")
            if command := decode(Command, content):  # another coordinator must not revoke a drain
                self.command = dataclasses.replace(command, drain=command.drain or self.command.drain)
            self._failing_since = None
        except OSError as error:
            self._handle_store_error(error)
        return delay

    def pop_recycle_request(self) -> str | None:
        """Return the reason of a recycle that the coordinator or the command line has requested."""
        name = f"{self.own_record.pid}.recycle"
        with suppress(OSError):
            if self.store.exists(name):
                reason = self.store.read(name)
                self.store.remove(name)
                return str(reason)
        return None

    def log_once(self, level: int, event: str, message: str, *args: object) -> None:
        """Log `event`, unless a worker of this pool already has."""
        if self.store.is_first_occurrence(event):
            log_event(level, event, message, *args)

    def log_missing_coordinator(self) -> None:
        """Warn if the master could start replacements first, but does not run the coordinator."""
        if self.store_error:
            if self.master.is_first_worker:
                _log_store_error(self.store_error)
        elif self.master.can_overlap and not self.has_master_coordinator:
            self.log_once(
                logging.WARNING,
                "no_coordinator_in_master",
                "workers will be recycled stop-first, as master pid %d did not run worker_killer's start-up file."
                " Restart the server with the library in site-packages and without WORKER_KILLER_AUTOLOAD=0,"
                " or on gunicorn add `-c python:worker_killer.gunicorn`",
                self.master.pid,
            )

    def _write_record(self, store: PoolStore) -> None:
        self.own_record.state = self.status.state
        self.own_record.updated_at = time.monotonic()
        store.write(f"{self.own_record.pid}.worker", self.own_record)

    def _wake_master(self) -> bool:
        """Register with the coordinator in the master, and return False if there is none."""
        message = f"{self.own_record.pid} {self.store.root}"
        return bool(self.shared_store) and self.wakeup.wake(self._master_address, message)

    def _is_master_coordinating(self) -> bool:
        now = time.monotonic()
        if self.pool_state.coordinator_address == self._master_address:
            self._master_seen_at = max(self._master_seen_at, self.pool_state.updated_at)
            if now - self.pool_state.updated_at < LEASE_TIMEOUT:
                return True
        return self._wake_master() and now - self._master_seen_at < MASTER_TIMEOUT

    # An unusable store

    def _use_store(self, store: PoolStore) -> None:
        self.store = store
        self._election = Election(self.master, store, self.wakeup)
        self._announced = None

    def _handle_store_error(self, error: OSError) -> None:
        """Leave the shared store if errors persist."""
        self._failing_since = self._failing_since or time.monotonic()
        timeout = DESCRIPTORS_TIMEOUT if processes.lacks_descriptors(error) else STORE_TIMEOUT
        if self.shared_store and time.monotonic() - self._failing_since > timeout:
            self._leave_shared_store(error)
            _log_store_error(error)

    def _leave_shared_store(self, error: OSError) -> None:
        self.store_error = error
        self._use_store(MemoryStore(self.master.pid))

    def _rejoin(self) -> None:
        self._joined_at = self._master_seen_at = time.monotonic()
        with suppress(OSError):
            self._write_record(self._shared_store)
            self._use_store(self._shared_store)
            self.store_error = None
            self.has_master_coordinator = self._wake_master()
            log_info("pool_rejoined", "pid %d can use the pool's state directory again", self.own_record.pid)


def _log_store_error(error: OSError) -> None:
    if processes.lacks_descriptors(error):
        log_warning("descriptors_exhausted", "this worker has no file descriptors left; it exits before it is replaced")
    else:
        message = (
            "the state directory is unusable (%s); workers exit before they are replaced. Set WORKER_KILLER_STATE_DIR"
        )
        log_warning("state_directory_unusable", message, error)
