"""A pool's totals, and its history of recycles and crashes."""

import argparse
import json
import os

import pytest

from worker_killer._cli.history import run_history as show_history
from worker_killer._coordinator import history
from worker_killer._pool.pool_state import PoolState
from worker_killer._pool.store import MemoryStore
from worker_killer._pool.worker_record import DrainResult, RecycleReason
from worker_killer._system import processes

from .fakes import NOW, make_record


def test_recycle_is_counted_once_when_its_drain_has_finished(store):
    state = PoolState()
    record = make_record(7, reason=RecycleReason("max_age", "detail"), requests=12, rss=345, started_at=NOW - 60)
    history.count_recycle(store, state, record)
    assert (state.totals, history.read_history(store)) == ({}, [])
    record.not_before, record.drain_started_at = NOW - 5, NOW - 2
    record.drain_result = DrainResult(2.0, was_forced=True, suspect="GET /leak")
    for _ in range(2):
        history.count_recycle(store, state, record)
    expected_totals = {"recycles max_age": 1, "forced_closes": 1, "handover_count": 1, "handover_seconds": 3}
    assert state.totals == expected_totals | {"drain_count": 1, "drain_seconds": 2}
    (entry,) = history.read_history(store)
    expected = {"pid": 7, "cause": "max_age", "reason": "detail", "requests": 12, "rss": 345, "age": 60, "duration": 5}
    assert entry.items() >= (expected | {"suspect": "GET /leak"}).items()


def test_early_recycles_are_counted_once_each_until_a_regular_one(store):
    state, counts = PoolState(), []
    for pid, is_early in ((1, True), (1, True), (2, True), (3, False), (4, True)):
        history.count_recycle(store, state, make_record(pid, reason=RecycleReason("max_memory", "", is_early)))
        counts.append(state.early_recycle_count)
    assert counts == [1, 1, 2, 0, 1]


def test_only_the_latest_hundred_entries_are_retained():
    store, state = MemoryStore(0), PoolState()
    for pid in range(105):
        history.count_crash(store, state, make_record(pid), history.describe_exit_code(1))
    assert [(entry["pid"], entry["cause"]) for entry in history.read_history(store)] == [
        (pid, "crash") for pid in range(5, 105)
    ]
    assert state.totals == {"crashes": 105, "crashes status": 105}


@pytest.mark.parametrize(("exit_code", "expected"), [(0, "0"), (3, "3"), (-9, "SIGKILL"), (-40, "40")])
def test_exit_code_is_formatted_as_a_status_or_a_signal(exit_code, expected):
    assert history.format_exit_code(exit_code).split()[-1] == expected


@pytest.mark.parametrize("content", [None, "text", {"pid": 1}])
def test_history_that_is_not_a_list_is_empty(store, content):
    store.write("history", content)
    assert history.read_history(store) == []


def test_history_command_separates_the_apps_of_one_master(store, capsys):
    for pid, name in ((os.getpid(), "shop"), (os.getppid(), "blog")):
        record = make_record(pid, start_ticks=processes.get_start_ticks(pid), name=name)
        record.reason, record.drain_result = RecycleReason("max_age", f"of the {name}"), DrainResult(1.0, False, None)
        store.write(f"{pid}.worker", record)
        history.count_recycle(store, PoolState(), record)
    for target, expected in ((None, {"shop", "blog"}), ("shop", {"shop"})):
        show_history(argparse.Namespace(target=target, json=True))
        rows = json.loads(capsys.readouterr().out)
        assert {(row["name"], row["reason"]) for row in rows} == {(name, f"of the {name}") for name in expected}
