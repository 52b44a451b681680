"""`worker-killer run`."""

import argparse
import math
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from .._core import settings, units
from .._core.log import log_error
from ..supervisor import _launch as launch
from ..supervisor._config import SupervisorConfig
from .command_supervisor import CommandSupervisor

EPILOG = """examples:
  worker-killer run --max-memory 512MiB -- python jobs.py
  worker-killer run --bind 127.0.0.1:8000 --max-age 6h -- daphne --fd {fd} main:app

A command that runs the middleware or a job plugin gets these limits through its environment, and drains before it
exits. Any other command is measured by the supervisor and sent SIGTERM: its requests are not counted, and work in
progress survives only if the command shuts down gracefully."""


def add_commands(add: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add(
        "run",
        help="run a command, restarting it after a crash and recycling it at a limit",
        description="Run a command, restarting it after a crash and recycling it at a limit.",
        usage="%(prog)s [options] [limits] -- COMMAND ...",
        epilog=EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    option = parser.add_argument
    option("--workers", metavar="N", default="1", help="copies of the command to run (default 1)")
    option("--bind", metavar="ADDRESS", help="listen on HOST:PORT or unix:PATH, passed as {fd}; replacements overlap")
    option("--name", help="pool name for list, recycle and stop (default: from the command)")
    option("--singleton", action="store_true", help="refuse to start if this name is already running")
    option("--detach", action="store_true", help="run as a daemon once the command has started")
    log_help = "log file for --detach (default ~/.local/state/worker-killer/NAME.log)"
    option("--log-file", metavar="PATH", type=Path, help=log_help)
    option("--max-restarts", metavar="N", help="exit after this many crash restarts (default: unlimited)")
    help_text = "when a command that has not sent READY=1 counts as started, or 'never' (default 1s)"
    option("--ready-after", metavar="TIME", default="1s", help=help_text)
    limits = parser.add_argument_group("limits and settings, each also a WORKER_KILLER_* variable")
    for name, field in settings.PLAIN_OPTIONS.items():
        about = field.metadata["help"].replace("%", "%%")
        if isinstance(field.default, bool):
            limits.add_argument(_format_flag(name), action=argparse.BooleanOptionalAction, help=about)
        else:
            default = f" (default {field.default:g})" if isinstance(field.default, float) else ""
            limits.add_argument(_format_flag(name), metavar="VALUE", help=about + default)
    limits.add_argument("--max-jobs", metavar="VALUE", help="jobs per worker, for the queue plugins")
    option("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(handler=run_command)


def _format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _export_flags(arguments: argparse.Namespace) -> None:
    given = [name for name in (*settings.PLAIN_OPTIONS, "max_jobs") if getattr(arguments, name) is not None]
    for name in given:
        value = getattr(arguments, name)
        settings.parse(name.replace("jobs", "requests"), value, _format_flag(name))
        os.environ[settings.PREFIX + name.upper()] = str(value)
    os.environ[settings.FLAGS] = ",".join(given)


def run_command(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise ValueError("run needs a command, such as: worker-killer run --max-memory 512MiB -- python jobs.py")
    if not arguments.bind and any("{fd}" in word for word in command):
        raise ValueError("the command uses {fd}, which needs --bind ADDRESS")
    if arguments.log_file and not arguments.detach:
        raise ValueError("--log-file needs --detach; otherwise the log goes to standard error")
    _export_flags(arguments)
    config = SupervisorConfig(launch.resolve_name(arguments.name, command), settings.resolve({}))
    config.workers = settings.parse_with_label("--workers", arguments.workers, units.parse_positive_count)
    if arguments.max_restarts is not None:
        config.max_restarts = settings.parse_with_label("--max-restarts", arguments.max_restarts, units.parse_count)
    never = arguments.ready_after.strip().lower() == "never"
    ready_after = (
        math.inf if never else settings.parse_with_label("--ready-after", arguments.ready_after, units.parse_duration)
    )
    if not shutil.which(command[0]):
        log_error("command_not_found", "%s: command not found", command[0])
        return 127
    if arguments.detach:
        config.on_started = launch.detach(config.name, arguments.log_file or launch.get_default_log_path(config.name))
    if arguments.singleton:
        launch.lock_singleton(config.name)
    if arguments.bind:
        config.listeners.adopt([launch.bind(arguments.bind)])
    return CommandSupervisor(config, command, ready_after).run()
