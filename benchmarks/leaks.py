"""Measure how often the leak report names the leaking route: python -m benchmarks.leaks [--runs N] [--patterns ...]"""

import argparse
import statistics
import tempfile

from tests.support.leaks import generate_paths, get_leaking_route, read_suspects, send_requests, serve_leaky

SETUPS = {
    "sync": ("sync", "wsgi"),
    "gthread": ("gthread", "wsgi"),
    "uvicorn": ("uvicorn", "asgi"),
    "gevent": ("gevent", "wsgi"),
    "thread pool": ("uvicorn", "threaded"),
}
PATTERNS_WITHOUT_LEAKING_ROUTE = ("none", "garbage", "background", "every route")


def collect_report(setup, pattern, seed, requests):
    server_name, app = SETUPS[setup]
    with tempfile.TemporaryDirectory() as directory, serve_leaky(directory, server_name, seed, pattern, app) as server:
        send_requests(server.wait_until_ready(2).address, generate_paths(seed, requests))
        return read_suspects(server), server.run_cli("leaks").stdout.partition(": ")[2].splitlines()[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--setups", nargs="+", default=list(SETUPS)[:3], choices=SETUPS)
    parser.add_argument("--patterns", nargs="+", default=["block", "none"], help="see tests/apps/leaky.py")
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.runs)
    print(
        "| pattern | workers | runs | leaker first | size within 25% | median size | runs naming another | otherwise |"
    )
    print("|---|---|---|---|---|---|---|---|")
    for pattern in arguments.patterns:
        for setup in arguments.setups:
            sizes, false_positives, summaries = [], 0, set()
            for seed in seeds:
                suspects, summary = collect_report(setup, pattern, seed, arguments.requests)
                expected_route = None if pattern in PATTERNS_WITHOUT_LEAKING_ROUTE else get_leaking_route(seed)
                sizes += [
                    suspect["bytes_per_request"] for suspect in suspects[:1] if suspect["route"] == expected_route
                ]
                false_positives += any(suspect["route"] != expected_route for suspect in suspects)
                summaries |= set() if suspects else {summary.partition(",")[0]}
            expected_size = 1000 if pattern == "small block" else 16_000
            accurate_count, median_size = (
                sum(abs(size / expected_size - 1) <= 0.25 for size in sizes),
                statistics.median(sizes or [0]),
            )
            cells = (
                pattern,
                setup,
                len(seeds),
                len(sizes),
                accurate_count,
                f"{median_size:.0f}",
                false_positives,
                "; ".join(sorted(summaries)),
            )
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
