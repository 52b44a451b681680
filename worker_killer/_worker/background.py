"""The asyncio tasks, gevent greenlets, threads and timers that run beside a worker's requests."""

import functools
import gc
import os
import sys
import threading
import weakref
from collections.abc import Collection, Iterable, Iterator
from types import FrameType, FunctionType, MethodType
from typing import Any

from .._core.log import escape_text
from .._killers import stack
from .._system import processes
from .._system.sources import is_app_source
from .frames import find_loop, is_idle_consumer, is_waiting_in_loop

# A server keeps a task for each open connection, and the drain asks it about those.
_SERVERS = ("uvicorn", "gunicorn", "hypercorn", "daphne", "worker_killer")
MAX_NAMES = 5  # in a log message


class BackgroundWork:
    """Finds the work that requests started. Work that predates the first request is left to the app's shutdown."""

    def __init__(self) -> None:
        self.endless_names: Collection[str] = ()
        """The loops that have outlasted an earlier drain of this pool."""
        self._loop: Any = None
        self._startup_work: weakref.WeakSet[Any] | None = None
        self._first_request_ticks = 0.0
        self._spawned_greenlets: weakref.WeakSet[Any] = weakref.WeakSet()

    def record_event_loop(self) -> None:
        if asyncio := sys.modules.get("asyncio"):
            self._loop = asyncio._get_running_loop() or self._loop

    def record_first_request(self) -> None:
        """Record the tasks, threads and timers that already exist. Call on the thread of the first request."""
        self.record_event_loop()
        self._first_request_ticks = 100 * processes.get_age(0)
        self._startup_work = weakref.WeakSet([*self._get_tasks(), *threading.enumerate(), *self._iter_timers()])
        if _is_gevent_patched():
            sys.modules["gevent"].Greenlet.add_spawn_callback(self._spawned_greenlets.add)

    def is_from_startup(self, owner: object) -> bool:
        """Return True if `owner`, which is an activity or a child's pid, predates the first request."""
        if self._startup_work is None:
            return True
        if isinstance(owner, int):
            return (processes.get_start_ticks(owner) or 0) <= self._first_request_ticks
        return owner not in self._spawned_greenlets if hasattr(owner, "gr_frame") else owner in self._startup_work

    def find_started_by_requests(self) -> set[object]:
        """Return the tasks, greenlets and unjoined threads that requests started and that have work to finish."""
        if self._startup_work is None:
            return set()
        tasks = {task for task in self._get_tasks() if not _is_server_task(task)}
        greenlets = {greenlet for greenlet in list(self._spawned_greenlets) if _is_background(greenlet)}
        started = (work for work in tasks | greenlets | _find_unjoined_threads() if work not in self._startup_work)
        return {work for work in started if not self._is_endless(_get_frames(work))}

    def list_activities(self) -> dict[object, list[FrameType]]:
        """Return the frames of each thread, task and greenlet, and each timer's callback with no frames.

        Finding the greenlets scans the heap.
        """
        owners: list[object] = [*self._get_tasks(), *set(threading.enumerate()) - {threading.main_thread()}]
        if _is_gevent_patched():
            gevent = sys.modules["gevent"]
            owners += [one for one in gc.get_referrers(gevent.get_hub()) if issubclass(type(one), gevent.Greenlet)]
        return {owner: _get_frames(owner) for owner in [*owners, *self._iter_timers()]}

    def name_interrupted_threads(self) -> str:
        """Name the daemon threads from the start-up that are in the middle of a job, which the exit will interrupt."""
        stacks = {thread: _get_app_frames(_get_frames(thread)) for thread in _find_unjoined_threads()}
        busy = [thread for thread, frames in stacks.items() if frames and not is_waiting_in_loop(frames)]
        return format_names([thread for thread in busy if self.is_from_startup(thread)])

    def _is_endless(self, frames: list[FrameType]) -> bool:
        return is_idle_consumer(frames) or bool(self.endless_names and _name_loop(frames) in self.endless_names)

    def _get_tasks(self) -> set[Any]:
        return sys.modules["asyncio"].all_tasks(self._loop) if self._loop else set()

    def _iter_timers(self) -> Iterator[FunctionType]:
        """Yield the pending timers' callbacks. Each kind of event loop keeps its own, in itself or in a container."""
        members = gc.get_referents(self._loop) if self._loop else []
        members += gc.get_referents(*(member for member in members if type(member) is dict))
        members += gc.get_referents(*(member for member in members if type(member) in (list, set)))
        callbacks = gc.get_referents(*(member for member in members if type(member).__name__ == "TimerHandle"))
        callbacks += [thread.function for thread in threading.enumerate() if isinstance(thread, threading.Timer)]
        for callback in callbacks:
            while type(callback) in (MethodType, functools.partial):
                callback = callback.__func__ if type(callback) is MethodType else callback.func
            if type(callback) is FunctionType:
                yield callback


def format_names(work: Iterable[object]) -> str:
    """Return the function and the source location of up to MAX_NAMES of the tasks, greenlets or threads in `work`."""
    names = {_name_work(one) for one in work}
    return escape_text(", ".join(sorted(names)[:MAX_NAMES]), 1000)


def name_endless_work(work: Iterable[object]) -> list[str]:
    """Return the names of those in `work` that are in a loop with no fixed number of iterations."""
    return sorted({name for one in work if (name := _name_loop(_get_frames(one)))})[:MAX_NAMES]


def _name_work(work: object) -> str:
    frames = _get_frames(work)
    location = _name_frame((_get_app_frames(frames) or frames)[0]) if frames else type(work).__name__
    return f"thread {work.name!r} in {location}" if isinstance(work, threading.Thread) else location


def _name_loop(frames: list[FrameType]) -> str:
    """Name the task by its outermost app frame, or else its outermost frame, if that frame is in a loop."""
    frames = _get_app_frames(frames) or frames
    return _name_frame(frames[0]) if frames and find_loop(frames[0]) else ""


def _name_frame(frame: FrameType) -> str:
    code = frame.f_code
    return f"{code.co_qualname} at {os.path.basename(code.co_filename)}:{code.co_firstlineno}"


def _get_frames(work: Any) -> list[FrameType]:
    """Return the frames of a task, a greenlet or a thread, outermost first."""
    if isinstance(work, threading.Thread):
        return stack.list_frames_outermost_first(sys._current_frames().get(work.ident or 0))
    if hasattr(work, "get_coro"):
        return list(stack.iter_task_frames(work))
    return stack.list_frames_outermost_first(getattr(work, "gr_frame", None))


def _get_app_frames(frames: list[FrameType]) -> list[FrameType]:
    """Return `frames` from the first one that runs app code."""
    return next((frames[index:] for index, frame in enumerate(frames) if is_app_source(frame.f_code.co_filename)), [])


def _is_gevent_patched() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return bool(monkey and monkey.is_module_patched("threading"))


def _is_server_task(task: Any) -> bool:
    frame = getattr(task.get_coro(), "cr_frame", None)
    return bool(frame and stack.is_in_module(frame, *_SERVERS))


def _is_background(greenlet: Any) -> bool:
    is_connection = stack.find_frame(greenlet.gr_frame, "gevent.baseserver", "_handle_and_close_when_done")
    is_thread = stack.find_frame(greenlet.gr_frame, "threading", "_bootstrap")
    return not (greenlet.dead or is_connection or is_thread)


def _find_unjoined_threads() -> set[threading.Thread]:
    """Return the threads that run app code and are not joined at exit: daemon threads, and under gevent all threads.

    A thread inherits the daemon flag from the request thread that started it, and most request threads have it.
    """
    threads = [thread for thread in threading.enumerate() if thread.daemon or _is_gevent_patched()]
    return {thread for thread in threads if _runs_app_code(thread)}


def _runs_app_code(thread: threading.Thread) -> bool:
    function = getattr(thread, "_target", None) or type(thread).run
    code = getattr(function, "__code__", None)
    return bool(code and is_app_source(code.co_filename))
