"""The app's own source files, as opposed to those of Python and of installed packages."""

import math
import os
import re
import sys
import time

from . import processes

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_THIS_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_app_packages: set[str] = set()


def register_app_module(module: str) -> None:
    """Treat the package of `module` as app code, even if it is installed in site-packages."""
    _app_packages.add(re.split("[.:]", module)[0])


def is_app_source(path: str) -> bool:
    if installed := re.search(r"/(?:site|dist)-packages/(\w+)", path):
        return installed[1] in _app_packages and not path.startswith(_THIS_PACKAGE)
    return path.endswith(".py") and not path.startswith((_STANDARD_LIBRARY, _THIS_PACKAGE))


class SourceChecker:
    """Finds an imported file that has changed since this process started and no longer compiles."""

    INTERVAL = 1.0

    def __init__(self) -> None:
        process_age = processes.get_age(processes.get_start_ticks(os.getpid()) or 0)
        self._process_started_at_ns = time.time_ns() - int(1e9 * process_age)
        self._compiled: dict[str, int] = {}
        self._checked_at = -self.INTERVAL
        self._error: str | None = None
        self._failing_since = math.inf

    def find_compile_error(self, timeout: float) -> str | None:
        """Return the first error, for at most `timeout` seconds: the app may no longer import the broken file."""
        if (now := time.monotonic()) - self._checked_at > self.INTERVAL:
            self._error = next(filter(None, map(self._compile_if_changed, list_imported_sources())), None)
            self._checked_at = time.monotonic()
        self._failing_since = min(self._failing_since, now) if self._error else math.inf
        return self._error if now - self._failing_since <= timeout else None

    def _compile_if_changed(self, path: str) -> str | None:
        try:
            changed_at = os.stat(path).st_ctime_ns
            if changed_at > self._process_started_at_ns and self._compiled.get(path) != changed_at:
                with open(path, "rb") as file:
                    compile(file.read(), path, "exec", dont_inherit=True)
                self._compiled[path] = changed_at
        except (SyntaxError, ValueError) as error:
            return f"{path} does not compile: {error}"
        except OSError:  # a deploy may remove a file together with its importers
            pass
        return None


def list_imported_sources() -> list[str]:
    # Not getattr, which would load a lazy module.
    modules = [module for module in list(sys.modules.values()) if issubclass(type(module), type(sys))]
    paths = [object.__getattribute__(module, "__dict__").get("__file__") for module in modules]
    return [path for path in paths if isinstance(path, str) and path.endswith(".py") and is_app_source(path)]
