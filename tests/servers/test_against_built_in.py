"""Each scenario of real apps, under the server's own request limit and under ours with default settings."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from ..support import scenarios

# The scenario, and the server and number of workers for each row. A comment names the public report that it comes from.
SCENARIOS = {
    "token stream": [("gthread", 1), ("gevent", 1), ("asgi", 1), ("UvicornWorker", 1), ("uvicorn", 2)],
    "upload": [("gthread", 1), ("UvicornWorker", 1)],
    "BackgroundTask": [("asgi", 1), ("uvicorn", 2)],
    "task": [("asgi", 1), ("UvicornWorker", 1), ("uvicorn", 2)],
    "scheduler chosen by a lock": [("sync", 1), ("gthread", 3), ("uvicorn", 2)],
    "metrics port at import": [("gthread", 1)],
    "metrics port in lifespan": [("UvicornWorker", 1)],
    "periodic thread": [("gthread", 1), ("gevent", 1)],
    "periodic task": [("UvicornWorker", 1)],
    "APScheduler": [("sync", 1)],
    "APScheduler in lifespan": [("asgi", 1)],
    "call_later": [("UvicornWorker", 1)],
    "loop in a child process": [("UvicornWorker", 1)],
    "helper process with a port": [("UvicornWorker", 1)],
    "idle queue consumer": [("asgi", 1)],
    "process-wide settings": [("gthread", 1)],
    "thread": [("sync", 1), ("gevent", 1), ("UvicornWorker", 1), ("uvicorn", 2)],  # benoitc/gunicorn#3283
    "greenlet": [("gevent", 1)],  # benoitc/gunicorn#3283
    "thread pool": [("gthread", 1), ("gevent", 1)],  # benoitc/gunicorn#2510
    "process pool": [("gthread", 1)],  # benoitc/gunicorn#1824
    "subprocess": [("gevent", 1)],  # benoitc/gunicorn#2021
    "SIGTERM handler that exits": [("gthread", 1)],  # benoitc/gunicorn#2646
    "thread that never ends": [("sync", 2)],  # benoitc/gunicorn#2706
    "buffer flushed at exit": [("gthread", 1), ("uvicorn", 2)],  # unbit/uwsgi#2626
    "slow view": [("gevent", 1), ("uvicorn", 2)],  # benoitc/gunicorn#511
    "download": [("gthread", 1), ("uvicorn", 2)],  # Kludex/uvicorn#451
    "probes on a keep-alive connection": [("gthread", 1), ("UvicornWorker", 1)],  # amun-ai/hypha#932
}
ROWS = [(scenario, server_name, workers) for scenario, rows in SCENARIOS.items() for server_name, workers in rows]
IMPORT_DURATION = 2.0
# Seconds by which two start-ups may differ on a busy machine. It is below IMPORT_DURATION, so an extra start-up fails.
TOLERANCE = 1.9


@pytest.mark.parametrize(("scenario", "server_name", "workers"), ROWS)
@pytest.mark.smoke(only=lambda scenario, server_name, workers: (scenario, workers) == ("scheduler chosen by a lock", 1))
def test_recycle_loses_nothing_and_is_no_worse_than_the_built_in_limit(
    manage_server, directory, scenario, server_name, workers
):
    (directory / "ours").mkdir()
    (directory / "own").mkdir()
    common = ["--timeout", "10"] if scenario == "thread that never ends" else []
    keep_alive = scenario == "probes on a keep-alive connection"
    own_limit = ["--limit-max-requests" if server_name == "uvicorn" else "--max-requests", scenarios.LIMIT]
    start = partial(
        scenarios.start, server_name=server_name, scenario=scenario, workers=workers, import_duration=IMPORT_DURATION
    )
    servers = [
        manage_server(start(directory / "own", extra=[*common, *own_limit])),
        manage_server(start(directory / "ours", options=f"max_requests={scenarios.LIMIT}, jitter=0", extra=common)),
    ]
    with ThreadPoolExecutor() as threads:
        own, ours = threads.map(
            lambda server: scenarios.measure_recycle_cost(server, scenario, workers, keep_alive), servers
        )
    print(f"{scenario} | {server_name} x{workers} | {own} | {ours}")
    assert servers[1].read_events("recycle")
    assert ours.lost == 0
    assert ours.duplicate_count <= own.duplicate_count
    is_stop_first = scenario in scenarios.STOP_FIRST_SCENARIOS
    assert ours.max_latency <= (own.max_latency if is_stop_first else 0) + TOLERANCE
