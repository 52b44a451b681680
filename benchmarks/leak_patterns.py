"""Classify the diagnosis of each leak pattern after a real recycle: python -m benchmarks.leak_patterns [SET|NAME]"""

import sys
import tempfile
from collections import Counter

from tests.support.leaks import PATTERNS, classify_diagnosis, read_diagnoses, send_until_limit, serve_leak_pattern
from tests.support.server import wait_for_exit


def diagnose_pattern(name):
    options = "max_memory=__import__('psutil').Process().memory_info().rss + 70 * 2**20"  # for mapped files
    with (
        tempfile.TemporaryDirectory() as directory,
        serve_leak_pattern(directory, name, options=options) as server,
    ):
        try:
            wait_for_exit(send_until_limit(server.wait_until_ready(1), timeout=40)["pid"], timeout=120)
            (diagnosis,) = read_diagnoses(server)
        except AssertionError, ValueError:
            return "no diagnosis", server.log[-1500:]
    assert "secret" not in diagnosis["text"]
    return classify_diagnosis(name, diagnosis), diagnosis["text"].partition(" ")[2].partition(" ")[2]


def main():
    selected, totals = set(sys.argv[1:] or ("known", "more", "further", "unseen")), Counter()
    for name, pattern in PATTERNS.items():
        group = pattern.step.__module__.rpartition(".")[2]
        if selected & {name, group}:
            outcome, summary = diagnose_pattern(name)
            totals[f"{group}: {outcome}"] += 1
            print(f"| {name} | {pattern.report} | {pattern.framework} | {outcome} | {summary} |", flush=True)
    print(*(f"{label}: {count}" for label, count in sorted(totals.items())), sep="\n")


if __name__ == "__main__":
    main()
