"""uWSGI, whose workers finish their requests and exit on SIGHUP."""

import inspect
import os
import signal
import time
from collections.abc import Callable
from importlib import import_module
from types import FrameType
from typing import Any

from .._core.settings import Settings
from .._pool.master_info import MasterInfo
from . import stack
from .base import Capabilities, ServerAdapter


def detect_server(settings: Settings) -> ServerAdapter | None:
    uwsgi = import_module("uwsgi")
    if not hasattr(uwsgi, "worker_id") or not uwsgi.worker_id():
        return None
    is_master_child = uwsgi.masterpid() in (0, os.getppid())  # or the app has forked this process
    return UwsgiAdapter(uwsgi, settings) if is_master_child else None


def call_on_worker_start(callback: Callable[[], None]) -> None:
    """Register `callback` as uWSGI's post-fork hook. uWSGI forks in C, where Python's fork hooks may not run."""
    uwsgi: Any = import_module("uwsgi")
    previous = getattr(uwsgi, "post_fork_hook", lambda: None)

    def hook() -> None:
        previous()
        callback()

    uwsgi.post_fork_hook = hook


class UwsgiAdapter(ServerAdapter):
    name = "uWSGI"

    def __init__(self, uwsgi: Any, settings: Settings) -> None:
        self._uwsgi, self._gevent = uwsgi, "gevent" in uwsgi.opt or uwsgi.opt.get("loop") == b"gevent"
        # A SIGHUP that the master did not send has no deadline.
        self._exit_timeout = settings.drain_timeout + float(uwsgi.opt.get("worker-reload-mercy", 60))
        self.capabilities = Capabilities(exit_timeout=self._exit_timeout)
        if not uwsgi.masterpid():
            self.disabled_reason = "without a master, uWSGI would not restart this process. Add --master"
        elif not uwsgi.has_threads:
            self.disabled_reason = "uWSGI has disabled Python's threads. Add --enable-threads"
        elif not self._gevent and uwsgi.cores > 1 and {"async", "asyncio", "tornado"} & uwsgi.opt.keys():
            self.disabled_reason = "in async mode, uWSGI drops running requests at exit. Use --threads or --gevent"
        else:
            self.master = MasterInfo(uwsgi.masterpid(), "uwsgi")
            self.master.stops_on_sigterm = "die-on-term" in uwsgi.opt
            self.master.min_start_interval = 1.1  # uWSGI sleeps after two respawns within one second

    def kill(self) -> None:
        deadline = time.monotonic() + self._exit_timeout
        while self._may_be_sending() and time.monotonic() < deadline:
            time.sleep(0.005)
        os.kill(os.getpid(), signal.SIGHUP)

    def _may_be_sending(self) -> bool:
        """Return True if the main thread may be blocked on a slow client, where a signal would abort the response."""
        if self._gevent or self._uwsgi.workers()[self._uwsgi.worker_id() - 1]["status"] != b"busy":
            return False
        top = stack.get_main_thread_frame()
        is_generating_body = any(frame.f_code.co_flags & inspect.CO_GENERATOR for frame in stack.iter_callers(top))
        is_in_app = any(_is_wsgi_call(frame) for frame in stack.iter_callers(top))
        return not is_generating_body and not is_in_app


def _is_wsgi_call(frame: FrameType) -> bool:
    """Return True if `frame` is a WSGI call, as the middleware's is until a request has returned its body."""
    return "start_response" in frame.f_code.co_varnames[: frame.f_code.co_argcount]
