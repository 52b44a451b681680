"""Start-first replacement, one worker at a time, and the behaviour when a replacement cannot start."""

import os
import signal
import time
from contextlib import ExitStack, closing
from functools import partial
from itertools import pairwise

import psutil
import pytest

from ..support import server as servers
from ..support.client import Load
from ..support.server import ASGI_SERVER_NAMES, SERVER_NAMES, get_external_entry, is_alive, wait_for_exit, wait_until


def get_event_times(server, kind, pid=None):
    return [entry["at"] for entry in server.read_events(kind) if pid in (None, entry["pid"])]


def get_serving_pids(server):
    return {record["pid"] for record in server.read_records() if record["state"] in ("running", "waiting")}


@pytest.mark.compat
@pytest.mark.parametrize("server_name", SERVER_NAMES)
@pytest.mark.parametrize("is_external_entry", [False, True], ids=["middleware", "hook-or-factory"])
def test_old_worker_serves_until_its_replacement_is_ready(serve, directory, server_name, is_external_entry):
    worker_count = 2 if server_name == "uvicorn" else 1
    server = serve(
        server_name,
        "max_age='1h'",
        workers=worker_count,
        entry=get_external_entry(server_name) if is_external_entry else "middleware",
    )
    initial_pids = server.get_worker_pids()
    (directory / "slow-import").touch()
    server.request_recycle(old_pid := min(initial_pids))
    wait_until(
        lambda: any(entry["pid"] in server.get_worker_pids() - initial_pids for entry in server.read_events("import")),
        "the replacement imports the app",
    )
    wait_until(lambda: int(server.get("/")) == old_pid, "the old worker responds")
    assert len(server.get_worker_pids()) == worker_count + 1
    (directory / "slow-import").unlink()
    wait_for_exit(old_pid)  # with no traffic
    server.wait_until_stable(worker_count)
    assert len(server.read_events("import")) == worker_count + 1


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("server_name", "entry"), [("gthread", "middleware"), ("gthread", "hook"), ("uvicorn", "middleware")]
)
def test_each_recycle_takes_one_import_and_one_drain(serve, server_name, entry):
    server = serve(server_name, "max_age='1h'", entry=entry, workers=3)
    for _ in range(3):
        server.request_recycle(
            newest_pid := max(server.read_records(), key=lambda record: record["start_ticks"])["pid"]
        )
        wait_for_exit(newest_pid)
        server.wait_until_stable(3)
    assert (len(server.read_events("import")), len(server.read_events("drain"))) == (6, 3)


@pytest.mark.parametrize(
    ("server_name", "entry"), [("gthread", "middleware"), ("gthread", "hook"), ("uvicorn", "middleware")]
)
def test_recycle_queue_continues_after_its_first_worker_is_killed(serve, server_name, entry):
    server = serve(server_name, "max_age='1h'", workers=4, entry=entry, env={"APP_SETUP": "time.sleep(3)"})
    initial_pids = server.get_worker_pids()
    for pid in initial_pids:
        server.request_recycle(pid)
    wait_until(lambda: len(server.read_events("import")) == 5, "the first replacement starts")
    recycling_pid = min(
        (record for record in server.read_records() if record["reason"]), key=lambda record: record["not_before"]
    )["pid"]
    os.kill(recycling_pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, initial_pids)), "all initial workers have exited", 90)
    server.wait_until_stable(4)
    # Three workers survive the kill, and at least four serve from the first replacement on. Starts are sequential.
    changes = sorted(
        [(timestamp, 1) for timestamp in get_event_times(server, "start")[4:]]
        + [(timestamp, -1) for timestamp in get_event_times(server, "drain")]
    )
    count = 3
    for _, change in changes:
        count += change
        assert count >= 4
    assert len(get_event_times(server, "import")) == 8
    assert all(later - earlier >= 3 for earlier, later in pairwise(get_event_times(server, "import")[4:]))


def test_idle_connections_do_not_make_new_clients_wait(serve):
    server = serve("gevent", "max_age='1h', drain_timeout=300", workers=1, extra=["--keep-alive", "75"])
    with ExitStack() as stack:
        (old_pid,) = {int(server.get("/", stack.enter_context(closing(server.connect())))) for _ in range(5)}
        with Load(server.address, rate=100, keep_alive=False) as load:
            server.request_recycle(old_pid)
            wait_until(lambda: load.pids - {old_pid}, "the replacement responds")
            wait_until(lambda: server.read_events("drain"), "the old worker drains")
        assert is_alive(old_pid)
    assert not load.lost
    assert get_event_times(server, "start")[1] < get_event_times(server, "drain")[0]
    wait_for_exit(old_pid)


@pytest.mark.parametrize("server_name", SERVER_NAMES)
@pytest.mark.parametrize("lifespan", [True, False], ids=["default", "no-lifespan"])
def test_no_client_waits_for_warmup(serve, directory, server_name, lifespan):
    lifespan_off_flags = {"uvicorn": ["--lifespan", "off"], "asgi": ["--asgi-lifespan", "off"]}
    extra = [] if lifespan else lifespan_off_flags.get(server_name, ["--preload"])
    options = "max_age='1h', warmup=lambda: (record_event('warming'), wait_while('slow-views'))"
    server = serve(server_name, options, extra=extra)
    initial_pids = server.get_worker_pids()
    (directory / "slow-views").touch()
    server.request_recycle(old_pid := min(initial_pids))
    wait_until(lambda: len(server.read_events("warming")) == 3, "the replacement warms up")
    load = Load(server.address, rate=100, seconds=1, keep_alive=False).run()
    assert not load.lost
    assert load.pids <= initial_pids
    assert not server.read_events("drain")
    (directory / "slow-views").unlink()
    wait_for_exit(old_pid)


FAILURES = [
    *((server_name, get_external_entry(server_name), "fail-import") for server_name in SERVER_NAMES),
    *((server_name, "middleware", "fail-lifespan") for server_name in ASGI_SERVER_NAMES),
    *((server_name, "middleware", "fail-warmup") for server_name in ("sync", "UvicornWorker", "uvicorn")),
]


@pytest.mark.compat
@pytest.mark.parametrize(("server_name", "entry", "flag"), FAILURES)
@pytest.mark.smoke(only=lambda server_name, entry, flag: (server_name, flag) == ("uvicorn", "fail-lifespan"))
def test_replacement_that_cannot_start_is_retried(serve, directory, server_name, entry, flag):
    warmup = ", warmup=lambda: fail_if('fail-warmup')" if flag == "fail-warmup" else ""
    server = serve(server_name, "max_age='1h'" + warmup, entry=entry)
    initial_pids = server.get_worker_pids()
    (directory / flag).touch()
    with Load(server.address, rate=50) as load:
        server.request_recycle(old_pid := min(initial_pids))
        server.wait_for_log_event("replacement_failed", 3)
        assert get_serving_pids(server) == initial_pids
        (directory / flag).unlink()
        wait_for_exit(old_pid)
        server.wait_until_stable(2)
    assert not load.lost
    assert "the database is down" in server.log
    starts = get_event_times(server, "import")[2:6]
    assert all(
        later - earlier >= min_delay for (earlier, later), min_delay in zip(pairwise(starts), (1, 2, 4), strict=True)
    )


@pytest.mark.parametrize(("entry", "flag"), [("hook", "fail-import"), ("middleware", "fail-warmup")])
def test_failure_at_first_start_still_stops_the_server(manage_server, directory, entry, flag):
    (directory / flag).touch()
    warmup = "warmup=lambda: fail_if('fail-warmup')" if entry == "middleware" else ""
    assert manage_server(servers.start(directory, "sync", warmup, entry=entry, workers=1)).process.wait(30) == 3


@pytest.mark.parametrize("entry", ["middleware", "hook"])
def test_concurrent_drains_are_limited(serve, entry):
    server = serve("gthread", "max_age='1h', drain_timeout=300", entry=entry, workers=1, extra=["--keep-alive", "75"])
    recycled_pids = set()

    def get_new_worker_pids(connection):
        """Return the pid that responds on `connection` as a set, which is empty if that pid was already recycled.

        An idle gthread worker accepts until its next heartbeat. If it is draining, it responds and disconnects.
        """
        return {int(server.get("/", connection))} - recycled_pids

    with ExitStack() as stack:
        for count in range(1, 5):
            connection = stack.enter_context(closing(server.connect()))
            (pid,) = wait_until(partial(get_new_worker_pids, connection), "the new worker has the connection")
            recycled_pids.add(pid)
            server.request_recycle(pid)
            wait_until(lambda count=count: len(server.read_events("recycle")) == count, "the recycle starts")
            wait_until(lambda count=count: len(server.read_events("drain")) == min(count, 3), "the worker drains")
        time.sleep(1.2)  # the fourth worker must not start draining in this interval
        assert (len(server.get_worker_pids()), len(server.read_events("drain"))) == (4, 3)
    wait_until(lambda: len(server.read_events("drain")) >= 4, "the fourth worker drains")
    server.wait_until_stable(1)


@pytest.mark.parametrize("entry", ["hook", "middleware"])
@pytest.mark.smoke(only=lambda entry: entry == "middleware")
def test_workers_of_another_user_are_recycled_start_first(serve, directory, entry):
    if os.geteuid():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("changing user needs root")
    # The standard library may be readable only by root, so the master imports every module that a worker needs.
    kwargs = {"extra": ["--user", "nobody", "--preload"], "config": "import hashlib, worker_killer._killers.gunicorn"}
    server = serve("gthread", "max_requests=50", entry=entry, env=servers.copy_code_for_any_user(directory), **kwargs)
    assert {psutil.Process(pid).username() for pid in server.get_worker_pids()} == {"nobody"}
    with Load(server.address, rate=200) as load:
        wait_until(lambda: len(load.pids - server.get_worker_pids()) >= 3, "three workers are replaced")
    assert not load.lost
    assert all(
        start < drain
        for start, drain in zip(get_event_times(server, "start")[2:], get_event_times(server, "drain"), strict=False)
    )
    server.wait_until_stable(2)
    assert next(directory.glob("state/*/*/history")).owner() == "nobody"


@pytest.mark.parametrize("fault", ["file", "symlink", "open to others"])
def test_unusable_state_directory_falls_back_to_draining(serve, directory, fault):
    root = directory / "state" / f"worker-killer-{os.geteuid()}"
    (directory / "elsewhere").mkdir(0o700)
    root.parent.touch() if fault == "file" else root.parent.mkdir()
    if fault == "symlink":
        root.symlink_to(directory / "elsewhere")
    elif fault == "open to others":
        root.mkdir()
        root.chmod(0o777)
    server = serve("gthread", "max_requests=50")
    with Load(server.address, rate=200) as load:
        wait_until(lambda: len(load.pids - server.get_worker_pids()) >= 3, "three workers are replaced")
    assert not load.lost
    assert len(server.read_log_events("state_directory_unusable")) == 1
    assert not list(directory.rglob("pool.*"))
