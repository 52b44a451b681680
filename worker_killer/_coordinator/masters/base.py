"""What the coordinator needs from the process that starts the workers."""

from collections.abc import Collection

from ..._pool.pool_state import PoolState
from ..._pool.worker_record import WorkerRecord


class Master:
    pid: int
    can_overlap = True
    """The master starts a replacement for each worker in `outgoing_pids`."""
    blocked_reason = ""
    """Why the master should not be given a replacement to start at present."""
    retry_delays = (1.0, 60.0)
    """The initial and the maximum delay after a failed start."""
    outgoing_pids: frozenset[int] = frozenset()
    """The workers that have released their slots. The coordinator sets this."""

    def get_pids(self) -> Collection[int]:
        """Return the pids of the workers that have not been reaped, as far as they are known."""
        raise NotImplementedError

    def get_size(self, now: float, state: PoolState, records: list[WorkerRecord]) -> int:
        """Return the number of slots."""
        raise NotImplementedError
