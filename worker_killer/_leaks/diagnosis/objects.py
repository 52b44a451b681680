"""Inspect the app's objects without running any of their code.

`isinstance` reads `__class__`, which loads a lazy proxy. `sys.getsizeof`, `len` and `vars` call methods that a class
may define, and even hashing or comparing a class goes through its metaclass. So types are keyed by `id`, and every
query uses a C function taken from the built-in type.
"""

import builtins
import ctypes
import functools
import gc
import inspect
import io
import math
import random
import re
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from . import buffers

Module = tuple[str, object, dict[Any, Any]]
"""A module's name, the module and its globals."""

BATCH_SIZE = 2000
MAX_ITERATED_ITEMS = 200_000  # items that can be iterated in about a millisecond
MAX_NAME_LENGTH = 100  # Instances share their attribute names without a reference each, so those are not counted.
MAPPINGS: tuple[Any, ...] = (dict, getattr(builtins, "frozendict", dict))  # mod_wsgi may embed Python 3.14
CONTAINERS: tuple[Any, ...] = (*MAPPINGS, list, tuple, set, frozenset, deque)
CODE_TYPES = (type, types.ModuleType, types.FunctionType)
LEAVES = {id(leaf): leaf.__sizeof__ for leaf in (str, bytes, int, float, complex, bytearray)}
"""Exact types that refer to nothing, each with the function that gives its size."""

_random = random.Random()  # the app may have seeded the shared one
_HEAP_TYPE, _IMMUTABLE_TYPE, _HAS_GC = 1 << 9, 1 << 8, 1 << 14
_DATA_POINTER_OFFSETS = {list: 8, dict: 16, bytearray: 16}  # after the object header: ob_item, ma_keys, ob_bytes
_FRAME_OF = {"coroutine": "cr_frame", "generator": "gi_frame", "async_generator": "ag_frame", "greenlet": "gr_frame"}
_generic_dict = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_size_t, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)


def get_type_attr(cls: type, attribute: str) -> Any:
    """Return `attribute` of `cls`, such as `__mro__`, bypassing its metaclass."""
    return type.__dict__[attribute].__get__(cls)


def get_class_names(cls: type) -> list[str]:
    return [str.__str__(get_type_attr(base, "__name__")) for base in get_type_attr(cls, "__mro__")]


def is_instance(value: object, cls: Any) -> bool:
    """`isinstance` without side effects. `cls` must be a built-in type, or a tuple of them."""
    return issubclass(type(value), cls)


def is_c_type(cls: type) -> bool:
    flags = get_type_attr(cls, "__flags__")
    if not flags & _HEAP_TYPE or flags & _IMMUTABLE_TYPE:
        return True
    members = list(get_type_attr(cls, "__dict__").values())
    return any(is_instance(member, _C_METHODS) and member.__objclass__ is cls for member in members)


_C_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_METADATA_TYPES = (
    *(*_C_METHODS, types.MemberDescriptorType, types.GetSetDescriptorType),
    *(types.GenericAlias, types.NoneType, bool, re.Pattern),
)
_METADATA_MODULES = {"typing", "pydantic.fields", "pydantic.type_adapter", "pydantic_core._pydantic_core"}
_METADATA_MODULES |= {"fastapi.dependencies.models", "fastapi._compat.v2"}
_PLAIN_MODULES = {"builtins", "collections", "functools", "_thread", "weakref", "_weakref", "re", "datetime", "types"}
_PLAIN_MODULES |= {"decimal", "itertools", "operator", "_abc", "_asyncio", "_contextvars", "typing", "_queue", "sys"}


class TypeInfo:
    """The properties of one type that a heap scan needs."""

    def __init__(self, cls: type) -> None:
        self.cls = cls
        bases = get_type_attr(cls, "__mro__")
        self.class_names = get_class_names(cls)
        self.container: Any = next((base for base in CONTAINERS if issubclass(cls, base)), None)
        self.c_base: type = next(base for base in bases if is_c_type(base))
        self.size: Callable[[Any], int] = _get_size_function(cls, bases)
        self.header = 16 * bool(get_type_attr(cls, "__flags__") & _HAS_GC)
        self.has_inline_values = self.c_base is not cls
        """True if instances have an inline array of attribute values, which `size` omits."""
        self.frame: Callable[[Any], types.FrameType | None] | None = None
        """Returns the frame of a coroutine, generator or greenlet."""
        self.hidden: Callable[[Any], list[Any]] | None = None
        """Returns the referents that the garbage collector does not see."""
        self.data_address: Callable[[Any], int] = id
        """Returns the address of an object's buffer. A new small object can be allocated on an old page."""
        for base, offset in _DATA_POINTER_OFFSETS.items():
            if issubclass(cls, base):
                self.data_address = functools.partial(_read_pointer, object.__basicsize__ + offset)
        self.is_stream = issubclass(cls, io.BytesIO | io.StringIO)
        self.buffers: buffers.BufferReader | None = None
        self.is_class = issubclass(cls, type)
        module = _get_module_name(self.c_base)
        self.is_extension = not self.is_class and _is_extension_type(self.c_base, module)
        """True if instances may own native memory that their size omits."""
        is_typed_dict = self.class_names[0] == "_TypedDictMeta"
        self.is_metadata = issubclass(cls, _METADATA_TYPES) or (
            is_typed_dict if self.is_class else _get_module_name(cls) in _METADATA_MODULES
        )
        """True if instances describe code, and hold no data."""
        for base in filter(is_c_type, bases):
            name = get_type_attr(base, "__name__")
            members = get_type_attr(base, "__dict__")
            if _FRAME_OF.get(name) in members:
                self.frame = members[_FRAME_OF[name]].__get__
                self.hidden = self._get_stack_values if name == "greenlet" else None
            elif name == "ndarray" and "base" in members:
                self._base = members["base"].__get__
                self.hidden = lambda array: [self._base(array)]
                self._interface = members["__array_interface__"].__get__
                self.data_address = lambda array: int(self._interface(array)["data"][0])
                self.buffers = buffers.create_numpy_reader(base, members)
            elif name == "_SSLContext" and _get_module_name(base) == "_ssl":
                self.buffers = buffers.create_tls_reader(members)
            elif _get_module_name(base) == "pyarrow.lib":
                self.buffers = self.buffers or buffers.create_arrow_reader(name, members)

    def _get_stack_values(self, greenlet: object) -> list[Any]:
        frame = self.frame(greenlet) if self.frame else None
        return [value for outer in iter_frames(frame) for _, value in get_locals(outer)]


def _read_pointer(offset: int, value: object) -> int:
    return ctypes.c_size_t.from_address(id(value) + offset).value


def _get_module_name(cls: type) -> str:
    try:
        module = get_type_attr(cls, "__module__")
    except AttributeError:
        return ""
    return module if type(module) is str else ""


def _is_extension_type(cls: type, module: str) -> bool:
    if module not in _PLAIN_MODULES:
        return True
    name = get_type_attr(cls, "__name__")
    if name == "_ThreadHandle":  # It keeps the stack of a thread that has exited but has not been joined.
        return True
    # An extension's type with no module in its name looks like a built-in.
    return module == "builtins" and name[:1].isupper() and name != "NoneType" and not issubclass(cls, BaseException)


def _get_size_function(cls: type, bases: tuple[type, ...]) -> Callable[[Any], int]:
    if issubclass(cls, io.StringIO):
        return lambda stream: 0 if io.StringIO.closed.__get__(stream) else io.StringIO.tell(stream)
    for base in bases:
        method = get_type_attr(base, "__dict__").get("__sizeof__")
        if type(method) is types.MethodDescriptorType and method.__objclass__ is base:
            return method
    return object.__sizeof__


class TypeInfoCache(dict[int, TypeInfo]):
    def get_info(self, value: object) -> TypeInfo:
        cls = type(value)
        return self.get(id(cls)) or self.setdefault(id(cls), TypeInfo(cls))


def get_referents(value: object, info: TypeInfo) -> list[Any]:
    referents = gc.get_referents(value)
    return referents + info.hidden(value) if info.hidden else referents


def get_hidden_data(value: Any, referent_count: int) -> list[Any]:
    """Return what the garbage collector skips, as it cannot be in a cycle: constants of code, and long `str` keys."""
    if type(value) is types.CodeType:
        return [value.co_consts, value.co_linetable]
    keys = list(value) if type(value) is dict and len(value) == referent_count else ()
    return [key for key in keys if type(key) is str and len(key) > MAX_NAME_LENGTH]


def iter_referents(container: Any, info: TypeInfo) -> Iterator[Any]:
    """Yield the referents of a long `container` in batches, as one list of them all could be as large as its table."""
    base = info.container
    for view in (base.keys(container), base.values(container)) if base in MAPPINGS else (container,):
        iterate = type(view).__iter__ if base in MAPPINGS else base.__iter__
        iterator, position = iterate(view), 0
        while True:
            try:
                batch = list(islice(iterator, BATCH_SIZE))
            except RuntimeError:  # modified by another thread
                iterator = islice(iterate(view), position, None)
                continue
            position += len(batch)
            yield from batch
            if len(batch) < BATCH_SIZE:
                break
    if info.cls is not base:
        yield from (info.cls, get_dict(container), *(member for _, member in iter_slots(container)))


def sample_items(container: Any, base: Any, max_count: int, max_iterated: int = MAX_ITERATED_ITEMS) -> list[list[Any]]:
    """Return about `max_count` evenly spaced items of `container`: one list, or for a dict its keys and its values.

    If that would iterate over more than `max_iterated` items, the sample comes from both ends.
    """
    length = base.__len__(container)
    stride = max(1, math.ceil(length / max_count))
    while 7 < stride < length and math.gcd(stride, 210) > 1:  # avoid aliasing with periodic items
        stride += 1
    start = _random.randrange(min(stride, length or 1))
    if base is list or base is tuple:
        return [list(base.__getitem__(container, slice(start, None, stride)))]
    views = [base.keys(container), base.values(container)] if base in MAPPINGS else [container]
    view_types: list[Any] = [type(view) if base in MAPPINGS else base for view in views]
    columns = []
    for view, view_type in zip(views, view_types, strict=True):
        if length <= max_iterated:
            columns.append(_slice_with_retry(view_type.__iter__, view, start, None, stride))
        elif base is set or base is frozenset:  # unordered, so a prefix is a valid sample
            columns.append(_slice_with_retry(view_type.__iter__, view, max_count))
        else:
            step = max(1, max_iterated // max_count) | 1
            ends = (view_type.__iter__, view_type.__reversed__)
            stop = step * max_count // 2
            columns.append([item for end in ends for item in _slice_with_retry(end, view, 0, stop, step)])
    return columns


def is_sampled(stride: int) -> bool:
    return _random.random() * stride < 1


def _slice_with_retry(iterate: Callable[[Any], Iterator[Any]], view: object, *bounds: int | None) -> list[Any]:
    for _ in range(5):
        try:
            return list(islice(iterate(view), *bounds))
        except RuntimeError:  # modified by another thread
            continue
    return []


def get_entries(mapping: dict[Any, Any], max_count: int = 20_000) -> list[tuple[Any, Any]]:
    return _slice_with_retry(iter, dict.items(mapping), max_count)


def get_keys(mapping: dict[Any, Any]) -> list[str]:
    """Return the keys of the namespace `mapping` that are plain strings."""
    return [key for key in _slice_with_retry(iter, dict.keys(mapping), None) if type(key) is str]


def get_dict(value: object) -> dict[Any, Any] | None:
    """Return the `__dict__` of `value`, bypassing any property or proxy of that name."""
    if is_instance(value, type):
        return gc.get_referents(get_type_attr(value, "__dict__"))[0]  # type: ignore[arg-type, no-any-return]
    try:
        found = _generic_dict(id(value), None)
    except AttributeError:
        return None
    return found if is_instance(found, dict) else None


def iter_slots(value: object) -> Iterator[tuple[str, Any]]:
    """Yield the `__slots__` and C struct members of `value`."""
    for base in get_type_attr(type(value), "__mro__"):
        for name, member in list(get_type_attr(base, "__dict__").items()):
            if type(member) is types.MemberDescriptorType and member.__objclass__ is base:
                try:
                    yield name, member.__get__(value)
                except AttributeError:
                    continue


def find_attribute_names(owner: object, value: object) -> list[Any]:
    """Return the first few keys in the `__dict__` or the slots of `owner` under which it has `value`."""
    attributes = (*get_entries(get_dict(owner) or {}), *iter_slots(owner))
    return [name for name, member in attributes if member is value][:5]


def is_own_module(module: object) -> bool:
    return type(module) is str and module.partition(".")[0] == __name__.partition(".")[0]


def iter_frames(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def get_locals(frame: types.FrameType) -> list[tuple[str, Any]]:
    """Return the locals of a function's `frame`. Module and class frames, which may use any mapping, give none."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED or is_own_module(dict.get(frame.f_globals, "__name__")):
        return []
    values = frame.f_locals
    names = dict.fromkeys((*code.co_varnames, *code.co_cellvars, *code.co_freevars))
    return [(name, value) for name in names if (value := values.get(name)) is not None]


def list_modules() -> list[Module]:
    """Return modules in order of import completion, so the one that defines a name precedes its importers."""
    found = [(name, module) for name, module in get_entries(sys.modules) if type(name) is str]
    found.sort(key=lambda pair: pair[0] in ("__main__", "__mp_main__"))
    with_globals = ((name, module, get_dict(module)) for name, module in found if is_instance(module, types.ModuleType))
    return [(name, module, members) for name, module, members in with_globals if members is not None]
