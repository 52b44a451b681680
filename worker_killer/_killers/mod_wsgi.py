"""Apache's mod_wsgi, whose daemon processes restart gracefully on SIGUSR1."""

import os
import signal
import sys

from .._core.settings import Settings
from .._pool.master_info import MasterInfo
from .base import ServerAdapter
from .shutdown import exit_before_teardown


def detect_server(settings: Settings) -> ServerAdapter | None:
    group = getattr(sys.modules["mod_wsgi"], "process_group", None)  # absent in the pip-installed package
    return None if group is None else ModWsgiAdapter(group)


class ModWsgiAdapter(ServerAdapter):
    name = "mod_wsgi"

    def __init__(self, group: str) -> None:
        if group:
            self.master = MasterInfo(os.getppid(), group, stops_on_sigterm=False, is_shared=True)
        else:
            self.disabled_reason = "in embedded mode this process is Apache's own. Use WSGIDaemonProcess"

    def kill(self) -> None:
        if sys.modules["mod_wsgi"].application_group:
            exit_before_teardown()  # teardown can crash in a sub-interpreter that has daemon threads
        os.kill(os.getpid(), signal.SIGUSR1)
