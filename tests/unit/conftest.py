import os
import subprocess
from contextlib import ExitStack, closing

import pytest

from worker_killer._core import log
from worker_killer._limiters.sampler import MemorySampler
from worker_killer._pool.store import PoolStore
from worker_killer._pool.wakeup import WakeupSocket
from worker_killer._system import container

from .fakes import make_memory


@pytest.fixture(autouse=True)
def reset_logged_keys(monkeypatch):
    monkeypatch.setattr(log, "_logged_keys", set())


@pytest.fixture
def set_free_memory(monkeypatch):
    """Return a function that sets the free MiB of a 1000 MiB container, initially 500."""

    def set_free_memory(free):
        monkeypatch.setattr(container, "read_memory", lambda *_: make_memory(free))

    monkeypatch.setattr(MemorySampler, "_find_descendants", lambda self: [])
    set_free_memory(500)
    return set_free_memory


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Return the store of a pool whose master is the test process."""
    monkeypatch.setenv("WORKER_KILLER_STATE_DIR", str(tmp_path))
    return PoolStore(os.getpid())


@pytest.fixture
def open_wakeup_socket():
    """Return a function that binds a WakeupSocket, which is closed after the test."""
    with ExitStack() as stack:
        yield lambda address="": stack.enter_context(closing(WakeupSocket(address)))


@pytest.fixture
def spawn_process():
    """Return a function that starts a child process, by default a sleeping one, which is killed after the test."""
    with ExitStack() as stack:

        def spawn_process(argv=("sleep", "600"), **options):
            process = stack.enter_context(subprocess.Popen(argv, **options))
            stack.callback(process.kill)
            return process

        yield spawn_process
