"""Fakes of a process's memory, a server, a master and the clock, and factories for test data."""

from worker_killer._coordinator.masters.base import Master
from worker_killer._core import settings
from worker_killer._core.counter import Stream
from worker_killer._killers.base import Drainer, ServerAdapter
from worker_killer._pool.worker_record import State, WorkerRecord
from worker_killer._system.container import ContainerMemory
from worker_killer._system.memory import Probe, Usage

MIB = 1024**2
NOW = 1000.0


def make_settings(**options):
    return settings.Settings(**settings.from_arguments(options))


def make_memory(free=500, growth=0):
    """Return a 1000 MiB container with `free` MiB free, whose usage rises by `growth` MiB per second."""
    return ContainerMemory(1000 * MIB, int(free * MIB), "the test", growth * MIB)


def make_record(pid, state=State.SERVING, **fields):
    """Return a record, updated at NOW, of a worker that took one second and 50 MiB to start."""
    defaults = {"start_ticks": 1, "updated_at": NOW, "detects_conflicts": True}
    defaults |= {"baseline_rss": 50 * MIB, "replacement_size": 50 * MIB, "start_duration": 1.0}
    return WorkerRecord(pid, state=state, **(defaults | fields))


class FakeClock:
    """Replaces a module's `time`. It advances only when a test assigns `now`."""

    def __init__(self, now=NOW):
        self.now = now

    def monotonic(self):
        return self.now


class FakeProbe(Probe):
    """A process of `size` bytes, of which `shared` are shared and `trimmable` are freed by a trim."""

    def __init__(self, pid, size=50 * MIB):
        super().__init__(pid)
        self.size = size
        self.shared = self.swap = self.trimmable = self.trim_count = 0

    def read_rss(self):
        return self.size

    def get_swapped_size(self):
        return self.swap

    def get_unreclaimable_size(self):
        return self.size + self.swap

    def read_usage(self, budget=0, *, exact=False):
        return Usage(
            self.size, self.get_unreclaimable_size() - self.shared // 2, self.get_unreclaimable_size() - self.shared
        )

    def trim(self):
        self.size -= self.trimmable
        self.trimmable = 0
        self.trim_count += 1


class FakeServer(ServerAdapter, Drainer):
    """An adapter that is its own drainer, and appends the name of each command that it receives to `calls`."""

    name = "a fake server"

    def __init__(self, master):
        self.set_external_master(master)
        self.drainer = self
        self.calls = []
        self.connection_count = self.request_count = self.kill_failure_count = 0
        self.stop_handler = None
        self.streams = []

    def install_stop_handler(self, handler):
        self.stop_handler = handler

    def resume_stop(self):
        self.calls.append("resume_stop")

    def stop_accepting(self):
        self.calls.append("stop_accepting")

    def has_connections(self):
        return bool(self.connection_count) or self.is_busy()

    def is_busy(self):
        return bool(self.request_count or self.streams)

    def get_streams(self):
        return list(self.streams)

    def open_stream(self, opened_at, is_websocket=False):
        stream = Stream(opened_at, is_websocket, lambda: self.streams.remove(stream))
        self.streams.append(stream)

    def abort_requests(self):
        self.calls.append("abort_requests")

    def kill(self):
        self.calls.append("kill")
        if self.kill_failure_count:
            self.kill_failure_count -= 1
            raise RuntimeError("the server is busy")

    def force_exit(self):
        self.calls.append("force_exit")


class FakeMaster(Master):
    """A master that starts no worker by itself. The coordinator may send SIGKILL to `pids`: use real children only."""

    def __init__(self, pid, size=1):
        self.pid = pid
        self.size = size
        self.pids = []

    def get_pids(self):
        return list(self.pids)

    def get_size(self, now, state, records):
        return self.size
