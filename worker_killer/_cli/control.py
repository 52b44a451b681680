"""`worker-killer recycle` and `worker-killer stop`."""

import argparse
import math
import os
import signal
import time
from collections.abc import Callable
from contextlib import closing

from .._coordinator.history import read_history
from .._core.log import escape_text
from .._core.units import format_duration
from .._pool.wakeup import WakeupSocket
from .._pool.worker_record import State, WorkerRecord
from .._system import processes
from ..supervisor._launch import CommandError
from .pools import Selection, find_blocked_reason, format_disabled_reason, resolve_target

ACCEPT_TIMEOUT = 2.5  # seconds for a worker to queue itself and to publish the coordinator's answer
POLL_INTERVAL = 0.05


def add_commands(add: Callable[..., argparse.ArgumentParser]) -> None:
    for name, handler, summary, details in (
        (
            "recycle",
            run_recycle,
            "recycle a worker, or a pool's workers one by one",
            "With --wait, it prints the strategy, the duration and the pause.",
        ),
        ("stop", run_stop, "gracefully stop a worker or a pool", "A server's own master replaces a stopped worker."),
    ):
        parser = add(name, help=summary, description=f"{summary.capitalize()}. {details}")
        parser.add_argument("target", metavar="PID|NAME", help="a worker's pid, or a pool's name or master's pid")
        parser.add_argument("--wait", action="store_true", help="wait until the workers have exited")
        parser.set_defaults(handler=handler)


def run_recycle(arguments: argparse.Namespace) -> int:
    return _recycle(resolve_target(arguments.target), arguments.wait)


def _recycle(selection: Selection, wait: bool) -> int:
    records = [record for record in selection.records if not record.is_terminating]
    if not records:
        raise CommandError(f"no selected worker of {selection.name} is serving")
    if disabled := [record for record in records if record.disabled_reason]:
        raise CommandError(f"pid {disabled[0].pid} cannot be recycled: {format_disabled_reason(disabled[0])}")
    with closing(WakeupSocket()) as wakeup:
        for record in records:
            selection.pool.request_recycle(record.pid, "command: worker-killer recycle")
            wakeup.wake(record.wakeup_address)
    pids = [record.pid for record in records]
    _wait_for_workers(selection, pids, lambda record: record.state is State.SERVING or _is_next(record), ACCEPT_TIMEOUT)
    print(f"recycling {escape_text(selection.name)}: pid {', '.join(map(str, pids))}", flush=True)
    if wait:
        _wait_for_workers(selection, pids, lambda record: True, math.inf)
        deadline = time.monotonic() + records[0].policy.start_timeout
        while selection.pool.read_state().paused_pid and time.monotonic() < deadline:
            _raise_if_blocked(selection)
            time.sleep(POLL_INTERVAL)
        for entry in read_history(selection.pool)[::-1]:
            if entry["pid"] in pids and entry["duration"] is not None:
                pids.remove(entry["pid"])
                duration, pause = format_duration(entry["duration"]), format_duration(entry["pause_seconds"])
                print(f"pid {entry['pid']}: strategy={entry['strategy']} duration={duration} pause={pause}")
    return 0


def _is_next(record: WorkerRecord) -> bool:
    """Return True if `record` is queued, and the coordinator has yet to answer it."""
    return record.state is State.QUEUED and not record.blocked_reason


def _wait_for_workers(
    selection: Selection, pids: list[int], is_pending: Callable[[WorkerRecord], bool], timeout: float
) -> None:
    """Wait while a record of `pids` is pending. It waits on records, as a single uvicorn's first pid lives on."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        records = [record for record in selection.pool.read_records() if record.pid in pids]
        if records:
            _raise_if_blocked(selection)
        if not any(map(is_pending, records)):
            return
        time.sleep(POLL_INTERVAL)


def _raise_if_blocked(selection: Selection) -> None:
    if reason := find_blocked_reason(selection):
        raise CommandError(f"{selection.name} cannot be recycled at present: {reason}. The request stays queued")


def run_stop(arguments: argparse.Namespace) -> int:
    selection = resolve_target(arguments.target)
    if not selection.is_whole_pool and not selection.is_supervised:
        print(f"the master of {escape_text(selection.name)} will replace this worker; to stop the pool, pass its name")
        return _recycle(selection, arguments.wait)
    if not all(record.master_stops_on_sigterm for record in selection.records):
        raise CommandError(f"the master of {selection.name} does not stop on SIGTERM; use its server's own command")
    pid = selection.pool.master_pid if selection.is_whole_pool else selection.records[0].pid
    if not selection.pool.is_stop_requested(pid):  # a second signal is a hard kill to many programs
        os.kill(selection.pool.master_pid, 0)
        selection.pool.request_stop(pid)
        os.kill(selection.pool.master_pid, signal.SIGTERM if selection.is_whole_pool else signal.SIGCHLD)
    print(f"stopping {escape_text(selection.name)}: pid {pid}", flush=True)
    start_ticks = processes.get_start_ticks(pid)
    while arguments.wait and start_ticks and processes.get_start_ticks(pid) == start_ticks:
        time.sleep(POLL_INTERVAL)
    return 0
