"""What the start-up file adds to a Python process: python -m benchmarks.startup_file"""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.server import ROOT

RUN_COUNT = 100
PROGRAMS = {"`-c pass`": "pass", "imports json, logging and argparse": "import json, logging, argparse"}
PRINT_RSS = "; print(open('/proc/self/statm').read().split()[1])"


def create_environment(directory, *, has_startup_file):
    """Return the interpreter of a new, otherwise empty virtual environment."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory], check=True)
    (site_packages,) = directory.glob("lib/*/site-packages")
    for name in ("worker_killer.start", "_worker_killer_startup.py") if has_startup_file else ():
        shutil.copy(ROOT / name, site_packages)
    return directory / "bin/python"


def run_program(python, code):
    """Return the milliseconds that `code` takes, and its resident size in MiB."""
    started_at = time.perf_counter()
    pages = subprocess.check_output([python, "-I", "-c", code + PRINT_RSS])
    return 1000 * (time.perf_counter() - started_at), int(pages) / 256


if __name__ == "__main__":
    print("| program | without the file | with it |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        pythons = [create_environment(Path(name, str(flag)), has_startup_file=flag) for flag in (False, True)]
        for title, code in PROGRAMS.items():
            runs = [[run_program(python, code) for python in pythons] for _ in range(RUN_COUNT)]
            medians = [map(statistics.median, zip(*column, strict=True)) for column in zip(*runs, strict=True)]
            print(f"| {title} |", " | ".join("{:.1f} ms, {:.1f} MiB".format(*pair) for pair in medians), "|")
