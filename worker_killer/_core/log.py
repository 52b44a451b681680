"""The `worker_killer` logger, visible even where the app has configured no logging."""

import logging
import os
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial

FIELDS = (
    *("event", "worker_pid", "worker_state", "worker_age", "worker_requests", "worker_rss"),
    *("recycle_cause", "recycle_reason", "leak_suspect", "leak_variable", "leak_source_line", "leak_route"),
)
logger = logging.getLogger("worker_killer")
log_fields: ContextVar[Callable[[], dict[str, object]]] = ContextVar("worker_killer log fields", default=dict)
"""Returns the values of FIELDS for the worker on whose behalf the current thread runs."""
_logged_keys: set[str] = set()


class _FallbackHandler(logging.Handler):
    """Writes to the server's log, or to stderr, unless one of the app's handlers receives the record."""

    server_logger: logging.Logger | None = None
    has_timestamps = False

    def handle(self, record: logging.LogRecord) -> bool:
        if len(logger.handlers) > 1 or (logger.propagate and logging.root.handlers):
            return False
        fields = {name: getattr(record, name, None) for name in FIELDS}
        text = f"worker_killer: {self.format(record)}"
        if self.server_logger and self.server_logger.hasHandlers():
            self.server_logger.log(record.levelno, "%s", text, extra=fields)
        elif sys.stderr:
            timestamp = time.strftime("[%Y-%m-%d %H:%M:%S %z] ", time.localtime(record.created))
            prefix = f"{timestamp if self.has_timestamps else ''}[{record.levelname}]"
            logging.StreamHandler().emit(logging.makeLogRecord({"msg": f"{prefix} {text}"}))
        return True


_fallback_handler = _FallbackHandler()
logger.addHandler(_fallback_handler)
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def use_server_logger(name: str) -> None:
    """Send the records that no handler of the app's receives to the logger `name`."""
    _fallback_handler.server_logger = logging.getLogger(name)


def enable_timestamps() -> None:
    """Prefix the lines written to stderr with the time, for a process that has no server log."""
    _fallback_handler.has_timestamps = True


def log_event(
    level: int, event: str, message: str, *args: object, error: BaseException | None = None, **fields: object
) -> None:
    """Log `message % args`, with the traceback of `error`, under the stable name `event`, which is appended.

    Every record has all of FIELDS as attributes, so that a format string may name any. `fields` overrides them.
    """
    extra = {**dict.fromkeys(FIELDS), "worker_pid": os.getpid(), **log_fields.get()(), **fields, "event": event}
    message = f"{message} [event={event} pid={extra['worker_pid']}]"
    logger.log(level, message, *args, exc_info=error, extra=extra, stacklevel=2)


log_info = partial(log_event, logging.INFO)
log_warning = partial(log_event, logging.WARNING)
log_error = partial(log_event, logging.ERROR)


def is_first_occurrence(key: str) -> bool:
    """Return True on this process's first call with `key`."""
    is_new = key not in _logged_keys
    _logged_keys.add(key)
    return is_new


class log_exceptions(AbstractContextManager[None]):
    """Suppress exceptions, a callback's SystemExit included, and log the first one for each `operation`."""

    def __init__(self, operation: str) -> None:
        self._operation = operation

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, (Exception, SystemExit)):
            return False
        if is_first_occurrence(self._operation):
            message = "ignoring an exception in %s; repeats are not logged"
            log_error("exception_ignored", message, self._operation, error=error)
        return True


def escape_text(text: object, limit: int = 200) -> str:
    """Outside text made safe for one line of a log or terminal."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text)[: limit + 1])
    return shown if len(shown) <= limit else shown[: limit - 3] + "..."
