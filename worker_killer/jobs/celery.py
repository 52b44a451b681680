"""Celery: call `install(app, ...)` where the app is made."""

import os
import select
import sys
import time
from multiprocessing.connection import wait
from typing import Any, Unpack

from celery import signals

from .._core.log import log_exceptions
from .._killers import stack
from .._killers.loop import JobAdapter
from .._killers.process import find_external_master
from .._pool.master_info import MasterInfo
from . import JobOptions, Jobs

__all__ = ["install"]


def install(app: Any, **options: Unpack[JobOptions]) -> None:
    """Recycle each prefork child, or a whole threads, gevent or solo worker, which needs a supervisor."""
    jobs = Jobs(**options)
    is_prefork = False

    def on_child_started(**_: Any) -> None:
        nonlocal is_prefork
        if frame := stack.find_frame(sys._getframe(), "billiard.pool", "after_fork"):  # the solo pool sends this too
            is_prefork = True
            _attach_to_child(frame.f_locals["self"], jobs, str(app.main or "celery"))

    def on_worker_ready(sender: Any, **_: Any) -> None:
        if any(base.__module__.endswith(".prefork") for base in type(sender.pool).__mro__):
            _collect_acks_at_shutdown(sender.pool)
            _replace_children_promptly(sender.pool)
        else:
            _attach_to_worker(jobs)

    def on_task_started(task: Any, **_: Any) -> None:
        if not (request := task.request).is_eager:
            jobs.begin(task.name, request)

    def on_task_ended(task: Any, **_: Any) -> None:
        if not (request := task.request).is_eager:
            jobs.end(request)
            if not is_prefork:  # whose result has yet to reach the parent
                jobs.wait_if_recycling()

    for signal, receiver in (
        (signals.worker_process_init, on_child_started),
        (signals.worker_ready, on_worker_ready),
        (signals.task_prerun, on_task_started),
        (signals.task_postrun, on_task_ended),
    ):
        signal.connect(receiver, weak=False, dispatch_uid=__name__)


def _attach_to_child(child: Any, jobs: Jobs, name: str) -> None:
    """Patch `child` to exit where it waits for a job: the last result is sent, and the next job is not accepted."""
    from billiard.pool import EX_RECYCLE

    adapter = JobAdapter("celery prefork", MasterInfo(os.getppid(), name), lambda: None, can_stop_when_idle=False)
    if not (
        adapter.require_attributes(child, "wait_for_job", "inq") and adapter.require_attributes(child.inq, "_reader")
    ):
        return jobs.attach(adapter)
    wait_for_job, inbox = child.wait_for_job, select.poll()
    inbox.register(child.inq._reader, select.POLLIN)

    def wait_or_exit() -> Any:
        if not jobs.is_attached:  # not in worker_process_init, which has only seconds for `warmup`
            jobs.attach(adapter)
        while not jobs.wait_if_recycling():
            if inbox.poll(1000):
                return wait_for_job()
        sys.exit(EX_RECYCLE)

    child.wait_for_job = wait_or_exit


def _collect_acks_at_shutdown(pool: Any) -> None:
    """Patch `pool.flush` to read pending acknowledgements first. A job with an unread one would run twice.

    A job sent to a child that has just been started is acknowledged last, so recycling makes this likely.
    """
    from celery.worker import state

    flush = pool.flush
    children: Any = getattr(pool, "_pool", None)
    if not flush or not all(hasattr(children, name) for name in ("_cache", "outbound_buffer", "handle_result_event")):
        return

    def find_unread_acks() -> list[int]:
        unsent = list(children.outbound_buffer)  # those that a recycled child left unread are back in here
        sent = (job._write_to for job in list(children._cache.values()) if not job._accepted and job not in unsent)
        return [child.outqR_fd for child in sent if child and child._is_alive()]

    def collect_then_flush() -> None:
        deadline = time.monotonic() + 10
        with log_exceptions("collecting Celery's acknowledgements"):
            while state.should_stop is not None and time.monotonic() < deadline and (outboxes := find_unread_acks()):
                for outbox in wait(outboxes, 0.05):
                    children.handle_result_event(outbox)
        flush()

    pool.flush = collect_then_flush


def _replace_children_promptly(pool: Any) -> None:
    """Make `pool` poll for a child's exit. It checks only when the pipe closes, and otherwise waits up to 5 s."""
    children: Any = getattr(pool, "_pool", None)
    if not (untrack := getattr(children, "_untrack_child_process", None)):
        return

    def poll_exit(child: Any, hub: Any, delay: float) -> None:
        children.maintain_pool()
        if child in children._pool:
            hub.call_later(delay, poll_exit, child, hub, 2 * delay)

    def untrack_and_poll(child: Any, hub: Any) -> None:
        untrack(child, hub)
        hub.call_later(0.02, poll_exit, child, hub, 0.02)

    children._untrack_child_process = untrack_and_poll


def _attach_to_worker(jobs: Jobs) -> None:
    """Attach to a non-prefork worker. Its warm shutdown is set directly, as SIGTERM can be remapped to a cold one."""
    from celery.worker import state

    adapter = JobAdapter(
        "celery", find_external_master(jobs.settings), lambda: setattr(state, "should_stop", 0), can_stop_when_idle=True
    )
    adapter.require_attributes(state, "should_stop")
    signals.worker_shutting_down.connect(lambda **_: adapter.handle_stop_signal(), weak=False)
    jobs.attach(adapter)
