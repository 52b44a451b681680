"""The options: defined once, read from arguments and the environment, and merged across entry points."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from datetime import timedelta
from typing import Any, TypedDict

from . import units
from .events import Event, Killer, Limiter
from .log import escape_text, is_first_occurrence, log_warning
from .units import MemoryFraction

PREFIX = "WORKER_KILLER_"
# Variables that are read elsewhere and are not options.
_OTHER_VARIABLES = ("APP", "STATE_DIR", "MAX_JOBS", "NAME", "SUPERVISOR", "FD", "FLAGS", "AUTOLOAD")
FLAGS = PREFIX + "FLAGS"  # the options whose variables stand for flags of `worker-killer run`
# What other tools call an option, where the nearest spelling would be the wrong one.
_FOREIGN_NAMES = {
    ("max_rss", "rss", "reload_on_rss", "memory_limit", "max_memory_per_child"): ("max_memory", 'a size, as "512MiB"'),
    ("max_requests_jitter", "limit_max_requests_jitter"): ("jitter", 'a share of each limit, as "10%"'),
    ("max_tasks_per_child", "max_jobs"): ("max_requests", "a count; the queue plugins call it max_jobs"),
    ("lifetime", "max_lifetime", "max_worker_lifetime"): ("max_age", 'a time, as "6h"'),
    ("graceful_timeout",): ("drain_timeout", 'a time, as "30s"'),
}


class Options(TypedDict, total=False):
    """The keyword arguments of every entry point, for type checkers."""

    max_requests: int | str | None
    max_memory: int | str | None
    max_growth: int | str | None
    max_age: float | str | timedelta | None
    pool_memory: int | str | None
    container_memory: int | str | None
    jitter: float | str | None
    check_interval: float | str | timedelta | None
    drain_timeout: float | str | timedelta | None
    start_timeout: float | str | timedelta | None
    overlap: bool | str | None
    exclude: str | Iterable[str] | None
    warmup: Callable[[], object] | None
    limiters: Limiter | Iterable[Limiter] | None
    killer: Killer | None
    on_event: Callable[[Event], object] | None
    leak_report: bool | str | None
    dry_run: bool | str | None
    supervised: bool | str | None
    interface: str | None


def _parse_pool_size(value: object) -> int | MemoryFraction:
    result = units.parse_size_or_fraction(value)
    if isinstance(result, MemoryFraction) and result > 1:
        raise ValueError('use a share up to 100%, such as "80%"')
    return result if isinstance(result, MemoryFraction) else units.parse_process_size(value)


def _parse_worker_size(value: object) -> int:
    if "%" in str(value):
        raise ValueError('use a size such as "512MiB"; for a share of the container, use pool_memory')
    return units.parse_process_size(value)


def _parse_optional_size(value: object) -> int | None:
    return None if units.is_off(value) else units.parse_size(value)


def _parse_interval(value: object) -> float:
    if (seconds := units.parse_duration(value)) < 0.001:
        raise ValueError('use a time above zero, such as "1s"')
    return seconds


def _parse_globs(value: Any) -> tuple[str, ...]:
    items = value.replace(",", " ").split() if isinstance(value, str) else value
    globs = tuple(items) if isinstance(items, Iterable) else (items,)
    if not all(isinstance(glob, str) and glob.startswith(("/", "*")) for glob in globs):
        raise ValueError('use paths or globs that start with "/", such as "/health,/static/*"')
    return globs


def _parse_callables(value: Any) -> tuple[Any, ...]:
    items = tuple(value) if isinstance(value, Iterable) and not callable(value) else (value,)
    if not all(map(callable, items)):
        raise TypeError("pass a function itself, not its name or its result")
    return items


def _parse_killer(value: object) -> object:
    if isinstance(value, type) or not callable(getattr(value, "kill", None)):
        raise TypeError("pass an object with a kill() method")
    return value


def _parse_interface(value: object) -> str:
    if (name := str(value).strip().lower()) not in ("wsgi", "asgi"):
        raise ValueError('use "wsgi" or "asgi"')
    return name


def _parse_overlap(value: object) -> bool | None:
    if str(value).strip().lower() == "auto":
        return None
    try:
        return units.parse_boolean(value)
    except ValueError:
        raise ValueError("use auto, true or false") from None


def _define_option(default: Any, parse: Callable[[Any], Any], help_text: str = "", *, limit: bool = False) -> Any:
    """Return a `Settings` field. An option with `help_text` is also an environment variable and a CLI flag."""
    return field(default=default, metadata={"parse": parse, "help": help_text, "limit": limit})


@dataclass(frozen=True)
class Settings:
    """Parsed options. A limit holds every value given for it, as a size and a percentage cannot be compared yet."""

    max_requests: tuple[int, ...] = _define_option((), units.parse_count, "requests per worker", limit=True)
    max_memory: tuple[int, ...] = _define_option(
        (), _parse_worker_size, "resident size of one worker, such as 512MiB", limit=True
    )
    max_growth: tuple[int | MemoryFraction, ...] = _define_option(
        (), units.parse_size_or_fraction, "private memory growth since warm-up, such as 200MiB or 50%", limit=True
    )
    max_age: tuple[float, ...] = _define_option((), units.parse_duration, "age of one worker, such as 6h", limit=True)
    # None is "not given", which may mean automatic; () is "off".
    pool_memory: tuple[int | MemoryFraction, ...] | None = _define_option(
        None, _parse_pool_size, "memory of all workers together, such as 2GiB or 80%", limit=True
    )
    container_memory: int | None = _define_option(
        None, _parse_optional_size, "the container's limit, where the platform hides it"
    )
    jitter: float = _define_option(0.1, units.parse_fraction, "largest fraction by which a worker lowers its limits")
    check_interval: float = _define_option(1.0, _parse_interval, "time between samples of memory and age")
    drain_timeout: float = _define_option(30.0, units.parse_duration, "timeout for connections, streams and tasks")
    start_timeout: float = _define_option(120.0, _parse_interval, "timeout for a replacement to start serving")
    overlap: bool | None = _define_option(None, _parse_overlap, "start the replacement first: auto, true or false")
    exclude: tuple[str, ...] = _define_option((), _parse_globs, "path globs that are not counted, separated by commas")
    warmup: tuple[Callable[[], object], ...] = _define_option((), _parse_callables)
    limiters: tuple[Limiter, ...] = _define_option((), _parse_callables)
    killer: Killer | None = _define_option(None, _parse_killer)
    on_event: tuple[Callable[[Event], object], ...] = _define_option((), _parse_callables)
    leak_report: bool = _define_option(True, units.parse_boolean, "find the leaking route, if a memory limit is set")
    dry_run: bool = _define_option(False, units.parse_boolean, "check limits and log, but never recycle a worker")
    supervised: bool = _define_option(False, units.parse_boolean, "another program restarts this process if it exits")
    interface: str | None = _define_option(None, _parse_interface, "wsgi or asgi")

    @property
    def uses_default_limit(self) -> bool:
        """True if no limit was given, so that the default limit, derived from the container, applies."""
        given = (self.max_requests, self.max_memory, self.max_growth, self.max_age, self.limiters)
        return self.pool_memory is None and not any(given)

    def compile_exclude_matcher(self) -> Callable[[str], object] | None:
        return re.compile("|".join(map(fnmatch.translate, self.exclude))).match if self.exclude else None


OPTIONS = {option.name: option for option in fields(Settings)}
PLAIN_OPTIONS = {name: option for name, option in OPTIONS.items() if option.metadata["help"]}


def parse_with_label[T](label: str, value: object, read: Callable[[Any], T]) -> T:
    """Return `read(value)`. On failure, raise an error that names `label` and `value`."""
    try:
        return read(value)
    except (TypeError, ValueError, OverflowError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{label}={escape_text(repr(value))} is not valid: {error}") from None


def parse(name: str, value: object, label: str | None = None) -> Any:
    """Return `value` parsed for the option `name`. Error messages use `label`, by default `name`."""
    option = OPTIONS[name]
    if option.metadata["limit"]:
        limit = 0 if units.is_off(value) else parse_with_label(label or name, value, option.metadata["parse"])
        return (limit,) if limit else ()
    if isinstance(value, str):
        value = units.strip_quotes(value)
    if value is None or value == "":
        return option.default
    return parse_with_label(label or name, value, option.metadata["parse"])


def from_arguments(options: Mapping[str, object]) -> dict[str, Any]:
    for name in options.keys() - OPTIONS.keys():
        raise TypeError(f"{name}={options[name]!r} is not an option; {_suggest_name(name, OPTIONS)}")
    return {name: parse(name, value) for name, value in options.items()}


def from_environment() -> dict[str, Any]:
    known = {PREFIX + name.upper(): name for name in PLAIN_OPTIONS}
    valid = [*known, *(PREFIX + name for name in _OTHER_VARIABLES)]
    for variable in list(os.environ):
        if variable.upper().startswith(PREFIX) and variable not in valid and is_first_occurrence(variable):
            suggestion = _suggest_name(variable.upper(), valid)
            log_warning("unknown_variable", "%s is ignored; %s", escape_text(variable), suggestion)
    return {name: parse(name, os.environ[key], key) for key, name in known.items() if key in os.environ}


def limits_in_environment() -> dict[str, Any]:
    """Return the environment's limits. Entry points without arguments apply them in addition to a middleware's."""
    return {name: value for name, value in from_environment().items() if OPTIONS[name].metadata["limit"]}


def merge(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two entry points' parsed options. Limits, paths and callables accumulate; otherwise `second` wins."""
    merged = {**first, **second}
    for name in first.keys() & second.keys():
        if isinstance(first[name], tuple):
            merged[name] = (*first[name], *(item for item in second[name] if item not in first[name]))
    return merged


def is_flag(name: str) -> bool:
    return name in os.environ.get(FLAGS, "").split(",")


def resolve(given: Mapping[str, Any]) -> Settings:
    """Merge the parsed arguments `given` over the environment. Its `dry_run` wins, and CLI limits also apply."""
    environment = from_environment()
    flags = {name: value for name, value in environment.items() if is_flag(name) and OPTIONS[name].metadata["limit"]}
    values = {**environment, **merge(flags, given)}
    if environment.get("dry_run"):
        values["dry_run"] = True
    return Settings(**values)


def warn_about_overridden_options(effective: Settings, *, jobs: bool) -> None:
    """Warn about each variable that an argument overrides. With `jobs`, check MAX_JOBS instead of MAX_REQUESTS."""
    for name in PLAIN_OPTIONS:
        option_name = "max_jobs" if jobs and name == "max_requests" else name
        variable = PREFIX + option_name.upper()
        raw_value = os.environ.get(variable)
        if raw_value and not _is_effective(name, raw_value, effective) and is_first_occurrence(variable):
            source = "--" + option_name.replace("_", "-") if is_flag(option_name) else variable
            log_warning("setting_overridden", "%s is ignored; the argument %s in the code wins", source, option_name)


def _is_effective(name: str, raw_value: str, effective: Settings) -> bool:
    try:
        value = parse(name, raw_value)
    except ValueError:
        return False
    effective_value = getattr(effective, name)
    is_subset = isinstance(value, tuple) and value and set(value) <= set(effective_value or ())
    return bool(value == effective_value or is_subset)


def _suggest_name(name: str, choices: Iterable[str]) -> str:
    """Return a suggestion from `choices` for `name`, which is an unknown option or environment variable."""
    import difflib

    for others, (option, value) in _FOREIGN_NAMES.items():
        if name.removeprefix(PREFIX).lower() in others:
            return f"use {PREFIX + option.upper() if name.startswith(PREFIX) else option}, which takes {value}"
    return f"did you mean {difflib.get_close_matches(name, list(choices), n=1, cutoff=0)[0]}?"
