"""Select the referents that a heap scan follows. Most of a large app's objects are metadata, which does not grow."""

import gc
import types
from bisect import bisect
from typing import Any

from . import objects
from .address_set import AddressSet
from .baseline import Baseline
from .objects import LEAVES, TypeInfo, TypeInfoCache
from .shared_pages import SharedPages

MAX_INERT_LENGTH = 64
_IGNORED_GLOBALS = {"__spec__", "__loader__", "__builtins__", "__annotate__", "__annotations__", "__all__"}
_METADATA_PREFIXES = ("__pydantic_", "__annotat", "__dataclass_", "__signature__", "_abc_impl")  # of class attributes


class ReferentFilter:
    def __init__(self, baseline: Baseline, kinds: TypeInfoCache, seen: AddressSet, codes: list[types.CodeType]) -> None:
        """The code of each old function is appended to `codes`, as such a function may get no node."""
        self.shared_pages = SharedPages(baseline.bounds)
        self._bounds = baseline.bounds
        self._kinds = kinds
        self._seen = seen
        self._codes = codes
        self._functions = AddressSet()

    def _is_new(self, value: object) -> bool:
        return not bisect(self._bounds, id(value)) & 1

    def get_globals(self, namespace: dict[Any, Any]) -> list[Any]:
        names = [name for name in objects.get_keys(namespace) if name not in _IGNORED_GLOBALS]
        return self.get_namespace_values(namespace, names)

    def get_children(self, value: Any, info: TypeInfo) -> list[Any]:
        """Return the referents of `value`, without the metadata of an old class or function."""
        if info.is_class and not self._is_new(value):
            namespace = objects.get_dict(value) or {}
            names = [name for name in objects.get_keys(namespace) if not name.startswith(_METADATA_PREFIXES)]
            return [*self.get_namespace_values(namespace, names), *objects.get_type_attr(value, "__bases__")]
        if info.cls is types.FunctionType and not self._is_new(value):
            return self._get_function_state(value)
        return objects.get_referents(value, info)

    def get_namespace_values(self, namespace: dict[Any, Any], names: list[Any] | None = None) -> list[Any]:
        """Return the values of a module's or class's `namespace`, except those that a scan would copy by reading."""
        names = objects.get_keys(namespace) if names is None else names
        return [dict.get(namespace, name) for name in self.shared_pages.filter_private(namespace, names)]

    def is_inert(self, value: Any, cls: type) -> bool:
        """Return True if the old object `value` needs no node, as it cannot lead to new objects or seldom does."""
        if self.shared_pages.is_unused(value):
            return True
        if cls is types.FunctionType:
            # A function that comes again, as an imported one does, got no node before. A dataclass generates some.
            if not self._functions.add(id(value)) or (code := value.__code__).co_filename.startswith("<string"):
                return True
            self._codes.append(code)
            return not self._get_function_state(value)
        if cls is tuple or cls is dict or cls is list or cls is set or cls is frozenset:
            return len(value) <= MAX_INERT_LENGTH and self._has_only_known_referents(value)
        if cls is types.CellType:
            return self._has_only_known_referents(value)
        return (self._kinds.get(id(cls)) or self._kinds.get_info(value)).is_metadata

    def _has_only_known_referents(self, value: object) -> bool:
        """Return True if `value` refers only to old leaves and to nodes. A new object can be on an old page."""
        for referent in gc.get_referents(value):
            cls = type(referent)
            if id(cls) in LEAVES:
                if cls is bytearray or not bisect(self._bounds, id(referent)) & 1:
                    return False
            elif referent is not None and cls is not bool and not self._seen.has(id(referent)):
                return False
        return True

    def _get_function_state(self, function: types.FunctionType) -> list[Any]:
        """Return the closure, the defaults and the attribute dict of `function`, as far as they may hold data."""
        return [
            referent
            for referent in filter(gc.is_tracked, gc.get_referents(function))
            if type(referent) is tuple or (type(referent) is dict and not self._seen.has(id(referent)))
            if referent is not function.__closure__ or function.__code__.co_freevars != ("__class__",)
        ]
