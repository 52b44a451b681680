"""`supervise(main)`: the program becomes its own supervisor."""

import os
import signal
import sys
import time
from collections.abc import Awaitable, Callable
from typing import NoReturn, Unpack

from . import _killers as killers
from ._core import settings, units
from ._core.cancellation import holds, stopping
from ._core.counter import counter
from ._killers.base import Capabilities, ServerAdapter
from ._killers.loop import LoopAdapter
from ._killers.process import SupervisorInfo, is_supervised
from ._worker.startup import process
from ._worker.warmup import run_to_completion
from .supervisor._child import Child
from .supervisor._config import SupervisorConfig
from .supervisor._launch import CommandError, lock_singleton, resolve_name
from .supervisor._loop import Supervisor


def supervise(
    main: Callable[[], object],
    *,
    workers: int = 1,
    name: str | None = None,
    singleton: bool = False,
    max_restarts: int | None = None,
    **options: Unpack[settings.Options],
) -> NoReturn:
    """Run `main` in a forked child that is started again after a crash or a recycle. `main` returns on `stopping`.

    Call it on the main thread, before starting threads or opening connections. Always raises SystemExit.
    """
    if not callable(main):
        raise TypeError(f"main={main!r} is not valid: pass a function itself, not its name or its result")
    validated = settings.from_arguments(options)
    config = SupervisorConfig(resolve_name(name, sys.argv), settings.resolve(validated))
    config.workers = settings.parse_with_label("workers", workers, units.parse_positive_count)
    if max_restarts is not None:
        config.max_restarts = settings.parse_with_label("max_restarts", max_restarts, units.parse_count)
    if not is_supervised():
        try:
            if singleton:
                lock_singleton(config.name)
            sys.exit(_ForkingSupervisor(config).run())
        except CommandError as error:
            sys.exit(f"worker_killer: {error}")
        except _InChild:
            pass
    adapter = _MainAdapter()
    process.configure(validated)
    process.attach(adapter=adapter)
    _run(main)


def _run(main: Callable[[], object]) -> NoReturn:
    try:
        if isinstance(result := main(), Awaitable):
            run_to_completion(result)
    except BaseException:
        stopping.set()  # or the program's other threads would keep a crashed child alive
        raise
    deadline = time.monotonic() + process.settings.drain_timeout
    while holds and time.monotonic() < deadline:
        time.sleep(0.02)
    sys.exit(0)


class _InChild(BaseException):
    """Raised in a forked child to unwind the supervisor's loop."""


class _ForkingSupervisor(Supervisor):
    def spawn(self, child: Child, environment: dict[str, str]) -> int:
        sys.stdout.flush()
        sys.stderr.flush()
        signal.pthread_sigmask(signal.SIG_BLOCK, self.get_signals())  # until the child has handlers of its own
        try:
            pid = os.fork()
        except OSError:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, self.get_signals())
            raise
        if pid:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, self.get_signals())
            while os.getpgid(pid) != pid:  # its group must exist before the parent-death pipe targets it
                time.sleep(0.0005)
            return pid
        os.setsid()
        self.release_after_fork()
        os.environ.pop("WORKER_KILLER_FD", None)
        os.environ.update(environment)
        raise _InChild


class _MainAdapter(LoopAdapter):
    """Stops `main` by setting `stopping`. If `main` runs a server, that is drained or at least signalled."""

    def __init__(self) -> None:
        super().__init__(SupervisorInfo.from_environment(), [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
        self.name, self.capabilities = "the supervisor", Capabilities(tracks_requests=False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, Supervisor.get_signals())

    def prepare_for_drain(self) -> ServerAdapter:
        server = killers.detect_server(process.settings)
        can_drain = server and server.is_accepting() and not server.disabled_reason
        return server if server and can_drain else super().prepare_for_drain()

    def is_stopping(self) -> bool:
        displaced = signal.getsignal(signal.SIGTERM) != self.handle_signal  # by a server's handler
        return super().is_stopping() or bool(
            displaced and (server := killers.detect_server(process.settings)) and server.is_stopping()
        )

    def kill(self) -> None:
        if not counter.counts_jobs and signal.getsignal(signal.SIGTERM) != self.handle_signal:
            os.kill(os.getpid(), signal.SIGTERM)
        super().kill()
