"""The transitions between a worker's states."""

import itertools

import pytest

from worker_killer._pool.worker_record import State
from worker_killer._worker.status import InvalidTransitionError, Status

EXPECTED_TRANSITIONS = {
    (State.STARTING, State.SERVING),
    (State.SERVING, State.QUEUED),
    (State.QUEUED, State.DRAINING),
    (State.DRAINING, State.EXITING),
    (State.EXITING, State.QUEUED),
}
UNSTOPPED_STATES = [State.STARTING, State.SERVING, State.QUEUED, State.DRAINING, State.EXITING]


@pytest.mark.parametrize(("source", "target"), list(itertools.product(UNSTOPPED_STATES, State)))
def test_only_the_expected_transitions_are_allowed(source, target):
    status = Status(source)
    if (source, target) in EXPECTED_TRANSITIONS:
        status.transition_to(target)
        assert status.state is target
    else:
        with pytest.raises(InvalidTransitionError):
            status.transition_to(target)
        assert status.state is source


@pytest.mark.parametrize("source", UNSTOPPED_STATES)
def test_stop_overrides_every_later_transition(source):
    status = Status(source)
    status.stop()
    for target in State:
        status.transition_to(target)
        assert status.state is State.STOPPED
