"""The environment variables that enable the library without a change to the app."""

import os

import pytest

import _worker_killer_startup as startup
from worker_killer._autoload import _is_enabled


@pytest.fixture
def set_variables(monkeypatch):
    """Return a function that sets WORKER_KILLER_* variables, given without the prefix. Initially none is set."""
    for name in [name for name in os.environ if name.startswith("WORKER_KILLER_")]:
        monkeypatch.delenv(name)

    def set_variables(**values):
        for name, value in values.items():
            monkeypatch.setenv(f"WORKER_KILLER_{name}", value)

    return set_variables


@pytest.mark.parametrize("value", ["1", "true", "TRUE", "yes", "on", " On ", '"1"', "'true'"])
def test_true_spelling_enables_without_a_limit(set_variables, value):
    set_variables(AUTOLOAD=value)
    assert _is_enabled()
    assert (startup._may_autoload(), startup._is_switched_off()) == (True, False)


@pytest.mark.parametrize("value", ["0", "false", "False", "no", "off", " OFF ", '"0"', "'false'", "none", "null"])
def test_false_spelling_disables_even_with_a_limit(set_variables, value):
    set_variables(AUTOLOAD=value, MAX_REQUESTS="100", MAX_JOBS="100", DRY_RUN="1")
    assert (_is_enabled(), _is_enabled(for_jobs=True)) == (False, False)
    assert startup._is_switched_off(), f"the start-up hook and the package disagree on AUTOLOAD={value!r}"


@pytest.mark.parametrize("value", ["", " ", '""'])
def test_blank_value_is_the_same_as_unset(set_variables, value):
    set_variables(AUTOLOAD=value)
    assert (_is_enabled(), startup._is_switched_off()) == (False, False)
    set_variables(MAX_REQUESTS="100")
    assert _is_enabled()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, False),
        ({"MAX_REQUESTS": "100"}, True),
        ({"MAX_MEMORY": "1GiB"}, True),
        ({"MAX_GROWTH": "50%"}, True),
        ({"MAX_AGE": "1h"}, True),
        ({"POOL_MEMORY": "80%"}, True),
        ({"DRY_RUN": "1"}, True),
        ({"DRY_RUN": "0"}, False),
        ({"MAX_REQUESTS": "0"}, False),
        ({"MAX_MEMORY": "off"}, False),
        ({"JITTER": "0.2", "DRAIN_TIMEOUT": "5s"}, False),
    ],
    ids=str,
)
def test_only_a_limit_or_a_dry_run_enables_while_autoload_is_unset(set_variables, variables, expected):
    set_variables(**variables)
    assert (_is_enabled(), _is_enabled(for_jobs=True)) == (expected, expected)
    assert startup._may_autoload() or not expected


@pytest.mark.parametrize(("value", "expected"), [("100", True), ("0", False)])
def test_max_jobs_enables_job_workers_only(set_variables, value, expected):
    set_variables(MAX_JOBS=value)
    assert (_is_enabled(for_jobs=True), _is_enabled()) == (expected, False)


@pytest.mark.parametrize("name", ["AUTOLOAD", "MAX_MEMORY"])
def test_invalid_value_raises_with_the_variables_name(set_variables, name):
    set_variables(**{name: "maybe"})
    with pytest.raises(ValueError, match=f"WORKER_KILLER_{name}='maybe'"):
        _is_enabled()
