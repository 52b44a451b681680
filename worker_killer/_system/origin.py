"""How this process was started, so that it can be started again."""

import io
import os
import re
import sys
from contextlib import suppress

import psutil

import _worker_killer_startup as startup

from . import processes

FORKED_WITHOUT_EXEC = 0x40  # in the flags of /proc/PID/stat


_pid_at_import = os.getpid()
_import_time = int(100 * processes.get_age(0))  # on the clock of `processes.get_start_ticks`


def get_launch_command() -> list[str]:
    return [sys.executable, *sys.orig_argv[1:]]


def get_launch_environment() -> dict[str, str]:
    """Return the environment as it was before the app added to it or removed its secrets."""
    if startup.launch_environment is not None:
        return dict(startup.launch_environment)
    # The start-up file did not run. The kernel has a copy, unless setproctitle has overwritten it.
    return dict(os.environ) if "setproctitle" in sys.modules else psutil.Process().environ()


def get_launch_directory() -> str | None:
    """Return the launch directory as the shell named it, so that a `current` symlink is resolved again."""
    logical_path = get_launch_environment().get("PWD", "")
    if os.path.isabs(logical_path) and os.path.realpath(logical_path) == startup.launch_directory:
        return logical_path
    return startup.launch_directory


def find_consumed_input() -> str | None:
    """Return the name of an input that this process has read and that another could not, such as a pipe."""
    for argument in sys.orig_argv:
        if match := re.search(r"(?:^|=)(/(?:dev|proc/self)/fd/\d+|/dev/stdin)$", argument):
            is_reopenable = match[1] == "/dev/stdin" and os.path.isfile(match[1])
            if not is_reopenable:
                return match[1]
    return "its standard input" if _has_read_stdin() else None


def _has_read_stdin() -> bool:
    if (state := startup.get_stdin_state()) is None or startup.launch_environment is None:
        return False
    if state != startup.launch_stdin_state and state != startup.HAS_INPUT:
        return True
    try:  # a pipe that was written after the launch and is still open looks untouched
        if stdin := sys.__stdin__:
            stdin.reconfigure(encoding=stdin.encoding, errors=stdin.errors)
    except io.UnsupportedOperation:  # it has decoded data
        return True
    except ValueError:  # closed
        pass
    return False


def get_unrepeatable_reason() -> str | None:
    """Return why this process's command line cannot be run again to replace it, or None if it can."""
    multiprocessing = sys.modules.get("multiprocessing")
    if _is_forked() or (multiprocessing and multiprocessing.parent_process()):
        return "another program forked or spawned it"
    if getattr(sys, "frozen", False) or not sys.executable:
        return "its program is a frozen executable"
    if sys.flags.inspect or sys.argv[:1] in ([""], ["-"]):
        return "it runs in an interactive session"
    return None


def _is_forked() -> bool:
    with suppress(OSError):
        flags = processes.read_file("/proc/self/stat").rpartition(b")")[2].split()[6]
        return bool(int(flags) & FORKED_WITHOUT_EXEC)
    return os.getpid() != _pid_at_import


def is_debugged() -> bool:
    if "pydevd" in sys.modules or sys.monitoring.get_tool(sys.monitoring.DEBUGGER_ID):
        return True
    return getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", None) == "pdb" or bool(sys.gettrace())


def find_app_children() -> list[int]:
    """Return the pids of the app's children, excluding those inherited from a script that ended in `exec`."""
    pids = []
    for pid in processes.get_children(os.getpid()):
        with suppress(OSError):
            if (processes.get_start_ticks(pid) or 0) >= _import_time and os.getpgid(pid) == os.getpgrp():
                pids.append(pid)
    return pids
