"""Format the path from a root to a retainer as a source expression, which never includes a key or value."""

import contextvars
import functools
import gc
import os
import sys
import threading
import types
from typing import Any

from ..._system.sources import is_app_source
from . import objects
from .heap_scan import Root
from .objects import TypeInfoCache, get_class_names, is_instance
from .source import Locations, Source, is_generated

ITEM, UNKNOWN = "[*]", ".*"
EVENT_LOOP = "(event loop)"
LRU_CACHE = type(functools.lru_cache(len))


class Path:
    def __init__(self, root: Root, values: list[Any], source: Source, kinds: TypeInfoCache) -> None:
        """`values` are the objects on the path, excluding `root`."""
        self._source = source
        self._kinds = kinds
        self.name = "(C code)" if len(values) > 1 else "objects that only C code refers to, such as atexit callbacks"
        self.used_in: Locations = []
        self._related_names: set[str] = set()
        """Names expected in code that uses the next attribute."""
        self._files: set[str] = set()
        """Files in which the next attribute may be used unqualified."""
        self._state_owner: tuple[str, set[str]] | None = None
        """The name and `_related_names` of a Starlette `State`, if the last step entered its attribute dict."""
        if root.location:
            self.name = f"{root.location[0].co_qualname}.<locals>.{root.name}"
            self.used_in = [root.location]
        elif root.kind == "module":
            values = self._start_at_module(root.name, values)
        values = self._resolve_context_variable(values) or self._start_at_plugin(values) or self._shorten_path(values)
        for offset in range(1, len(values)):
            self._append_step(values[: offset + 1])

    def _start_at_module(self, module_name: str, values: list[Any]) -> list[Any]:
        module = sys.modules.get(module_name)
        members = objects.get_dict(module) or {}
        self.name = module_name
        self.used_in = []
        self._related_names = {module_name.rpartition(".")[2]}
        self._files = _get_module_files([members])
        return [module, members, *values]

    def _resolve_context_variable(self, values: list[Any]) -> list[Any]:
        """If `values` passes through a context variable, name the path after it and return the remaining objects."""
        locations = {id(value): offset for offset, value in enumerate(values)}
        for context in (value for value in values if type(value) is contextvars.Context):
            for variable, value in context.items():
                if id(value) in locations and (module := _find_defining_module(variable)):
                    self._append_step(self._start_at_module(module, [variable]))
                    self.name += ".get()"
                    return values[locations[id(value)] :]
        return []

    def _start_at_plugin(self, values: list[Any]) -> list[Any]:
        """If `values` passes through a module that was loaded without an import, name the path after its file."""
        for offset in range(2, len(values) - 1):
            if file := _get_unlisted_module_file(values[offset]):
                names = (name for name, value in objects.get_entries(values[offset]) if value is values[offset + 1])
                name = next(filter(self._source.has_name, names), "*")
                self.name = f"{os.path.basename(file).removesuffix('.py')}.{name}"
                self.used_in = self._source.find_uses(name, set(), {file})
                self._related_names, self._files = {name}, set()
                return values[offset + 1 :]
        return []

    def _shorten_path(self, values: list[Any]) -> list[Any]:
        """Restart the path at a module that defines one of `values`, as the scan may arrive via another library."""
        if any(map(is_app_source, self._files)):
            return values
        for offset in reversed(range(len(values))):
            if "AbstractEventLoop" in get_class_names(type(values[offset])):
                self.name = EVENT_LOOP
                self.used_in = []
                return values[offset:]
            module = dict.get(objects.get_dict(type(values[offset])) or {}, "__module__")
            if type(module) is str and (prefix := _find_path_from(module, values[offset])):
                return self._start_at_module(module, prefix + values[offset + 1 :])
        return values

    def _append_step(self, values: list[Any]) -> None:
        """Append the last step of `values` to the name."""
        parent, child = values[-2:]
        if function := _find_owning_function(values):
            if variable := _find_variable_name(function, child):
                self.name += f".<locals>.{variable}"
                self._record_locations(self._source.find_uses_in(function.__code__, variable))
            return
        owner = values[-3] if len(values) > 2 and objects.get_dict(values[-3]) is parent else parent
        step = self._resolve_thread_local(values)
        if step is None:
            step = self._resolve_state_attribute(parent, child) or self._format_step(owner, child)
        if step:
            self._state_owner = (self.name, set(self._related_names)) if _is_starlettes_state(owner) else None
        self.name += step
        if step[1:].isidentifier():
            self._record_locations(self._find_uses(step[1:], owner, child))
        if type(child) is LRU_CACHE:
            wrapped = dict.get(objects.get_dict(child) or {}, "__wrapped__")
            if type(wrapped) is types.FunctionType:
                self._record_locations([(wrapped.__code__, wrapped.__code__.co_firstlineno)])

    def _resolve_thread_local(self, values: list[Any]) -> str | None:
        """Return the last step if it is inside a `threading.local`, which has a dict of each thread's `__dict__`."""
        parent, child = values[-2:]
        is_local = [is_instance(value, threading.local) for value in values[-4:]]
        if type(parent) is dict and type(child) is dict and is_local[-3:-2] == [True]:
            return ""
        if type(parent) is not dict or is_local[-4:-3] != [True] or type(values[-3]) is not dict:
            return None
        names = (name for name, value in objects.get_entries(parent) if value is child)
        return next((f".{name}" for name in filter(self._source.has_name, names)), UNKNOWN)

    def _resolve_state_attribute(self, members: Any, child: object) -> str:
        """Return `.cache` for Starlette's `state._state["cache"]` if the source uses it, undoing the last step."""
        if not self._state_owner or type(members) is not dict:
            return ""
        name, related = self._state_owner
        for key, value in objects.get_entries(members, 200):
            if value is child and self._source.has_name(key) and self._source.find_uses(key, related, set()):
                self.name, self._related_names = name, related
                return f".{key}"
        return ""

    def _record_locations(self, locations: Locations) -> None:
        """Replace `used_in` with `locations`, which are more specific, but prefer app lines to library lines."""
        if locations and _has_app_location(locations) >= _has_app_location(self.used_in):
            self.used_in = locations

    def _find_uses(self, name: str, owner: Any, value: object) -> Locations:
        if not is_instance(owner, types.ModuleType):
            self._related_names.update(get_class_names(owner if is_instance(owner, type) else type(owner))[:-1])
        else:  # other modules may have imported it
            importers = [members for _, _, members in objects.list_modules() if dict.get(members, name) is value]
            self._files |= _get_module_files(importers)
        locations = self._source.find_uses(name, self._related_names, self._files)
        self._related_names = {name}
        self._files = set()
        return locations

    def _format_step(self, owner: object, child: object) -> str:
        """Return the accessor from `owner` or its `__dict__` to `child`, or "" for the internals of a C type."""
        info = self._kinds.get_info(owner)
        members = objects.get_dict(owner)
        if child is members or type(owner) is LRU_CACHE or _is_descriptor(owner):
            return ""
        if names := objects.find_attribute_names(owner, child):
            is_in_source = self._source.has_class if is_instance(child, type) else self._source.has_name
            return next((f".{name}" for name in names if type(name) is str and is_in_source(name)), UNKNOWN)
        frame = owner if type(owner) is types.FrameType else info.frame(owner) if info.frame else None
        for name, value in objects.get_locals(frame) if frame and not is_generated(frame.f_code) else ():
            if value is child:
                return f".<locals>.{name}"
        return ITEM if info.container else ""


def _is_descriptor(value: object) -> bool:
    return any(type(value) is cls for cls in (property, classmethod, staticmethod))


def _is_starlettes_state(value: object) -> bool:
    """Return True for Starlette's `State` only: other classes with `__getattr__` may have data as keys."""
    module = dict.get(objects.get_dict(type(value)) or {}, "__module__")
    return type(module) is str and module == "starlette.datastructures" and get_class_names(type(value))[0] == "State"


def _get_unlisted_module_file(value: Any) -> str | None:
    """Return the file of the app module whose globals are `value`. A scan enters only those not in `sys.modules`."""
    files = _get_module_files([value]) if type(value) is dict and "__builtins__" in value else set()
    return next(filter(is_app_source, files), None)


def _get_module_files(modules: list[dict[Any, Any]]) -> set[str]:
    return {file for members in modules if type(file := dict.get(members, "__file__")) is str}


def _has_app_location(locations: Locations) -> bool:
    return any(is_app_source(code.co_filename) for code, _ in locations)


def _find_defining_module(value: object) -> str | None:
    """Return the name of the first module that has `value` as a global."""
    for name, _, members in objects.list_modules():
        if any(member is value for _, member in objects.get_entries(members, 2000)):
            return name
    return None


def _find_path_from(module_name: str, value: object) -> list[Any]:
    """Return the path to `value` if it is a global of `module_name` or an attribute of one of its classes."""
    members = [member for _, member in objects.get_entries(objects.get_dict(sys.modules.get(module_name)) or {}, 2000)]
    if any(member is value for member in members):
        return [value]
    for member in members:
        attributes = objects.get_dict(member) if is_instance(member, type) else None
        if attributes and any(attribute is value for _, attribute in objects.get_entries(attributes)):
            return [member, attributes, value]
    return []


def _find_owning_function(values: list[Any]) -> types.FunctionType | None:
    """Return the function whose closure or default arguments the last step of `values` enters."""
    for steps in (1, 2, 3):
        if len(values) > steps and type(function := values[-1 - steps]) is types.FunctionType:
            first = values[-steps]
            if steps <= 2 and (first is function.__defaults__ or first is function.__kwdefaults__):
                return function
            if first is function.__closure__:
                return function
    return None


def _find_variable_name(function: types.FunctionType, value: object) -> str | None:
    code = function.__code__
    if is_generated(code):
        return None
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=False):
        if any(content is value for content in gc.get_referents(cell)):
            return name
    defaults = list(tuple.__iter__(function.__defaults__ or ()))
    positional = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(defaults), strict=False)
    for name, default in (*positional, *objects.get_entries(function.__kwdefaults__ or {})):
        if default is value and type(name) is str and name in code.co_varnames:
            return name
    return None
