"""The coordinator with a fake master and a fake clock. Sleeping child processes stand in for the workers."""

import os
import shutil
import signal

import psutil
import pytest

from worker_killer._coordinator import coordinator as coordinator_module
from worker_killer._coordinator import history
from worker_killer._coordinator.coordinator import Coordinator
from worker_killer._pool.commands import Command, DrainOrder, ShedLevel
from worker_killer._pool.encoding import decode
from worker_killer._pool.worker_record import DrainResult, PoolPolicy, RecycleReason, State
from worker_killer._system import oom, processes

from .fakes import MIB, FakeClock, FakeMaster, make_record
from .helpers import find_logs, get_events


class PoolHarness:
    """Acts for the master and for the workers. Each step publishes `records` and then runs the coordinator."""

    def __init__(self, store, clock, spawn_process, open_wakeup_socket):
        self.store, self.clock, self.spawn_process = store, clock, spawn_process
        self.master = FakeMaster(os.getpid())
        self.coordinator = Coordinator(self.master, open_wakeup_socket(), store)
        self.worker_socket = open_wakeup_socket()
        self.processes, self.records = {}, {}

    def start_process(self):
        """Return the pid of a new worker that has no record yet."""
        process = self.spawn_process()
        self.processes[process.pid] = process
        self.master.pids.append(process.pid)
        return process.pid

    def start_worker(self, state=State.SERVING, **fields):
        pid = self.start_process()
        fields |= {"start_ticks": processes.get_start_ticks(pid), "wakeup_address": self.worker_socket.address}
        self.records[pid] = make_record(pid, state, started_at=self.clock.now, **fields)
        return self.records[pid]

    def start_recycle(self, **fields):
        """Return the record of a queued worker whose replacement has been requested."""
        record = self.start_worker(State.QUEUED, reason=RecycleReason("max_age", "detail"), **fields)
        self.run_step()
        assert self.master.outgoing_pids == {record.pid}
        return record

    def reap_worker(self, pid, exit_code):
        self.processes[pid].kill()
        self.processes[pid].wait()
        self.master.pids.remove(pid)
        self.records.pop(pid, None)
        self.coordinator.report_exit(pid, exit_code)

    def fail_start(self, exit_code=1):
        pid = self.start_process()
        self.run_step()
        self.reap_worker(pid, exit_code)
        self.run_step()
        return pid

    def run_step(self, elapsed=0):
        self.clock.now += elapsed
        for pid, record in self.records.items():
            record.updated_at = self.clock.now
            self.store.write(f"{pid}.worker", record)
        return self.coordinator.step(set())

    def read_command(self, record):
        return decode(Command, self.store.read_files(f"{record.pid}.command")[0]) or Command()

    def terminate_process(self, pid):
        """Send SIGTERM and return the signal that ended the process, which is SIGKILL if that was sent earlier."""
        self.processes[pid].terminate()
        return -self.processes[pid].wait(20)


@pytest.fixture
def pool(store, set_free_memory, spawn_process, open_wakeup_socket, monkeypatch):
    monkeypatch.setattr(coordinator_module, "time", clock := FakeClock())
    return PoolHarness(store, clock, spawn_process, open_wakeup_socket)


def test_start_first_recycle_drains_only_after_the_replacement_serves(pool, store, caplog):
    old = pool.start_recycle()
    new = pool.start_worker(State.STARTING, start_duration=0.0)
    pool.run_step(1)
    assert (pool.read_command(old).drain, store.read_state().is_replacing) == (None, True)
    pool.worker_socket.receive()
    new.state = State.SERVING
    pool.run_step(1)
    assert (pool.read_command(old).drain, pool.read_command(new)) == (DrainOrder(is_only_worker=True), Command())
    assert pool.worker_socket.receive()
    old.state, old.drain_result = State.EXITING, DrainResult(1.0, False, None)
    pool.run_step(1)
    pool.reap_worker(old.pid, 0)
    pool.run_step(1)
    state = store.read_state()
    assert (pool.master.outgoing_pids, state.is_replacing, state.drain_pids) == (set(), False, [])
    assert (state.totals["recycles max_age"], get_events(caplog)) == (1, [])
    assert set(store.list_names()) == {"state", "history", f"{new.pid}.worker"}


def test_replacement_that_is_stopped_before_it_serves_is_a_failed_start(pool, caplog):
    """uvicorn 0.30 sets `should_exit` after a failed lifespan, and then exits with status 0."""
    pool.start_recycle()
    new = pool.start_worker(State.STOPPED, start_duration=0.0)
    pool.run_step()
    pool.reap_worker(new.pid, 0)
    pool.run_step()
    assert (get_events(caplog), pool.coordinator.may_start_worker()) == (["replacement_failed"], False)


def test_replacement_that_waits_for_its_predecessor_has_no_start_timeout(pool, store):
    old = pool.start_recycle(conflict="a lock", can_import_first=True)
    assert store.read_state().predecessor_pid == old.pid
    new = pool.start_worker(State.STARTING, start_duration=0.0, predecessor_pid=old.pid)
    pool.run_step()
    pool.run_step(500)
    assert pool.read_command(old).drain == DrainOrder(is_only_worker=True, is_last_accepting=True)
    assert pool.terminate_process(new.pid) == signal.SIGTERM


@pytest.mark.parametrize("exit_code", [0, 1], ids=["recycle", "crash"])
def test_time_with_no_accepting_worker_is_logged_and_counted(pool, store, caplog, exit_code):
    old = pool.start_worker()
    pool.run_step()
    if not exit_code:
        old.state, old.reason, old.drain_started_at = State.EXITING, RecycleReason("max_age", ""), pool.clock.now
        old.drain_result = DrainResult(0.0, False, None)
    pool.run_step()
    pool.reap_worker(old.pid, exit_code)
    pool.run_step()
    pool.run_step(36)
    pool.start_worker()
    pool.run_step(1)
    assert [entry["pause_seconds"] for entry in history.read_history(store)] == [36]
    assert (store.read_state().totals["pause_seconds"], get_events(caplog)) == (36, ["service_paused"])


def test_failed_starts_back_off_while_the_old_worker_serves(pool, store, caplog):
    old = pool.start_recycle()
    for failure_count, delay in enumerate((1, 2, 4, 8), 1):
        pid = pool.fail_start()
        assert find_logs(caplog, "replacement_failed")[-1].worker_pid == pid
        assert (pool.read_command(old).failure_total, pool.read_command(old).drain) == (failure_count, None)
        pool.run_step(delay - 0.25)
        assert not pool.coordinator.may_start_worker()
        pool.run_step(0.25)
        assert pool.coordinator.may_start_worker()
    assert not pool.coordinator.restart_policy.should_stop_server
    assert store.read_state().totals == {"failed_replacements": 4}
    pool.start_worker()
    pool.run_step()
    assert (pool.coordinator.restart_policy.failure_count, bool(pool.read_command(old).drain)) == (0, True)


def test_failed_start_reports_the_workers_own_error(pool, store, caplog):
    old, pid = pool.start_recycle(), pool.start_process()
    store.write(f"{pid}.error", "ImportError: example")
    pool.reap_worker(pid, 3)
    assert not pool.coordinator.may_start_worker()
    pool.run_step()
    assert "ImportError: example" in find_logs(caplog, "replacement_failed")[0].message
    assert "ImportError: example" in pool.read_command(old).failure_reason


def test_third_failed_start_with_no_worker_serving_stops_the_server(pool):
    old = pool.start_recycle()
    pool.reap_worker(old.pid, 0)
    results = []
    for _ in range(3):
        pool.fail_start()
        results.append(pool.coordinator.restart_policy.should_stop_server)
    assert results == [False, False, True]


def test_failed_start_is_left_to_the_server_if_no_worker_has_ever_served(pool, caplog):
    pool.fail_start()
    assert (pool.coordinator.may_start_worker(), get_events(caplog)) == (True, [])


@pytest.mark.parametrize(("exit_code", "causes"), [(-9, ["crash"]), (1, ["crash"]), (0, []), (-15, [])])
def test_unclean_exit_of_a_serving_worker_is_a_crash_without_backoff(pool, store, exit_code, causes):
    worker = pool.start_worker()
    pool.run_step()
    pool.reap_worker(worker.pid, exit_code)
    pool.run_step()
    assert [entry["cause"] for entry in history.read_history(store)] == causes
    assert pool.coordinator.may_start_worker()


@pytest.mark.parametrize(
    ("age", "failure_count", "fields", "is_killed"),
    [
        (119, 0, {}, False),
        (121, 0, {}, True),
        (121, 1, {}, False),
        (241, 1, {}, True),
        (121, 0, {"start_duration": 100.0}, False),
        (201, 0, {"start_duration": 100.0}, True),
        (11, 0, {"policy": PoolPolicy(start_timeout=10.0)}, True),
    ],
    ids=str,
)
def test_replacement_is_killed_after_its_start_timeout(pool, monkeypatch, age, failure_count, fields, is_killed):
    monkeypatch.setattr(psutil.Process, "status", lambda self: psutil.STATUS_SLEEPING)
    old = pool.start_recycle(**fields)
    for _ in range(failure_count):
        pool.fail_start()
    pid = pool.start_process()
    pool.run_step()
    pool.run_step(age)
    assert pool.terminate_process(pid) == (signal.SIGKILL if is_killed else signal.SIGTERM)
    assert pool.terminate_process(old.pid) == signal.SIGTERM


def test_sleeping_replacement_is_killed_early_while_the_container_fills(pool, monkeypatch):
    monkeypatch.setattr(psutil.Process, "status", lambda self: psutil.STATUS_SLEEPING)
    old, pid = pool.start_recycle(), pool.start_process()
    for _ in range(11):
        old.reclaimable += 10 * MIB
        pool.run_step(1)
    assert pool.terminate_process(pid) == signal.SIGKILL


def test_start_timeout_counts_as_one_failed_start(pool, store, caplog):
    old, pid = pool.start_recycle(policy=PoolPolicy(start_timeout=10.0)), pool.start_process()
    pool.run_step()
    pool.run_step(11)
    assert pool.read_command(old).is_replacement_late
    pool.reap_worker(pid, -signal.SIGKILL)
    pool.run_step()
    (log,) = find_logs(caplog, "replacement_failed")
    assert "start_timeout=10.0s" in log.message
    assert store.read_state().totals == {"failed_replacements": 1}


def test_slow_start_outside_a_recycle_is_not_killed(pool):
    pool.master.size = 2
    pool.start_worker()
    pid = pool.start_process()
    pool.run_step()
    pool.run_step(900)
    assert pool.terminate_process(pid) == signal.SIGTERM


def test_replacement_that_serves_without_the_library_is_not_killed(pool, monkeypatch):
    monkeypatch.setattr(coordinator_module, "has_clients", lambda pid, ports: True)
    pool.start_recycle()
    pid = pool.start_process()
    pool.run_step()
    pool.run_step(121)
    assert pool.terminate_process(pid) == signal.SIGTERM


def test_state_and_commands_are_restored_in_a_deleted_directory(pool, store):
    old = pool.start_recycle()
    pool.fail_start()
    pool.start_worker()
    pool.run_step()
    state, command = store.read_state(), pool.read_command(old)
    assert (state.totals, bool(command.drain)) == ({"failed_replacements": 1}, True)
    shutil.rmtree(store.root)
    pool.coordinator.step(set())  # before any worker has published its record again
    assert (store.read_state(), pool.read_command(old), pool.master.outgoing_pids) == (state, command, {old.pid})


def test_files_of_an_exited_worker_and_of_a_reused_pid_are_deleted(pool, store):
    live, exited, reused = pool.start_worker(), pool.start_worker(), pool.start_worker()
    reused.start_ticks -= 1
    store.request_recycle(exited.pid, "command: example")
    pool.run_step()
    pool.processes[exited.pid].kill()
    pool.processes[exited.pid].wait()
    pool.master.pids = []  # as for a master that does not run the coordinator
    pool.coordinator.step(set())
    assert set(store.list_names()) == {"state", f"{live.pid}.worker"}


def test_new_coordinator_continues_its_predecessors_drain(pool, store, open_wakeup_socket):
    pool.master.size, pool.master.can_overlap = 2, False
    first, second = pool.start_worker(State.QUEUED), pool.start_worker(State.QUEUED, not_before=1.0)
    pool.run_step()
    pool.coordinator = Coordinator(pool.master, open_wakeup_socket(), store)
    pool.run_step(1)
    assert (pool.read_command(first).drain, pool.read_command(second).drain) == (DrainOrder(is_stop_first=True), None)


def test_pool_limit_requests_a_recycle_of_the_largest_worker(pool, store):
    pool.master.size = 2
    policy = PoolPolicy(pool_memory_bytes=4000 * MIB)
    workers = [pool.start_worker(policy=policy, pss=size * MIB, reclaimable=size * MIB) for size in (1000, 3500)]
    for _ in range(3):
        pool.run_step(1)
    assert [store.exists(f"{worker.pid}.recycle") for worker in workers] == [False, True]
    assert store.read(f"{workers[1].pid}.recycle").startswith("pool_memory: ")


def test_draining_worker_is_commanded_to_shed_work_in_a_full_container(pool, set_free_memory):
    serving, draining = pool.start_worker(), pool.start_worker(State.DRAINING, drain_started_at=pool.clock.now)
    set_free_memory(5)
    for _ in range(5):
        pool.run_step(2)
    levels = [pool.read_command(record).shed_level for record in (serving, draining)]
    assert levels == [ShedLevel.NOTHING, ShedLevel.SHUTDOWN]


def test_pool_is_replacing_until_a_reload_has_stopped_the_workers_of_a_cancelled_recycle(pool, store):
    old = pool.start_recycle()
    pool.master.outgoing_pids = frozenset()
    pool.start_process()
    pool.run_step()
    assert (pool.master.outgoing_pids, store.read_state().is_replacing) == (set(), True)
    old.state = State.STOPPED
    pool.run_step()
    pool.reap_worker(old.pid, 0)
    pool.run_step()
    assert not store.read_state().is_replacing


def test_store_is_the_one_that_a_registering_worker_names(pool, store, open_wakeup_socket, tmp_path):
    pool.coordinator = Coordinator(pool.master, open_wakeup_socket())
    pool.start_worker()
    pool.run_step()
    pool.coordinator.step({f"1 {tmp_path}/missing", "1 invalid\0path", "no-separator"})
    assert store.read_state().coordinator_address == ""
    pool.coordinator.step({f"{os.getpid()} {store.root}"})
    assert store.read_state().coordinator_address == pool.coordinator.wakeup.address


def test_coordinator_resigns_after_five_consecutive_exceptions(pool, monkeypatch, caplog):
    pool.start_worker()
    for failure_count, expected in ((4, False), (4, False), (5, True)):
        pool.run_step()
        with monkeypatch.context() as patch:
            patch.setattr(pool.master, "get_size", lambda *_: 1 / 0)
            for _ in range(failure_count):
                pool.run_step()
        assert pool.coordinator.has_resigned is expected
    last_update = pool.store.read_state().updated_at
    pool.run_step(1)
    assert pool.store.read_state().updated_at == last_update
    assert get_events(caplog) == ["exception_ignored", "coordinator_resigned"]


def test_unusable_directory_causes_no_resignation_and_failed_starts_still_back_off(pool, store):
    pool.start_recycle()
    os.chmod(store.directory, 0o755)
    pool.reap_worker(pool.start_process(), 1)
    for _ in range(10):
        pool.coordinator.step(set())
    assert (pool.coordinator.has_resigned, pool.coordinator.may_start_worker()) == (False, False)
    pool.clock.now += 1
    assert pool.coordinator.may_start_worker()


@pytest.mark.parametrize(("kill_count", "expected"), [(0, "SIGKILL"), (1, "oom_kill")])
def test_history_and_totals_tell_an_oom_kill_from_another_sigkill(pool, store, monkeypatch, kill_count, expected):
    record = pool.start_worker()
    pool.run_step()
    initial_count = oom.read_kill_count()
    monkeypatch.setattr(oom, "read_kill_count", lambda: initial_count + kill_count)
    pool.reap_worker(record.pid, -signal.SIGKILL)
    pool.run_step(1)
    (entry,) = history.read_history(store)
    assert (entry["cause"], entry["exit"], "SIGKILL" in entry["reason"]) == ("crash", expected, True)
    assert store.read_state().totals[f"crashes {expected}"] == 1
