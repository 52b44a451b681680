"""The heap scan, on leak patterns that each run in a new process without a server."""

import inspect
import json
import subprocess
import sys

import pytest

from ..apps.leak_patterns import PATTERNS
from ..support.leaks import classify_diagnosis
from ..support.server import APPS, Server


def diagnose_pattern(name, growth_mib=20, *mode):
    """Return the diagnosis of pattern `name`, after asserting that it is the expected one."""
    argv = [sys.executable, "-m", "leak_patterns.standalone", name, str(growth_mib), *mode]
    diagnosis = json.loads(subprocess.run(argv, cwd=APPS, stdout=subprocess.PIPE, check=True, timeout=200).stdout)
    assert classify_diagnosis(name, diagnosis) == "right", diagnosis["text"]
    assert len(diagnosis["holders"]) <= 1
    assert "secret" not in json.dumps(diagnosis)
    return diagnosis


@pytest.mark.parametrize(
    "name",
    [
        *("cached_method", "one_kilobyte", "one_in_a_hundred", "default_argument", "exit_handlers", "endless_tasks"),
        *("never_freed_in_c", "spooled_files", "module_for_each_load", "scopes_never_closed", "uncollected_cycles"),
        *("holes_in_the_heap", "past_peak", "closed_responses_in_cycles", "fork_handlers"),
        *("list_in_a_frozendict", "list_in_a_plugin", "arrow_tables", "arrays_of_arrow_buffers", "tls_contexts"),
        *("attribute_of_a_class_that_is_looked_up_by_name", "few_long_keys", "constants_of_compiled_code"),
        *("attribute_of_a_thread_local", "free_space_between_native_blocks"),
    ],
)
def test_leak_pattern_is_diagnosed_correctly(name):
    diagnose_pattern(name)


@pytest.mark.parametrize(
    ("name", "expected_text"),
    [
        ("thread_for_each_client", "entries of Thread Client.send)"),
        ("native_memory_for_each_thread", "it grows with the _ThreadHandle objects in threading._active"),
        ("exit_handler_for_each_client", "entries of method Client.send)"),
        ("task_for_each_client", "waiting in Client.send_heartbeats"),
        ("method_patched_again", "(chain of function)"),
        ("traceback_of_a_shared_exception", "(chain of traceback)"),
        ("concatenated_string", "(str)"),
        ("backlog_of_an_executor", "(SimpleQueue, "),
        ("history_inside_each_entry", "(dict, 100 entries of Client)"),
        ("cached_property_without_a_bound", "(lru_cache, "),
    ],
)
def test_leak_pattern_is_traced_to_its_line(name, expected_text):
    diagnosis = diagnose_pattern(name, 10, "trace")
    lines, first_number = inspect.getsourcelines(PATTERNS[name].step)
    (number,) = (number for number, line in enumerate(lines, first_number) if "# leak" in line)
    assert f"added to by leak_patterns/traced.py:{number} in {name}, on /work" in diagnosis["text"]
    assert expected_text in diagnosis["text"]


@pytest.mark.parametrize(
    "name", ["strings_never_released", "interned_strings_never_released", "native_leak_beside_a_thread_pool"]
)
def test_native_leak_has_no_retainer(name):
    assert diagnose_pattern(name)["holders"] == []


def test_new_objects_are_found_below_a_tuple_on_an_old_page():
    diagnose_pattern("new_tuples_on_old_pages", 20, "serving")


def test_container_of_extension_objects_is_only_a_target_until_it_is_seen_to_grow():
    diagnosis = diagnose_pattern("native_leak_beside_a_filled_cache")
    assert "contexts" not in diagnosis["text"]
    assert diagnosis["targets"][0] == "leak_patterns.regressions.contexts"
    assert not [name for name in diagnosis["targets"] if name.startswith("worker_killer")]


def test_garbage_is_measured_with_little_memory():
    assert diagnose_pattern("garbage_with_collection_disabled", 60)["memory_overhead"] < 0.06


@pytest.mark.parametrize(
    ("name", "mode"),
    [("list_beside_a_preloaded_catalog", "freeze"), ("native_leak_beside_a_preloaded_catalog", "preload")],
)
def test_scan_copies_little_of_a_preloaded_heap(name, mode):
    assert diagnose_pattern(name, 40, mode)["memory_overhead"] < 0.15  # The whole preloaded heap is 0.7.


@pytest.mark.parametrize(
    ("scenario", "expected"),
    [
        ("in_containers", "retained by __main__.retained[*] (dict, 2,000 entries of list)"),
        ("in_attributes", "retained by __main__.owner.*.*.*[*] (list, 2,000 entries of list)"),
        (
            "in_an_apps_state",
            "retained by __main__.app.state.answers (list, 2,000 entries of list), used in side_effect_objects.py",
        ),
        ("in_a_state_by_key", "retained by __main__.app.state._state[*] (list, 2,000 entries of list)"),
        ("in_a_proxy_by_key", "retained by __main__.tenants._by_name[*] (list, 2,000 entries of list)"),
        ("in_a_global", "retained by __main__.* (list, 2,000 entries of list)"),
        ("in_garbage", "is garbage"),
        ("in_c", "only C code refers to, such as atexit callbacks (mostly slice)"),
        ("in_lazy_objects", "retained by __main__.retained (list, 2,000 entries of "),
    ],
)
def test_diagnosis_runs_no_app_code_and_prints_no_secret(manage_server, directory, scenario, expected):
    script = manage_server(Server(directory, [sys.executable, APPS / "side_effect_objects.py", scenario]))
    assert script.process.wait(100) == 0
    diagnosis = json.loads(script.log)
    assert diagnosis["calls"] == []
    assert expected in diagnosis["text"]
    assert "hunter2" not in script.log
