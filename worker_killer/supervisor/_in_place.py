"""A server that becomes its own supervisor.

The loop first runs on a thread, beside the server that it is replacing. After that server's shutdown, the process execs
a new interpreter that resumes the loop: the pid, the children and the sockets survive, and the leak does not.
"""

import json
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil

from _worker_killer_startup import get_master_address

from .._core.log import log_error, log_exceptions, logger
from .._core.settings import PREFIX, Settings
from .._core.threads import sleep, start_thread
from .._pool.wakeup import WakeupSocket
from .._system import origin
from .._system.files import flush_open_files
from .._system.notify import resolve_socket_address
from .._system.sockets import reconnect_datagram_sockets
from ._child import Child
from ._config import Command, SupervisorConfig, list_inheritable_descriptors
from ._loop import Supervisor

STATE_VARIABLE = PREFIX + "RESUME"  # holds the descriptor from which the new interpreter reads the state
# Runs with -S (no site), so that no agent that was injected into the app is loaded again.
BOOTSTRAP_CODE = f"import sys; sys.path += sys.argv[1:3]; import {__name__} as supervisor; supervisor.resume()"
THREAD_POLL = 0.1  # a thread gets no SIGCHLD
# The Supervisor attributes that are serialized across the exec.
CARRIED = ("_pool_size", "_systemd", "_crash_streak", "_start_at", "_stopping", "_last_code", "_app_pids")


class InPlaceSupervisor(Supervisor):
    """A supervisor in the original server's process, which handles signals and exits as that server would."""

    clean_exits = (0, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)

    def __init__(self, config: SupervisorConfig, command: Command, wakeup: WakeupSocket | None = None) -> None:
        super().__init__(config, wakeup)
        self._command = command
        self._has_started = self._reports_readiness = True
        self._last_code = self._last_start_code = 0
        self._app_pids: list[int] = []

    def spawn(self, child: Child, environment: dict[str, str]) -> int:
        return self._command.start(environment, self.config.listeners.descriptors)

    def _check_listeners(self) -> None:
        """Do nothing: the library gives uvicorn its sockets, so queued connections mean only that it is busy."""

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGHUP:
            self._forward_signal(number)
        else:
            super()._on_signal(number)

    def _stop_child(self, child: Child, number: int) -> None:
        """Stop `child`, with no deadline if it is ready: the server's timeout and the signal sender's apply."""
        super()._stop_child(child, number)
        if child.ready and not child.exited:
            child.deadline = math.inf

    def _handle_exit(self, child: Child, code: int) -> None:
        if child.deadline == math.inf:  # its orphan processes do get a deadline
            child.deadline = time.monotonic() + self.config.settings.drain_timeout
        super()._handle_exit(child, code)
        if child.ready and not self._pool_size and (not child.is_recycling or self._stopping):
            self._last_code = code
        elif not child.ready and not self._stopping:
            self._last_start_code = code

    def _coordinate(self) -> None:
        """Also exit, as a plain uvicorn would have, if no worker is running and none can start."""
        super()._coordinate()
        if self.coordinator.restart_policy.should_stop_server and not self._stopping:
            log_error("start_failed", "%s has no worker, and its replacements keep failing; exiting", self.config.name)
            self._last_code = self._last_start_code or 1
            self._stop(signal.SIGTERM)

    def take_over(self) -> NoReturn:
        """Run the supervisor's loop on this thread, then exit the process. Called after the app's server shuts down."""
        self.coordinator.report_exit(os.getpid(), 0)
        for pid in self._app_pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        self.wake(signal.SIGCHLD)  # for children that exited while no handler was installed
        self.run()
        code = self._last_code
        if -code in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(-code, signal.SIG_DFL)
            signal.raise_signal(-code)
            code = 0  # only PID 1 gets here, where the server's own signal would have been ignored too
        os._exit(code if code >= 0 else 128 - code)


class _InProcessChild(Child):
    """The server in the supervisor's own process. It is never signalled, as it shuts itself down."""

    def signal_once(self, number: int) -> None:
        pass

    def signal_group(self, number: int) -> bool:
        return False


class SupervisorThread(InPlaceSupervisor):
    """Runs the loop on a thread; only the coordinator until `activate`. Calls `before_spawn` before each spawn."""

    def __init__(self, config: SupervisorConfig, command: Command, before_spawn: Callable[[], None]) -> None:
        super().__init__(config, command)
        self.own_child = _InProcessChild.create()
        self.own_child.pid = os.getpid()
        self.own_child.ready = self.own_child.runs_library = True
        self.children.append(self.own_child)
        self._before_spawn = before_spawn
        self._is_active = False
        self._step_lock = threading.Lock()
        self._exec_lock = threading.Lock()

    def start(self) -> None:
        os.register_at_fork(after_in_child=self._close_after_fork)
        start_thread(self._loop, "supervisor")

    def activate(self, descriptors: list[int], socket_file: str) -> None:
        """Take over the server's listening `descriptors`, and its role towards systemd and the command line."""
        self.config.listeners.adopt(descriptors, socket_file)
        self._is_active = True
        self._register()
        os.environ["NOTIFY_SOCKET"] = self.own_child.address  # systemd must not get STOPPING=1 from the app's shutdown
        if self._systemd:
            reconnect_datagram_sockets(*map(resolve_socket_address, (self._systemd, self.own_child.address)))

    def spawn(self, child: Child, environment: dict[str, str]) -> int:
        self._before_spawn()
        return super().spawn(child, environment)

    def _on_signal(self, number: int) -> None:
        if self._is_active:
            super()._on_signal(number)

    def _close_after_fork(self) -> None:
        """Close the parent-death pipes and listeners in a process that the app forks, which must not hold them."""
        for child in self.children:
            child.close(is_owner=False)
        for listener in self.config.listeners.sockets:
            listener.close()

    def _loop(self) -> None:
        while True:
            with log_exceptions("the supervisor"):
                with self._step_lock:
                    self._handle_events()
                    self._adjust_children()
                self._wait()
                continue
            sleep(THREAD_POLL)

    def _get_poll_timeout(self) -> float:
        return min(super()._get_poll_timeout(), THREAD_POLL if self._is_active else math.inf)

    def _reap(self) -> Iterator[tuple[int, int]]:
        """Reap only supervised children: the app waits for its own."""
        for child in self.children:
            if child is not self.own_child and not child.exited:
                try:
                    pid, status = os.waitpid(child.pid, os.WNOHANG)
                except ChildProcessError:  # the app reaps everything
                    yield child.pid, 1
                else:
                    if pid:
                        yield pid, os.waitstatus_to_exitcode(status)

    @property
    def has_stopped(self) -> bool:
        return self._stopping and self.children == [self.own_child]

    def catch_signals(self) -> None:
        """Forward SIGTERM and SIGINT to the loop. Call on the main thread, after the server removes its handlers."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, _: self.wake(number))

    def replace_process(self) -> NoReturn:
        """Exec a supervisor, from any thread. Signals that arrive meanwhile stay queued in the socket, or blocked."""
        self._exec_lock.acquire()  # neither lock is released again
        self._step_lock.acquire(timeout=5)
        with suppress(ValueError):  # off the main thread
            self._install_handlers()
        signal.pthread_sigmask(signal.SIG_BLOCK, self.get_signals())
        self.children.remove(self.own_child)
        self.own_child.close()
        self._app_pids = origin.find_app_children()
        flush_open_files()
        for timer in (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF):  # these would outlive exec
            signal.setitimer(timer, 0)
        try:
            self._exec_supervisor()
        except OSError as error:
            message = "pid %d could not exec a new interpreter, so it supervises with the app still in memory: %s"
            log_error("exec_failed", message, os.getpid(), error)
        try:
            self.take_over()
        finally:
            os._exit(1)

    def _exec_supervisor(self) -> None:
        reader, writer = socket.socketpair()
        state = self._serialize_state()
        with writer:
            writer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
            writer.settimeout(1)
            writer.sendall(json.dumps(state).encode())
        retained = [reader.fileno(), *self.config.listeners.descriptors, *state["wakers"], state["wakeup"]]
        for child in self.children:
            retained += [child.control_socket.fileno(), *child.parent_death_pipe]
        for descriptor in list_inheritable_descriptors():  # a C library's lock or connection
            os.set_inheritable(descriptor, False)
        for descriptor in set(retained) - {-1}:  # a coordinator that has resigned has closed its socket
            os.set_inheritable(descriptor, True)
        roots = [str(Path(__file__).parents[2]), str(Path(psutil.__file__).parents[1])]
        # The original arguments are appended, so that `ps` and `pgrep -f` still match this process.
        argv = [sys.executable, "-P", "-S", "-c", BOOTSTRAP_CODE, *roots, *self._command.argv[1:]]
        os.execve(sys.executable, argv, {**self._command.environment, STATE_VARIABLE: str(reader.fileno())})

    def _serialize_state(self) -> dict[str, Any]:
        return {
            "name": self.config.name,
            "command": [self._command.argv, self._command.directory],
            "drain_timeout": self.config.settings.drain_timeout,
            "outgoing_pids": list(self.outgoing_pids),
            "wakeup": self.coordinator.wakeup.socket.fileno(),
            "log_level": logger.getEffectiveLevel(),
            "listeners": [self.config.listeners.descriptors, self.config.listeners.file],
            "wakers": [self._signal_reader.fileno(), self._signal_writer.fileno()],
            "children": [{**vars(child), "control_socket": child.control_socket.fileno()} for child in self.children],
            "loop": {name: getattr(self, name) for name in CARRIED},
        }


def resume() -> NoReturn:
    """Restore the supervisor from its serialized state and run it. The entry point after the exec."""
    with open(int(os.environ.pop(STATE_VARIABLE)), "rb") as file:
        state = json.load(file)
    logger.setLevel(state["log_level"])
    config = SupervisorConfig(state["name"], Settings(drain_timeout=state["drain_timeout"]))
    config.listeners.adopt(*state["listeners"])
    argv, directory = state["command"]
    wakeup = WakeupSocket(
        get_master_address(os.getpid()), _open_socket(state["wakeup"]) if state["wakeup"] >= 0 else None
    )
    supervisor = InPlaceSupervisor(config, Command(argv, dict(os.environ), directory), wakeup)
    supervisor._signal_reader.close()
    supervisor._signal_writer.close()
    supervisor._signal_reader, supervisor._signal_writer = map(_open_socket, state["wakers"])
    supervisor.children = [
        Child(**{**child, "control_socket": _open_socket(child["control_socket"])}) for child in state["children"]
    ]
    vars(supervisor).update(state["loop"], outgoing_pids=frozenset(state["outgoing_pids"]))
    supervisor.take_over()


def _open_socket(descriptor: int) -> socket.socket:
    opened = socket.socket(fileno=descriptor)
    opened.setblocking(False)
    return opened
