"""Parsers and formatters for option values. Each parser raises a ValueError that gives a valid example."""

import math
import re
from datetime import timedelta

MIB = 1024**2

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_SECONDS = {
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}


class MemoryFraction(float):
    """A fraction of another size, written as a percentage: 0.8 for "80%"."""


def strip_quotes(text: str) -> str:
    """Return `text` without surrounding quotes, which some readers of environment files leave in a value."""
    text = text.strip()
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
    return text[1:-1].strip() if is_quoted else text


def _normalize(value: object) -> str:
    """Return `value` as lowercase text without spaces between numbers and units. "1 5" stays invalid."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return "?"
    if isinstance(value, float) and math.isfinite(value):
        value = f"{value:f}".rstrip("0").rstrip(".")
    text = re.sub(r"(?<=\d)_(?=\d)", "", strip_quotes(str(value)).lower())
    if re.fullmatch(_NUMBER + r"e[+-]?\d\d?", text):  # as Helm and YAML write large numbers
        return _normalize(float(text))
    return re.sub(r"(?<=[\d.])\s+(?=[a-z%])|(?<=[a-z])\s+(?=\d)", "", text)


def is_off(value: object) -> bool:
    return value is None or value is False or _normalize(value) in ("", "0", "off", "none", "null", "false", "no")


def parse_count(value: object) -> int:
    if match := re.fullmatch(r"(\d+)(k?)", _normalize(value)):
        return int(match[1]) * (1000 if match[2] else 1)
    raise ValueError("use a whole number without separators, such as 1000")


def parse_positive_count(value: object) -> int:
    if _normalize(value).isdecimal() and int(_normalize(value)):
        return int(_normalize(value))
    raise ValueError("use a whole number above zero, such as 4")


def parse_size(value: object) -> int:
    match = re.fullmatch(_NUMBER + r"(?:([kmgt])(i?))?(b?)", _normalize(value))
    if not match:
        raise ValueError('use a size such as "512MiB" or "1.5GB"')
    number, prefix, binary, byte = match.groups()
    if prefix:
        return int(float(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1))
    if not byte and float(number) < MIB:
        raise ValueError(f'a bare number counts bytes; add a unit, such as "{number}MiB"')
    return int(float(number))


def parse_process_size(value: object) -> int:
    """Parse a process's size. A bare number below 16 MiB is rejected, as it is probably Celery's limit in KiB."""
    result = parse_size(value)
    if _normalize(value).isdecimal() and result < 16 * MIB:
        raise ValueError(f'a bare number counts bytes; if this is in KiB, as Celery\'s limit is, use "{result}KiB"')
    return result


def parse_size_or_fraction(value: object) -> int | MemoryFraction:
    if match := re.fullmatch(_NUMBER + "%", _normalize(value)):
        return MemoryFraction(float(match[1]) / 100)
    try:
        return parse_size(value)
    except ValueError as error:
        raise ValueError(f'{error}, or a share such as "80%"') from None


def parse_duration(value: object) -> float:
    text = _normalize(value.total_seconds() if isinstance(value, timedelta) else value)
    if re.fullmatch(_NUMBER, text):
        return float(text)
    parts = re.findall(_NUMBER + "([a-z]+)", text)
    if parts and "".join(map("".join, parts)) == text and all(unit in _SECONDS for _, unit in parts):
        return sum(float(number) * _SECONDS[unit] for number, unit in parts)
    raise ValueError('use seconds, a timedelta, or text such as "30s", "6h" or "1h30m"')


def parse_fraction(value: object) -> float:
    match = re.fullmatch(_NUMBER + "(%?)", "0" if is_off(value) else _normalize(value))
    if match and (result := float(match[1]) / (100 if match[2] else 1)) < 1:
        return result
    raise ValueError('use a share from 0 to below 1, such as 0.1 or "10%"')


def parse_boolean(value: object) -> bool:
    if value is True or _normalize(value) in ("1", "true", "yes", "on"):
        return True
    if is_off(value):
        return False
    raise ValueError("use true or false")


def format_size(amount: float) -> str:
    for unit, name in ((1024 * MIB, "GiB"), (MIB, "MiB"), (1024, "KiB")):
        if abs(amount) >= unit:
            return f"{amount / unit:.{2 if name == 'GiB' else 1}f}{name}"
    return f"{amount:.0f}B"


def format_count(count: int, plural: str) -> str:
    return f"{count} {plural.removesuffix('s') if count == 1 else plural}"


def format_duration(seconds: float) -> str:
    for unit, name in ((86400, "d"), (3600, "h"), (60, "m")):
        if seconds >= 2 * unit:
            return f"{seconds / unit:.1f}{name}"
    return f"{seconds:.1f}s"
