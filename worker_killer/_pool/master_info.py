"""What a worker knows about the process that starts and restarts it."""

from dataclasses import dataclass


@dataclass
class MasterInfo:
    pid: int
    name: str
    can_overlap: bool = False
    """If the coordinator runs in this master, it can start a replacement while the old worker serves."""
    size: int = 0
    """The configured number of workers, for a worker that starts before the coordinator; 0 if unknown."""
    min_start_interval: float = 0.0
    """The minimum time between one worker's start and the next worker's drain."""
    stops_on_sigterm: bool = True
    """SIGTERM stops this pool gracefully, and nothing else."""
    is_shared: bool = False
    """The master is a web server whose other children have nothing to do with this pool."""
    kills_at_drain_timeout: bool = False
    """When the master stops a worker, it sends SIGKILL after `drain_timeout`."""
    is_first_worker: bool = True
    """This is the master's first worker, which logs for all of them when they share no state."""

    def notify(self, message: str) -> None:
        """Report that this worker is now "starting", "running", "draining" or "exiting", if the master listens."""
