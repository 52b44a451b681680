"""The per-process files of prometheus-client's multiprocess mode. The master need not have that library."""

import os
from contextlib import suppress

LIVE_GAUGE_MODES = ("liveall", "livemin", "livemax", "livesum", "livemostrecent")


def get_directory() -> str:
    """Return this process's multiprocess directory, or an empty string if that mode is off."""
    directory = os.environ.get("PROMETHEUS_MULTIPROC_DIR") or os.environ.get("prometheus_multiproc_dir")  # noqa: SIM112
    return os.path.abspath(directory) if directory else ""


def mark_process_dead(directory: str, pid: int) -> None:
    """Delete the live gauges of the exited process `pid`, as prometheus-client's function of this name does."""
    for mode in LIVE_GAUGE_MODES:
        with suppress(OSError):
            os.unlink(os.path.join(directory, f"gauge_{mode}_{pid}.db"))
