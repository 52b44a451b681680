"""Faults at each step of a standalone uvicorn's first recycle. A gate file blocks the recycle at that step."""

import os
import signal
import time

import pytest

from ..support import standalone
from ..support.client import Load
from ..support.server import wait_for_exit, wait_until
from .test_faults import DRAIN_GATE_SETUP

SETUP = DRAIN_GATE_SETUP + "import atexit; atexit.register(lambda: (record_event('atexit'), wait_while('slow-exit')))"
# Maps each step to the gate file that blocks the recycle there and the event recorded on reaching it.
GATES = {
    "importing": ("slow-import", "import"),
    "starting": ("slow-lifespan", "starting up"),
    "draining": ("slow-drain", "drain"),
    "shutting down": ("slow-shutdown", "shutting down"),
    "exiting": ("slow-exit", "atexit"),
}
STEPS = [*GATES, "executing"]
STEPS_BEFORE_READY = ["importing", "starting"]


@pytest.fixture
def start_standalone(manage_server, directory):
    return lambda options="": manage_server(
        standalone.start(directory, options=options, env={"APP_SETUP": SETUP})
    ).wait_until_ready(1)


def advance_to_step(server, step):
    if step == "executing":  # the new interpreter has not imported anything yet
        server.request_recycle(server.pid)
        deadline = time.monotonic() + 40
        while not standalone.is_supervisor(server.pid):
            assert time.monotonic() < deadline
            time.sleep(0.001)
        return
    gate, event_kind = GATES[step]
    event_count = len(server.read_events(event_kind))
    (server.directory / gate).touch()
    server.request_recycle(server.pid)
    wait_until(lambda: server.read_events(event_kind)[event_count:], f"the recycle reaches step {step}")


def release_gates(server):
    for gate, _ in GATES.values():
        (server.directory / gate).unlink(missing_ok=True)


def get_event_pids(server, kind):
    return {entry["pid"] for entry in server.read_events(kind)}


def stop_server(server, signal_name):
    server.process.send_signal(signal.Signals[f"SIG{signal_name}"])
    release_gates(server)
    assert server.process.wait(25) in {"TERM": (0, -15), "INT": (0,), "KILL": (-9,)}[signal_name]
    wait_until(lambda: not server.get_process_tree(), "all processes have exited", 10)
    if signal_name != "KILL":
        assert get_event_pids(server, "start") <= get_event_pids(server, "lifespan shutdown")


@pytest.mark.parametrize("signal_name", ["TERM", "INT", "KILL"])
@pytest.mark.parametrize("step", STEPS)
def test_signal_terminates_all_processes(start_standalone, step, signal_name):
    advance_to_step(server := start_standalone(), step)
    stop_server(server, signal_name)


@pytest.mark.parametrize(("step", "signal_name"), [("exiting", "TERM"), ("executing", "INT"), ("importing", "KILL")])
def test_signal_terminates_all_processes_in_a_stop_first_recycle(start_standalone, step, signal_name):
    advance_to_step(server := start_standalone("overlap=False"), step)
    stop_server(server, signal_name)


@pytest.mark.parametrize("step", STEPS)
def test_killed_replacement_is_restarted(start_standalone, step):
    server = start_standalone()
    with Load(server.address, rate=40) as load:
        advance_to_step(server, step)
        (new_pid,) = server.get_worker_pids()
        killed_at = time.monotonic()
        os.kill(new_pid, signal.SIGKILL)
        wait_for_exit(new_pid)
        exited_at = time.monotonic()
        release_gates(server)
        wait_until(
            lambda: standalone.is_supervisor(server.pid) and load.pids - {server.pid, new_pid}, "a third process serves"
        )
    lost = [result for result in load.results if result.error]
    if step not in STEPS_BEFORE_READY:  # exclude requests in flight in the killed process
        lost = [result for result in lost if not killed_at - result.latency <= result.scheduled_at <= exited_at + 0.05]
    assert not lost
    assert len(server.get_process_tree()) == 2


def test_first_process_supervises_without_exec_if_exec_fails(manage_server, directory):
    setup = "def refuse(*_): raise OSError('the interpreter is gone')\nos.execve = refuse"
    server = manage_server(standalone.start(directory, env={"APP_SETUP": setup})).wait_until_ready(1)
    server.request_recycle(server.pid)
    server.wait_for_log_event("exec_failed")
    server.request_recycle(second_pid := int(server.get("/")))
    wait_for_exit(second_pid)
    assert int(server.get("/")) not in (server.pid, second_pid)
    stop_server(server, "TERM")


@pytest.mark.parametrize("flag", ["fail-import", "fail-lifespan", "slow-lifespan"])
def test_first_process_keeps_serving_while_replacements_fail_or_hang(start_standalone, directory, flag):
    server = start_standalone("start_timeout=3" if flag == "slow-lifespan" else "")
    (directory / flag).touch()
    with Load(server.address, rate=40) as load:
        server.request_recycle(server.pid)
        server.wait_for_log_event("replacement_failed")
        assert load.pids == {server.pid}
        (directory / flag).unlink()
        wait_until(
            lambda: standalone.is_supervisor(server.pid) and len(load.pids) == 2, "the first process is replaced"
        )
    assert not load.lost


def test_server_exits_if_it_has_no_worker_and_three_replacements_fail(start_standalone, directory):
    server = start_standalone("overlap=False")
    (directory / "fail-import").touch()
    server.request_recycle(server.pid)
    assert server.process.wait(40) == 1
    assert len(server.read_log_events("replacement_failed")) == 3
