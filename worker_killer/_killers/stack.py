"""Stack inspection. Only a server frame on the stack proves that the server runs this process."""

import gc
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any


def iter_callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def list_frames_outermost_first(top: FrameType | None) -> list[FrameType]:
    return list(iter_callers(top))[::-1]


def find_frame(frame: FrameType | None, module: str, *functions: str) -> FrameType | None:
    """Return the innermost frame, from `frame` outwards, that runs one of `functions` in the package `module`."""
    for caller in iter_callers(frame):
        if caller.f_code.co_name in functions and is_in_module(caller, module):
            return caller
    return None


def get_main_thread_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def find_main_frame(module: str, *functions: str) -> FrameType | None:
    """Return `find_frame`'s result for the current stack, the root greenlet's or the main thread's, in that order."""
    found = find_frame(sys._getframe(), module, *functions)
    if not found and (greenlet := sys.modules.get("greenlet")):
        root = greenlet.getcurrent()
        while root.parent is not None:
            root = root.parent
        found = find_frame(root.gr_frame, module, *functions)
    return found or find_frame(get_main_thread_frame(), module, *functions)


def find_in_tasks(module: str, *functions: str, loop: object = None) -> Iterator[FrameType]:
    """Yield the frames of `module`'s `functions` in which tasks of `loop` (default: the running one) are suspended."""
    asyncio = sys.modules.get("asyncio")
    for task in asyncio.all_tasks(loop) if asyncio and (loop or asyncio._get_running_loop()) else ():
        for frame in iter_task_frames(task):
            if frame.f_code.co_name in functions and is_in_module(frame, module):
                yield frame


def iter_task_frames(task: Any) -> Iterator[FrameType]:
    """Yield the coroutine frames in which `task` is suspended, outermost first."""
    awaited = task.get_coro()
    while True:
        if frame := getattr(awaited, "cr_frame", None):
            awaited = awaited.cr_await
        elif type(awaited).__name__ == "async_generator_asend":  # it has no attribute for its generator
            generator = gc.get_referents(awaited)[0]
            frame, awaited = generator.ag_frame, generator.ag_await
        if not frame:
            return
        yield frame


def is_in_module(frame: FrameType, *modules: str) -> bool:
    """Return True if `frame` runs code from one of `modules` or their submodules."""
    name = f"{frame.f_globals.get('__name__')}."
    return any(name.startswith(f"{module}.") for module in modules)
