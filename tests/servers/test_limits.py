"""Each limit triggers a recycle on a real server when it is exceeded, and not otherwise."""

import re
import time

import psutil
import pytest

from ..support.client import Load
from ..support.server import SERVER_NAMES, wait_for_exit, wait_until

MIB = 1024**2
BASE_OPTIONS = "check_interval=0.1, jitter=0, "


@pytest.mark.parametrize("server_name", ["gthread", "uvicorn"])
def test_leaking_workers_are_recycled_on_the_third_sample_over_max_memory(serve, server_name):
    spy_limiter = "limiters=lambda sample: record_event('sample', memory=sample.memory)"
    server = serve(server_name, f"max_memory='60MiB', jitter=0, {spy_limiter}")
    with Load(server.address, rate=50, path="/leak/256") as load:
        wait_until(lambda: len(load.pids - server.get_worker_pids()) >= 5, "five workers have been replaced", 90)
    assert not load.lost
    assert server.read_pool_state()["early_recycle_count"] == 0
    for event in server.read_events("recycle"):
        # Custom limiters receive every sample except the one that triggers the recycle.
        earlier_samples = [
            sample
            for sample in server.read_events("sample")
            if sample["pid"] == event["pid"] and sample["at"] < event["at"]
        ]
        assert sum(sample["memory"] > 60 * MIB for sample in earlier_samples) == 2
        assert re.fullmatch(r"max_memory: .*iB exceeds the limit of 60.0MiB", event["reason"])


def test_preloaded_workers_get_independent_jitter_without_changing_random_state(serve):
    setup = "import random; random.seed(7); state = random.getstate(); random.seed = lambda *_: None"
    options = "max_requests=1000000, on_event=lambda event: record_event('random', same=random.getstate() == state)"
    # gunicorn and the random module both reseed after a fork; this app then restores its own state.
    setup += "; os.register_at_fork(after_in_child=lambda: random.setstate(state))"
    server = serve("sync", options, workers=4, extra=["--preload"], env={"APP_SETUP": setup})
    limits = {int(limit) for limit in re.findall(r"max_requests=(\d+)", server.log)}
    assert len(limits) >= 3
    assert all(900000 <= limit <= 1000000 for limit in limits)
    wait_until(lambda: len(server.read_events("random")) == 4, "each worker has checked its random state")
    assert all(entry["same"] for entry in server.read_events("random"))


def test_freed_spike_and_untouched_mapping_cause_no_recycle(serve, directory):
    spike_ending_limiter = (
        f"lambda s: Path('{directory}/spike').unlink(missing_ok=True) if s.memory > 300 * MIB else None"
    )
    server = serve("gthread", f"max_memory='100MiB', limiters={spike_ending_limiter}", workers=1)
    (directory / "spike").touch()
    server.get("/spike/300")
    server.get("/reserve/4096")
    server.assert_no_recycle(samples=4)


@pytest.mark.compat
@pytest.mark.parametrize("server_name", SERVER_NAMES)
@pytest.mark.smoke(only=lambda server_name: server_name == "gevent")
def test_background_leak_is_recycled_without_traffic(serve, server_name):
    server = serve(
        server_name, BASE_OPTIONS + "max_memory='100MiB'", extra=[] if server_name == "uvicorn" else ["--preload"]
    )
    wait_for_exit(int(server.get("/leak_slowly/120")))
    server.wait_until_stable(2)


def test_limit_below_the_baseline_is_raised_with_one_error(serve):
    server = serve("gthread", BASE_OPTIONS + "max_memory='10MiB'")
    server.assert_no_recycle()
    (record,) = server.read_log_events("max_memory_too_low")
    assert re.search(r"\[ERROR\].*rss=\d\d\.\dMiB.*max_memory=10.0MiB", record.line)
    wait_for_exit(int(server.get("/leak/30000")))


def test_fast_leak_from_the_first_request_is_excluded_from_the_baseline(serve):
    server = serve("sync", BASE_OPTIONS + "max_memory='60MiB'", workers=1)
    pids = set()

    def send_leaking_request():
        """Leak up to 200 MiB/s. Requests are sequential because a loaded machine cannot sustain that rate."""
        pids.add(server.get("/leak/20972"))
        time.sleep(0.08)
        return len(pids) >= 4

    wait_until(send_leaking_request, "three workers have been replaced", 90)
    assert not server.read_log_events("max_memory_too_low")
    assert all("limit of 60.0MiB" in event["reason"] for event in server.read_events("recycle"))


def test_recycles_back_off_when_workers_plateau_over_max_memory(serve):
    # The timer starts at the start event. If started at import, the allocation could join a slow worker's baseline.
    delayed_allocation_callback = (
        "lambda event: on_event(event) or event.kind == 'start' and threading.Timer(0.5, leak, [63000]).start()"
    )
    server = serve("sync", f"check_interval=0.3, max_memory='60MiB', on_event={delayed_allocation_callback}", workers=1)
    server.wait_for_log_text("backing off for 4.0s", timeout=90)
    wait_until(lambda: len(server.read_events("recycle")) >= 4, "the event follows the log line")
    third, fourth = server.read_events("recycle")[2:4]
    assert fourth["at"] - third["at"] > 2


def test_excluded_paths_are_not_counted_but_max_memory_applies(serve):
    server = serve(
        "gthread", BASE_OPTIONS + "max_requests=5, max_memory='80MiB', exclude=['/health', '/leak/*']", workers=1
    )
    (pid,) = {int(server.get("/health")) for _ in range(20)}
    server.assert_no_recycle(samples=3)
    server.get("/leak/100000")
    wait_for_exit(pid)
    (event,) = server.read_events("recycle")
    assert event["reason"].startswith("max_memory")
    assert event["sample"]["requests"] == 0


@pytest.mark.parametrize("limit", ["40MiB", "50%"])
def test_max_growth_counts_copy_on_write_pages_after_warmup(serve, limit):
    setup = "retained.append(bytearray(b'x' * 200 * MIB))"
    server = serve(
        "sync", BASE_OPTIONS + f"max_growth='{limit}'", workers=1, extra=["--preload"], env={"APP_SETUP": setup}
    )
    (pid,) = {int(server.get("/")) for _ in range(100)}
    server.assert_no_recycle(samples=5)
    initial_rss = psutil.Process(pid).memory_info().rss
    server.get("/dirty")
    wait_for_exit(pid)
    (event,) = server.read_events("recycle")
    assert event["reason"].startswith("max_growth")
    assert event["sample"]["memory"] < initial_rss + 20 * MIB


def test_max_growth_ignores_memory_allocated_during_warmup(serve):
    server = serve("sync", BASE_OPTIONS + "max_growth='20MiB'", workers=1)
    server.get("/leak/60000")
    for _ in range(100):
        server.get("/")
    server.assert_no_recycle()


@pytest.mark.parametrize(
    ("options", "path", "reason"),
    [
        ("max_age='1s'", "/", r"max_age: \d\.\ds reached the limit of 1.0s"),
        ("limiters=lambda sample: sample.requests and 'it\\nserved'", "/", r"limiter: it\\nserved"),
        ("", "/retire", "retire: the test asked"),
    ],
)
def test_age_limiter_and_retire_each_recycle_with_their_reason(serve, options, path, reason):
    server = serve("gthread", BASE_OPTIONS + options, workers=1)
    wait_for_exit(pid := int(server.get(path)))
    assert re.fullmatch(reason, server.read_events("recycle")[0]["reason"])
    record = server.read_log_events("recycle")[0]
    assert record.pid == pid
    assert re.search(rf"{reason} .*age=.*s requests=\d rss=.*MiB", record.line)
    for kind in ("start", "limit", "recycle", "drain", "exit"):
        assert [event["pid"] for event in server.read_events(kind)].count(pid) == 1


def test_heap_trim_prevents_a_recycle_for_fragmentation_but_not_for_a_leak(serve):
    spy_limiter = "limiters=lambda sample: sample.memory > 150 * MIB and record_event('over')"
    # Prevent sampling until the request has freed its blocks, regardless of its duration.
    setup = "sys.setswitchinterval(60)"
    server = serve(
        "sync", f"check_interval=0.5, max_memory='150MiB', {spy_limiter}", workers=1, env={"APP_SETUP": setup}
    )
    worker = psutil.Process(int(server.get("/fragment/50000")))
    wait_until(lambda: server.read_events("over"), "a sample exceeds max_memory")
    wait_until(lambda: worker.memory_info().rss < 100 * MIB, "the heap is trimmed")
    server.assert_no_recycle(samples=4)
    server.get("/leak/200000")
    wait_for_exit(worker.pid)


def test_dry_run_environment_variable_overrides_the_argument(serve):
    server = serve("sync", "max_requests=2, dry_run=False", workers=1, env={"WORKER_KILLER_DRY_RUN": "1"})
    pids = {server.get("/") for _ in range(5)}
    server.wait_for_log_event("dry_run_recycle")
    server.assert_no_recycle(samples=2)
    assert {server.get("/")} == pids
    assert len(server.read_log_events("dry_run_recycle")) == len(server.read_events("limit")) == 1


def test_memory_sampling_resumes_after_an_exception(serve, directory):
    setup = "from worker_killer._system import memory; read_rss = memory.read_rss; "
    setup += "memory.read_rss = lambda pid: fail_if('no-probe') or read_rss(pid)"
    server = serve("sync", BASE_OPTIONS + "max_memory='80MiB'", workers=1, env={"APP_SETUP": setup})
    (directory / "no-probe").touch()
    server.wait_for_log_event("exception_ignored")
    pid = int(server.get("/leak/100000"))
    (directory / "no-probe").unlink()
    wait_for_exit(pid)


def test_limiter_and_callback_exceptions_are_logged_once_and_ignored(serve):
    server = serve(
        "sync", BASE_OPTIONS + "max_requests=3, limiters=lambda s: 1 / 0, on_event=lambda e: sys.exit()", workers=1
    )
    server.wait_for_log_event("exception_ignored", 2)
    time.sleep(0.3)
    first, second = server.read_log_events("exception_ignored")
    assert ("on_event" in first.line, "limiter <lambda>" in second.line) == (True, True)
    wait_for_exit(min(int(server.get("/")) for _ in range(3)))
