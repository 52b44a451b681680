"""Polling, and selecting log records by event."""

import time
from pathlib import Path

ROOT = Path(__file__).parents[2]


def wait_until(condition, description, timeout=20.0):
    """Poll `condition` and return its first truthy result. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout}s waiting until {description}"
        time.sleep(0.005)
    return result


def get_events(caplog):
    """Return the `event` of each captured log record."""
    return [record.event for record in caplog.records]


def find_logs(caplog, event):
    """Return the captured log records of `event`."""
    return [record for record in caplog.records if record.event == event]
