"""Memory that a process retains through its descriptors."""

import ctypes
import mmap
import os
import socket
import tempfile

import pytest

from worker_killer._limiters.sampler import MemorySampler
from worker_killer._pool.pool_state import PoolState
from worker_killer._system import buffers, memory, processes

from .fakes import MIB, FakeProbe, make_record

KIB = 1024


def create_memfd():
    return ctypes.CDLL(None).memfd_create(b"test", 1)  # not every build of Python has os.memfd_create


@pytest.fixture
def measure_growth():
    """Return a function that returns the change in this process's sizes since the test began."""
    scanner = buffers.BufferScanner(os.getpid())
    before = scanner.scan()
    return lambda: buffers.BufferSizes(*(new - old for new, old in zip(scanner.scan(), before, strict=True)))


@pytest.mark.parametrize(
    ("open_file", "expected"),
    [
        pytest.param(lambda: tempfile.TemporaryFile(dir="/dev/shm"), 4 * MIB, id="unlinked"),  # noqa: SIM115
        pytest.param(lambda: open(create_memfd(), "wb"), 4 * MIB, id="memfd"),  # noqa: SIM115
        pytest.param(lambda: tempfile.NamedTemporaryFile(dir="/dev/shm"), 0, id="named"),  # noqa: SIM115
    ],
)
def test_file_counts_once_if_an_exit_frees_it(measure_growth, open_file, expected):
    with open_file() as file, open(os.dup(file.fileno()), "wb", buffering=0) as duplicate:
        duplicate.write(bytes(4 * MIB))
        assert measure_growth().unlinked == expected


def test_mapped_pages_are_left_to_the_rss(measure_growth):
    with open(create_memfd(), "r+b", buffering=0) as file:
        file.write(bytes(8 * MIB))
        with mmap.mmap(file.fileno(), 6 * MIB, mmap.MAP_SHARED | mmap.MAP_POPULATE):
            assert measure_growth().unlinked == pytest.approx(2 * MIB, abs=MIB)


def test_data_in_a_pipe_and_in_a_socket_pair_counts_once(measure_growth):
    (reader, writer), (left, right) = os.pipe(), socket.socketpair()
    with open(reader, "rb"), open(writer, "wb"), left, right:
        os.write(writer, bytes(60 * KIB))
        left.sendall(bytes(100 * KIB))
        assert measure_growth().queued == pytest.approx(160 * KIB, rel=0.15)


def test_slow_scan_returns_the_previous_sizes(measure_growth, monkeypatch):
    monkeypatch.setattr(buffers, "SCAN_TIMEOUT", -1)
    with open(create_memfd(), "wb", buffering=0) as file:
        file.write(bytes(MIB))
        assert measure_growth() == (0, 0)


def test_sampler_adds_unlinked_files_to_the_reclaimable_size_and_publishes_children(spawn_process, monkeypatch):
    monkeypatch.setattr(memory.ThrottledReader, "__call__", lambda self, budget: self._read())
    child, record = spawn_process(), make_record(os.getpid())
    sampler = MemorySampler(record, FakeProbe(os.getpid()), PoolState)
    sampler.measure_start()
    with tempfile.TemporaryFile(dir="/dev/shm", buffering=0) as file:
        file.write(bytes(20 * MIB))
        sampler.measure()
    assert record.reclaimable == pytest.approx(20 * MIB, abs=2 * MIB)
    assert record.child_start_ticks[str(child.pid)] == processes.get_start_ticks(child.pid)
