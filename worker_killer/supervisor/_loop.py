"""The supervisor's event loop: start, restart and gracefully stop child processes."""

import math
import os
import select
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import suppress

from _worker_killer_startup import get_master_address

from .._coordinator.coordinator import Coordinator
from .._coordinator.history import format_exit_code
from .._coordinator.masters.base import Master
from .._core import log
from .._core.backoff import compute_backoff
from .._core.log import log_error, log_info, log_warning
from .._core.threads import idle
from .._core.units import format_duration
from .._pool.store import PoolStore, find_pools
from .._pool.wakeup import WakeupSocket
from .._system import notify
from ._child import Child
from ._config import SupervisorConfig
from ._health import HealthChecker

STABLE_UPTIME = 10.0  # seconds of uptime after which a crash resets the backoff
MIN_RESTART_DELAY = 0.05
MAX_RESTART_DELAY = 30.0
CHECK_INTERVAL = 1.0


class Supervisor(Master):
    """Keeps `plan.workers` children running. Subclasses implement `spawn`."""

    retry_delays = (MIN_RESTART_DELAY, MAX_RESTART_DELAY)
    clean_exits: tuple[int, ...] = (0,)
    """The exit codes with which a child has finished, rather than crashed."""

    def __init__(self, config: SupervisorConfig, wakeup: WakeupSocket | None = None) -> None:
        self.config = config
        self.pool = PoolStore(os.getpid())
        self.children: list[Child] = []
        self.health = HealthChecker()
        self.pid = os.getpid()
        self.coordinator = Coordinator(self, wakeup or _bind_wakeup_socket(), self.pool)
        self._next_coordination_at = 0.0
        self._pool_size = config.workers
        self._systemd = os.environ.get("NOTIFY_SOCKET")
        self._crashes = self._crash_streak = self._status = 0
        self._start_at = 0.0
        self._checked_at = time.monotonic()
        self._reports_readiness = self._needs_a_request = self._has_started = self._stopping = False
        self._signal_reader, self._signal_writer = socket.socketpair()
        self._signal_writer.setblocking(False)

    def spawn(self, child: Child, environment: dict[str, str]) -> int:
        """Start a process in a new session, with `environment` added to its variables, and return its pid."""
        raise NotImplementedError

    def get_pids(self) -> list[int]:
        return [child.pid for child in self._active]

    def get_size(self, *_: object) -> int:
        return self._pool_size

    def reconcile(self) -> None:
        """Hook for subclasses, called whenever `children` or their states may have changed."""

    def wake(self, signal_number: int = 0) -> None:
        """Wake the loop, as if `signal_number` had arrived. Thread-safe."""
        with suppress(BlockingIOError):
            self._signal_writer.send(bytes([signal_number]))

    def run(self) -> int:
        """Supervise until no child is left or required, and return the exit status."""
        log.enable_timestamps()
        self._install_handlers()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, self.get_signals())
        self._register()
        start_deadline = time.monotonic() + self.config.settings.start_timeout if self.config.on_started else math.inf
        while self._pool_size or self.children:
            self._step(start_deadline)
        self.reconcile()
        self.config.listeners.close()
        self.pool.remove_directory()
        return self._status

    def _install_handlers(self) -> None:
        """Install no-op handlers; the loop reads the signal numbers from the wakeup socket."""
        signal.set_wakeup_fd(self._signal_writer.fileno(), warn_on_full_buffer=False)
        self._handlers = {number: signal.signal(number, lambda *_: None) for number in self.get_signals()}

    def _register(self) -> None:
        with suppress(OSError):  # the children log the error
            find_pools()
            self.pool.write("supervisor", self.config.name)

    def _step(self, start_deadline: float = math.inf) -> None:
        self._adjust_children(start_deadline)
        if self.children or self._pool_size:
            self._wait()
        self._handle_events()

    def _adjust_children(self, start_deadline: float = math.inf) -> None:
        self.reconcile()
        self._coordinate()
        self._start_missing()
        self.reconcile()
        if not self._has_started and not self._stopping:
            self._report_start(start_deadline)

    def _coordinate(self) -> None:
        messages = self.coordinator.wakeup.receive()
        if not self._stopping and (messages or time.monotonic() >= self._next_coordination_at):
            self._next_coordination_at = time.monotonic() + self.coordinator.step(messages)

    def _handle_events(self) -> None:
        for child in self.children:
            self._handle_messages(child)
        with suppress(BlockingIOError):
            for number in self._signal_reader.recv(4096, socket.MSG_DONTWAIT):
                self._on_signal(number)
        for pid, code in self._reap():
            for child in self.children:
                if child.pid == pid and not child.exited:
                    self._handle_exit(child, code)
        self.config.listeners.restore_file()
        self._check_health()
        self._enforce_deadlines()

    @staticmethod
    def get_signals() -> list[int]:
        numbers = [signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGCHLD, signal.SIGUSR1, signal.SIGUSR2]
        return [*numbers] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [*numbers, signal.SIGHUP]  # nohup

    def release_after_fork(self) -> None:
        """Close the supervisor's descriptors and restore the signal handlers, in a forked child."""
        signal.set_wakeup_fd(-1)
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        self._signal_reader.close()
        self._signal_writer.close()
        for child in self.children:
            child.close(is_owner=False)

    @property
    def _active(self) -> list[Child]:
        return [child for child in self.children if child.deadline is None]

    @property
    def _missing_count(self) -> int:
        return self._pool_size - sum(child.pid not in self.outgoing_pids for child in self._active)

    def _start_missing(self) -> None:
        while self._missing_count < 0:  # a child that requested a replacement has stopped permanently
            newest = next(child for child in reversed(self._active) if child.pid not in self.outgoing_pids)
            self._stop_child(newest, signal.SIGTERM)
        while self._missing_count > 0 and time.monotonic() >= self._start_at and self.coordinator.may_start_worker():
            self.children.append(child := Child.create())
            child.reports_readiness = self._reports_readiness
            child.needs_a_request = self._needs_a_request
            environment = {
                "WORKER_KILLER_SUPERVISOR": str(os.getpid()),
                "WORKER_KILLER_NAME": self.config.name,
                "NOTIFY_SOCKET": child.address,
            }
            try:
                child.attach_process(self.spawn(child, environment))
            except OSError as error:
                self.children.pop().close()
                self._handle_crash(child, f"could not be started ({error})", 127)
                if self.coordinator.reference:
                    self.coordinator.report_spawn_failure(error)

    def _report_start(self, deadline: float) -> None:
        if sum(child.ready for child in self._active) >= self._pool_size:
            self._has_started = True
            notify.send(self._systemd, "READY=1")
            if self.config.on_started:
                self.config.on_started()
        elif time.monotonic() >= deadline:
            timeout = format_duration(self.config.settings.start_timeout)
            log_error("start_timeout", "%s was not ready within start_timeout=%s; stopping", self.config.name, timeout)
            self._stop(signal.SIGTERM, status=1)

    def _get_poll_timeout(self) -> float:
        """Return the seconds until the loop's next scheduled action."""
        now = time.monotonic()
        times = [self._checked_at + CHECK_INTERVAL]
        times += [child.deadline for child in self.children if child.deadline is not None and not child.killed]
        if self._missing_count > 0:
            times.append(max(self._start_at, self.coordinator.restart_policy.not_before))
        if not self._stopping:
            times.append(self._next_coordination_at)
        if self._stopping and any(child.exited for child in self.children):
            times.append(now + 0.1)  # poll for the exit of its orphan processes
        if self.config.listeners.file and not all(child.ready for child in self._active):
            times.append(now + 0.005)  # a start that fails may delete the file
        return max(0, min(times) - now)

    def _wait(self) -> None:
        poller = select.poll()
        control_sockets = [child.control_socket for child in self.children]
        for source in (self._signal_reader, self.coordinator.wakeup.socket, *control_sockets):
            if source.fileno() >= 0:
                poller.register(source, select.POLLIN)
        for interval in self.coordinator.oom_guard.split_timeout(self._get_poll_timeout()):
            with idle():
                if poller.poll(1000 * interval):
                    break

    def _handle_messages(self, child: Child) -> None:
        child.receive_messages()
        self._reports_readiness |= child.reports_readiness
        self._needs_a_request |= child.needs_a_request
        if child.has_watchdog_ping:
            child.has_watchdog_ping = False
            notify.send(self._systemd, "WATCHDOG=1")
        if child.offered_descriptors and not self.config.listeners.sockets and not self._stopping:
            self.config.listeners.adopt(child.offered_descriptors, child.offered_path)
            child.offered_descriptors.clear()
        while child.offered_descriptors:
            os.close(child.offered_descriptors.pop())

    def _forward_signal(self, number: int) -> None:
        for child in self._active:
            os.kill(child.pid, number)

    def _on_signal(self, number: int) -> None:
        if number in (signal.SIGUSR1, signal.SIGUSR2):
            self._forward_signal(number)
        elif number == signal.SIGCHLD:  # also sent by `worker-killer stop PID`, after it writes a stop request
            for child in self._active:
                if self.pool.is_stop_requested(child.pid):
                    self._pool_size = max(0, self._pool_size - (child.pid not in self.outgoing_pids))
                    self._stop_child(child, signal.SIGTERM)
        elif number == signal.SIGINT and self._stopping:
            for child in self.children:
                child.deadline = 0
        elif number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP) and not self._stopping:
            log_info("supervisor_stopping", "stopping %s on %s", self.config.name, signal.Signals(number).name)
            self._stop(signal.SIGTERM if number == signal.SIGHUP else number)

    def _stop(self, number: int, status: int = 0) -> None:
        self._stopping, self._pool_size, self._status = True, 0, status
        notify.send(self._systemd, "STOPPING=1")
        with suppress(OSError):
            self.pool.request_stop(os.getpid())
        self.config.listeners.close()
        for child in self.children:
            if child.deadline in (None, math.inf):
                self._stop_child(child, number)

    def _stop_child(self, child: Child, number: int) -> None:
        child.deadline = time.monotonic() + self.config.settings.drain_timeout
        child.signal_once(number)

    def _reap(self) -> Iterator[tuple[int, int]]:
        """Yield the pid and exit code of each exited child, including orphans adopted as PID 1."""
        with suppress(ChildProcessError):
            while (result := os.waitpid(-1, os.WNOHANG))[0]:
                yield result[0], os.waitstatus_to_exitcode(result[1])

    def _handle_exit(self, child: Child, code: int) -> None:
        self._handle_messages(child)
        was_stopped, child.exited = child.deadline is not None, True
        if not was_stopped:
            # A recycled shell's orphan process may be the real worker, finishing a job.
            should_wait = child.is_recycling and not child.runs_library
            child.deadline = math.inf if should_wait else time.monotonic() + self.config.settings.drain_timeout
        child.signal_group(signal.SIGTERM)  # its orphan processes
        status = code if code >= 0 else 128 - code
        self.coordinator.report_exit(child.pid, None if was_stopped or child.is_recycling else code)
        self._next_coordination_at = 0.0
        if was_stopped:
            is_stop_signal = status - 128 in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT)
            self._status = self._status or (0 if is_stop_signal or not self._stopping else status)
        elif child.is_recycling or (self._is_replacing and not child.ready):
            pass  # the coordinator handles a failed replacement, which must not stop the old worker
        elif child.frozen_reason:
            self._handle_crash(child, f"(pid {child.pid}) was killed as frozen", status)
        elif code in self.clean_exits:
            log_info("worker_finished", "pid %d has finished", child.pid, worker_pid=child.pid)
            self._pool_size -= 1
        else:
            self._handle_crash(child, f"(pid {child.pid}) {format_exit_code(code)}", status)

    @property
    def _is_replacing(self) -> bool:
        return any(child.pid in self.outgoing_pids and not child.is_recycling for child in self._active)

    def _handle_crash(self, child: Child, reason: str, status: int) -> None:
        now, name, limit = time.monotonic(), self.config.name, self.config.max_restarts
        self._crashes += 1
        has_failed_to_start = not self._has_started and (self.config.on_started or not child.pid)
        if (limit is not None and self._crashes > limit) or has_failed_to_start:
            log_error("max_restarts_exceeded", "%s %s; giving up after %d restart(s)", name, reason, self._crashes - 1)
            self._stop(signal.SIGTERM, status)
            return
        self._crash_streak = 0 if child.ready and now - child.started_at > STABLE_UPTIME else self._crash_streak
        delay = compute_backoff(self._crash_streak, initial=MIN_RESTART_DELAY, maximum=MAX_RESTART_DELAY)
        self._crash_streak, self._start_at = self._crash_streak + 1, now + delay
        log_error("worker_crashed", "%s %s; starting it again %s", name, reason, f"in {delay:g}s" if delay else "now")

    def _check_health(self) -> None:
        elapsed = time.monotonic() - self._checked_at
        if elapsed < CHECK_INTERVAL:
            return
        self._checked_at += elapsed
        for child in self.children:
            if not child.exited and not child.frozen_reason:
                child.frozen_reason = self.health.check(child, min(elapsed, 2 * CHECK_INTERVAL))
                if child.frozen_reason:
                    message = "pid %d %s; sending SIGKILL"
                    log_error("worker_frozen", message, child.pid, child.frozen_reason, worker_pid=child.pid)
                    child.signal_group(signal.SIGKILL)
        self._check_listeners()

    def _check_listeners(self) -> None:
        if any(child.ready and not child.is_recycling for child in self._active):
            self.config.listeners.check_accepted(self.config.name)

    def _enforce_deadlines(self) -> None:
        for child in list(self.children):
            is_expired = child.deadline is not None and time.monotonic() >= child.deadline
            if is_expired and not child.killed:
                child.killed = True
                if child.signal_group(signal.SIGKILL):
                    message = "process group %d was sent SIGKILL: drain_timeout=%gs expired, or SIGINT forced it"
                    log_warning("stop_timeout", message, child.pid, self.config.settings.drain_timeout)
            if child.exited and (child.killed or not child.signal_group(0)):
                self.children.remove(child)
                with suppress(OSError):
                    self.pool.remove(f"{child.pid}.stop")
                child.close()


def _bind_wakeup_socket() -> WakeupSocket:
    try:
        return WakeupSocket(get_master_address(os.getpid()))
    except OSError:  # any user can take an abstract address; the coordinator then runs at its idle interval
        return WakeupSocket()
