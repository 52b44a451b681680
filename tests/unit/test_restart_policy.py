"""The start timeout of a replacement, and the backoff after a failed start."""

import os
import socket

import psutil
import pytest

from worker_killer._coordinator.restart_policy import RestartPolicy, has_clients

from .fakes import NOW, make_memory


def make_policy(failure_count=0, has_workers=True):
    policy = RestartPolicy(initial_delay=1, max_delay=10)
    for _ in range(failure_count):
        policy.record_failure(NOW, "exited with status 1", has_workers=has_workers)
    return policy


def test_delay_doubles_up_to_the_maximum_and_a_success_resets_it():
    policy = make_policy()
    assert [policy.record_failure(NOW, "reason", has_workers=True) for _ in range(6)] == [1, 2, 4, 8, 10, 10]
    assert (policy.not_before, policy.last_failure) == (NOW + 10, "reason")
    policy.record_success()
    assert (policy.not_before, policy.last_failure) == (0, "")
    assert policy.record_failure(NOW, "reason", has_workers=True) == 1


@pytest.mark.parametrize(
    ("has_workers_by_failure", "expected"),
    [([False] * 2, False), ([False] * 3, True), ([True] * 9, False), ([False, False, True, False, False], False)],
)
def test_server_stops_after_three_consecutive_failures_with_no_worker(has_workers_by_failure, expected):
    policy = make_policy()
    for has_workers in has_workers_by_failure:
        policy.record_failure(NOW, "", has_workers=has_workers)
    assert policy.should_stop_server is expected


def test_success_resets_the_count_of_failures_with_no_worker():
    policy = make_policy(2, has_workers=False)
    policy.record_success()
    policy.record_failure(NOW, "", has_workers=False)
    assert not policy.should_stop_server


@pytest.mark.parametrize(
    ("failure_count", "start_duration", "expected"), [(0, 1, 120), (1, 1, 240), (2, 1, 480), (9, 1, 960), (0, 300, 600)]
)
def test_start_timeout_doubles_with_each_failure_and_exceeds_a_successful_start(
    failure_count, start_duration, expected
):
    assert make_policy(failure_count).get_start_timeout(120, start_duration) == expected


@pytest.mark.parametrize(("failure_count", "elapsed", "expected"), [(2, 121, True), (1, 121, False), (5, 119, False)])
def test_stop_first_is_tried_after_repeated_failures_for_start_timeout(failure_count, elapsed, expected):
    policy = make_policy(failure_count)
    policy.replacement_requested_at = NOW
    assert policy.should_try_stop_first(NOW + elapsed, 120) is expected


def test_successful_stop_first_trial_is_repeated_after_one_failure_until_start_first_succeeds():
    policy = make_policy(2)
    policy.record_stop_first_trial()
    policy.record_success()
    policy.replacement_requested_at = NOW
    assert not policy.should_try_stop_first(NOW, 120)
    policy.record_failure(NOW, "", has_workers=True)
    assert policy.should_try_stop_first(NOW, 120)
    policy.record_success()
    policy.record_failure(NOW, "", has_workers=True)
    assert not policy.should_try_stop_first(NOW, 120)


@pytest.mark.parametrize(
    ("status", "elapsed", "growth", "failure_count", "expected"),
    [
        (psutil.STATUS_SLEEPING, 4, 10, 0, True),
        (psutil.STATUS_SLEEPING, 2, 10, 0, False),
        (psutil.STATUS_SLEEPING, 4, 0, 0, False),
        (psutil.STATUS_SLEEPING, 4, 10, 1, False),
        (psutil.STATUS_RUNNING, 4, 10, 0, False),
        (psutil.STATUS_DISK_SLEEP, 4, 10, 0, False),
    ],
)
def test_start_is_hung_only_if_it_sleeps_while_the_container_fills(
    monkeypatch, status, elapsed, growth, failure_count, expected
):
    monkeypatch.setattr(psutil.Process, "status", lambda self: status)
    policy, memory = make_policy(failure_count), make_memory(free=200, growth=growth)
    assert not policy.is_hung_while_container_fills(os.getpid(), NOW, 110, 1, memory)
    assert policy.is_hung_while_container_fills(os.getpid(), NOW + elapsed, 110, 1, memory) is expected


def test_process_has_clients_only_with_a_connection_on_a_server_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert not has_clients(os.getpid(), [port])
        with socket.create_connection(listener.getsockname()), listener.accept()[0]:
            assert has_clients(os.getpid(), [port])
            assert not has_clients(os.getpid(), [])
