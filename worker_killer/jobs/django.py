"""Django tasks' database worker: call `install(...)` in an AppConfig's `ready()`."""

import sys
import threading
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Unpack

from django.db.backends.signals import connection_created

from .._core.log import log_exceptions
from .._killers import stack
from .._killers.loop import JobAdapter
from .._killers.process import find_external_master
from .._killers.shutdown import chain_stop_signals
from . import JobOptions, Jobs

__all__ = ["install"]


def install(**options: Unpack[JobOptions]) -> None:
    """Recycle `manage.py db_worker`, which needs a supervisor. Web processes are left alone."""
    jobs = Jobs(**options)
    current_task_id = None  # a task may run others inside itself, through the immediate backend

    def attach(**_: Any) -> None:
        if not jobs.is_attached and (frame := _find_worker_frame()):
            with log_exceptions("attaching to db_worker"):
                jobs.attach(_create_adapter(frame.f_locals["self"], jobs))

    # An exception in either of these would have the task recorded as failed.
    def on_task_started(task_result: Any, **_: Any) -> None:
        nonlocal current_task_id
        attach()
        with log_exceptions("counting a task"):
            if jobs.is_attached and current_task_id is None:
                current_task_id = task_result.id
                jobs.begin(task_result.task.module_path, jobs)  # it runs one at a time

    def on_task_finished(task_result: Any, **_: Any) -> None:
        nonlocal current_task_id
        with log_exceptions("counting a task"):
            if task_result.id == current_task_id:
                current_task_id = None
                jobs.end(jobs)
                jobs.wait_if_recycling()

    connection_created.connect(attach, weak=False, dispatch_uid=__name__)
    for package in filter(find_spec, ("django.tasks", "django_tasks")):  # before 0.13, the backport even on Django 6
        signals = import_module(f"{package}.signals")
        signals.task_started.connect(on_task_started, weak=False, dispatch_uid=__name__)
        signals.task_finished.connect(on_task_finished, weak=False, dispatch_uid=__name__)


def _find_worker_frame() -> Any:
    for package in ("django_tasks_db", "django_tasks.backends.database"):
        if frame := stack.find_frame(sys._getframe(), f"{package}.management.commands.db_worker", "run"):
            return frame


def _create_adapter(worker: Any, jobs: Jobs) -> JobAdapter:
    # Not SIGTERM: an operator's would then be the second, which aborts the running task.
    master = find_external_master(jobs.settings)
    adapter = JobAdapter("db_worker", master, lambda: setattr(worker, "max_tasks", 0), can_stop_when_idle=True)
    adapter.require_attributes(worker, "max_tasks")
    if threading.current_thread() is not threading.main_thread():
        adapter.disabled_reason = "the autoreloader would live on without its worker. Run db_worker with --no-reload"
    chain_stop_signals(adapter.handle_stop_signal)
    return adapter
