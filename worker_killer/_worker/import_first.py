"""A replacement's wait between its import and its lifespan start-up."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .._core.log import log_info
from .._core.threads import final_callbacks
from .._killers.base import ServerAdapter
from .._killers.shutdown import run_exit_handlers
from .._pool.wakeup import is_bound
from .._pool.worker_record import WorkerRecord
from .pool_client import PoolClient

POLL_INTERVAL = 0.005  # clients wait for up to this long after the predecessor's exit
SYNC_INTERVAL = 0.5
EXIT_HANDLERS_TIMEOUT = 5.0


def wait_for_predecessor(client: PoolClient, adapter: ServerAdapter) -> float:
    """Block until the worker that is being recycled import-first has exited, and return the seconds waited.

    The predecessor's own timeouts bound the wait. Its wakeup socket shows its exit, as a single uvicorn keeps its pid.
    """
    record, started_at = client.own_record, time.monotonic()
    if not client.shared_store or not (pid := client.store.read_state().predecessor_pid):
        return 0.0
    records = {other.pid: other for other in client.store.read_records()}
    if pid not in records or any(other.predecessor_pid == pid for other in records.values()):
        return 0.0  # this worker fills another slot
    log_info("waiting_for_predecessor", "pid %d has imported the app, and starts it once pid %d exits", record.pid, pid)
    record.predecessor_pid = pid
    try:
        with _exit_on_sigterm():
            _poll_predecessor(client, adapter, records[pid])
    finally:
        record.predecessor_pid = 0
        client.publish()
    return time.monotonic() - started_at


def release_successor_before_teardown(client: PoolClient) -> None:
    """Let a waiting replacement continue once this worker runs no more Python, as a large heap takes seconds to free.

    A lock or a port is released only by the exit.
    """

    def release() -> None:
        with suppress(OSError):
            client.store.write(f"{record.pid}.finished", True)

    record = client.own_record
    if client.pool_state.predecessor_pid == record.pid and not record.conflict and not record.ephemeral_port:
        final_callbacks.append(release)


def _poll_predecessor(client: PoolClient, adapter: ServerAdapter, predecessor: WorkerRecord) -> None:
    next_sync_at = 0.0
    while is_bound(predecessor.wakeup_address) and not client.store.exists(f"{predecessor.pid}.finished"):
        if time.monotonic() >= next_sync_at:
            next_sync_at = time.monotonic() + min(SYNC_INTERVAL, client.synchronize())
            adapter.send_heartbeat()
            if predecessor.pid not in (client.pool_state.predecessor_pid, *client.pool_state.drain_pids):
                break  # the recycle has been cancelled
        time.sleep(POLL_INTERVAL)
        if adapter.is_stopping():  # uvicorn would still run lifespan start-up, beside the predecessor
            _exit_process()


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Handle SIGTERM while the main thread waits, as an event loop that is not running would lose it."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, _exit_process)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _exit_process(*_: object) -> None:
    run_exit_handlers(EXIT_HANDLERS_TIMEOUT)
    os._exit(0)
