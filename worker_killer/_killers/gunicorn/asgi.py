"""gunicorn's own ASGI worker, and uvicorn's worker class for gunicorn."""

import gc
import signal
import sys
from typing import Any

from .. import stack
from ..base import StopHandler
from ..http2 import GoAway
from ..listeners import AsyncioListeners
from ..shutdown import interrupt_sleep
from ..uvicorn.adapter import UvicornAdapter, UvicornDrainer, find_server
from .worker import GunicornAdapter, GunicornDrainer


class AsgiDrainer(GunicornDrainer):
    _listeners: AsyncioListeners | None = None

    def pause_accepting(self) -> None:
        # Clients will disconnect when told to, and gunicorn would then cancel their requests' background tasks.
        self.worker.cfg.set("asgi_disconnect_grace_period", 86400)
        self._go_away = GoAway()
        self._listeners = AsyncioListeners(self.worker.servers)
        # Some releases go on counting the connections that they closed, and would wait for those at shutdown.
        self._listeners.closed.add_done_callback(lambda _: setattr(self.worker, "nr_conns", 0))

    def has_connections(self) -> bool:
        self.worker.loop.call_soon_threadsafe(self._send_go_away)
        return not self._listeners or self._listeners.has_connections()

    def _send_go_away(self) -> None:
        if self._listeners and "h2" in getattr(self.worker.cfg, "http_protocols", ()):
            for frame in stack.find_in_tasks("gunicorn.asgi.protocol", "_handle_http2_connection"):
                if connection := frame.f_locals.get("h2_conn"):
                    self._go_away.send(connection, frame.f_locals["transport"].write, idle=not connection.streams)

    def abort_requests(self) -> None:
        def abort_connections() -> None:
            for frame in stack.find_in_tasks("gunicorn.asgi.protocol", "_handle_connection"):
                frame.f_locals["self"].transport.abort()  # gunicorn's own close would first complete the response
            for task in sys.modules["asyncio"].all_tasks():
                if any(stack.is_in_module(frame, "gunicorn.asgi.protocol") for frame in stack.iter_task_frames(task)):
                    task.cancel()

        self.worker.loop.call_soon_threadsafe(abort_connections)

    def close_idle_connections(self) -> None:
        def close_transports() -> None:
            for frame in stack.find_in_tasks("gunicorn.asgi.protocol", "_handle_connection"):
                frame.f_locals["self"].transport.close()  # after flushing

        self.worker.loop.call_soon_threadsafe(close_transports)


class AsgiAdapter(GunicornAdapter):
    worker_class = "asgi"
    tracks_requests = False
    supports_import_first = True
    drainer_class = AsgiDrainer
    private_names = ("servers", "loop", "handle_exit_signal")

    def __init__(self, arbiter: Any, worker: Any) -> None:
        super().__init__(arbiter, worker)
        if "asgi_disconnect_grace_period" not in worker.cfg.settings:
            self.disabled_reason = "a drain would cancel background tasks on this release. Upgrade gunicorn to 25.0.2"

    def get_lifespan_mode(self) -> str:
        return str(self.worker.cfg.asgi_lifespan)

    def patch_worker(self) -> None:
        """Do nothing: this worker's signals go through its event loop."""

    def is_accepting(self) -> bool:
        return bool(self.disabled_reason) or len(self.worker.servers) == len(self.worker.sockets)

    def kill(self) -> None:
        super().kill()
        interrupt_sleep(self.worker.loop, "gunicorn.workers.gasgi", "_serve")

    def propagate_lifespan_error(self) -> None:
        if lifespan := getattr(self.worker, "lifespan", None):
            lifespan._startup_reported = True

    def extend_lifespan_timeout(self, seconds: float) -> None:
        """Reschedule gunicorn's `wait_for`, at whose timeout it would serve the app without its start-up."""
        for frame in stack.find_in_tasks("asyncio.tasks", "wait_for"):
            for referent in gc.get_referents(frame.f_generator):  # no variable refers to the `Timeout`
                if type(referent) is sys.modules["asyncio"].Timeout:
                    referent.reschedule(referent.when() + seconds)

    def install_stop_handler(self, handler: StopHandler) -> None:
        if not self.disabled_reason:
            loop, stop_worker = self.worker.loop, self.worker.handle_exit_signal
            loop.call_soon_threadsafe(loop.add_signal_handler, signal.SIGTERM, lambda: handler() or stop_worker())


class UvicornWorkerDrainer(UvicornDrainer, GunicornDrainer):
    """uvicorn's drain, after the backlog of a `--reuse-port` listener has been emptied."""

    def __init__(self, adapter: UvicornWorkerAdapter) -> None:
        UvicornDrainer.__init__(self, adapter)
        GunicornDrainer.__init__(self, adapter)

    stop_accepting = GunicornDrainer.stop_accepting
    pause_accepting = UvicornDrainer.stop_accepting


class UvicornWorkerAdapter(UvicornAdapter, GunicornAdapter):
    """Starts as gunicorn's worker and stops as uvicorn's, since this worker class ignores gunicorn's `alive`."""

    worker_class = "UvicornWorker"
    drainer_class = UvicornWorkerDrainer
    call_before_serving = GunicornAdapter.call_before_serving

    def __init__(self, arbiter: Any, worker: Any) -> None:
        UvicornAdapter.__init__(self, worker.config, find_server())
        GunicornAdapter.__init__(self, arbiter, worker)

    def get_lifespan_mode(self) -> str:
        return str(self.config.lifespan)

    def get_builtin_recycle_timeout(self, graceful_timeout: float, timeout: float) -> float:
        return timeout  # it sends no heartbeat while it shuts down

    def patch_worker(self) -> None:
        if self.server:
            return
        config, notify = self.worker.config, self.worker.config.callback_notify

        async def find_server_and_notify() -> None:
            """Find uvicorn's `Server` on the stack. It calls this notify callback as soon as it is accepting."""
            config.callback_notify = notify
            self.set_server(find_server())
            await notify()

        config.callback_notify = find_server_and_notify
