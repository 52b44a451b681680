"""The adapter for the `killer` option."""

from .._core.events import Killer
from .base import Capabilities, ServerAdapter


class CustomKillerAdapter(ServerAdapter):
    """The user's Killer terminates the worker, so nothing is drained and no replacement starts first."""

    drainer = None

    def __init__(self, killer: Killer, server: ServerAdapter) -> None:
        self._killer = killer
        self._server = server
        self.name = server.name
        self.capabilities = Capabilities(keeps_backlog=server.capabilities.keeps_backlog)

    def take_request_limit(self) -> int | None:
        return self._server.take_request_limit()

    def is_stopping(self) -> bool:
        return self._server.is_stopping()

    def may_drain(self) -> bool:
        return self._server.may_drain()

    def kill(self) -> None:
        self._killer.kill()
