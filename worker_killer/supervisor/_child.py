"""A supervised child process: its reported state, control socket and parent-death pipe."""

import array
import os
import signal
import socket
import struct
import time
from contextlib import suppress
from dataclasses import dataclass, field

from .._system import processes
from .._system.notify import resolve_socket_address

MAX_DESCRIPTORS = 64  # per control message


@dataclass(eq=False)
class Child:
    """A session and process group leader. Created before the process, which needs `address` to report to."""

    control_socket: socket.socket
    address: str
    pid: int = 0
    started_at: float = field(default_factory=time.monotonic)
    ready: bool = False
    reports_readiness: bool = False  # This child or a predecessor reports readiness, so no heuristic is needed.
    needs_a_request: bool = False  # Readiness is reported only on the first request, which may never come.
    is_server: bool = False  # The child has loaded a server, so it is not ready until that server accepts connections.
    runs_library: bool = False  # The child runs worker_killer, and checks its own limits.
    has_nested_workers: bool = False  # The child's own children run worker_killer.
    is_recycling: bool = False  # The child is being recycled, so its exit is not a crash.
    is_signalled: bool = False  # Shutdown has begun. Many programs treat a second signal as a hard kill.
    deadline: float | None = None
    """The monotonic time at which to send SIGKILL; set when the child is stopped or has exited."""
    killed: bool = False
    exited: bool = False
    frozen_reason: str | None = None  # Why the supervisor killed the child as frozen, if it did.
    heartbeats: int = 0
    start_timeout: float | None = None  # The child's own `start_timeout`, which may differ from the supervisor's.
    has_watchdog_ping: bool = False  # The child has sent WATCHDOG=1, which has not yet been forwarded to systemd.
    offered_descriptors: list[int] = field(default_factory=list)  # Listeners to keep open for its replacements.
    offered_path: str = ""  # The path of the Unix socket among `offered_descriptors`, if any.
    parent_death_pipe: list[int] = field(default_factory=list)

    @classmethod
    def create(cls) -> Child:
        name = f"worker-killer-{os.getpid()}-{os.urandom(6).hex()}"
        address = f"@{name}" if processes.LINUX else f"/tmp/{name}"
        control_socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        control_socket.setblocking(False)
        control_socket.bind(resolve_socket_address(address))
        if processes.LINUX:  # an abstract address is open to every user
            control_socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        return cls(control_socket, address)

    def attach_process(self, pid: int) -> None:
        """Record `pid`, and create a pipe that makes the kernel SIGKILL its group however the supervisor dies."""
        import fcntl

        self.pid = pid
        if processes.LINUX:
            self.parent_death_pipe = list(os.pipe())
            for end in self.parent_death_pipe:  # both, as whichever closes first signals through the other
                fcntl.fcntl(end, fcntl.F_SETOWN, -pid)
                fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def receive_messages(self) -> None:
        ancillary_size = socket.CMSG_SPACE(12) + socket.CMSG_SPACE(4 * MAX_DESCRIPTORS)
        with suppress(BlockingIOError):
            while True:
                data, ancillary_data, *_ = self.control_socket.recvmsg(4096, ancillary_size)
                descriptors: list[int] = []
                trusted = True
                for _, kind, content in ancillary_data:
                    if kind == socket.SCM_RIGHTS:
                        descriptors += array.array("i", content)
                    else:
                        pid, uid, _ = struct.unpack("3i", content)
                        trusted = pid == self.pid or uid in (0, os.geteuid())
                for message in os.fsdecode(data).splitlines() if trusted else ():
                    self._handle_message(message, descriptors)
                for descriptor in descriptors:  # `systemd-notify` waits until the one that it sent is closed
                    os.close(descriptor)

    def _handle_message(self, message: str, descriptors: list[int]) -> None:
        keyword, _, argument = message.removeprefix("WORKER_KILLER=").partition(" ")
        match keyword:
            case "READY=1" if not self.runs_library:
                self.ready = self.reports_readiness = True
            case "WATCHDOG=1":
                self.has_watchdog_ping = True
            case "nested":
                self.has_nested_workers = True
            case "serves":
                self.is_server = True
            case "needs_a_request":
                self.needs_a_request = True
            case "expected":
                self.reports_readiness = True
            case "starting":
                self.runs_library = self.reports_readiness = True
            case "running":
                self.ready = True
            case "alive":
                self.heartbeats += 1
            case "start_timeout":
                with suppress(ValueError):
                    self.start_timeout = float(argument)
            case "listeners":
                self.offered_descriptors += map(os.dup, descriptors)
                self.offered_path = argument
            case "draining":
                self.is_recycling = True
            case "exiting":
                self.is_signalled = True

    def signal_once(self, signal_number: int) -> None:
        """Send `signal_number` unless shutdown has begun. The child's own children are spared: they may be jobs.

        SIGINT and SIGQUIT go to a plain command's whole group, as from a terminal: shells wait for the foreground job.
        """
        if self.is_signalled or self.exited:
            return
        self.is_signalled = True
        if signal_number in (signal.SIGINT, signal.SIGQUIT) and not self.runs_library:
            self.signal_group(signal_number)
        else:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal_number)

    def signal_group(self, signal_number: int) -> bool:
        """Send `signal_number` to the child's process group. Return False if the group is empty."""
        try:
            os.killpg(self.pid, signal_number)
        except OSError:
            return False
        return True

    def close(self, *, is_owner: bool = True) -> None:
        """Close the socket and pipe. A forked sibling passes `is_owner=False`; closing its copies sends no signal."""
        self.control_socket.close()
        while self.parent_death_pipe:
            os.close(self.parent_death_pipe.pop())
        if is_owner and not processes.LINUX:
            os.unlink(self.address)
