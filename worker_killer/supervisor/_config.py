"""The supervisor's configuration, and the command that it runs."""

import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field

from .._core.settings import Settings
from ._listeners import Listeners

# These describe the supervisor's own start, and would mislead a child.
_NOT_INHERITED = ("WORKER_KILLER_FD", "LISTEN_FDS", "LISTEN_PID", "WATCHDOG_PID")


@dataclass
class SupervisorConfig:
    name: str
    settings: Settings
    workers: int = 1
    max_restarts: int | None = None
    listeners: Listeners = field(default_factory=Listeners)
    on_started: Callable[[], None] | None = None  # If set, a failed or timed-out first start is not retried.


@dataclass
class Command:
    argv: list[str]
    environment: dict[str, str]
    directory: str | None = None
    inherited: list[int] = field(default_factory=list)  # Descriptors inherited in addition to the listeners.

    def start(self, variables: dict[str, str], listeners: list[int]) -> int:
        """Start the command in a new session, with `variables` added to its environment, and return its pid."""
        environment = {name: value for name, value in self.environment.items() if name not in _NOT_INHERITED}
        environment.update(variables)
        if listeners:
            environment["WORKER_KILLER_FD"] = ",".join(map(str, listeners))
        # Not posix_spawn, which cannot start a session in Pythons built for an old glibc, such as conda's.
        process = subprocess.Popen(
            self.argv, env=environment, cwd=self.directory, start_new_session=True, pass_fds=listeners + self.inherited
        )
        process.returncode = 0  # or subprocess would reap it before the supervisor does
        return process.pid


def list_inheritable_descriptors() -> list[int]:
    """Return this process's inheritable file descriptors, other than stdin, stdout and stderr."""
    descriptors = []
    for descriptor in map(int, os.listdir("/proc/self/fd" if os.path.isdir("/proc/self/fd") else "/dev/fd")):
        try:
            if descriptor > 2 and os.get_inheritable(descriptor):
                descriptors.append(descriptor)
        except OSError:  # the descriptor that listdir used
            continue
    return descriptors
