"""The real lifecycle, on its own thread, with a fake server and a real coordinator."""

import os
import threading
import time
from types import SimpleNamespace

import pytest

from _worker_killer_startup import get_master_address
from worker_killer._coordinator.coordinator import Coordinator
from worker_killer._core.cancellation import Token
from worker_killer._core.counter import RequestCounter
from worker_killer._killers.base import Capabilities
from worker_killer._pool.master_info import MasterInfo
from worker_killer._pool.pool_state import PoolState
from worker_killer._pool.worker_record import RecycleReason, State
from worker_killer._system.sources import SourceChecker
from worker_killer._worker import reporter
from worker_killer._worker.diagnoser import Diagnoser
from worker_killer._worker.lifecycle import Worker
from worker_killer._worker.stop_signal import StopSignalHandler

from .fakes import MIB, FakeMaster, FakeProbe, FakeServer, make_settings
from .helpers import find_logs, get_events, wait_until


@pytest.fixture
def start_worker(store, set_free_memory):
    """Return a function that starts a Worker. Its result's `events` lists the kind of each event so far."""
    workers, initial_threads = [], set(threading.enumerate())

    def start_worker(server=None, on_event=lambda event: None, **options):
        events = []
        options = {"check_interval": 0.01, "jitter": 0, "leak_report": False, **options}
        settings = make_settings(on_event=[lambda event: events.append(event.kind), on_event], **options)
        server = server or make_server()
        parts = SimpleNamespace(server=server, probe=FakeProbe(os.getpid()), counter=RequestCounter(), stopping=Token())
        worker = Worker(settings, server, parts.probe, parts.counter, parts.stopping)
        workers.append(worker)
        worker.start()
        wait_until(lambda: events, "the worker serves")
        return SimpleNamespace(worker=worker, record=worker.client.own_record, events=events, **vars(parts))

    yield start_worker
    for worker in workers:
        worker.detach()
    # Not `join`, which raises for a thread that a lifecycle is still starting.
    wait_until(lambda: set(threading.enumerate()) <= initial_threads, "the workers' threads have exited")
    for worker in workers:
        worker.client.wakeup.close()


@pytest.fixture
def master(start_worker, store, open_wakeup_socket):
    """Return a FakeMaster with one slot, whose coordinator runs on a thread. No replacement ever starts."""
    master, stop = FakeMaster(os.getpid()), threading.Event()
    coordinator = Coordinator(master, open_wakeup_socket(get_master_address(os.getpid())), store)

    def run_coordinator():
        while not stop.wait(0.01):
            coordinator.step(coordinator.wakeup.receive())

    thread = threading.Thread(target=run_coordinator)
    thread.start()
    yield master
    stop.set()
    thread.join()


@pytest.fixture
def start_overlapping_worker(start_worker, master):
    return lambda **options: start_worker(
        FakeServer(MasterInfo(master.pid, "pool", can_overlap=True)), overlap=True, **options
    )


def request_recycle(running, is_early_recycle=False):
    running.worker.requested_reason = RecycleReason("retire", "requested by the test", is_early_recycle)
    running.worker.wake()


def wait_for_updates(running, count=3):
    for _ in range(count):
        previous = running.record.updated_at
        wait_until(lambda previous=previous: running.record.updated_at > previous, "the record is updated")


def wait_for_kill(running):
    wait_until(lambda: "kill" in running.server.calls, "the worker is killed")


def make_server():
    return FakeServer(MasterInfo(os.getpid(), "pool"))


def begin_request_at_drain(server):
    """Return an `on_event` callback. An earlier request would postpone the drain of the last accepting worker."""
    return lambda event: event.kind == "drain" and setattr(server, "request_count", 1)


def get_state(running):
    return running.worker.client.status.state


def test_worker_drains_before_it_is_killed(start_worker):
    running = start_worker(server := make_server(), begin_request_at_drain(server), max_requests=2)
    running.counter.requests = 2
    wait_until(lambda: server.request_count, "the worker drains")
    time.sleep(0.1)
    assert (get_state(running), running.server.calls) == (State.DRAINING, ["stop_accepting"])
    assert running.stopping.is_set()
    running.server.request_count = 0
    wait_until(lambda: running.server.calls == ["stop_accepting", "kill"], "the worker is killed")
    assert running.events == ["start", "limit", "recycle", "drain", "exit"]


def test_stop_signal_that_interrupts_its_own_handler_is_deferred_too(start_worker, monkeypatch):
    running, results = start_worker(), []

    def interrupt_and_require_drain(handler):
        results.append(handler())
        return True

    monkeypatch.setattr(StopSignalHandler, "_needs_drain", interrupt_and_require_drain)
    running.server.stop_handler()
    assert results == [True]


def test_stop_during_the_limit_callback_is_final(start_worker, store):
    running = start_worker(on_event=lambda event: event.kind == "limit" and running.server.stop_handler())
    request_recycle(running)
    wait_until(running.stopping.is_set, "the stop is handled")
    wait_until(lambda: store.read_records()[0].state is State.STOPPED, "the stop is published")
    time.sleep(0.1)
    assert (get_state(running), running.events, running.server.calls) == (State.STOPPED, ["start", "limit"], [])
    assert [(record.state, record.public_state) for record in store.read_records()] == [(State.STOPPED, "draining")]


def test_recycle_command_ends_a_backoff(start_worker, store):
    store.write("state", PoolState(early_recycle_count=20))
    running = start_worker()
    wait_for_updates(running)
    request_recycle(running, is_early_recycle=True)
    wait_until(lambda: running.record.blocked_reason, "the worker backs off")
    assert (running.record.not_before > time.monotonic() + 200, running.server.calls) == (True, [])
    store.request_recycle(os.getpid(), "command: worker-killer recycle")
    wait_for_kill(running)


def test_kill_that_raises_is_retried_and_counted_once(start_worker, store, caplog):
    running = start_worker()
    running.server.kill_failure_count = 1
    request_recycle(running)
    wait_until(lambda: running.server.calls.count("kill") == 2, "the Killer is called again")
    (log,) = find_logs(caplog, "kill_failed")
    assert "1.0s" in log.message
    assert "the server is busy" in log.message
    assert store.read_state().totals["recycles retire"] == 1


def test_custom_killer_terminates_a_worker_without_a_master_and_nothing_is_drained(start_worker):
    killer = FakeServer(None)
    running = start_worker(FakeServer(None), killer=killer)
    running.server.request_count = 1
    request_recycle(running)
    wait_until(lambda: killer.calls == ["kill"], "the custom Killer is called")
    assert (running.server.calls, running.counter.closes_connections) == ([], False)


@pytest.mark.parametrize(("dry_run", "event"), [(True, "dry_run_recycle"), (False, "recycle_skipped")])
def test_worker_with_recycling_disabled_keeps_serving_and_logs_once(start_worker, caplog, dry_run, event):
    running = start_worker(FakeServer(MasterInfo(os.getpid(), "pool") if dry_run else None), dry_run=dry_run)
    request_recycle(running)
    wait_until(lambda: "limit" in running.events, "the limit is reached")
    wait_for_updates(running)
    assert (get_state(running), running.events) == (State.SERVING, ["start", "limit"])
    assert get_events(caplog).count(event) == 1


def test_worker_serves_until_its_replacement_does(start_overlapping_worker, master):
    running = start_overlapping_worker()
    request_recycle(running)
    wait_until(lambda: running.record.blocked_reason, "the worker waits")
    wait_for_updates(running)
    assert (master.outgoing_pids, get_state(running), running.server.calls) == ({os.getpid()}, State.QUEUED, [])


def test_only_worker_without_memory_for_two_is_recycled_stop_first(
    start_overlapping_worker, master, set_free_memory, caplog
):
    set_free_memory(70)
    running = start_overlapping_worker(max_memory="100MiB")
    running.probe.size = 200 * MIB
    wait_for_kill(running)
    assert (master.outgoing_pids, running.worker.client.command.drain.is_stop_first) == (set(), True)
    assert find_logs(caplog, "stop_first_for_memory")


def test_stop_first_drain_waits_while_a_source_file_does_not_compile(start_worker, monkeypatch, caplog):
    errors = ["app.py: invalid syntax"]
    monkeypatch.setattr(SourceChecker, "find_compile_error", lambda self, timeout: errors[-1])
    running = start_worker()
    running.server.capabilities = Capabilities(imports_app=True)
    request_recycle(running)
    wait_until(lambda: find_logs(caplog, "source_invalid"), "the error is logged")
    wait_for_updates(running)
    assert (running.server.calls, get_events(caplog).count("source_invalid")) == ([], 1)
    errors.append(None)
    wait_for_kill(running)


def test_worker_is_published_as_serving_only_after_its_start_event(start_worker, store):
    states = []
    start_worker(on_event=lambda event: states.extend(record.state for record in store.read_records()))
    assert wait_until(lambda: states, "the callback has run") == [State.STARTING]
    wait_until(lambda: store.read_records()[0].state is State.SERVING, "the worker is published as serving")


@pytest.mark.parametrize(("free", "is_diagnosed"), [(500, True), (5, False)])
def test_diagnosis_is_skipped_if_the_container_needs_the_exit(
    start_worker, master, set_free_memory, monkeypatch, free, is_diagnosed
):
    def record_scan(diagnoser, *, is_serving):
        server.calls.append("scan while serving" if is_serving else "diagnosis")

    monkeypatch.setattr(Diagnoser, "run_for_recycle", lambda *args, **kwargs: not record_scan(*args, **kwargs))
    running = start_worker(
        server := make_server(), begin_request_at_drain(server), max_memory="100MiB", leak_report=True
    )
    running.probe.size = 200 * MIB
    wait_until(lambda: server.request_count, "the worker drains")
    set_free_memory(free)
    wait_until(lambda: is_diagnosed or "abort_requests" in running.server.calls, "the request is aborted")
    running.server.request_count = 0
    wait_for_kill(running)
    assert server.calls[:2] == ["scan while serving", "stop_accepting"]  # It is the pool's only worker.
    assert ("diagnosis" in running.server.calls) is is_diagnosed
    assert ("forced_close" in running.events) is not is_diagnosed


def test_aborted_request_is_logged_as_a_forced_close(start_worker, store, caplog):
    running = start_worker(server := make_server(), begin_request_at_drain(server))
    running.server.capabilities = Capabilities(builtin_recycle_timeout=0)
    request_recycle(running)
    wait_for_kill(running)
    assert [log.levelname for log in find_logs(caplog, "forced_close")] == ["WARNING"]
    assert store.read_state().totals["forced_closes"] == 1


def test_long_wait_is_logged_with_its_reason(start_overlapping_worker, caplog, monkeypatch):
    monkeypatch.setattr(reporter, "LONG_WAIT", 0.05)
    running = start_overlapping_worker(start_timeout=0.05)
    request_recycle(running)
    wait_until(lambda: "replacement_late" in running.events, "the replacement is reported late")
    wait_until(
        lambda: any(running.record.blocked_reason in log.message for log in find_logs(caplog, "recycle_delayed")),
        "the wait is logged",
    )
    assert running.record.blocked_reason
    assert get_events(caplog).count("replacement_late") == 1


def test_recycle_for_memory_is_a_warning_with_the_workers_fields(start_worker, caplog):
    running = start_worker(max_memory="100MiB")
    running.probe.size = 200 * MIB
    wait_until(lambda: "recycle" in running.events, "the worker is recycled")
    (log,) = find_logs(caplog, "recycle")
    assert (log.levelname, log.worker_pid, log.worker_rss) == ("WARNING", os.getpid(), 200 * MIB)
    assert (log.recycle_cause, log.worker_state) == ("max_memory", "waiting")


def test_drained_worker_is_killed_even_if_closing_idle_connections_raises(start_worker):
    running = start_worker()
    running.server.close_idle_connections = lambda: 1 / 0
    request_recycle(running)
    wait_for_kill(running)


@pytest.mark.parametrize(("age", "warning_count"), [(0, 1), (3600, 0)])
def test_max_memory_reached_by_a_new_worker_logs_a_warning(start_worker, caplog, age, warning_count):
    running = start_worker(max_memory="100MiB")
    running.record.started_at -= age
    running.probe.size = 200 * MIB
    wait_until(lambda: "recycle" in running.events, "the worker is recycled")
    assert get_events(caplog).count("limit_reached_early") == warning_count


def test_memory_that_a_diagnosis_allocates_is_attributed_to_no_route(start_worker, monkeypatch):
    running = start_worker(max_memory="900MiB", leak_report=True)
    running.probe.size += 10 * MIB
    wait_until(lambda: running.counter.recorder, "requests are recorded")
    monkeypatch.setattr(Diagnoser, "is_running", True)
    wait_until(lambda: not running.counter.recorder, "recording is paused")
    monkeypatch.setattr(Diagnoser, "is_running", False)
    wait_until(lambda: running.counter.recorder, "recording resumes")
