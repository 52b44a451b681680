import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings

from .support import server

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the real-server tests that are not marked smoke")


def pytest_collection_modifyitems(config, items):
    def is_quick(item):
        if not (marker := item.get_closest_marker("smoke")):
            return item.path.parent.name == "unit"
        return "only" not in marker.kwargs or marker.kwargs["only"](**item.callspec.params)

    has_explicit_selection = (
        config.args_source == config.ArgsSource.ARGS or config.option.keyword or config.option.markexpr
    )
    if not config.getoption("all") and not has_explicit_selection:
        config.hook.pytest_deselected(items=[item for item in items if not is_quick(item)])
        items[:] = filter(is_quick, items)


@pytest.fixture(autouse=True)
def long_keep_alive(monkeypatch):
    """Raise the keep-alive timeout. After a stall that exceeds it, a server drops requests even without recycling."""
    monkeypatch.setenv("GUNICORN_CMD_ARGS", "--keep-alive 75")
    monkeypatch.setenv("UVICORN_TIMEOUT_KEEP_ALIVE", "75")


@pytest.fixture
def directory():
    """Yield a temporary directory, short enough for a Unix socket path and writable by servers that change user."""
    with tempfile.TemporaryDirectory(prefix="wk-") as name:
        os.chmod(name, 0o777)
        yield Path(name)


@pytest.fixture
def manage_server(directory):
    """Yield a function that registers a Server to be killed at teardown. Its log is printed for failure reports."""
    with ExitStack() as stack:

        def manage_server(started):
            stack.callback(lambda: print(started.log[-12000:], started.read_pool_state(), sep="\n"))
            return stack.enter_context(started)

        yield manage_server


@pytest.fixture
def serve(directory, manage_server):
    """Return a function that starts the test app on a server and waits until its workers are ready."""

    def serve(server_name, options="", *, workers=2, **start_options):
        started = server.start(directory, server_name, options, workers=workers, **start_options)
        return manage_server(started).wait_until_ready(workers)

    return serve


@pytest.fixture
def find_program():
    """Return a function that finds a system program. A missing program skips the test, or fails it in CI."""

    def find_program(name, package):
        path = name if os.path.isfile(name) else shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin")
        if not path:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name}: apt-get install {package}")
        return path

    return find_program
