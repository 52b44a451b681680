"""A small supervisor for processes that have no master: `supervise(main)` and `worker-killer run`."""

import os
import socket

from .._system.sockets import get_inherited_listeners

__all__ = ["listener"]


def listener() -> socket.socket:
    """Return the listening socket that this process inherited from `worker-killer run --bind`."""
    if not (descriptors := get_inherited_listeners()):
        raise RuntimeError("there is no socket to inherit: start this with `worker-killer run --bind ADDRESS -- ...`")
    return socket.socket(fileno=os.dup(descriptors[0]))
