"""The GOAWAY frame, which is HTTP/2's equivalent of `Connection: close`."""

import struct
import time
from collections.abc import Callable
from typing import Any

# A GOAWAY that refuses no stream: the client finishes those that it has sent, and opens a new connection.
_FRAME = struct.pack("!xHBBIII", 8, 7, 0, 0, 2**31 - 1, 0)
IDLE_WAIT_TIMEOUT = 2.0


class GoAway:
    """Sends GOAWAY once per connection. The client closes the connection, as its next request may be in transit."""

    def __init__(self) -> None:
        self._started_at = time.monotonic()

    def send(self, connection: Any, write: Callable[[bytes], object], *, idle: bool) -> bool:
        """Send GOAWAY and return True if `idle` or after IDLE_WAIT_TIMEOUT. Some clients abort open requests on it."""
        should_send = idle or time.monotonic() - self._started_at > IDLE_WAIT_TIMEOUT
        if should_send and not hasattr(connection, "worker_killer_goaway_sent"):
            connection.worker_killer_goaway_sent = True
            write(_FRAME)
        return should_send
