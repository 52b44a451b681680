"""Poll the route report of real apps under load: python -m benchmarks.routes [--minutes 10] [--only TEXT]"""

import argparse
import http.client
import itertools
import json
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from tests.support.server import ROOT, Server, build_command

RATE, POLL_INTERVAL = 20, 40
PATHS = {
    "wagtail_site": ("/search/?query=home", "/", "/django-admin/login/"),
    "shop": ("/search?query=name", "/customers/7", "/orders"),
}
SETUPS = [("wagtail_site", "sync"), ("wagtail_site", "gthread"), ("wagtail_site", "uvicorn"), ("shop", "uvicorn")]
CASES = [("objects", "random"), ("", "random"), ("objects", "fixed"), ("", "fixed"), ("bytes", "random")]


def create_site(directory):
    subprocess.run(
        [Path(sys.executable).with_name("wagtail"), "start", "cms", directory], check=True, capture_output=True
    )
    subprocess.run([sys.executable, "manage.py", "migrate"], cwd=directory, check=True, capture_output=True)


def send_requests(server, paths, seconds):
    """Request `paths` at RATE per second for `seconds`, open loop, with one connection per request."""

    def send_get(path):
        with closing(http.client.HTTPConnection(*server.address, timeout=120)) as connection:
            return server.get(path, connection)

    started_at = time.monotonic()
    with ThreadPoolExecutor(16) as executor:
        futures = []
        for number, path in zip(range(int(RATE * seconds)), paths, strict=False):
            time.sleep(max(0, started_at + number / RATE - time.monotonic()))
            futures.append(executor.submit(send_get, path))
    for future in futures:
        future.result()


def run_case(site, app, server_name, leak, order, arguments):
    rng = random.Random(arguments.seed)
    paths = itertools.cycle(PATHS[app]) if order == "fixed" else iter(lambda: rng.choice(PATHS[app]), None)
    env = {"LEAK": leak, "PYTHONPATH": f"{ROOT}:{ROOT}/benchmarks/apps:{site}"}
    command = build_command(server_name, arguments.workers, f"{app}:{'asgi' if server_name == 'uvicorn' else 'wsgi'}")
    polls = []
    with tempfile.TemporaryDirectory() as directory, Server(directory, command, env) as server:
        server.wait_for_log_text(": max_memory=", arguments.workers, timeout=300)
        load = threading.Thread(target=send_requests, args=(server, paths, 60 * arguments.minutes))
        started_at = time.monotonic()
        load.start()
        while load.is_alive():
            load.join(POLL_INTERVAL)
            polls.append((time.monotonic() - started_at, json.loads(server.run_cli("leaks", "--json").stdout)))
        if arguments.keep:
            shutil.copytree(
                f"{directory}/state", f"{arguments.keep}/{app}-{server_name}-{leak}-{order}", dirs_exist_ok=True
            )
    leaking_route = PATHS[app][0].partition("?")[0] if leak else None
    false_positives = sum(any(suspect["route"] != leaking_route for suspect in suspects) for _, suspects in polls)
    detections = [
        (at, suspect["bytes_per_request"])
        for at, suspects in polls
        for suspect in suspects
        if suspect["route"] == leaking_route
    ]
    detection_cells = (
        (len(detections), f"{detections[0][0]:.0f} s", f"{detections[-1][1]:,}") if detections else (0, "", "")
    )
    print(
        "|",
        " | ".join(map(str, (app, server_name, leak or "none", order, len(polls), false_positives, *detection_cells))),
        "|",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--at-once", type=int, default=4, help="number of concurrent servers")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", nargs="+", default=[""], help="such as 'gthread objects fixed'")
    parser.add_argument("--keep", help="output directory for a copy of each pool's state directory")
    arguments = parser.parse_args()
    runs = [(*setup, *case) for case in CASES for setup in SETUPS]
    runs = [case for case in runs if any(text in " ".join(part or "none" for part in case) for text in arguments.only)]
    print("| app | workers | leak | order | polls | naming an innocent route | naming the leak | first after | bytes |")
    print("|---|---|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as site, ThreadPoolExecutor(arguments.at_once) as executor:
        create_site(site)
        list(executor.map(lambda case: run_case(site, *case, arguments), runs))


if __name__ == "__main__":
    main()
