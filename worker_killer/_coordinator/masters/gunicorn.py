"""The coordinator in gunicorn's master. It runs in the master's own loop, as a process that forks must have no threads.

This module must not import asyncio, which a gevent worker has to patch first.
"""

import atexit
import fcntl
import os
import select
import signal
import sys
from contextlib import suppress
from typing import Any

from _worker_killer_startup import bind_master_socket, get_master_address

from ..._core import log
from ..._pool.store import PoolStore
from ..._pool.wakeup import WakeupSocket
from ..coordinator import Coordinator
from .base import Master

ABSORBED_BOOT_ERROR = 5  # a worker's exit status in place of gunicorn's 3 or 4, either of which halts the master
_PRIVATE_METHODS = ("manage_workers", "reap_workers", "spawn_worker", "spawn_workers", "wakeup")
_PRIVATE_NAMES = ("WORKERS", "_num_workers", *_PRIVATE_METHODS)


def attach(arbiter: Any) -> None:
    """Run the coordinator in `arbiter`, once. If a release has moved a private name, the workers elect one instead."""
    if getattr(arbiter, "worker_killer_coordinator", None) or not (bound_socket := bind_master_socket(arbiter)):
        return
    if all(hasattr(arbiter, name) for name in _PRIVATE_NAMES) and bound_socket.fileno() >= 0:
        log.use_server_logger("gunicorn.error")
        wakeup = WakeupSocket(get_master_address(os.getpid()), bound_socket)
        arbiter.worker_killer_coordinator = GunicornMaster(arbiter, wakeup).coordinator
    else:
        bound_socket.close()


class GunicornMaster(Master):
    """Raises the arbiter's worker count by one for each outgoing worker, for as long as that worker lives."""

    def __init__(self, arbiter: Any, wakeup: WakeupSocket) -> None:
        self.pid = os.getpid()
        self.coordinator = Coordinator(self, wakeup)
        self._arbiter = arbiter
        self._step_delay = 0.0
        self._announced_counts = (0, 0)
        self._defers_reaping = self._has_messages = False
        self._last_exit_code: int | None = None
        self._original: dict[str, Any] = {}
        wait_method = "wait_for_signals" if hasattr(arbiter, "wait_for_signals") else "sleep"
        for name in ("manage_workers", "reap_workers", "spawn_worker", "spawn_workers", wait_method):
            self._original[name] = getattr(arbiter, name)
            setattr(arbiter, name, getattr(self, f"_{name}"))
        # The arbiter waits for signals only, so a datagram raises one. A worker under `--user` could not send it.
        signal.signal(signal.SIGIO, self._handle_sigio)
        fcntl.fcntl(wakeup.socket, fcntl.F_SETOWN, self.pid)
        fcntl.fcntl(wakeup.socket, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
        atexit.register(wakeup.close)  # before the interpreter restores SIGIO's default action, which is to terminate

    def _handle_sigio(self, *_: object) -> None:
        if os.getpid() == self.pid:
            self._has_messages = True
            self._arbiter.wakeup()

    def get_pids(self) -> list[int]:
        return list(self._arbiter.WORKERS)

    def get_size(self, *_: object) -> int:
        return int(self._arbiter._num_workers)

    def _wait_for_signals(self, timeout: float = 1.0) -> Any:
        for interval in self.coordinator.oom_guard.split_timeout(min(timeout, self._step_delay)):
            if (signals := self._original["wait_for_signals"](timeout=max(0.001, interval))) or self._has_messages:
                break
        return signals

    def _sleep(self) -> None:
        """Replace gunicorn 23's wait, which has a fixed timeout, with one that also wakes for the coordinator."""
        for interval in self.coordinator.oom_guard.split_timeout(self._step_delay):
            if select.select([self._arbiter.PIPE[0]], [], [], max(0.001, interval))[0]:
                break
        self._arbiter.wakeup()
        self._original["sleep"]()

    def _manage_workers(self) -> None:
        arbiter = self._arbiter
        self._defers_reaping = True
        self._has_messages = False
        try:
            self._step_delay = self.coordinator.step(self.coordinator.wakeup.receive())
            if self.coordinator.restart_policy.should_stop_server and self._last_exit_code == ABSORBED_BOOT_ERROR:
                raise sys.modules["gunicorn.errors"].HaltServer("Worker failed to boot.", arbiter.WORKER_BOOT_ERROR)
            self._manage_with_extra_slots()
        finally:
            self._defers_reaping = False
        self._reap_workers()

    def _manage_with_extra_slots(self) -> None:
        arbiter = self._arbiter
        # After SIGHUP, the workers of the old configuration are all being stopped, and need no replacement.
        outgoing = [one for pid, one in arbiter.WORKERS.items() if pid in self.outgoing_pids and one.cfg is arbiter.cfg]
        self.outgoing_pids = frozenset(worker.pid for worker in outgoing)
        self._announce_extra_slots(arbiter._num_workers, len(outgoing))
        arbiter._num_workers += len(outgoing)
        # The arbiter removes its oldest worker. An operator's SIGTTOU must remove one that still has a slot.
        ages = {worker: worker.age for worker in outgoing if len(arbiter.WORKERS) > arbiter._num_workers}
        for worker in ages:
            worker.age = float("inf")
        try:
            self._original["manage_workers"]()
        finally:
            arbiter._num_workers -= len(outgoing)
            for worker, age in ages.items():
                worker.age = age

    def _announce_extra_slots(self, count: int, extra_count: int) -> None:
        """Call the user's `nworkers_changed` hook for the extra slots. gunicorn calls it for any other change."""
        announced_count, announced_extra_count = self._announced_counts
        if count != announced_count:
            announced_extra_count = 0
        self._announced_counts = (count, extra_count)
        if extra_count != announced_extra_count:
            self._arbiter.cfg.nworkers_changed(self._arbiter, count + extra_count, count + announced_extra_count)

    def _reap_workers(self) -> None:
        """Reap workers and report them to the coordinator, unless gunicorn 23's SIGCHLD has interrupted a step."""
        if self._defers_reaping:
            return
        self._defers_reaping = True
        try:
            while _peek_exit_code(0) is not None:
                exit_codes = {pid: _peek_exit_code(pid) for pid in self.get_pids()}
                self._original["reap_workers"]()
                for pid in exit_codes.keys() - self._arbiter.WORKERS.keys():
                    self._last_exit_code = exit_codes[pid]
                    self.coordinator.report_exit(pid, exit_codes[pid])
                    self._step_delay = 0.0
        finally:
            self._defers_reaping = False

    def _spawn_workers(self) -> None:
        if not self.coordinator.may_start_worker():
            return
        if self.coordinator.oom_guard.is_armed:  # gunicorn sleeps for up to 100 ms after each fork, too long for that
            self._arbiter.spawn_worker()
            self._step_delay = 0.0
        else:
            self._original["spawn_workers"]()

    def _spawn_worker(self) -> Any:
        """Fork a worker. In the child, which never returns, keep a failed boot from halting a pool that has served."""
        arbiter = self._arbiter
        try:
            return self._original["spawn_worker"]()
        except SystemExit as exit_request:
            is_boot_error = exit_request.code in (arbiter.WORKER_BOOT_ERROR, arbiter.APP_LOAD_ERROR)
            if os.getpid() == self.pid or not is_boot_error or not self.coordinator.absorbs_failed_starts:
                raise
            if error := exit_request.__context__:
                with suppress(OSError):
                    PoolStore(self.pid).write(f"{os.getpid()}.error", f"{type(error).__name__}: {error}")
            raise SystemExit(ABSORBED_BOOT_ERROR) from None


def _peek_exit_code(pid: int) -> int | None:
    """Return the exit code of the child `pid`, or of any child for 0, without reaping it. None if it is running."""
    try:
        result = os.waitid(os.P_PID if pid else os.P_ALL, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return None
    return result and (result.si_status if result.si_code == os.CLD_EXITED else -result.si_status)
