"""granian, which is detected but never recycled: it offers no way to replace one worker safely."""

import os

from .._core.settings import Settings
from .._pool.master_info import MasterInfo
from . import stack
from .base import Capabilities, ServerAdapter


def detect_server(settings: Settings) -> ServerAdapter | None:
    if not stack.find_main_frame("granian.server", "wrapped", "_serve_loop"):
        return None
    adapter = ServerAdapter()
    adapter.name, adapter.capabilities = "granian", Capabilities(lifespan="auto")
    adapter.disabled_reason = (
        "a granian worker cannot stop accepting, so its exit would lose requests, and it stops the server unless"
        " --respawn-failed-workers is set. Use granian's own --workers-max-rss or --workers-lifetime"
    )
    if stack.find_main_frame("granian.server.mp", "wrapped"):  # the worker is still listed and monitored
        adapter.master = MasterInfo(os.getppid(), "granian")
    return adapter
