"""The transitions between a worker's states."""

from .._pool.worker_record import State

TRANSITIONS = {
    State.STARTING: {State.SERVING},
    State.SERVING: {State.QUEUED},
    State.QUEUED: {State.DRAINING},
    State.DRAINING: {State.EXITING},
    State.EXITING: {State.QUEUED},  # if the Killer raises
}


class InvalidTransitionError(RuntimeError):
    pass


class Status:
    """One worker's state. Only its lifecycle calls `transition_to`.

    A signal handler can call `stop` at any moment, even during a transition. STOPPED is therefore a separate flag that
    overrides every transition, which makes it final without a lock.
    """

    def __init__(self, state: State = State.STARTING) -> None:
        self._state = state
        self._is_stopped = False

    @property
    def state(self) -> State:
        return State.STOPPED if self._is_stopped else self._state

    def transition_to(self, state: State) -> None:
        if self._is_stopped:
            return
        if state not in TRANSITIONS[self._state]:
            raise InvalidTransitionError(f"a worker cannot go from {self._state.name} to {state.name}")
        self._state = state

    def stop(self) -> None:
        self._is_stopped = True
