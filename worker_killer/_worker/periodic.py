"""Finding periodic work that would run twice if a worker and its replacement overlapped."""

import sys
from collections import Counter
from contextlib import suppress
from itertools import takewhile
from types import FrameType, FunctionType

from .._killers import stack
from .._system import processes
from .._system.sources import is_app_source
from .background import BackgroundWork
from .frames import can_return, find_loop, is_subscriber, wakes_by_itself

SCHEDULERS = (
    *("apscheduler", "schedule", "scheduler", "sched", "rocketry", "timeloop", "aioschedule", "aioclock", "aiocron"),
    *("celery.beat", "fastapi_utils.tasks", "fastapi_restful.tasks", "fastapi_utilities", "taskiq.cli.scheduler"),
)
SERVERS = ("gunicorn", "uvicorn", "hypercorn", "daphne", "waitress", "worker_killer", "starlette", "django.core")
EXECUTORS = ("concurrent.futures", "asgiref")
TIMER_NAMES = {"call_later", "call_at", "Timer"}
MAX_COPIES = 50  # of one job: no app starts it this often, so requests have left these behind


def find_periodic_jobs(
    background: BackgroundWork, child_pids: list[int], known: dict[object, str]
) -> dict[object, str]:
    """Return a description of each periodic job, by owner: an activity of `background`, or one of `child_pids`.

    A job in `known` is kept while its owner lives, as it may now be in the middle of a run.
    """
    jobs: dict[object, str | None] = {}
    for owner, frames in background.list_activities().items():
        is_from_startup = background.is_from_startup(owner)
        if isinstance(owner, FunctionType):
            jobs[owner] = known.get(owner) or _describe_timer(owner, is_from_startup)
        else:
            jobs[owner] = known.get(owner) or _describe_stack(frames, is_from_startup)
    jobs |= {pid: known.get(pid) or _describe_child(pid) for pid in child_pids if background.is_from_startup(pid)}
    copies = Counter(jobs.values())
    return {owner: job for owner, job in jobs.items() if job and copies[job] < MAX_COPIES}


def _describe_timer(callback: FunctionType, is_from_startup: bool) -> str | None:
    code = callback.__code__
    if f"{callback.__module__}.".startswith(tuple(f"{name}." for name in SCHEDULERS)):
        return callback.__module__
    if is_app_source(code.co_filename) and (is_from_startup or TIMER_NAMES.intersection(code.co_names)):
        return f"the timer callback {code.co_name}, {code.co_filename}:{code.co_firstlineno}"
    return None


def _describe_stack(frames: list[FrameType], is_from_startup: bool) -> str | None:
    """Describe a scheduler, or the app's subscriber or timed loop. A request's loop counts only if it cannot end."""
    for index, frame in enumerate(takewhile(lambda frame: not _serves_requests(frame), frames)):
        code = frame.f_code
        if stack.is_in_module(frame, *SCHEDULERS):
            return str(frame.f_globals["__name__"])
        if is_from_startup and is_app_source(code.co_filename) and is_subscriber(frames[index:]):
            return f"the socket reader {code.co_name}, {code.co_filename}:{code.co_firstlineno}"
        if is_app_source(code.co_filename) and (loop := find_loop(frame)):  # an inner loop is part of its job
            is_periodic = (is_from_startup or not can_return(code)) and wakes_by_itself(frames[index:], loop)
            return f"the loop in {code.co_name}, {code.co_filename}:{code.co_firstlineno}" if is_periodic else None
    return None


def _serves_requests(frame: FrameType) -> bool:
    """Return True if the callees of `frame` belong to a request, or to a job that a request may have submitted."""
    is_anyios_thread = frame.f_code.co_qualname == "WorkerThread.run" and stack.is_in_module(frame, "anyio")
    return is_anyios_thread or stack.is_in_module(frame, *SERVERS, *EXECUTORS)


def _describe_child(pid: int) -> str | None:
    """Describe a child that sleeps, or that runs a function of the app and is not reading a queue's pipe.

    Another process's frames cannot be read, so this uses the kernel function in which it is blocked.
    """
    wait_channel = b""
    with suppress(OSError):
        wait_channel = processes.read_file(f"/proc/{pid}/wchan")
    if b"nanosleep" in wait_channel or (pid in _get_app_process_pids() and b"pipe" not in wait_channel):
        return f"a loop in its child pid {pid} ({processes.get_command_line(pid)})"
    return None


def _get_app_process_pids() -> set[int]:
    """Return the pids of the `multiprocessing.Process` children, except the workers of pools and managers."""
    children = list(getattr(sys.modules.get("multiprocessing.process"), "_children", ()))
    managers = list(getattr(sys.modules.get("concurrent.futures.process"), "_threads_wakeups", ()))
    pids = {child.pid for child in children if not any(part in child.name for part in ("PoolWorker-", "Manager-"))}
    return pids.difference(*(list(manager.processes) for manager in managers))
