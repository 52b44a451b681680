"""Report the app's line across which a container's length changes, with `sys.monitoring`.

At first only the functions whose code has the container's name are monitored, which costs little. If the container
grows elsewhere, as through an alias or in `lru_cache`, every function is monitored for a bounded number of events.

The callbacks run inside the app's code, and catch nothing: a job's timeout may be raised there by a signal handler.
"""

import atexit
import dis
import os
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ..._system.sources import is_app_source
from ..diagnosis import objects

TOOL_NAME = "worker_killer"
TOOL_IDS = (4, 3)  # The others are reserved for debuggers, coverage tools, profilers and optimizers.
MAX_NAMED_EVENTS, MAX_EVENTS = 500_000, 3_000_000
MIN_UNATTRIBUTED_COUNT = 3  # increases outside the named lines, after which every function is monitored
_EVENTS = sys.monitoring.events
_ASYNCIO_DIRECTORY = os.path.join(os.path.dirname(os.__file__), "asyncio", "")


class Line(NamedTuple):
    code: CodeType
    number: int


def find_other_tool() -> str | None:
    """Return a description of the debugger, coverage tool or profiler that is active in this process, or None."""
    reserved_ids = (sys.monitoring.DEBUGGER_ID, sys.monitoring.COVERAGE_ID, sys.monitoring.PROFILER_ID)
    if name := next(filter(None, map(sys.monitoring.get_tool, reserved_ids)), None):
        return name
    if all(sys.monitoring.get_tool(tool_id) not in (None, TOOL_NAME) for tool_id in TOOL_IDS):
        return sys.monitoring.get_tool(TOOL_IDS[0])
    return "a trace function" if sys.gettrace() or threading.gettrace() else None


def stop_monitoring() -> None:
    for tool_id in TOOL_IDS:
        if sys.monitoring.get_tool(tool_id) == TOOL_NAME:
            sys.monitoring.free_tool_id(tool_id)


atexit.register(stop_monitoring)  # The callbacks must not run while modules are torn down.
os.register_at_fork(after_in_child=stop_monitoring)


class LineTracer:
    def __init__(
        self,
        name: str,
        on_change: Callable[[Line | None, int], None],
        claim_code: Callable[[CodeType], bool] = lambda code: False,
    ) -> None:
        """`on_change` gets the app's innermost line, if the stack has one, and the change in length.
        `claim_code` gets the code of each function that runs, and returns True to exclude it."""
        self._claim_code = claim_code
        self._name = name
        self._on_change = on_change
        self._tool_id = next(tool_id for tool_id in TOOL_IDS if sys.monitoring.get_tool(tool_id) is None)
        self._get_length: Callable[[], int] = int
        self._length = 0
        self._last_thread = 0
        self._codes: dict[int, tuple[CodeType, set[int]]] = {}
        """By id: each monitored code object, and its lines that use the name."""
        self._current_lines: dict[int, int] = {}
        """By the id of a frame: the line that it is executing."""
        self._unattributed_count = 0
        """The increases that no line was found for, less those that one was found for."""
        self._remaining_events = MAX_NAMED_EVENTS
        self._monitors_all = False

    @property
    def is_exhausted(self) -> bool:
        return self._monitors_all and self._remaining_events <= 0

    def start(self) -> None:
        sys.monitoring.use_tool_id(self._tool_id, TOOL_NAME)
        callbacks: dict[int, Callable[..., Any]] = {
            _EVENTS.PY_START: self._on_enter,
            _EVENTS.PY_RESUME: self._on_enter,
            _EVENTS.LINE: self._on_line,
            _EVENTS.PY_RETURN: self._on_exit,
            _EVENTS.PY_YIELD: self._on_exit,
        }
        for event, callback in callbacks.items():
            sys.monitoring.register_callback(self._tool_id, event, callback)
        self._enable_events(MAX_NAMED_EVENTS)

    def set_length_reader(self, get_length: Callable[[], int]) -> None:
        self._get_length, self._length = get_length, get_length()

    def poll(self) -> None:
        """Begin to monitor every function, if the named ones do not account for the growth."""
        if self._monitors_all:
            return
        self._check_length(None)
        if self._unattributed_count >= MIN_UNATTRIBUTED_COUNT:
            self._monitors_all = True
            self._codes.clear()
            self._enable_events(MAX_EVENTS)

    def _enable_events(self, max_count: int) -> None:
        self._remaining_events = max_count
        sys.monitoring.set_events(self._tool_id, _EVENTS.PY_START | _EVENTS.PY_RESUME)
        sys.monitoring.restart_events()
        for innermost in sys._current_frames().values():  # A job loop never starts again.
            for frame in objects.iter_frames(innermost):
                self._monitor_code(frame)

    def _monitor_code(self, frame: FrameType) -> bool:
        """Enable local events for the code of `frame` and return True, unless it cannot be of interest."""
        code = frame.f_code
        if self._claim_code(code):
            return False
        has_name = self._name in (*code.co_names, *code.co_freevars, *code.co_cellvars, *code.co_varnames)
        if not (has_name or self._monitors_all) or objects.is_own_module(dict.get(frame.f_globals, "__name__")):
            return False
        self._codes[id(code)] = code, set() if self._monitors_all else _find_lines_using(code, self._name)
        line_event = _EVENTS.LINE if has_name or is_app_source(code.co_filename) else 0
        try:
            sys.monitoring.set_local_events(self._tool_id, code, _EVENTS.PY_RETURN | _EVENTS.PY_YIELD | line_event)
        except ValueError:  # Another thread has called stop_monitoring.
            return False
        return True

    def _on_enter(self, code: CodeType, offset: int) -> object:
        frame = sys._getframe(1)
        if id(code) not in self._codes and not self._monitor_code(frame):
            return sys.monitoring.DISABLE
        self._current_lines.pop(id(frame), None)
        return self._check_length(frame.f_back)

    def _on_line(self, code: CodeType, line: int) -> object:
        frame = sys._getframe(1)
        previous_line = self._current_lines.get(id(frame))
        self._current_lines[id(frame)] = line
        return self._check_length(frame if previous_line else None, previous_line)

    def _on_exit(self, code: CodeType, offset: int, value: object) -> object:
        frame = sys._getframe(1)
        self._current_lines.pop(id(frame), None)
        return self._check_length(frame)

    def _check_length(self, frame: FrameType | None, line: int | None = None) -> object:
        """Attribute a change since the last event to `line` of `frame`, by default its current line."""
        self._remaining_events -= 1
        if self._remaining_events < 0:
            frame = None
        length, thread = self._get_length(), threading.get_ident()
        change, self._length = length - self._length, length
        has_switched, self._last_thread = thread != self._last_thread, thread
        if change:
            line = line or (frame.f_lineno if frame else 0) or 0
            if frame and not has_switched and self._is_monitored(frame, line):
                self._unattributed_count -= change > 0
                self._on_change(_find_app_line(frame, line), change)
            else:
                self._unattributed_count += change > 0
        return sys.monitoring.DISABLE if self._remaining_events < 0 else None

    def _is_monitored(self, frame: FrameType, line: int) -> bool:
        """Return False for a line during which code without events may have changed the container."""
        return self._monitors_all or line in self._codes.get(id(frame.f_code), (None, ()))[1]


def _find_lines_using(code: CodeType, name: str) -> set[int]:
    lines = set()
    for instruction in dis.get_instructions(code):
        argument = None if "CONST" in instruction.opname else instruction.argval
        if argument == name or (type(argument) is tuple and name in argument):
            lines.add(instruction.line_number or 0)
    return lines


def _find_app_line(innermost: FrameType, line: int) -> Line | None:
    """Return the innermost line of the app. The script that started the server or the event loop is not a caller."""
    for frame in objects.iter_frames(innermost):
        code = frame.f_code
        is_event_loop = code.co_filename.startswith(_ASYNCIO_DIRECTORY) and code.co_name in ("run", "run_forever")
        if is_event_loop or objects.is_own_module(dict.get(frame.f_globals, "__name__")):
            break
        if is_app_source(code.co_filename):
            return Line(code, line if frame is innermost else frame.f_lineno or 0)
    return None
