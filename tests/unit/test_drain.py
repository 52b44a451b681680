"""The timeout of each kind of open work, and how that work is terminated."""

import asyncio
from contextlib import nullcontext

import pytest

from worker_killer._core.cancellation import hold
from worker_killer._core.counter import RequestCounter, Stream
from worker_killer._killers.base import Capabilities
from worker_killer._pool.commands import DrainOrder, ShedLevel
from worker_killer._worker import drain as drain_module
from worker_killer._worker.drain import Drain

from .fakes import NOW, FakeClock, FakeServer, make_settings
from .helpers import get_events

ROUTINE = DrainOrder()
ONLY_WORKER = DrainOrder(is_only_worker=True)
LAST_ACCEPTING = DrainOrder(is_only_worker=True, is_last_accepting=True)


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(drain_module, "time", clock := FakeClock())
    return clock


@pytest.fixture
def server():
    return FakeServer(None)


@pytest.fixture
def drain(server, clock):
    return Drain(server, RequestCounter(), make_settings().drain_timeout)


@pytest.fixture
def run_drain(drain, clock):
    """Return a function that drains on the fake clock, and returns the duration. `actions` maps seconds to calls."""

    def run_drain(order=ROUTINE, actions=None, shed_level=ShedLevel.NOTHING):
        started_at = clock.now
        drain.begin(started_at, order)
        while not drain.is_finished(shed_level):
            clock.now += 0.5
            assert clock.now - started_at < 2000, "the drain never finishes"
            (actions or {}).get(clock.now - started_at, lambda: None)()
        return pytest.approx(clock.now - started_at, abs=1.1)

    return run_drain


def open_request(server, duration):
    """Open a request, and return the `actions` that finish it after `duration` seconds."""
    server.request_count = 1
    return {duration: lambda: setattr(server, "request_count", 0)}


def test_request_that_finishes_within_ten_minutes_is_not_aborted(drain, run_drain, server, caplog):
    assert run_drain(actions=open_request(server, 590)) == 590
    assert (server.calls, {record.levelname for record in caplog.records}) == ([], {"INFO"})
    assert drain.format_abandoned_work(ShedLevel.NOTHING) == ""


def test_drain_within_a_custom_graceful_timeout_is_not_logged_as_slow(run_drain, server, caplog):
    server.capabilities = Capabilities(custom_graceful_timeout=120)
    assert (run_drain(actions=open_request(server, 120)), get_events(caplog)) == (120, [])


def test_long_drain_is_logged_at_growing_intervals(run_drain, server, caplog):
    run_drain(actions=open_request(server, 590))
    assert get_events(caplog) == ["drain_slow"] * 3
    expected_durations = [("34.0s", "9.4m"), ("2.3m", "7.7m"), ("9.1m", "53.5s")]
    for message, (elapsed, remaining) in zip(caplog.messages, expected_durations, strict=True):
        assert elapsed in message
        assert remaining in message


@pytest.mark.parametrize(
    ("capabilities", "order", "seconds"),
    [
        pytest.param(Capabilities(), ONLY_WORKER, 600, id="default"),
        pytest.param(Capabilities(request_timeout=900), ONLY_WORKER, 900, id="longer server timeout"),
        pytest.param(Capabilities(builtin_recycle_timeout=60), LAST_ACCEPTING, 60, id="clients are waiting"),
    ],
)
def test_endless_request_is_aborted(drain, run_drain, server, capabilities, order, seconds):
    server.request_count, server.capabilities = 1, capabilities
    assert run_drain(order) == seconds
    assert server.calls == ["abort_requests"]
    assert drain.format_abandoned_work(ShedLevel.NOTHING)


@pytest.mark.parametrize(
    ("order", "graceful_timeout", "is_websocket", "seconds"),
    [
        (ROUTINE, 0, True, 30),
        (ROUTINE, 120, False, 120),
        (ONLY_WORKER, 0, True, 10),
        (LAST_ACCEPTING, 0, False, 10),
        (LAST_ACCEPTING, 0, True, 0),
    ],
)
def test_stream_opened_twenty_seconds_ago_is_closed(run_drain, server, order, graceful_timeout, is_websocket, seconds):
    server.capabilities = Capabilities(custom_graceful_timeout=graceful_timeout)
    server.open_stream(NOW - 20, is_websocket)
    assert run_drain(order) == seconds
    assert (server.streams, server.calls) == ([], [])


@pytest.mark.parametrize(("order", "seconds"), [(ONLY_WORKER, 31), (LAST_ACCEPTING, 2.5)])
def test_idle_connection_is_closed(run_drain, server, order, seconds):
    server.connection_count = 1
    assert run_drain(order) == seconds


@pytest.mark.parametrize(("level", "seconds"), [(ShedLevel.BACKGROUND, 2.5), (ShedLevel.REQUESTS, 0.5)])
def test_idle_connection_does_not_delay_a_drain_that_may_abort_requests(run_drain, server, level, seconds):
    server.connection_count = 1
    assert run_drain(shed_level=level) == seconds


@pytest.mark.parametrize(("level", "seconds"), [(ShedLevel.BACKGROUND, 100), (ShedLevel.REQUESTS, 0)])
def test_requests_are_aborted_only_from_their_own_shed_level(run_drain, server, level, seconds):
    assert run_drain(actions=open_request(server, 100), shed_level=level) == seconds
    assert server.calls == ([] if seconds else ["abort_requests"])


def test_task_started_during_the_drain_has_its_own_timeout(drain, run_drain, server):
    tasks = {"started before the drain"}
    drain.background.find_started_by_requests = lambda: set(tasks)
    actions = open_request(server, 100) | {99.5: lambda: tasks.add("new"), 120: lambda: tasks.discard("new")}
    assert run_drain(actions=actions) == 120


def test_last_worker_waits_for_an_endless_task_while_it_still_accepts(drain, run_drain, server, clock):
    drain.background.find_started_by_requests = lambda: {"endless"}
    while not drain.prepare_last_worker():
        clock.now += 0.5
    assert (clock.now - NOW, server.calls) == (30.5, [])
    assert run_drain(LAST_ACCEPTING) == 0
    assert "1 background task" in drain.format_abandoned_work(ShedLevel.NOTHING)


def test_only_tasks_started_after_the_first_request_are_waited_for():
    background = Drain(FakeServer(None), RequestCounter(), 30).background

    async def main():
        startup_task = asyncio.create_task(asyncio.sleep(60))
        background.record_first_request()
        request_task = asyncio.create_task(asyncio.sleep(60))
        assert background.find_started_by_requests() == {request_task}
        startup_task.cancel()

    asyncio.run(main())


def test_last_worker_with_an_endless_task_waits_only_briefly_for_newer_tasks(drain, run_drain, clock):
    tasks = {"started before prepare_last_worker"}
    drain.background.find_started_by_requests = lambda: set(tasks)
    while not drain.prepare_last_worker():
        tasks.add(clock.now)
        clock.now += 0.5
    assert run_drain(LAST_ACCEPTING) == 2


def test_stream_whose_close_raises_does_not_end_the_drain(run_drain, server):
    server.get_streams = lambda: [Stream(NOW, True, lambda: 1 / 0)]
    assert run_drain(actions=open_request(server, 100)) == 100


def test_aborted_requests_are_uncancellable_only_if_they_keep_running(drain, run_drain, server, clock):
    server.request_count = 1
    run_drain()
    assert not drain.has_uncancellable_requests()
    clock.now += 5
    assert drain.has_uncancellable_requests()
    server.request_count = 0
    assert not drain.has_uncancellable_requests()


@pytest.mark.parametrize("work", ["request", "hold"])
def test_last_worker_keeps_accepting_until_nothing_is_running(drain, server, work):
    with hold() if work == "hold" else nullcontext():
        server.request_count = int(work == "request")
        assert not drain.prepare_last_worker()
    server.request_count = 0
    server.open_stream(NOW)
    assert drain.prepare_last_worker()


async def flush_forever():
    while True:
        await asyncio.sleep(60)


async def send_email():
    await asyncio.sleep(60)


async def consume(queue):
    while True:
        await queue.get()


def test_unfinished_tasks_are_named_and_a_loop_among_them_is_not_waited_for_again(drain, run_drain):
    async def main():
        drain.background.record_first_request()
        tasks = [asyncio.create_task(one) for one in (flush_forever(), send_email(), consume(asyncio.Queue()))]
        await asyncio.sleep(0)
        assert run_drain() == 30
        text = drain.format_abandoned_work(ShedLevel.NOTHING)
        assert [name in text for name in ("flush_forever", "send_email", "consume")] == [True, True, False]
        drain.background.endless_names = drain.name_endless_tasks(ShedLevel.NOTHING)
        assert drain.background.find_started_by_requests() == {tasks[1]}

    asyncio.run(main())
