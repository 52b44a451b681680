"""Tracing a container's growth to the app's line and route. This file counts as the app's source."""

import asyncio
import contextvars
import functools
import inspect
import itertools
import logging
import sys
import threading
from pathlib import Path

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from worker_killer._leaks.diagnosis import baseline
from worker_killer._leaks.diagnosis.result import Diagnosis, Locator, Retainer, TraceTarget
from worker_killer._leaks.tracing import line_tracer, trace
from worker_killer._leaks.tracing.calls import CallTracker

MIB = 1024**2
items, type_cache, registry = [], [], {}
numbers = itertools.count()
TOOL_ID = line_tracer.TOOL_IDS[0]


@pytest.fixture(autouse=True)
def reset_containers():
    for container in (items, type_cache, registry):
        container.clear()


def make_target(*steps, root=__name__, **retainer_fields):
    """Return a target for the object that `steps`, pairs of attribute and type name, lead to from module `root`."""
    name = next(attribute for attribute, _ in reversed(steps) if attribute)
    return TraceTarget(Retainer(name, 100 * MIB, "list", **retainer_fields), Locator(root, None, steps, name, False))


@pytest.fixture
def run_trace(monkeypatch):
    """Return a function that traces `targets` while each of `views` is requested at every poll."""

    def run_trace(targets, *views, max_polls=30):
        calls, diagnosis, polls = CallTracker(), Diagnosis(1, 100 * MIB, "held"), []

        def serve_requests():
            for view in views:
                calls.begin(id(view), tuple, ("", f"/{view.__name__}"))
                view()
                calls.end(id(view))

        def poll(seconds):  # on a thread, so that the stack has none of the test's frames below the view
            polls.append(seconds)
            thread = threading.Thread(target=serve_requests)
            thread.start()
            thread.join()

        monkeypatch.setattr(trace, "sleep", poll)
        monkeypatch.setattr(trace, "REFRESH_CPU_FRACTION", 1e9)
        has_result = trace.trace_leak(diagnosis, targets, calls, lambda: len(polls) >= max_polls)
        assert sys.monitoring.get_tool(TOOL_ID) is None
        run_trace.poll_count = len(polls)
        return diagnosis.holders[0] if has_result else None

    return run_trace


def assert_traced_to(retainer, function, route=None):
    """Assert that `retainer` names the line of `function` that has the comment `# leak`."""
    lines, first_number = inspect.getsourcelines(function)
    (number,) = (number for number, line in enumerate(lines, first_number) if "# leak" in line)
    assert Path(retainer.source_line).name == f"test_tracing.py:{number}"
    assert (retainer.function, retainer.route) == (function.__name__, route or f"/{function.__name__}")


def append_item():
    length = len(items)
    items.append(length)  # leak
    return items[-1]


def read_items():
    return len(items)


def test_trace_names_the_line_that_adds_and_stops_after_a_few_calls(run_trace):
    retainer = run_trace([make_target(("items", "list"))], read_items, append_item)
    assert_traced_to(retainer, append_item)
    assert run_trace.poll_count == trace.MAX_CALLS
    assert f"added to by {retainer.source_line} in append_item, on /append_item" in str(retainer)


def test_trace_names_the_apps_line_for_a_registry_of_the_standard_library(run_trace, monkeypatch):
    def create_logger():
        logging.getLogger("shop")
        logging.getLogger(f"order{next(numbers)}")  # leak

    monkeypatch.setattr(logging.Logger.manager, "loggerDict", {})
    target = make_target(("Logger", "type"), ("manager", "Manager"), ("loggerDict", "dict"), root="logging")
    assert_traced_to(run_trace([target], create_logger), create_logger)


def test_trace_names_the_apps_line_for_an_opentelemetry_attribute(run_trace):
    def record_duration():
        histogram.record(1, {"tenant": next(numbers)})  # leak

    provider = MeterProvider([reader := InMemoryMetricReader()], shutdown_on_exit=False)
    histogram = provider.get_meter("shop").create_histogram("duration")
    registry["storage"] = provider._measurement_consumer._reader_storages[reader]
    steps = [("registry", "dict"), (None, "MetricReaderStorage"), ("_instrument_view_instrument_matches", "dict")]
    steps += [(None, "list"), (None, "_ViewInstrumentMatch"), ("_attributes_aggregation", "dict")]
    assert_traced_to(run_trace([make_target(*steps)], record_duration), record_duration)  # The dict is created late.


@functools.cache
def compute_total(number):
    return number


def test_every_function_is_monitored_if_no_code_that_has_the_name_adds(run_trace):
    def call_cached():
        compute_total(-1)
        total = compute_total(next(numbers))  # leak
        return total + 1

    target = make_target(("compute_total", "_lru_cache_wrapper"), (None, "dict"))
    target.locator.name = "unused_name"
    assert_traced_to(run_trace([target], call_cached), call_cached)


def test_route_that_removes_what_it_adds_is_not_blamed(run_trace):
    def add_and_remove():
        for _ in range(5):
            items.append(None)
        del items[-5:]

    retainer = run_trace([make_target(("items", "list"))], add_and_remove, append_item, add_and_remove)
    assert_traced_to(retainer, append_item)


def test_one_bulk_load_does_not_outvote_the_leak(run_trace):
    def load_once():
        for number in range(0 if items else 1000):
            items.append(number)

    assert_traced_to(run_trace([make_target(("items", "list"))], load_once, append_item), append_item)


def test_no_route_is_named_if_several_add(run_trace):
    retainer = run_trace([make_target(("items", "list"))], append_item, lambda: append_item())
    assert (retainer.function, retainer.route) == ("append_item", None)


def test_route_is_found_from_a_thread_pool(run_trace):
    def run_in_thread():
        thread = threading.Thread(target=contextvars.copy_context().run, args=(append_item,))
        thread.start()
        thread.join()

    assert_traced_to(run_trace([make_target(("items", "list"))], run_in_thread), append_item, "/run_in_thread")


def test_suspended_coroutine_is_not_blamed_for_another_tasks_addition(run_trace):
    async def wait_with_name():
        await asyncio.sleep(0, items)

    async def add_through_alias(alias=items):
        alias.append(None)  # leak

    async def run_both():
        await asyncio.gather(wait_with_name(), add_through_alias())

    retainer = run_trace([make_target(("items", "list"))], lambda: asyncio.run(run_both()))
    assert_traced_to(retainer, add_through_alias, "/{lambda}")


def test_script_that_runs_the_event_loop_is_not_blamed_for_a_librarys_task(run_trace):
    registry["queue"] = queue = asyncio.Queue()
    target = make_target(("registry", "dict"), (None, "Queue"), ("_queue", "deque"))
    assert run_trace([target], lambda: asyncio.run(queue.put(None))).source_line is None


def test_trace_gives_up_on_a_container_that_does_not_grow(run_trace):
    assert run_trace([make_target(("items", "list"))], read_items) is None


def test_number_of_events_is_bounded(run_trace, monkeypatch):
    def add_after_many_calls(alias=items):
        for _ in range(1000):
            read_items()
        alias.append(None)

    monkeypatch.setattr(line_tracer, "MAX_NAMED_EVENTS", 100)
    monkeypatch.setattr(line_tracer, "MAX_EVENTS", 100)
    assert run_trace([make_target(("items", "list"))], add_after_many_calls) is None
    assert run_trace.poll_count == line_tracer.MIN_UNATTRIBUTED_COUNT + 1


@pytest.mark.parametrize("tool_id", [sys.monitoring.DEBUGGER_ID, sys.monitoring.COVERAGE_ID])
@pytest.mark.parametrize("starts_late", [False, True])
def test_trace_yields_to_a_debugger_or_coverage_tool(run_trace, request, tool_id, starts_late):
    def start_tool():
        sys.monitoring.use_tool_id(tool_id, "other")
        request.addfinalizer(lambda: sys.monitoring.free_tool_id(tool_id))

    if not starts_late:
        start_tool()
    assert run_trace([make_target(("items", "list"))], start_tool, append_item) is None
    assert run_trace.poll_count == int(starts_late)


@pytest.mark.parametrize(("entry_size", "expected"), [(MIB, "items"), (0, None), (20 * MIB, None)])
def test_native_owner_is_named_only_if_it_grows_in_proportion_to_memory(run_trace, monkeypatch, entry_size, expected):
    def fill_cache_once():
        type_cache[:] = range(100)

    monkeypatch.setattr(baseline, "read_resident_size", lambda: entry_size * len(items))
    targets = [make_target((name, "list"), entries=100, native_type="CType") for name in ("type_cache", "items")]
    retainer = run_trace(targets, fill_cache_once, append_item)
    assert (retainer and retainer.name) == expected
