"""RQ: `rq worker-pool -w worker_killer.jobs.rq.SimpleWorker`, with limits from variables or a subclass's attributes."""

import math
import os
import sys
import time
from typing import Any

import redis
import rq
from rq.worker import WorkerStatus

from .._core.settings import OPTIONS
from .._killers import stack
from .._killers.loop import JobAdapter
from .._killers.process import find_external_master
from .._pool.master_info import MasterInfo
from . import Jobs

try:
    from rq.exceptions import StopRequested
except ImportError:
    raise ImportError("worker_killer needs RQ 2.6 or newer: upgrade RQ") from None

__all__ = ["SimpleWorker", "Worker"]

DEQUEUE_TIMEOUT = 2  # seconds for which an idle worker waits on Redis before it checks for a recycle


class _RecyclingWorker(rq.worker.BaseWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        names = [name for name in (*OPTIONS, "max_jobs") if hasattr(type(self), name)]
        self._jobs = Jobs(**{name: getattr(type(self), name) for name in names})
        self._adapter: JobAdapter | None = None

    def work(self, *args: Any, **kwargs: Any) -> bool:
        pool = stack.find_frame(sys._getframe(), "rq.worker_pool", "run_worker")
        master = MasterInfo(os.getppid(), "rq") if pool else find_external_master(self._jobs.settings)
        self._adapter = JobAdapter(
            "rq", master, lambda: setattr(self, "_stop_requested", True), can_stop_when_idle=False
        )
        if pool and pool.f_locals.get("burst"):
            self._adapter.disabled_reason = (
                "a burst pool replaces no worker. Use `worker-killer run -- rq worker --burst`"
            )
        if self._adapter.require_attributes(self, "_stop_requested", "_install_signal_handlers"):
            self._install_signal_handlers()  # type: ignore[no-untyped-call]
        # Until now, a stop signal went to this process's copy of the pool.
        if pool and (start := stack.find_frame(pool, "rq.worker_pool", "start_worker")):
            self._stop_requested |= start.f_locals["self"].status.name == "STOPPED"
        self._jobs.attach(self._adapter)
        return super().work(*args, **kwargs)

    def execute_job(self, job: Any, queue: Any) -> None:
        # The description is "module.function(arguments)", and unlike func_name needs no unpickling.
        self._jobs.begin(str(job.description).partition("(")[0], job)
        try:
            super().execute_job(job, queue)
        finally:
            self._jobs.end(job)
        self._jobs.wait_if_recycling()

    def dequeue_job_and_maintain_ttl(self, timeout: int | None, max_idle_time: int | None = None) -> Any:
        """Dequeue with a short timeout, so that an idle worker can exit without being interrupted."""
        if timeout is None:  # a burst does not wait
            return super().dequeue_job_and_maintain_ttl(timeout, max_idle_time)
        deadline = time.monotonic() + (math.inf if max_idle_time is None else max_idle_time)
        dequeue = super().dequeue_job_and_maintain_ttl
        while not (result := dequeue(timeout, DEQUEUE_TIMEOUT)) and time.monotonic() < deadline:
            if self._jobs.wait_if_recycling() or self._stop_requested:
                raise StopRequested
        return result

    def heartbeat(self, *args: Any, **kwargs: Any) -> None:
        """Also check for a stop request, since an idle worker retries this for as long as Redis is unreachable."""
        try:
            super().heartbeat(*args, **kwargs)
        except redis.ConnectionError, redis.TimeoutError:
            if self._stop_requested and self.get_state() == WorkerStatus.IDLE:
                raise StopRequested from None
            raise

    def stop_scheduler(self) -> None:
        """Repeat SIGTERM until the scheduler exits. RQ sends it once, and a newly forked scheduler misses it."""
        if not (scheduler := getattr(self.scheduler, "_process", None)):
            super().stop_scheduler()  # type: ignore[no-untyped-call]
        while scheduler and scheduler.is_alive():
            scheduler.terminate()
            scheduler.join(0.5)

    def unsubscribe(self) -> None:
        """Clear the listener's flag first. RQ wakes the listener before it does so, and can then wait for a minute."""
        if running := getattr(self.pubsub_thread, "_running", None):
            running.clear()
        super().unsubscribe()  # type: ignore[no-untyped-call]

    def _shutdown(self) -> None:
        """Request a stop. RQ's version raises from the signal handler, which drops a job that was just dequeued."""
        if self._adapter:
            self._adapter.handle_stop_signal()
        self._stop_requested = True
        if self.get_state() == WorkerStatus.BUSY:
            super()._shutdown()  # type: ignore[no-untyped-call]


class Worker(_RecyclingWorker, rq.Worker):
    """Forks for each job, so jobs leak nothing into it: for `max_jobs` and `max_age`."""


class SimpleWorker(_RecyclingWorker, rq.SimpleWorker):
    """Runs jobs in its own process, which is where memory limits matter."""
