"""Every log record has an `event`."""

import ast
import logging
import os
import re

import pytest

from worker_killer._core import log

from .helpers import ROOT, get_events

LOGGER_METHODS = {"debug", "info", "warn", "warning", "error", "exception", "critical", "fatal", "log"}
EVENT_ARGUMENT_INDEX = {"log_event": 1, "log_once": 1, "log_info": 0, "log_warning": 0, "log_error": 0}
# The coordinator replaces the method of uvicorn's master that writes these lines, so it writes them in uvicorn's name.
SERVER_LOGGER_EXEMPTION = ("_coordinator/masters/uvicorn.py", "logging.getLogger('uvicorn.error')")


@pytest.fixture(scope="module")
def source_calls():
    """Return the relative path and the node of each call in the package, outside `_core/log.py`."""
    package = ROOT / "worker_killer"
    return [
        (str(path.relative_to(package)), node)
        for path in package.rglob("*.py")
        if path != package / "_core" / "log.py"
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call)
    ]


def test_source_never_calls_a_logger_directly(source_calls):
    calls = {
        (path, ast.unparse(call.func.value))
        for path, call in source_calls
        if isinstance(call.func, ast.Attribute) and call.func.attr in LOGGER_METHODS
    }
    assert {call for call in calls if "log" in call[1].lower()} <= {SERVER_LOGGER_EXEMPTION}


def test_source_gets_no_logger_outside_the_log_module(source_calls):
    calls = {(path, ast.unparse(call)) for path, call in source_calls if ast.unparse(call.func).endswith("getLogger")}
    assert calls <= {SERVER_LOGGER_EXEMPTION}


def test_each_log_call_names_a_snake_case_event(source_calls):
    events = [
        (path, ast.unparse(call.args[index]))
        for path, call in source_calls
        if (index := EVENT_ARGUMENT_INDEX.get(ast.unparse(call.func).rpartition(".")[2])) is not None
    ]
    assert len(events) > 30
    assert [item for item in events if not re.fullmatch(r"event|'[a-z][a-z0-9]*(_[a-z0-9]+)*'", item[1])] == []


@pytest.mark.parametrize(
    ("function", "level"),
    [(log.log_info, logging.INFO), (log.log_warning, logging.WARNING), (log.log_error, logging.ERROR)],
)
def test_record_has_its_event_and_every_field(caplog, function, level):
    function("example", "count=%d", 3)
    (record,) = caplog.records
    assert (record.name, record.levelno) == ("worker_killer", level)
    assert record.message == f"count=3 [event=example pid={os.getpid()}]"
    assert (record.event, record.worker_pid, record.pathname) == ("example", os.getpid(), __file__)
    unset = ("worker_state", "worker_age", "worker_requests", "worker_rss", "recycle_cause", "recycle_reason")
    assert {getattr(record, name) for name in (*unset, "leak_suspect")} == {None}


def test_arguments_override_the_workers_fields(caplog):
    with log.log_fields.set(lambda: {"worker_pid": 7, "worker_rss": 100}):
        log.log_info("example", "message", worker_pid=8)
    assert [(record.worker_pid, record.worker_rss) for record in caplog.records] == [(8, 100)]


def test_exception_is_logged_once_for_each_operation(caplog):
    for operation, error in (("first", ValueError()), ("first", KeyError()), ("second", SystemExit())):
        with log.log_exceptions(operation):
            raise error
    assert get_events(caplog) == ["exception_ignored"] * 2
    assert [record.exc_info[0] for record in caplog.records] == [ValueError, SystemExit]


@pytest.mark.parametrize("has_app_handler", [False, True])
def test_event_is_written_to_stderr_only_if_the_app_has_no_handler(monkeypatch, capsys, has_app_handler):
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [logging.NullHandler()] * has_app_handler)
        patch.setattr(log._fallback_handler, "server_logger", None)
        log.log_warning("example", "message", worker_pid=7)
    assert re.findall(r"\[event=.*\]", capsys.readouterr().err) == (
        [] if has_app_handler else ["[event=example pid=7]"]
    )
