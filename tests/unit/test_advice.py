"""The command that a process which is never recycled recommends."""

import sys

import pytest

from worker_killer._cli.readiness import is_server_command
from worker_killer._killers import advice


def test_command_can_be_pasted_and_shows_no_password(monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", ["celery", "-b", "redis://:hunter2@db/0", "-n", "a b"])
    assert advice.format_run_command() == "worker-killer run -- celery -b redis://:PASSWORD@db/0 -n 'a b'"


def test_option_is_removed_with_or_without_an_equals_sign():
    assert advice.pop_option(["x", "-p", "1", "app", "--port=2"], "-p", "--port") == (["x", "app"], "2")


def test_process_inside_a_test_gets_no_supervisor_advice():
    assert advice.format_no_master_advice() == "it runs inside a test"


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (["/venv/bin/uvicorn", "main:app"], True),
        (["sh", "-c", "exec fastapi run main.py"], True),
        (["litestar", "database", "upgrade"], False),
        (["python", "uvicorn_stats.py"], False),
    ],
)
def test_servers_are_detected_from_their_command(command, expected):
    assert is_server_command(command) is expected
