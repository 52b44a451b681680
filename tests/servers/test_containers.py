"""Container memory limits, read from fake cgroup trees, and the `pool_memory` limit."""

import psutil
import pytest

from ..support.container import MIB, V2_ROOT_MOUNT, make_v2_files, write_cgroup_tree
from ..support.server import wait_for_exit, wait_until


@pytest.fixture
def set_container_memory(directory):
    """Return a function that writes `limit`, `used` and `cache`, in MiB, to the app's fake cgroup tree."""
    return lambda limit, used, cache=0: write_cgroup_tree(
        directory / "root", "0::/\n", V2_ROOT_MOUNT, make_v2_files("", limit, used, cache)
    )


LARGE_APP_ENV = {"APP_CGROUPS": "1", "APP_SETUP": "retained.append(b'x' * 280 * MIB)"}


def test_worker_stops_first_without_free_memory_for_a_replacement(serve, set_container_memory):
    set_container_memory(1024, 850)
    server = serve("gthread", "max_age='1h'", env=LARGE_APP_ENV)
    server.request_recycle(old_pid := min(server.get_worker_pids()))
    wait_for_exit(old_pid)
    server.wait_until_stable(2)
    assert server.read_events("exit")[0]["at"] < server.read_events("import")[2]["at"]
    (record,) = server.read_log_events("stop_first_for_memory")
    assert (record.pid, "174.0MiB of 1.00GiB" in record.line) == (old_pid, True)


def test_page_cache_counts_as_free_memory(serve, set_container_memory):
    set_container_memory(1024, 1000, cache=500)
    server = serve("gthread", "max_age='1h'", env=LARGE_APP_ENV, workers=1)
    server.request_recycle(old_pid := min(server.get_worker_pids()))
    wait_for_exit(old_pid)
    assert server.read_events("start")[1]["at"] < server.read_events("drain")[0]["at"]


def test_only_worker_without_memory_for_two_is_recycled_stop_first(serve, set_container_memory):
    set_container_memory(1024, 850)
    server = serve("gthread", "max_memory='400MiB', check_interval=0.1", env=LARGE_APP_ENV, workers=1)
    old_pid = int(server.get("/leak/150000"))
    server.wait_for_log_event("stop_first_for_memory")
    wait_for_exit(old_pid)
    assert server.read_events("exit")[0]["at"] < server.wait_until_ready(2).read_events("import")[1]["at"]


def test_nearly_full_container_does_not_wait_for_three_samples(serve, set_container_memory):
    set_container_memory(4096, 4000)
    options = "max_memory='80MiB', limiters=lambda sample: record_event('passed', memory=sample.memory)"
    server = serve("gthread", options, env={"APP_CGROUPS": "1"}, workers=1)
    wait_for_exit(int(server.get("/leak/100000")))
    assert not [entry for entry in server.read_events("passed") if entry["memory"] > 80 * MIB]


def test_leaking_worker_is_recycled_before_routine_recycles(serve, directory):
    server = serve("gthread", "max_memory='80MiB', check_interval=0.1", workers=4, entry="hook")
    (directory / "slow-import").touch()
    initial_pids = server.get_worker_pids()
    for pid in initial_pids:
        server.request_recycle(pid)
    wait_until(lambda: len(server.read_events("recycle")) == 4, "four recycles are queued")
    leaking_pid = int(server.get("/leak/100000"))
    wait_until(
        lambda: any(record["exceeds_memory_limit"] for record in server.read_records()),
        "the leaking worker exceeds max_memory",
    )
    (directory / "slow-import").unlink()
    wait_until(lambda: not initial_pids & server.get_worker_pids(), "all four have exited")
    assert server.read_events("drain")[0]["pid"] == leaking_pid
    server.wait_until_stable(4)


def test_pool_memory_counts_shared_pages_once(serve):
    env = {"APP_SETUP": "retained.append(bytearray(b'x' * 200 * MIB))"}
    server = serve("sync", "pool_memory='500MiB', check_interval=0.1", workers=4, extra=["--preload"], env=env)
    server.assert_no_recycle()
    assert not server.read_pool_state()["has_headroom"]
    dirty_pids = set()
    wait_until(
        lambda: dirty_pids.add(int(server.get("/dirty"))) or len(dirty_pids) == 2, "two workers have their own copy"
    )
    (event,) = wait_until(lambda: server.read_events("recycle"), "one is recycled")
    assert event["pid"] in dirty_pids
    assert event["reason"].startswith("pool_memory")


@pytest.mark.smoke
def test_default_pool_memory_comes_from_the_container_and_recycles_the_largest_worker(serve, set_container_memory):
    set_container_memory(400, 100)
    server = serve("sync", "check_interval=0.1", env={"APP_CGROUPS": "1"})
    assert "pool_memory=340.0MiB" in server.log
    smaller_pid = int(server.get("/leak/100000"))
    server.assert_no_recycle(5)
    assert server.read_pool_state()["has_headroom"]  # PSS is therefore rarely measured until the next leak.
    psutil.Process(smaller_pid).suspend()
    larger_pid = int(server.get("/leak/250000"))
    psutil.Process(smaller_pid).resume()
    wait_for_exit(larger_pid)
    server.wait_until_stable(2, stable_duration=1)
    assert [event["pid"] for event in server.read_events("recycle")] == [larger_pid]


def test_unattainable_pool_memory_causes_no_recycle_loop(serve):
    server = serve("sync", "pool_memory='10MiB', check_interval=0.1")
    server.assert_no_recycle(20)
    assert len(server.read_log_events("pool_limit_too_low")) == 1
    wait_for_exit(int(server.get("/leak/50000")))
