"""Watching a recycled worker's shutdown, after its Killer has been called."""

import math
import time
from collections.abc import Callable

from .._core.log import log_warning
from .._core.units import format_duration
from .._killers.shutdown import run_exit_handlers
from .._pool.commands import ShedLevel
from .._system import processes
from .drain import IDLE_TIMEOUT, Drain
from .pool_client import SYNC_INTERVAL, PoolClient

EXIT_POLL_INTERVAL = 0.125


def monitor_shutdown(client: PoolClient, drain: Drain, wait: Callable[[float], None]) -> None:
    """Send heartbeats until the process exits, and force the exit if the shutdown is stuck or times out."""
    adapter, record = drain.adapter, client.own_record
    exit_timeout = adapter.capabilities.exit_timeout
    started_at = time.monotonic()
    while not client.is_detached:
        elapsed = time.monotonic() - started_at
        is_stuck = elapsed > IDLE_TIMEOUT and (adapter.is_stuck() or drain.has_uncancellable_requests())
        has_timed_out = is_stuck or elapsed > (exit_timeout or math.inf)
        # A worker whose exit has no timeout may be finishing a job, and is never cut short.
        if has_timed_out or (exit_timeout and client.command.shed_level is ShedLevel.SHUTDOWN):
            cause = f"it is still running after {format_duration(elapsed)}"
            cause = cause if has_timed_out else client.command.shed_reason
            log_warning("forced_exit", "pid %d is forced to exit during its shutdown: %s", record.pid, cause)
            if is_stuck:  # the main thread will never reach them
                run_exit_handlers(drain.timeout)
            adapter.force_exit()
        if elapsed > drain.timeout + SYNC_INTERVAL and not record.drain_timeout_exceeded:
            record.drain_timeout_exceeded = True
            log_warning("exit_slow", "pid %d is still shutting down after %s", record.pid, format_duration(elapsed))
        adapter.send_heartbeat()
        wait(EXIT_POLL_INTERVAL)


def list_descendants(client: PoolClient) -> dict[str, int]:
    """Return the start time of each descendant by pid, without the replacements that a single uvicorn has started."""
    pid = client.own_record.pid
    tree = processes.get_process_tree() if processes.get_children(pid) else {}
    tree[pid] = list(set(tree.get(pid, ())) - {record.pid for record in client.store.read_records()})
    start_ticks = {str(child): processes.get_start_ticks(child) for child in processes.get_descendants(tree, pid)}
    return {child: ticks for child, ticks in start_ticks.items() if ticks}
