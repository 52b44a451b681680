"""The `worker-killer` command."""

import argparse
import os
import sys

from .._core.log import escape_text
from ..supervisor._launch import CommandError
from . import check, control, history, inspect, leaks, listing, run


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version  # too slow to load for every command

        print(f"worker-killer {version('worker-killer-middleware')}")
        parser.exit()


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="worker-killer",
        description="Supervise commands, and list and recycle this user's workers under any server.",
        epilog="Exit status: 0 for success, 1 for failure, 2 for bad usage; `run` returns its command's status.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (run, check, listing, history, leaks, inspect, control):
        module.add_commands(commands.add_parser)
    arguments = parser.parse_args(sys.argv[1:] or ["--help"])
    try:
        return int(arguments.handler(arguments))
    except BrokenPipeError:  # piped into `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, CommandError, OSError) as error:
        print(f"worker-killer: {escape_text(error, 1000)}", file=sys.stderr)
        return 2 if isinstance(error, ValueError) else 1
    except KeyboardInterrupt:
        return 130
