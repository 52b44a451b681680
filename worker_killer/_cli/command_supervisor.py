"""The supervisor of `worker-killer run`. A command that does not run worker_killer gets a proxy Worker here."""

import dataclasses
import os
import signal
import time

from .._core import units
from .._core.cancellation import Token
from .._core.counter import RequestCounter
from .._core.log import log_error
from .._core.settings import PREFIX
from .._killers.base import ServerAdapter
from .._killers.process import SupervisorInfo
from .._system import memory, processes
from .._worker.lifecycle import Worker
from ..supervisor._child import Child
from ..supervisor._config import Command, SupervisorConfig, list_inheritable_descriptors
from ..supervisor._loop import Supervisor
from .readiness import Readiness

LIBRARY_TIMEOUT = 10.0  # seconds for a command to import the library
TREE_SCAN_CPU_BUDGET = 0.001  # the fraction of a core spent on listing a command's descendants


class CommandSupervisor(Supervisor):
    def __init__(self, config: SupervisorConfig, command: list[str], ready_after: float) -> None:
        super().__init__(config)
        for descriptor in config.listeners.descriptors:
            command = [argument.replace("{fd}", str(descriptor)) for argument in command]
        self._command = Command(command, dict(os.environ), inherited=list_inheritable_descriptors())
        self.readiness = Readiness(command, ready_after, config.settings.start_timeout)
        given = config.settings
        pool_memory = None if given.uses_default_limit else given.pool_memory or ()
        self._proxy_settings = dataclasses.replace(given, max_requests=(), pool_memory=pool_memory, leak_report=False)
        self._proxies: dict[Child, Worker] = {}
        self._count_flag = "--max-requests" if given.max_requests else ""
        if not units.is_off(os.environ.get(PREFIX + "MAX_JOBS")):
            self._count_flag = "--max-jobs"

    def spawn(self, child: Child, environment: dict[str, str]) -> int:
        return self._command.start(environment, self.config.listeners.descriptors)

    def reconcile(self) -> None:
        """Keep a proxy Worker for each live child that does not run worker_killer itself."""
        for child in self.children:
            if child not in self._proxies and not child.runs_library and not child.exited:
                adapter, probe = _ProxyAdapter(self, child), _TreeProbe(child.pid)
                self._proxies[child] = Worker(self._proxy_settings, adapter, probe, RequestCounter(), Token())
                self._proxies[child].start()
        for child, worker in list(self._proxies.items()):
            self._check_request_limit(child)
            if child.runs_library or child.exited:
                self._proxies.pop(child).detach()
            elif child.has_nested_workers and worker.settings is self._proxy_settings:  # limits apply to its workers
                worker.settings = dataclasses.replace(
                    worker.settings, max_memory=(), max_growth=(), max_age=(), pool_memory=()
                )

    def _check_request_limit(self, child: Child) -> None:
        """Log an error if `child` runs without the library, which alone can count requests or jobs."""
        is_counted = child.runs_library or child.has_nested_workers or child.is_server
        timeout = min(LIBRARY_TIMEOUT, self.config.settings.start_timeout)
        has_timed_out = child.ready and time.monotonic() - child.started_at > timeout
        if self._count_flag and has_timed_out and not is_counted:
            message = "%s is refused for %s, which has not loaded worker_killer. Use --max-memory or --max-age"
            log_error("request_limit_refused", message, self._count_flag, self.config.name)
            self._count_flag = ""


class _TreeProbe(memory.Probe):
    """Measures a command's whole process tree, as a descendant may be the real worker."""

    includes_descendants = True

    def __init__(self, pid: int) -> None:
        super().__init__(pid)
        self._tree_pids = memory.ThrottledReader(lambda: [pid, *processes.get_children(pid, recursive=True)])

    def read_rss(self) -> int:
        return sum(map(memory.read_rss, self._tree_pids(TREE_SCAN_CPU_BUDGET)))

    def _read(self) -> memory.Usage:
        return memory.Usage(*map(sum, zip(*map(memory.read_usage, self._tree_pids(TREE_SCAN_CPU_BUDGET)), strict=True)))

    def trim(self) -> None:
        """Do nothing: another process's heap cannot be trimmed."""


class _LocalSupervisorInfo(SupervisorInfo):
    def __init__(self, supervisor: CommandSupervisor, child: Child) -> None:
        super().__init__(os.getpid(), supervisor.config.name, can_overlap=bool(supervisor.config.listeners.sockets))
        self._supervisor, self._child = supervisor, child

    def notify(self, message: str) -> None:
        self._child.ready |= message == "running"
        self._child.is_recycling |= message == "draining"
        self._supervisor.wake()


class _ProxyAdapter(ServerAdapter):
    """Stops a child with SIGTERM and no timeout, as the supervisor cannot tell whether a job is still running."""

    name = "the supervisor (measured from outside)"

    def __init__(self, supervisor: CommandSupervisor, child: Child) -> None:
        self.master = _LocalSupervisorInfo(supervisor, child)
        self._supervisor, self._child = supervisor, child

    def is_accepting(self) -> bool:
        return self._supervisor.readiness.is_ready(self._child)

    def is_stopping(self) -> bool:
        return self._child.deadline is not None

    def kill(self) -> None:
        self._child.signal_once(signal.SIGTERM)
