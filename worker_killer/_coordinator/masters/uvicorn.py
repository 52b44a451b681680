"""The coordinator in the master of `uvicorn --workers`.

It runs on a thread, as the master's own loop blocks for seconds in health checks. That is safe here: workers are
spawned, not forked.
"""

import copy
import logging
import os
import select
import sys
import threading
from typing import Any

from _worker_killer_startup import bind_master_socket, get_master_address

from ..._core import log
from ..._core.threads import idle, sleep, start_thread
from ..._pool.wakeup import WakeupSocket
from ..coordinator import ACTIVE_INTERVAL, Coordinator
from .base import Master

_PRIVATE_METHODS = ("init_processes", "keep_subprocess_alive", "terminate_all")
_PRIVATE_NAMES = ("processes", "processes_num", "signal_queue", *_PRIVATE_METHODS)


def attach(multiprocess: Any) -> None:
    """Run the coordinator in `multiprocess`. If a release has moved a private name, the workers elect one instead."""
    bound_socket = bind_master_socket(multiprocess)
    assert bound_socket
    if all(hasattr(multiprocess, name) for name in _PRIVATE_NAMES):
        log.use_server_logger("uvicorn.error")
        wakeup = WakeupSocket(get_master_address(os.getpid()), bound_socket)
        multiprocess.worker_killer_coordinator = UvicornMaster(multiprocess, wakeup).coordinator
    else:
        bound_socket.close()


class UvicornMaster(Master):
    """Takes over reaping and refilling. Outgoing workers leave uvicorn's list, so its signal handlers skip them."""

    def __init__(self, multiprocess: Any, wakeup: WakeupSocket) -> None:
        self.pid = os.getpid()
        self.coordinator = Coordinator(self, wakeup)
        self._multiprocess = multiprocess
        self._outgoing: list[Any] = []
        self._list_lock = threading.Lock()
        """Held while the lists of processes change."""
        self._original_handle_signals = multiprocess.handle_signals
        self._original_terminate_all = multiprocess.terminate_all
        multiprocess.handle_signals = self._handle_signals
        multiprocess.terminate_all = self._terminate_all
        multiprocess.keep_subprocess_alive = self._check_health
        self._thread: threading.Thread | None = None

    def get_pids(self) -> list[int]:
        return [process.pid for process in self._get_processes()]

    def get_size(self, *_: object) -> int:
        return int(self._multiprocess.processes_num)

    def _get_processes(self) -> list[Any]:
        return [*self._multiprocess.processes, *self._outgoing]

    # The main thread

    def _handle_signals(self) -> None:
        if self._multiprocess.signal_queue:
            with self._list_lock:
                self._original_handle_signals()

    def _check_health(self) -> None:
        """Kill the workers that do not answer a ping. One that is exiting cannot, and would block this for seconds."""
        self._thread = self._thread or start_thread(self._run, "coordinator")
        timeout = getattr(self._multiprocess.config, "timeout_worker_healthcheck", 5)
        for process in self._get_processes():
            if self._multiprocess.should_exit.is_set() or self._multiprocess.signal_queue:
                return
            if not self.coordinator.is_exiting(process.pid) and process.process.is_alive():
                _kill_if_unresponsive(process, timeout)

    def _terminate_all(self) -> None:
        with self._list_lock:
            self._multiprocess.processes += self._outgoing
            self._outgoing = []
            self._original_terminate_all()

    # The coordinator's thread

    def _run(self) -> None:
        while not self._multiprocess.should_exit.is_set():
            delay = ACTIVE_INTERVAL
            is_locked = self._list_lock.acquire(blocking=False)
            with log.log_exceptions("uvicorn's master"):
                try:
                    self.blocked_reason = "" if is_locked else "the master is handling a signal"
                    exit_codes = self._reap_workers() if is_locked else []
                    delay = self.coordinator.step(self.coordinator.wakeup.receive())
                    if is_locked and not self._multiprocess.should_exit.is_set():
                        self._refill_slots(exit_codes)
                finally:
                    if is_locked:
                        self._list_lock.release()
            self._wait(delay) if is_locked else sleep(0.05)

    def _wait(self, timeout: float) -> None:
        """Wait for a datagram, for a worker's exit, or for `timeout` seconds."""
        poller = select.poll()
        for process in self._get_processes():
            poller.register(process.process.sentinel, select.POLLIN)
        if not self.coordinator.has_resigned:
            poller.register(self.coordinator.wakeup.socket, select.POLLIN)
        for interval in self.coordinator.oom_guard.split_timeout(timeout):
            with idle():
                if events := poller.poll(1000 * max(interval, 0.001)):
                    break
        if any(mask & select.POLLHUP for _, mask in events):  # the pipe closes a moment before the exit can be reaped
            sleep(0.01)

    def _reap_workers(self) -> list[int]:
        """Remove the workers that have exited, and return their exit codes."""
        exited = [process for process in self._get_processes() if process.process.exitcode is not None]
        for process in exited:
            (self._outgoing if process in self._outgoing else self._multiprocess.processes).remove(process)
            self.coordinator.report_exit(process.pid, process.process.exitcode)
            if process.pid not in self.outgoing_pids:
                logging.getLogger("uvicorn.error").info("Child process [%d] died", process.pid)
        return [process.process.exitcode for process in exited]

    def _refill_slots(self, exit_codes: list[int]) -> None:
        multiprocess, coordinator = self._multiprocess, self.coordinator
        should_stop = not coordinator.absorbs_failed_starts or coordinator.restart_policy.should_stop_server
        startup_failure = getattr(sys.modules["uvicorn.config"], "STARTUP_FAILURE", None)  # older releases never stop
        if startup_failure in exit_codes and should_stop:
            logging.getLogger("uvicorn.error").error("Child process failed to start, stopping the parent process.")
            multiprocess.should_exit.set()
            return
        processes = self._get_processes()
        self._outgoing = [process for process in processes if process.pid in self.outgoing_pids]
        multiprocess.processes[:] = [process for process in processes if process.pid not in self.outgoing_pids]
        if coordinator.may_start_worker():
            launcher = copy.copy(multiprocess)  # it shares the list; the arguments of `Process` differ between releases
            launcher.processes_num -= len(multiprocess.processes)
            launcher.init_processes()


def _kill_if_unresponsive(process: Any, timeout: float) -> None:
    if not process.ping(timeout):
        process.process.kill()
