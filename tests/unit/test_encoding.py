"""Converting the pool's dataclasses to and from JSON."""

import dataclasses
import json
from types import UnionType
from typing import get_args, get_origin

import pytest
from hypothesis import given
from hypothesis import strategies as st

from worker_killer._pool.commands import Command
from worker_killer._pool.encoding import decode, encode
from worker_killer._pool.pool_state import PoolState
from worker_killer._pool.worker_record import WorkerRecord

KINDS = [WorkerRecord, PoolState, Command]
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "waiting"])
JSON_VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(st.just("key"), SCALARS)
FIELD_NAMES = [field.name for kind in KINDS for field in dataclasses.fields(kind)]


def make_strategy(annotation):
    """Return a strategy for `annotation` that generates every field of a dataclass, and only finite floats."""
    parts = [make_strategy(part) for part in get_args(annotation)]
    if dataclasses.is_dataclass(annotation):
        fields = dataclasses.fields(annotation)
        return st.builds(annotation, **{field.name: make_strategy(field.type) for field in fields})
    if get_origin(annotation) is UnionType:
        return st.one_of(parts)
    if get_origin(annotation) in (list, dict):
        return (st.lists if len(parts) == 1 else st.dictionaries)(*parts, max_size=2)
    return st.floats(allow_nan=False, allow_infinity=False) if annotation is float else st.from_type(annotation)


@given(st.one_of([make_strategy(kind) for kind in KINDS]))
def test_round_trip_preserves_every_value_and_type(value):
    decoded = decode(type(value), encode(value))
    assert decoded == value
    assert repr(decoded) == repr(value)  # an enum member equals its raw value


@given(st.dictionaries(st.sampled_from(FIELD_NAMES), JSON_VALUES, max_size=4))
def test_any_json_object_is_rejected_or_survives_a_round_trip(stored):
    for kind in KINDS:
        if value := decode(kind, json.dumps({"pid": 1, "start_ticks": 1, **stored}).encode()):
            assert decode(kind, encode(value)) == value


@pytest.mark.parametrize(
    ("kind", "content"),
    [
        (PoolState, b""),
        (PoolState, b"\xff"),
        (PoolState, b"[]"),
        (PoolState, b"null"),
        pytest.param(PoolState, b"[" * 200_000, id="deep nesting"),
        (PoolState, b'{"size": null}'),
        (PoolState, b'{"size": true}'),
        (PoolState, b'{"size": 1.5}'),
        (PoolState, b'{"updated_at": "x"}'),
        (PoolState, b'{"updated_at": Infinity}'),
        (PoolState, b'{"totals": {"a": "b"}}'),
        (PoolState, b'{"drain_pids": "x"}'),
        (PoolState, b'{"drain_pids": ["x"]}'),
        (WorkerRecord, b'{"pid": 1}'),
        (WorkerRecord, b'{"pid": 1, "start_ticks": 1, "state": "unknown"}'),
        (Command, b'{"shed_level": 99}'),
        (Command, b'{"drain": {"is_urgent": 1}}'),
    ],
)
def test_invalid_content_decodes_to_none(kind, content):
    assert decode(kind, content) is None


def test_unknown_keys_are_ignored_and_an_int_is_a_valid_float():
    assert decode(PoolState, b'{"size": 2, "updated_at": 5, "unknown": 1}') == PoolState(size=2, updated_at=5.0)
