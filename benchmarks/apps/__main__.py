"""Recycle third-party apps with only an environment variable: python -m benchmarks.apps [APP ...]"""

import argparse
import sys

from .measure import measure_recycles
from .third_party import APPS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("apps", nargs="*", default=list(APPS), help=f"{', '.join(APPS)}; installed in .venv-apps")
parser.add_argument("--log", help="write each app's log to this path")
arguments = parser.parse_args()
print("| app | strategy | recycles | lost | start-up, s | longest pause, s | slowest request, s | peak PSS, MiB |")
print("|---" * 8 + "|")
lost_count = 0
for name in arguments.apps:
    cost = measure_recycles(name, log_path=arguments.log)
    lost_count += cost.lost_count
    print(
        f"| {name} | {cost.strategy} | {cost.recycle_count} | {cost.lost_count} of {cost.request_count}"
        f" | {cost.start_duration:.1f} | {cost.max_pause:.2f} | {cost.max_latency:.2f} | {cost.peak_memory >> 20} |",
        flush=True,
    )
sys.exit(bool(lost_count))
