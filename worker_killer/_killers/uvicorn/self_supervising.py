"""A standalone uvicorn without a process manager, which becomes a supervisor at its first recycle."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

from ..._core.settings import PREFIX, Settings
from ..._pool.master_info import MasterInfo
from ..._system import origin
from ...supervisor._config import Command, SupervisorConfig
from ...supervisor._in_place import SupervisorThread
from .. import advice, stack
from ..base import ServerAdapter, StopHandler
from ..process import find_external_master, get_program_name
from ..shutdown import exit_before_teardown, run_exit_handlers
from . import sockets
from .standalone import StandaloneAdapter, is_whole_program, will_bind_sockets


def create_standalone_adapter(server: Any, settings: Settings) -> ServerAdapter:
    """Return the adapter for a `server` that has no uvicorn master."""
    if master := find_external_master(settings):
        return StandaloneAdapter(server, master, settings)
    if not (disabled_reason := _get_disabled_reason(server)):
        return SelfSupervisingAdapter(server, settings)
    adapter = StandaloneAdapter(server, None, settings)
    adapter.disabled_reason = disabled_reason
    return adapter


def _get_disabled_reason(server: Any) -> str | None:
    if reason := advice.detect_development_mode():
        return reason
    if reason := origin.get_unrepeatable_reason():
        return f"{reason}, so it cannot start itself again. Give uvicorn a command of its own"
    if not is_whole_program(server):
        return advice.format_no_master_advice(reason="uvicorn is only a part of this program")
    if not will_bind_sockets(server):
        reason = "its socket was open before the middleware ran"
        return advice.format_no_master_advice(_format_command_with_fd(server.config), reason)
    return None


def _format_command_with_fd(config: Any) -> str:
    """Return the command that runs uvicorn on the supervisor's socket without the middleware's help."""
    if not stack.find_main_frame("uvicorn.main", "main") or config.fd is not None:
        return advice.format_run_command()
    argv = sys.orig_argv
    for option in ("--host", "--port", "--uds"):
        argv, _ = advice.pop_option(argv, option)
    host = f"[{config.host}]" if ":" in config.host else config.host
    address = f"unix:{config.uds}" if config.uds else f"{host}:{config.port}"
    return advice.format_run_command(address, [*argv, "--fd", "{fd}"])


class SelfSupervisingAdapter(StandaloneAdapter):
    """Runs the supervisor, and so the coordinator, on a thread. The server is left as it is until its first recycle."""

    _supervisor: SupervisorThread

    def __init__(self, server: Any, settings: Settings) -> None:
        app = os.environ.get(PREFIX + "APP") or server.config.app
        self._pool_name = app if isinstance(app, str) else get_program_name()
        super().__init__(server, MasterInfo(os.getpid(), self._pool_name, can_overlap=True, size=1), settings)
        self._transfer_lock = threading.Lock()
        self._has_transferred_sockets = False
        self._is_recycled = False
        self.require_attributes(server, "shutdown", "main_loop")

    def call_before_serving(self, callback: Callable[[], None]) -> None:
        environment = origin.get_launch_environment()
        if state_directory := os.environ.get(PREFIX + "STATE_DIR"):  # the pool's state must stay where it is
            environment[PREFIX + "STATE_DIR"] = os.path.abspath(state_directory)
        command = Command(origin.get_launch_command(), environment, origin.get_launch_directory())
        config = SupervisorConfig(self._pool_name, self.settings)
        self._supervisor = SupervisorThread(config, command, self._transfer_sockets)
        self._supervisor.start()
        self._configure_sockets()
        self._should_send_sockets = False  # they are transferred at the first recycle
        super().call_before_serving(callback)

    def is_accepting(self) -> bool:
        if (is_accepting := super().is_accepting()) and (source := origin.find_consumed_input()):
            self.disabled_reason = (
                f"it has read {source}, which a replacement could not read again."
                " Pass that data in a regular file or in the environment"
            )
        return is_accepting

    def _transfer_sockets(self) -> None:
        """Give the supervisor the listening sockets, once, before a replacement needs them or uvicorn closes them."""
        with self._transfer_lock:
            if not self._has_transferred_sockets:
                descriptors = list(map(os.dup, sockets.get_listener_descriptors(self.server)))
                self._supervisor.activate(descriptors, sockets.release_socket_path(self.config))
                self.call_after_shutdown(self._wait_for_children)
                self._has_transferred_sockets = True

    def install_stop_handler(self, handler: StopHandler) -> None:
        def handle_stop_signal(*, is_urgent: bool = False) -> bool:
            if os.getpid() == self._supervisor.own_child.pid:
                self._supervisor.wake(signal.SIGINT if is_urgent else signal.SIGTERM)
            return handler(is_urgent=is_urgent)

        super().install_stop_handler(handle_stop_signal)

    def prepare_for_drain(self) -> ServerAdapter:
        self._transfer_sockets()
        self._supervisor.own_child.is_recycling = True
        return self

    def kill(self) -> None:
        exit_before_teardown(self._supervisor.replace_process)
        self._is_recycled = True
        super().kill()

    async def _wait_for_children(self) -> None:
        """Keep uvicorn from dying of the signal that stopped it, which would kill the children, until they exit."""
        if self._is_recycled and not self.has_stop_signal:
            task = asyncio.current_task()
            assert task
            task.add_done_callback(lambda _: self._supervisor.catch_signals())
            return
        self._supervisor.wake(signal.SIGTERM)
        while not self._supervisor.has_stopped:
            await asyncio.sleep(0.02)

    def force_exit(self) -> None:
        if not self._is_recycled:
            return super().force_exit()
        if self.shut_down_at is not None:
            run_exit_handlers(self.settings.drain_timeout)
        self._supervisor.replace_process()
