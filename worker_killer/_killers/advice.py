"""Advice for a process that has no master: the command line under which it could be recycled."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress

import psutil

from .._system import origin
from . import stack

RUNSERVER = "django.core.management.commands.runserver"


def detect_development_mode() -> str | None:
    if stack.find_main_frame("_pytest", "runtestprotocol") or stack.find_main_frame("unittest", "run"):
        return "it runs inside a test"
    if stack.find_main_frame(RUNSERVER, "run") or stack.find_main_frame("flask.cli", "run_command"):
        return "it runs under a development server"
    return "it runs under a debugger or tracer" if origin.is_debugged() else None


def format_command(argv: Sequence[str]) -> str:
    """Return `argv` as a shell-quoted string, with URL passwords redacted."""
    command = " ".join(arg if re.fullmatch(r"(fd://)?\{fd\}", arg) else shlex.quote(arg) for arg in argv)
    return re.sub(r"(://[^/:@\s]*:)[^@\s]+@", r"\1PASSWORD@", command)


def pop_option(argv: Sequence[str], *names: str) -> tuple[list[str], str | None]:
    """Return `argv` without the options in `names`, and the last value of those options."""
    other_arguments, value = [], None
    remaining = iter(argv)
    for argument in remaining:
        name, _, attached = argument.partition("=")
        if name in names:
            value = attached or next(remaining, None)
        else:
            other_arguments.append(argument)
    return other_arguments, value


def format_run_command(address: str | None = None, argv: Sequence[str] = ()) -> str:
    """Return the `worker-killer run` command for `argv` (default: this process's), with `--bind address` if given."""
    bind = ["--bind", address] if address else []
    return format_command(["worker-killer", "run", *bind, "--", *(argv or sys.orig_argv)])


def format_no_master_advice(command: str | None = None, reason: str = "nothing would restart this process") -> str:
    fix = f"Pass supervised=True if something else restarts it, or start it with: {command or format_run_command()}"
    return detect_development_mode() or f"{reason}. {fix}"


def format_reload_advice() -> str:
    """Return advice to disable auto-reload, based on the `argv` of the reloader, which is the parent process."""
    parent_argv: list[str] = []
    with suppress(psutil.Error):
        parent_argv = psutil.Process(os.getppid()).cmdline()
    argv = [argument for argument in parent_argv if argument not in ("--reload", "-r")]
    if "dev" in argv and any("fastapi" in argument for argument in argv[:3]):
        argv[argv.index("dev")] = "run"
    if argv == parent_argv:
        return "Switch reload off in production"
    return f"In production, start it with: {format_command(argv)}"
