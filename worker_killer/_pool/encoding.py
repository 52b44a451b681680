"""Converting the pool's dataclasses to and from JSON."""

import dataclasses
import enum
import functools
import json
import math
from collections.abc import Callable
from types import NoneType, UnionType
from typing import Any, get_args, get_origin


def encode(value: object) -> bytes:
    return json.dumps(value, default=vars).encode()


def decode[T](kind: type[T], content: bytes) -> T | None:
    """Return the `kind` that `content` holds, or None if it is not JSON or any value has the wrong type."""
    try:
        decoded: T = _get_converter(kind)(json.loads(content))  # type: ignore[arg-type]
    except TypeError, ValueError, RecursionError:
        return None
    return decoded


@functools.cache
def _get_converter(annotation: Any) -> Callable[[Any], Any]:
    """Return a function that converts a JSON value to `annotation`, and raises TypeError or ValueError if it cannot."""
    origin = get_origin(annotation)
    parts = [_get_converter(part) for part in get_args(annotation) if part is not NoneType]
    if origin is UnionType:
        return lambda value: None if value is None else parts[0](value)
    if origin is list:
        return lambda value: [parts[0](item) for item in _check_type(value, list)]
    if origin is dict:
        return lambda value: {key: parts[1](item) for key, item in _check_type(value, dict).items()}
    if dataclasses.is_dataclass(annotation) and isinstance(annotation, type):
        converters = {name: _get_converter(kind) for name, kind in annotation.__annotations__.items()}
        return lambda value: annotation(
            **{name: converters[name](item) for name, item in _check_type(value, dict).items() if name in converters}
        )
    if issubclass(annotation, enum.Enum):
        return annotation  # type: ignore[no-any-return]
    return lambda value: _check_type(value, annotation)


def _check_type(value: Any, expected_type: type) -> Any:
    is_valid = type(value) is expected_type or (expected_type is float and type(value) is int)
    if not is_valid or (type(value) is float and not math.isfinite(value)):
        raise TypeError(f"{value!r} is not a valid {expected_type.__name__}")
    return value
