"""Run each example with its documented command."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from ..support.client import Load
from ..support.server import ROOT, Server, wait_until

EXAMPLES_DIRECTORY = ROOT / "examples"
BIN_DIRECTORY = Path(sys.executable).parent


def find_documented_commands():
    for path in sorted(EXAMPLES_DIRECTORY.glob("*.py")):
        yield from re.findall(r'^(?:""")?((?:WORKER_\S+ )*[gu]\w+corn [^"\n]*)', path.read_text(), re.MULTILINE)


def assert_recycles(server):
    with Load(server.wait_until_listening().address, rate=200) as load:
        wait_until(lambda: len(load.pids - server.get_process_tree()) >= 2, "two workers are replaced")
    assert not load.lost


@pytest.fixture
def start_command(manage_server, directory):
    env = {"PATH": f"{BIN_DIRECTORY}:/usr/bin:/bin", "HOME": directory}
    return lambda command_line: manage_server(
        Server(directory, ["env", *shlex.split(command_line)], env, cwd=EXAMPLES_DIRECTORY)
    )


@pytest.mark.parametrize("command_line", list(find_documented_commands()))
def test_documented_command_recycles_workers(start_command, command_line):
    assert_recycles(
        start_command(command_line + (" --bind 127.0.0.1:{port}" if "gunicorn " in command_line else " --port {port}"))
    )


def test_dockerfile_entrypoint_recycles_workers(start_command):
    argv = json.loads((EXAMPLES_DIRECTORY / "container" / "Dockerfile").read_text().partition("ENTRYPOINT ")[2])
    assert_recycles(start_command(shlex.join(argv).replace("0.0.0.0 --port 8000", "127.0.0.1 --port {port}")))


def test_systemd_unit_starts_the_server_and_recycles_on_reload(start_command):
    unit = dict(re.findall(r"^(Exec\w+)=(.*)", (EXAMPLES_DIRECTORY / "shop.service").read_text(), re.MULTILINE))
    exec_start, exec_reload = (unit[key].replace("/srv/shop/venv/bin/", "") for key in ("ExecStart", "ExecReload"))
    assert_recycles(server := start_command(exec_start.replace(":8000", ":{port}")))
    server.wait_until_stable(2)  # A worker that is already queued for a recycle does not log a second reason.
    assert start_command(exec_reload).process.wait(30) == 0
    server.wait_for_log_text("command: worker-killer recycle")


def test_daemon_rejects_a_second_instance_and_obeys_recycle_and_stop(start_command):
    server = start_command("python daemon.py").wait_until_ready(1)
    assert start_command("python daemon.py").process.wait(30) == 1
    assert server.run_cli("recycle", "--wait", "mailer").returncode == 0
    assert server.wait_until_ready(2).run_cli("stop", "--wait", "mailer").returncode == 0
    assert (server.process.wait(30), server.log.count(": finished")) == (0, 6)
