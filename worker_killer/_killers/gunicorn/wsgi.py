"""gunicorn's sync, gthread and gevent workers. Their loops, and so their heartbeats, keep running during a drain."""

import os
import socket
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from types import FrameType
from typing import Any

from ..._core.counter import Stream
from .. import stack
from ..http2 import GoAway
from .request import Request
from .worker import GunicornAdapter, GunicornDrainer


class WsgiDrainer(GunicornDrainer):
    """Finds the running requests on their stacks, so that the request path has to track nothing."""

    def get_stacks(self) -> Iterable[FrameType | None]:
        return sys._current_frames().values()

    def get_requests(self) -> list[Request]:
        return list(filter(None, map(Request.from_stack, self.get_stacks())))

    def close_after_responses(self) -> None:
        cfg = self.worker.cfg
        user_pre_request = cfg.pre_request
        user_post_request = cfg.post_request
        go_away = GoAway()

        def pre_request(worker: Any, request: Any) -> None:
            request.should_close = lambda: True
            user_pre_request(worker, request)

        def post_request(worker: Any, request: Any, environ: Any, response: Any) -> None:
            if connection := getattr(response, "h2_conn", None):  # on its own thread, between two responses
                with suppress(OSError):
                    go_away.send(connection, response.sock.sendall, idle=len(connection.streams) <= 1)
            user_post_request(worker, request, environ, response)

        cfg.set("pre_request", pre_request)
        cfg.set("post_request", post_request)

    def is_busy(self) -> bool:
        return any(not request.is_disconnected for request in self.get_requests())

    def get_streams(self) -> Iterable[Stream]:
        return filter(None, (request.get_stream() for request in self.get_requests()))


class WsgiAdapter(GunicornAdapter):
    drainer: WsgiDrainer

    def is_stuck(self) -> bool:
        """Return True if only closed streams are left, whose threads may wait for an event that never comes."""
        pool_threads = getattr(getattr(self.worker, "tpool", None), "_threads", ())
        other_threads = set(threading.enumerate()) - {threading.main_thread(), *pool_threads}
        has_only_closed_streams = bool(self.drainer.get_requests()) and not self.drainer.is_busy()
        return has_only_closed_streams and all(thread.daemon for thread in other_threads)


class SyncDrainer(WsgiDrainer):
    def pause_accepting(self) -> None:
        self.worker.accept = self.worker.wait = self._park_loop
        os.write(self.worker.PIPE[1], b".")

    def _park_loop(self, _: object) -> None:
        self.mark_paused()
        while self.worker.alive and self.worker.ppid == os.getppid():
            self.worker.notify()
            time.sleep(0.01)

    def has_connections(self) -> bool:
        return not self.is_paused


class SyncAdapter(WsgiAdapter):
    worker_class = "sync"
    private_names = ("accept", "wait", "PIPE")
    drainer_class = SyncDrainer

    def get_builtin_recycle_timeout(self, graceful_timeout: float, timeout: float) -> float:
        return timeout


class ThreadDrainer(WsgiDrainer):
    def pause_accepting(self) -> None:
        worker, notify = self.worker, self.worker.notify

        def pause_and_notify() -> None:
            """Pause at the heartbeat, the one moment at which every release's main loop is not accepting."""
            worker.notify = notify
            worker.set_accept_enabled = lambda enabled: None
            for listener in worker.sockets:
                with suppress(KeyError):
                    worker.poller.unregister(listener)
            self.mark_paused()
            notify()

        worker.notify = pause_and_notify
        if hasattr(worker, "method_queue"):  # from gunicorn 24; an idle loop would otherwise take up to a second
            worker.method_queue.defer(lambda: None)

    def has_connections(self) -> bool:
        return not self.is_paused or self.worker.nr_conns > 0

    def close_idle_connections(self) -> None:
        """Close the connections that are between requests, or on which a thread is waiting for one."""
        connections = [*getattr(self.worker, "keepalived_conns", ()), *getattr(self.worker, "pending_conns", ())]
        for top_frame in self.get_stacks():
            frame = stack.find_frame(top_frame, "gunicorn.workers", "handle", "handle_request", "handle_http2_request")
            if frame and frame.f_code.co_name == "handle":
                connections.append(frame.f_locals["conn"])
        for connection in connections:
            with suppress(OSError):  # below TLS, and for reading only: a request that has just arrived is answered
                socket.socket.shutdown(connection.sock, socket.SHUT_RD)


class ThreadAdapter(WsgiAdapter):
    worker_class = "gthread"
    private_names = ("poller", "nr_conns")
    drainer_class = ThreadDrainer

    def get_builtin_recycle_timeout(self, graceful_timeout: float, timeout: float) -> float:
        return graceful_timeout + timeout  # the exit waits for its threads

    def kill(self) -> None:
        self.worker.handle_exit(None, None)  # also wakes the loop, in releases that can


class GeventDrainer(WsgiDrainer):
    servers: Any = ()

    def _get_greenlets(self) -> list[Any]:
        return [greenlet for server in self.servers for greenlet in server.pool]

    def get_stacks(self) -> Iterable[FrameType | None]:
        return [greenlet.gr_frame for greenlet in self._get_greenlets()]

    def pause_accepting(self) -> None:
        for server in self.servers:  # not close(): a connection just accepted still needs its listener's name
            server.stop_accepting()
            server.start_accepting = lambda: None
        self.mark_paused()

    def has_connections(self) -> bool:
        return not self.is_paused or any(len(server.pool) for server in self.servers)

    def close_idle_connections(self) -> None:
        """Also kill the greenlet of any request that is left, as that has been closed or aborted."""
        for greenlet in self._get_greenlets():
            if Request.from_stack(greenlet.gr_frame):
                greenlet.kill(block=False)
            elif frame := stack.find_frame(greenlet.gr_frame, "gunicorn.workers", "handle"):
                with suppress(OSError, KeyError):
                    frame.f_locals["client"].shutdown(socket.SHUT_RDWR)


class GeventAdapter(WsgiAdapter):
    worker_class = "gevent"
    drainer: GeventDrainer
    drainer_class = GeventDrainer

    def is_accepting(self) -> bool:
        if not (frame := stack.find_main_frame("gunicorn.workers.ggevent", "run")):
            return False
        if (servers := frame.f_locals.get("servers")) is None:
            return not self.require_attributes(frame, "servers")
        self.drainer.servers = servers
        return len(servers) == len(self.worker.sockets)
