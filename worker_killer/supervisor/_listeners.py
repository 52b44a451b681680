"""The listening sockets that a supervisor keeps open across restarts of its children."""

import os
import select
import socket
from contextlib import suppress

from .._core.log import log_warning

MAX_UNACCEPTED_CHECKS = 5  # consecutive checks, one second apart


class Listeners:
    def __init__(self) -> None:
        self.sockets: list[socket.socket] = []
        self.file = ""
        """The path of a Unix socket that a child made. uvicorn deletes it as it exits, even if it never started."""
        self._unaccepted_checks = 0
        self._is_monitoring = True

    @property
    def descriptors(self) -> list[int]:
        return [listener.fileno() for listener in self.sockets]

    def adopt(self, descriptors: list[int], file: str = "") -> None:
        """Take ownership of `descriptors`, and hard-link the socket `file` so that it can be restored."""
        for descriptor in descriptors:
            listener = socket.socket(fileno=descriptor)
            self.sockets.append(listener)
            if listener.family != socket.AF_UNIX:  # connections inherit it, and servers given an fd tend not to set it
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.file = file
        if file:
            with suppress(OSError):
                os.unlink(self._backup_path)
            with suppress(OSError):
                os.link(file, self._backup_path)

    @property
    def _backup_path(self) -> str:
        directory, name = os.path.split(self.file)
        return os.path.join(directory, f".{name}.worker-killer")

    def restore_file(self) -> None:
        if self.file and not os.path.lexists(self.file):
            with suppress(OSError):
                os.link(self._backup_path, self.file)

    def check_accepted(self, name: str) -> None:
        """Warn if connections stay queued. Called each second while a child serves; a no-op once one has accepted."""
        if not self._is_monitoring:
            return
        poller = select.poll()
        for listener in self.sockets:
            poller.register(listener, select.POLLIN)
        if not poller.poll(0):
            self._is_monitoring = not self._unaccepted_checks
            return
        self._unaccepted_checks += 1
        if self._unaccepted_checks >= MAX_UNACCEPTED_CHECKS:
            self._is_monitoring = False
            log_warning(
                "socket_not_accepted",
                "connections are waiting on %s, and %s does not seem to accept them. Its command must serve on the"
                " descriptor that replaces {fd}, which is also in WORKER_KILLER_FD",
                self.sockets[0].getsockname(),
                name,
            )

    def close(self) -> None:
        while self.sockets:
            self.sockets.pop().close()
        for path in (self.file, self._backup_path) if self.file else ():
            with suppress(OSError):
                os.unlink(path)
        self.file = ""
