"""A single uvicorn's replacement gets the directory, environment and input that the first process got."""

import gzip
import os
import shutil
import sys
import time
from contextlib import closing

import pytest

from ..support.server import APPS, Server, wait_until
from ..support.standalone import is_supervisor

UVICORN = f"exec {sys.executable} -m uvicorn app:asgi --port {{port}}"
RECORD_SECRET = "record_event('secret', value=os.environ.pop('SECRET', 'fallback'), directory=os.getcwd())"


@pytest.fixture
def launch(manage_server, directory):
    """Return a function that runs a shell command that ends in uvicorn, and waits until it serves."""

    def launch(command=UVICORN, setup=RECORD_SECRET, options="", **env):
        env |= {"APP_SETUP": setup, "APP_OPTIONS": options}
        return manage_server(Server(directory, ["bash", "-c", command], env)).wait_until_ready(1)

    return launch


def recycle(server):
    server.request_recycle(server.pid)
    server.wait_until_ready(2)
    wait_until(lambda: is_supervisor(server.pid), "the first process is the supervisor")


def get_secrets(server):
    return [entry["value"] for entry in server.read_events("secret")]


READ_STDIN = "os.environ['SECRET'] = sys.stdin.readline().strip() or 'fallback'\n" + RECORD_SECRET


@pytest.mark.parametrize(
    ("command", "setup", "source"),
    [
        (f"{UVICORN} < <(echo key)", READ_STDIN, "standard input"),
        (f"{UVICORN} < <(sleep 1; echo key; sleep 600)", READ_STDIN, "standard input"),
        (f"echo key >file; {UVICORN} <file", READ_STDIN, "standard input"),
        (f"{UVICORN} --env-file /dev/stdin < <(echo SECRET=key)", RECORD_SECRET, "/dev/stdin"),
        (f"{UVICORN} --env-file <(echo SECRET=key)", RECORD_SECRET, "/dev/fd/"),
    ],
    ids=["pipe", "late pipe", "file", "env file on stdin", "process substitution"],
)
def test_process_that_has_consumed_its_input_serves_on_and_says_why(launch, command, setup, source):
    server = launch(command, setup, "max_requests=2")
    assert source in server.wait_for_log_event("recycling_disabled").line
    assert {int(server.get("/")) for _ in range(3)} == {server.pid}
    server.wait_for_log_event("recycle_skipped")
    assert get_secrets(server) == ["key"]


@pytest.mark.parametrize("redirection", ["< <(sleep 600)", "< <(echo unread)"])
def test_replacement_gets_a_secret_that_the_app_removed_and_an_unread_pipe_is_harmless(launch, redirection):
    recycle(server := launch(f"{UVICORN} {redirection}", SECRET="key"))
    assert get_secrets(server) == ["key", "key"]


def create_release(directory, name):
    shutil.copytree(APPS, directory / name / "code", ignore=shutil.ignore_patterns("leak_patterns", "__pycache__"))
    (directory / "next").symlink_to(name)
    (directory / "next").replace(directory / "current")


def test_replacement_starts_in_the_release_behind_the_current_symlink(launch, directory):
    create_release(directory, "1")
    setup = RECORD_SECRET + "; os.chdir('/')"
    server = launch(f"cd current; {UVICORN} --app-dir code", setup, "overlap=False", PYTHONPATH=APPS.parents[1])
    create_release(directory, "2")
    shutil.rmtree(directory / "1")
    recycle(server)
    assert [os.path.basename(entry["directory"]) for entry in server.read_events("secret")] == ["1", "2"]


def test_server_whose_directory_is_deleted_exits_instead_of_holding_its_port(launch, directory):
    server = launch(f"mkdir release; cd release; {UVICORN}", options="overlap=False")
    (directory / "release").rmdir()
    server.request_recycle(server.pid)
    assert server.process.wait(40) == 1


def test_files_that_a_frozen_heap_holds_are_flushed(launch, directory):
    setup = "import gc, gzip\nretained += open(f'{os.getpid()}.txt', 'w'), gzip.open(f'{os.getpid()}.gz', 'wt')\n"
    recycle(server := launch(setup=setup + "[file.write('data') for file in retained]; gc.freeze()"))
    assert (directory / f"{server.pid}.txt").read_text() == "data"
    assert gzip.decompress((directory / f"{server.pid}.gz").read_bytes()) == b"data"


def test_busy_replacement_is_not_mistaken_for_a_command_that_ignores_its_socket(launch):
    setup = "log = record_event\nrecord_event = lambda kind: time.sleep(8) if kind == 'sleeping' else log(kind)"
    recycle(server := launch(setup=setup, options="overlap=False"))
    with closing(server.connect()) as connection:
        connection.request("GET", "/sleep/0")  # blocks the event loop, while the next connection is queued
        time.sleep(1)
        server.get("/")
    assert not server.read_log_events("socket_not_accepted")
