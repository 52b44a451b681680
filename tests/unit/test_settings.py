import logging
import re
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from worker_killer._core import settings, units
from worker_killer._core.log import escape_text

from .helpers import get_events

MIB = 1024**2


def resolve(**options):
    return settings.resolve(settings.from_arguments(options))


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        *(("max_memory", typed, (512 * MIB,)) for typed in ("512MiB", "512Mi", " 512 mib ", 512 * MIB, "536870912")),
        *(("max_memory", typed, (512 * 10**6,)) for typed in ("512MB", "512m", "0.512 G", 512e6, "512_000kB")),
        *(("max_memory", typed, ()) for typed in (None, 0, "", "0", "Off", "0MiB")),
        *(("max_age", typed, (5400,)) for typed in ("1.5h", "1h30m", "1 Hour 30 min", 5400, timedelta(minutes=90))),
        *(("max_requests", typed, (10000,)) for typed in (10000, " 10000 ", "10_000", "10K", 1e4)),
        *(("max_memory", typed, (512 * MIB,)) for typed in ("5.36870912e+08", '"512MiB"', "'512 MiB'")),
        *(("max_requests", typed, ()) for typed in ("false", "No", '""', "null")),
        ("max_requests", "1e+06", (10**6,)),
        ("exclude", '"/health,/ready"', ("/health", "/ready")),
        *(("overlap", typed, value) for typed, value in ((" Auto", None), ('"FALSE"', False), (1, True))),
        ("max_growth", 5_000_000, (5_000_000,)),
        ("max_growth", "50 %", (0.5,)),
        ("jitter", "25%", 0.25),
        ("jitter", 0, 0),
        ("check_interval", "250ms", 0.25),
        ("check_interval", "", 1),
        ("drain_timeout", 0, 0),
        ("exclude", "/health, /static/*", ("/health", "/static/*")),
        ("dry_run", "TRUE", True),
        ("dry_run", "no", False),
        ("interface", "ASGI", "asgi"),
    ],
)
def test_common_spellings_of_values_are_parsed(name, typed, value):
    assert getattr(resolve(**{name: typed}), name) == value


@pytest.mark.parametrize(
    ("name", "typed", "advice"),
    [
        ("max_memory", 512, '"512MiB"'),
        ("max_memory", "1,5G", '"1.5GB"'),
        ("max_memory", "1 5G", '"1.5GB"'),
        ("max_memory", -1, '"512MiB"'),
        ("max_memory", "80%", '"512MiB"'),
        ("max_memory", "80%", "pool_memory"),
        ("max_memory", 2000000, '"2000000KiB"'),
        ("max_requests_jitter", 50, 'use jitter, which takes a share of each limit, as "10%"'),
        ("overlap", "sometimes", "auto, true or false"),
        ("max_memory", True, '"512MiB"'),
        ("pool_memory", 0.8, '"80%"'),
        ("pool_memory", "120%", '"80%"'),
        ("max_requests", "1,000", "1000"),
        ("max_requests", 1.5, "1000"),
        ("max_age", "6 months", '"6h"'),
        ("max_age", float("nan"), '"6h"'),
        ("max_age", timedelta(seconds=-1), '"6h"'),
        ("jitter", 50, '"10%"'),
        ("check_interval", 0, '"1s"'),
        ("exclude", ["health"], '"/health'),
        ("dry_run", "maybe", "true or false"),
        ("warmup", "main.warm", "a function"),
        ("killer", print, "kill()"),
        ("max_reqests", 5, "max_requests"),
    ],
)
def test_bad_value_is_named_with_a_valid_spelling(name, typed, advice):
    with pytest.raises((ValueError, TypeError)) as raised:
        resolve(**{name: typed})
    assert f"{name}={typed!r}" in str(raised.value)
    assert advice in str(raised.value)


@given(
    st.sampled_from(sorted(settings.PLAIN_OPTIONS)), st.text("0123456789.,_ -%kKmMgGiIbBhse") | st.text() | st.floats()
)
def test_any_value_is_parsed_or_rejected_with_the_option_name(name, typed):
    try:
        value = settings.parse(name, typed)
    except ValueError as error:
        assert str(error).startswith(f"{name}=")
    else:
        assert all(item >= 0 for item in (value if isinstance(value, tuple) else [value]) if isinstance(item, float))


@given(st.integers(1, 10**6), st.sampled_from("kmgt"), st.booleans(), st.booleans(), st.booleans(), st.booleans())
def test_every_spelling_of_a_size_is_parsed(number, prefix, binary, byte, upper, space):
    text = f"{number}{' ' * space}{prefix}{'i' * binary}{'b' * byte}"
    expected = number * (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1)
    assert units.parse_size(text.upper() if upper else text) == pytest.approx(expected, rel=1e-15)


@given(st.text(max_size=500))
def test_untrusted_text_stays_one_bounded_line(text):
    assert escape_text(text).isprintable()
    assert len(escape_text(text)) <= 200


def test_argument_wins_over_the_environment(monkeypatch):
    monkeypatch.setenv("WORKER_KILLER_MAX_REQUESTS", "5")
    monkeypatch.setenv("WORKER_KILLER_MAX_AGE", "1m")
    assert (resolve(max_requests=9).max_requests, resolve().max_age, resolve(max_age=None).max_age) == ((9,), (60,), ())


def test_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("WORKER_KILLER_MAX_MEMORY", "lots")
    with pytest.raises(ValueError, match="WORKER_KILLER_MAX_MEMORY='lots'"):
        resolve()


def test_misspelt_variable_gets_one_warning(monkeypatch, caplog):
    monkeypatch.setenv("WORKER_KILLER_MAX_MEMROY", "1G")
    resolve(), resolve()
    (record,) = caplog.records
    assert (record.name, record.levelno, record.event) == ("worker_killer", logging.WARNING, "unknown_variable")
    assert re.findall(r"WORKER_KILLER_\w+", record.message) == ["WORKER_KILLER_MAX_MEMROY", "WORKER_KILLER_MAX_MEMORY"]


def test_variable_with_another_tools_name_gets_a_suggestion(monkeypatch, caplog):
    monkeypatch.setenv("WORKER_KILLER_MAX_RSS", "512")
    resolve()
    assert get_events(caplog) == ["unknown_variable"]
    assert "WORKER_KILLER_MAX_MEMORY" in caplog.messages[0]


def test_pool_limit_is_automatic_only_without_any_limit():
    assert resolve().uses_default_limit
    assert resolve(max_requests=0).uses_default_limit
    assert not resolve(max_requests=1).uses_default_limit
    assert not resolve(pool_memory=0).uses_default_limit


@pytest.mark.parametrize(
    ("variable", "value", "arguments", "warned"),
    [
        ("MAX_MEMORY", "140MiB", {"max_memory": "512MiB"}, True),
        ("MAX_MEMORY", "off", {"max_memory": "512MiB"}, True),
        ("JITTER", "0", {"jitter": 0.2}, True),
        ("MAX_MEMORY", "512 Mi", {"max_memory": "512MiB"}, False),
        ("MAX_MEMORY", "140MiB", {"max_requests": 100}, False),
        ("MAX_MEMORY", "", {"max_memory": "512MiB"}, False),
        ("DRY_RUN", "1", {"dry_run": False}, False),
    ],
)
def test_variable_that_an_argument_overrides_gets_a_warning(monkeypatch, caplog, variable, value, arguments, warned):
    monkeypatch.setenv(f"WORKER_KILLER_{variable}", value)
    settings.warn_about_overridden_options(resolve(**arguments), jobs=False)
    assert get_events(caplog) == ["setting_overridden"] * warned
    assert all(f"WORKER_KILLER_{variable}" in message and variable.lower() in message for message in caplog.messages)


def test_job_worker_may_share_the_web_workers_request_limit(monkeypatch, caplog):
    monkeypatch.setenv("WORKER_KILLER_MAX_REQUESTS", "1000")
    settings.warn_about_overridden_options(resolve(max_requests=10), jobs=True)
    assert caplog.messages == []
    monkeypatch.setenv("WORKER_KILLER_MAX_JOBS", "1000")
    settings.warn_about_overridden_options(resolve(max_requests=10), jobs=True)
    assert get_events(caplog) == ["setting_overridden"]
    assert all(name in caplog.messages[0] for name in ("WORKER_KILLER_MAX_JOBS", "max_jobs"))


def test_flag_that_an_argument_overrides_is_named_as_it_was_typed(monkeypatch, caplog):
    monkeypatch.setenv("WORKER_KILLER_DRAIN_TIMEOUT", "5s")
    monkeypatch.setenv(settings.FLAGS, "drain_timeout")
    settings.warn_about_overridden_options(resolve(drain_timeout=9), jobs=False)
    assert get_events(caplog) == ["setting_overridden"]
    assert all(name in caplog.messages[0] for name in ("--drain-timeout", "drain_timeout"))
