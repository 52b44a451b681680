"""The event log that a served app writes for the test, and the flag files with which the test controls the app."""

import dataclasses
import json
import os
import time
from pathlib import Path

APP_DIRECTORY = Path(os.environ["APP_DIRECTORY"])


def record_event(kind, **fields):
    with open(APP_DIRECTORY / "event_log", "ab", buffering=0) as event_log:
        event_log.write(
            json.dumps({"kind": kind, "pid": os.getpid(), "at": time.monotonic(), **fields}).encode() + b"\n"
        )


def on_event(event):
    record_event(**dataclasses.asdict(event))


def fail_if(flag):
    """Raise RuntimeError if the file named `flag` exists in APP_DIRECTORY."""
    if (APP_DIRECTORY / flag).exists():
        raise RuntimeError(f"the database is down ({flag})")


def wait_while(flag):
    while (APP_DIRECTORY / flag).exists():
        time.sleep(0.01)
