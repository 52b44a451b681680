"""When the supervisor kills a frozen child."""

import pytest

from worker_killer.supervisor import _health as health
from worker_killer.supervisor._child import Child


@pytest.fixture
def get_seconds_until_kill(monkeypatch):
    """Return a function that counts one-second checks until a child must be killed; None after 15 minutes."""

    def get_seconds_until_kill(*, is_stopped=False, cpu=0.0, is_deadlocked=False, heartbeats=lambda second: 0):
        child, checker = Child(None, "", ready=True), health.HealthChecker()
        monkeypatch.setattr(health, "read_activity", lambda pid: health.Activity(is_stopped, cpu * second))
        monkeypatch.setattr(health, "is_deadlocked", lambda pid: is_deadlocked)
        for second in range(1, 900):
            child.heartbeats = heartbeats(second)
            if checker.check(child, 1):
                return second
        return None

    return get_seconds_until_kill


@pytest.mark.parametrize(
    ("behavior", "seconds"),
    [
        pytest.param({"is_stopped": True}, 11, id="stopped by a signal"),
        pytest.param({"heartbeats": lambda second: 1, "cpu": 0.005, "is_deadlocked": True}, 32, id="deadlocked server"),
        pytest.param({"heartbeats": lambda second: 1, "cpu": 0.005}, 602, id="server in a C call that waits"),
        pytest.param({"heartbeats": lambda second: 1, "cpu": 0.3}, None, id="server in a C call that computes"),
        pytest.param({"heartbeats": lambda second: second // 2, "is_deadlocked": True}, None, id="idle server"),
        pytest.param({"is_deadlocked": True}, None, id="job that blocks its interpreter"),
    ],
)
def test_only_frozen_children_are_killed(get_seconds_until_kill, behavior, seconds):
    assert get_seconds_until_kill(**behavior) == seconds
