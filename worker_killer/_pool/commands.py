"""What the coordinator commands one worker to do. A command states the present intent, so a repeat is harmless."""

import enum
from dataclasses import dataclass


class ShedLevel(enum.IntEnum):
    """How much a draining worker must abandon to free memory. Each level includes those before it."""

    NOTHING = 0
    IDLE_CONNECTIONS = 1
    STREAMS = 2
    BACKGROUND = 3
    REQUESTS = 4
    SHUTDOWN = 5


@dataclass(frozen=True)
class DrainOrder:
    """Permission to stop accepting, with the facts about the pool that set the drain's timeouts."""

    is_stop_first: bool = False
    is_only_worker: bool = False
    is_last_accepting: bool = False
    """New clients wait until this worker has exited."""
    is_urgent: bool = False
    """The container is nearly full."""


@dataclass(frozen=True)
class Command:
    drain: DrainOrder | None = None
    blocked_reason: str = ""
    """Why a queued worker may not drain yet."""
    shed_level: ShedLevel = ShedLevel.NOTHING
    shed_reason: str = ""
    """The container's usage when `shed_level` was last raised."""
    failure_total: int = 0
    """The pool's count of failed replacements, as of the last one that this worker must report to `on_event`."""
    failure_reason: str = ""
    is_replacement_late: bool = False
