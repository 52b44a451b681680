"""Diagnose and trace leaks in real libraries: python -m benchmarks.library_leaks [development|held_out|NAME]...

Each case's libraries are installed once, under LIBRARY_CACHE. Its app is served until a worker has been recycled for
its `max_growth`, and then for up to TRACE_TIMEOUT, while the replacement traces the leak.
"""

import inspect
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.support.leaks import read_diagnoses, send_requests
from tests.support.server import APPS, ROOT, start, wait_for_exit, wait_until

from .library_leak_cases import CASES, development_former_held_out, development_original, held_out  # noqa: F401

LIBRARY_CACHE = Path(os.environ.get("LIBRARY_CACHE") or Path(tempfile.gettempdir(), "worker-killer-libraries"))
TRACE_TIMEOUT = 25.0


def install_requirements(name):
    """Return the directory that has the requirements of case `name`, which must be named like an installed one."""
    directory = LIBRARY_CACHE / name / "site-packages"
    if not directory.exists():
        pip = [sys.executable, "-m", "pip", "install", "-q", "--prefer-binary", "--target", directory]
        subprocess.run([*pip, *CASES[name].requirements.split()], check=True, capture_output=True)
    return directory


def diagnose_case(name):
    """Return the stored diagnosis of case `name`, after any trace."""
    env = {"CASE": name, "PYTHONPATH": f"{install_requirements(name)}:{APPS}:{ROOT}"}
    server_name = "UvicornWorker" if "async def handle" in inspect.getsource(CASES[name].create) else "gthread"
    options = {"entry": "bare", "app": "benchmarks.library_leak_cases.served:app", "workers": 1, "env": env}
    with tempfile.TemporaryDirectory() as directory, start(directory, server_name, **options) as server:

        def send_batch():
            send_requests(server.address, ["/work/1", "/other"], 1)

        try:
            server.wait_until_ready(1)
            pid = wait_until(lambda: send_batch() or server.read_events("drain"), "a worker drains", 240)[0]["pid"]
            wait_for_exit(pid, 240)
            deadline = time.monotonic() + TRACE_TIMEOUT
            while time.monotonic() < deadline and len(server.read_events("diagnosis")) < 2:
                send_batch()
                time.sleep(0.05)
            return read_diagnoses(server)[0]
        except (AssertionError, IndexError) as error:
            raise RuntimeError(f"{name} has no diagnosis: {server.log[-1500:]}") from error


def classify_name(case, diagnosis):
    retainers = diagnosis["holders"]
    found = retainers[0]["name"] if retainers else f"cause:{diagnosis['cause']}"
    return "right" if re.search(case.expected, found) else "wrong" if retainers else "missed"


def classify_line(case, diagnosis):
    lines, first_number = inspect.getsourcelines(case.create)
    file_name = Path(inspect.getfile(case.create)).name
    expected = [f"{file_name}:{number}" for number, line in enumerate(lines, first_number) if "# leak" in line]
    found = next((retainer["source_line"] for retainer in diagnosis["holders"]), None)
    if not found:
        return "missed" if expected else "has none"
    return "right" if found.rpartition("/")[2] in expected else "wrong"


def main():
    selected, totals = set(sys.argv[1:] or ("development", "held_out")), Counter()
    for name, case in CASES.items():
        group = "held_out" if case.create.__module__ == held_out.__name__ else "development"
        if selected & {name, group}:
            try:
                diagnosis = diagnose_case(name)
            except RuntimeError as error:
                totals[f"{group}: no diagnosis"] += 1
                print(error, flush=True)
                continue
            assert "secret" not in diagnosis["text"]
            outcomes = f"name {classify_name(case, diagnosis)}", f"line {classify_line(case, diagnosis)}"
            totals.update(f"{group}: {outcome}" for outcome in outcomes)
            print(f"| {name} | {case.report} | {', '.join(outcomes)} | {diagnosis['text']} |", flush=True)
    print(*(f"{label}: {count}" for label, count in sorted(totals.items())), sep="\n")


if __name__ == "__main__":
    main()
