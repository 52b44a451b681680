"""Count threads, tasks and exit handlers. Their containers are filled by other threads or tasks, or are C code's."""

import atexit
import sys
import threading
from collections.abc import Callable
from types import CodeType

from ..diagnosis import objects, threads
from ..diagnosis.result import Locator


class Counter:
    """The quantity whose increases a trace attributes to lines."""

    def __init__(self, locator: Locator) -> None:
        self._locator = locator
        self.get_length: Callable[[], int] = int

    def refresh(self) -> bool:
        """Resolve the locator again. Return True if that replaced `get_length`."""
        return False

    def claim_code(self, code: CodeType) -> bool:
        """Receive the code of a function that the app runs. Return True if that code must not be monitored."""
        return False


class ExitHandlerCounter(Counter):
    def __init__(self, locator: Locator) -> None:
        super().__init__(locator)
        self.get_length = atexit._ncallbacks


class ThreadCounter(Counter):
    """Counts only the threads of the diagnosed class and target, as others may be short-lived."""

    def __init__(self, locator: Locator) -> None:
        super().__init__(locator)
        self._lengths, self._count = (-1, -1), 0
        self.get_length = self._count_threads

    def _count_threads(self) -> int:
        members = vars(threading)
        if (lengths := (len(members["_limbo"]), len(members["_active"]))) != self._lengths:
            self._lengths, self._count = lengths, sum(map(self._is_match, threads.list_threads()))
        return self._count

    def _is_match(self, thread: object) -> bool:
        code, function = threads.get_callback_code(thread), self._locator.function
        has_target = not function or (code is not None and code.co_qualname == function)
        return has_target and self._locator.root in objects.get_class_names(type(thread))


class CoroutineCounter(Counter):
    """Counts the coroutines or generators of one function, each of which has a reference to its code."""

    _code: CodeType | None = None

    def refresh(self) -> bool:
        if self._code is None or self.get_length is not int:
            return False
        self.get_length = lambda: sys.getrefcount(self._code)
        return True

    def claim_code(self, code: CodeType) -> bool:
        # Monitoring it would add references.
        if is_match := (code.co_filename, code.co_qualname) == (self._locator.root, self._locator.function):
            self._code = self._code or code
        return is_match
