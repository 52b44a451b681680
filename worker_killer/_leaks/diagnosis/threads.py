"""List the threads that `threading` has started, and tell their kinds apart without running their code."""

import threading
import types
from typing import Any

from . import objects


def list_threads() -> list[Any]:
    """Return the running threads, and those that are starting: a thread moves itself from `_limbo` to `_active`."""
    starting, running = (list(vars(threading)[name].values()) for name in ("_limbo", "_active"))
    return list({id(thread): thread for thread in starting + running}.values())


def get_callback_code(value: Any) -> types.CodeType | None:
    """Return the code that `value` runs, if it is a function, a method, or a thread that has one as its target."""
    if objects.is_instance(value, threading.Thread):
        value = dict.get(objects.get_dict(value) or {}, "_target")
    if type(value) is types.MethodType:
        value = value.__func__
    return value.__code__ if type(value) is types.FunctionType else None
