"""User callbacks that block."""

import threading

import pytest

from worker_killer._core import callbacks
from worker_killer._core.events import Sample
from worker_killer._limiters.simple import CustomLimiters

from .helpers import get_events, wait_until


@pytest.fixture
def unblock(monkeypatch):
    monkeypatch.setattr(callbacks, "MIN_WAIT", 0.01)
    yield (event := threading.Event())
    event.set()


def test_blocked_callback_times_out_and_later_callbacks_keep_their_order(unblock, caplog):
    runner, results = callbacks.CallbackRunner("on_event", is_urgent=lambda: True), []
    runner.run(lambda: results.append(unblock.wait()))
    runner.run(lambda: results.append("next"))
    assert (results, get_events(caplog)) == ([], ["callback_timeout"])
    unblock.set()
    wait_until(lambda: results == [True, "next"], "both callbacks have run")


def test_blocked_limiter_is_not_called_again_and_its_late_result_is_used(unblock):
    samples = []
    runner = callbacks.CallbackRunner("a limiter", is_urgent=lambda: True)
    limit = CustomLimiters((lambda sample: samples.append(sample) or (unblock.wait() and "late result"),), runner)
    assert [limit(Sample(0, age, 0)) for age in range(3)] == [None] * 3
    wait_until(lambda: samples, "the limiter is called")
    unblock.set()
    wait_until(lambda: not runner.is_stuck, "the limiter returns")
    assert len(samples) == 1
    assert wait_until(lambda: limit(Sample(0, 4, 0)), "the result is returned") == "late result"
