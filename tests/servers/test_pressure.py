"""Memory usage stays below the limit of a simulated container, whose usage tracks the pool's real memory."""

from contextlib import ExitStack, contextmanager

import psutil
import pytest

from ..support.client import Load
from ..support.container import MIB, Container
from ..support.long_clients import LongClients
from ..support.server import is_alive, wait_for_exit, wait_until

REQUESTS_PER_MIB = 10  # requests to LEAK_PATH that leak 1 MiB
LEAK_PATH = "/leak/104.8576"


@pytest.fixture
def serve_in_container(serve, directory):
    """Return a function that serves resource_leaks in 512 MiB and returns (server, container, long-lived clients)."""
    with ExitStack() as stack:

        def serve_in_container(
            server_name, options="", *, other_usage_mib=0, visible=True, workers=4, env=(), **kwargs
        ):
            container = stack.enter_context(Container(directory, 512, other_usage_mib, visible))
            app = "resource_leaks:asgi" if server_name == "uvicorn" else "resource_leaks:wsgi"
            server = container.track(
                serve(server_name, options, workers=workers, app=app, env={"APP_CGROUPS": "1", **dict(env)}, **kwargs)
            )
            return server, container, stack.enter_context(LongClients(server))

        yield serve_in_container


@contextmanager
def suspend_workers(pids):
    workers = [psutil.Process(pid) for pid in pids]
    for worker in workers:
        worker.suspend()
    wait_until(lambda: all(worker.status() == psutil.STATUS_STOPPED for worker in workers), "the workers are suspended")
    yield
    for worker in workers:
        worker.resume()


def route_to_worker(server, pid):
    """Return a context manager that suspends every worker except `pid`, so that only `pid` accepts connections."""
    return suspend_workers(server.get_worker_pids() - {pid})


def run_on_each_worker(server, action):
    results = []
    for pid in server.get_worker_pids():
        with route_to_worker(server, pid):
            results.append(action())
    return results


def fill_container(server, container, fraction):
    """Leak equally in each worker until `container` is at `fraction` of its limit, to avoid waiting for a slow leak."""
    reading_count = len(container.readings)
    wait_until(lambda: len(container.readings) > reading_count + 3, "the container has been measured")
    kilobytes = (fraction - container.usage_fraction) * container.limit / len(server.get_worker_pids()) / 1000
    run_on_each_worker(server, lambda: server.get(f"/leak/{kilobytes}"))


def create_leak_load(server, mib_per_second):
    return Load(server.address, rate=mib_per_second * REQUESTS_PER_MIB, path=LEAK_PATH, keep_alive=False)


def wait_for_replacement(server, container, initial_pids):
    wait_until(lambda: initial_pids - server.get_worker_pids() or container.peak >= 1, "a worker is replaced", 90)
    assert container.peak < 1


@pytest.mark.parametrize(
    ("server_name", "path", "extra"),
    [("gthread", "/sse", []), ("uvicorn", "/sse", []), ("gthread", "/", ["--keep-alive", "75"])],
    ids=["gthread, event streams", "uvicorn, event streams", "idle connections"],
)
def test_reconnectable_connections_are_closed_before_the_container_limit(serve_in_container, server_name, path, extra):
    server, container, clients = serve_in_container(server_name, extra=extra)
    initial_pids = server.get_worker_pids()
    run_on_each_worker(server, lambda: clients.open_and_wait(path))
    fill_container(server, container, 0.82)
    assert {client.pid for client in clients} == initial_pids
    with create_leak_load(server, 4) as load:
        wait_for_replacement(server, container, initial_pids)
    assert not load.lost
    for client in clients:
        if not is_alive(client.pid):
            assert wait_until(lambda client=client: client.outcome, "the connection closes") == "ended"
            (event,) = [event for event in server.read_events("forced_close") if event["pid"] == client.pid]
            assert "the container is filling" in event["reason"]
            assert "background task" not in event["reason"]


def test_default_limit_counts_other_processes_in_the_container(serve_in_container):
    server, container, _ = serve_in_container("gthread", other_usage_mib=200)
    initial_pids = server.get_worker_pids()
    fill_container(server, container, 0.82)
    with create_leak_load(server, 4) as load:
        wait_for_replacement(server, container, initial_pids)
    assert not load.lost
    assert not server.read_log_events("pool_limit_too_low")


def test_fast_leak_with_a_slow_start_is_recycled_early_enough(serve_in_container):
    server, container, _ = serve_in_container("gthread", env={"APP_SETUP": "time.sleep(5)"})
    initial_pids = server.get_worker_pids()
    fill_container(server, container, 0.5)
    with create_leak_load(server, 10) as load:
        wait_for_replacement(server, container, initial_pids)
    assert not load.lost
    # Check only the first recycle: simulated usage briefly includes an exited worker, which affects the next recycle.
    assert server.read_events("start")[4]["at"] < server.read_events("drain")[0]["at"]


@pytest.mark.smoke
def test_request_with_unbounded_allocation_is_aborted_and_an_older_download_is_not(serve_in_container):
    server, container, clients = serve_in_container("gthread", "max_memory='100MiB'", workers=2, other_usage_mib=200)
    download = clients.open_and_wait("/ndjson")
    server.request_recycle(download.pid)
    wait_until(lambda: server.read_events("drain"), "the download's worker drains")
    with create_leak_load(server, 1) as load:
        with suspend_workers({download.pid}):  # an idle gthread worker accepts until its next heartbeat
            runaway = clients.open_and_wait("/runaway/25")
        wait_until(lambda: not is_alive(runaway.pid) or container.peak >= 1, "the allocating worker exits", 60)
    assert container.peak < 1
    assert (wait_until(lambda: runaway.outcome, "the connection closes"), download.outcome) == ("aborted", None)
    assert not load.lost
    assert "running requests aborted" in server.read_events("forced_close")[0]["reason"]


def test_infinite_responses_do_not_delay_recycling_a_worker_over_its_limit(serve):
    server = serve("gthread", "max_memory='80MiB', jitter=0, check_interval=0.1", workers=4, app="resource_leaks:wsgi")
    initial_pids = server.get_worker_pids()
    with LongClients(server) as clients:
        run_on_each_worker(server, lambda: (clients.open_and_wait("/ndjson"), server.get("/leak/57000")))
        with create_leak_load(server, 4) as load:
            wait_until(
                lambda: {event["pid"] for event in server.read_events("drain")} >= initial_pids,
                "all four workers drain",
                90,
            )
        assert [client.outcome for client in clients] == [None] * 4
    assert not load.lost
    assert max(event["sample"]["memory"] for event in server.read_events("drain")) < 1.5 * 80 * MIB


def test_hung_replacement_is_not_waited_for_while_the_container_fills(serve_in_container, directory):
    server, container, _ = serve_in_container("gthread", workers=2)
    initial_pids = server.get_worker_pids()
    fill_container(server, container, 0.72)
    (directory / "hang-import").touch()
    with create_leak_load(server, 8) as load:
        wait_for_replacement(server, container, initial_pids)
        wait_for_exit(server.read_events("hang-import")[0]["pid"])
    assert not load.lost
    server.wait_until_stable(2)


def test_container_memory_applies_when_the_cgroup_limit_is_hidden(serve_in_container):
    server, container, _ = serve_in_container(
        "sync", "container_memory='512MiB', check_interval=0.1", workers=2, visible=False
    )
    assert "(of 512.0MiB, from container_memory)" in server.log
    initial_pids = server.get_worker_pids()
    run_on_each_worker(server, lambda: server.get("/leak/180000"))
    server.assert_no_recycle(5)
    server.get("/leak/80000")  # from about 74% of the container to 89%
    wait_for_replacement(server, container, initial_pids)


def test_worker_whose_child_leaks_is_the_one_recycled(serve):
    server = serve(
        "sync", "pool_memory='200MiB', check_interval=0.1", app="resource_leaks:wsgi", env={"APP_HELPER": "1"}
    )
    parent_pid, other_pid = server.get_worker_pids()
    with route_to_worker(server, other_pid):
        server.get("/leak/30000")
    with route_to_worker(server, parent_pid):
        server.get("/child_leak/150")
    wait_for_exit(parent_pid)
    assert server.read_events("recycle")[0]["pid"] == parent_pid


def test_orphan_process_is_counted_and_logged(serve):
    options = "pool_memory='1GiB', check_interval=0.1"
    server = serve("sync", options, workers=1, app="resource_leaks:wsgi", env={"APP_HELPER": "1"})
    old_pid = int(server.get("/child_leak/100"))
    (helper,) = psutil.Process(old_pid).children()
    wait_until(lambda: helper.memory_info().rss > 100 * MIB, "the child process exceeds 100 MiB")
    server.request_recycle(old_pid)
    record = server.wait_for_log_event("orphan_process")
    assert (record.pid, f"pid {helper.pid} " in record.line) == (old_pid, True)
    wait_until(lambda: server.read_pool_state()["pool_usage"] > 100 * MIB, "pool_usage includes the orphan")
    helper.kill()
    wait_until(lambda: server.read_pool_state()["pool_usage"] < 100 * MIB, "pool_usage excludes the orphan")


def test_child_of_a_killed_worker_is_counted_and_listed_as_an_orphan(serve):
    server = serve("sync", "", workers=1, app="resource_leaks:wsgi", env={"APP_HELPER": "1"})
    worker = psutil.Process(int(server.get("/child_leak/50")))
    (helper,) = worker.children()
    wait_until(lambda: helper.memory_info().rss > 50 * MIB, "the child process exceeds 50 MiB")
    worker.kill()  # as gunicorn's --timeout does
    try:
        assert f"pid {helper.pid} " in server.wait_for_log_event("orphan_process").line
        assert f"an orphan process, pid {helper.pid} " in server.run_cli("list").stdout
        assert server.read_pool_state()["total_pss"] > 50 * MIB
    finally:
        helper.kill()


def test_gunicorn_dirty_worker_is_listed(serve):
    extra = ["--dirty-app", "gunicorn.dirty:DirtyApp", "--dirty-workers", "1"]
    server = serve("sync", "", workers=1, extra=extra)
    master = psutil.Process(server.pid)
    (dirty_worker,) = wait_until(lambda: {*master.children(recursive=True)} - {*master.children()}, "it has started")
    expected = f"a non-worker process, pid {dirty_worker.pid} "
    wait_until(lambda: expected in server.run_cli("list").stdout, "the dirty worker is listed")


def test_mapped_file_does_not_count_as_a_leak(serve):
    server = serve(
        "sync", "pool_memory='150MiB', max_growth='50MiB', check_interval=0.1", workers=1, app="resource_leaks:wsgi"
    )
    (pid,) = {int(server.get("/")) for _ in range(100)}
    server.assert_no_recycle(3)
    server.get("/map_file/300")
    assert psutil.Process(pid).memory_info().rss > 300 * MIB
    server.assert_no_recycle(10)
    server.get("/leak/60000")
    wait_for_exit(pid)
