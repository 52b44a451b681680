"""The start-up file: a variable is enough, and without one nothing changes."""

import signal
import subprocess
import sys

import psutil
import pytest

from benchmarks.apps.measure import measure_recycles

from ..support import server as servers
from ..support import standalone
from ..support.client import Load
from ..support.server import SERVER_NAMES, Server, wait_for_exit, wait_until

pytestmark = pytest.mark.compat

NOTE_MODULES = "record_event('modules', names=[name for name in ('worker_killer', 'psutil') if name in sys.modules])"


@pytest.mark.parametrize("server_name", SERVER_NAMES)
@pytest.mark.smoke(only=lambda server_name: server_name in ("gthread", "uvicorn"))
def test_limit_in_the_environment_is_enough(serve, server_name):
    server = serve(server_name, "max_requests=50", entry="environment")
    with Load(server.address, rate=200) as load:
        wait_until(lambda: len(load.pids - server.get_worker_pids()) >= 3, "three workers are replaced")
    assert not load.lost
    server.wait_until_stable(2)
    assert all("start-first" in record.line for record in server.read_log_events("worker_started"))
    assert len(server.read_events("import")) == 2 + len(server.read_log_events("recycle"))


@pytest.mark.parametrize("launcher", [name for name in standalone.LAUNCHERS if name != "factory"])
@pytest.mark.smoke(only=lambda launcher: launcher == "uvicorn.run")
def test_limit_in_the_environment_is_enough_under_any_launcher(manage_server, directory, launcher):
    arguments, shop = standalone.LAUNCHERS[launcher]
    env = {"WORKER_KILLER_MAX_REQUESTS": 50}
    server = manage_server(standalone.start(directory, arguments, f"{shop.split()[0]} bare", env=env)).wait_until_ready(
        1
    )
    with Load(server.address, rate=100) as load:
        wait_until(lambda: len(load.pids) >= 3, "two workers are replaced", 90)
    assert not load.lost


def test_argument_wins_over_the_variable_and_requests_count_once(serve):
    server = serve("sync", "max_requests=6, jitter=0", workers=1, env={"WORKER_KILLER_MAX_REQUESTS": 2})
    (pid,) = {int(server.get("/")) for _ in range(6)}
    wait_for_exit(pid)
    assert server.read_events("recycle")[0]["sample"]["requests"] == 6


@pytest.mark.parametrize(("variable", "limit"), [("AUTOLOAD", "pool_memory="), ("DRY_RUN", "monitoring only")])
def test_switch_without_a_limit_applies_the_default(serve, variable, limit):
    server = serve("sync", entry="bare", workers=1, env={f"WORKER_KILLER_{variable}": " 'True' "})
    assert limit in server.wait_for_log_event("worker_started").line


@pytest.mark.parametrize("server_name", ["gthread", "uvicorn"])
@pytest.mark.parametrize(
    "variables", [{}, {"WORKER_KILLER_AUTOLOAD": "0", "WORKER_KILLER_MAX_REQUESTS": 1}], ids=["unset", "switched off"]
)
@pytest.mark.smoke(only=lambda server_name, variables: not variables)
def test_server_whose_app_does_not_use_the_library_is_stock(manage_server, directory, server_name, variables):
    server = manage_server(
        servers.start(directory, server_name, entry="bare", env={**variables, "APP_SETUP": NOTE_MODULES})
    ).wait_until_listening()
    server.process.send_signal(signal.SIGTTIN)
    wait_until(lambda: len(server.read_events("modules")) == 3, "the third worker has started")
    assert [entry["names"] for entry in server.read_events("modules")] == [[]] * 3
    assert not [item.path for item in psutil.Process(server.pid).memory_maps() if "psutil" in item.path]
    assert not (directory / "state").exists()
    if server_name == "gthread":
        (directory / "fail-import").touch()
        server.process.send_signal(signal.SIGTTIN)
        assert server.process.wait(30) == 3  # one failed boot stops a stock gunicorn


@pytest.mark.parametrize("variable", ["MAX_JOBS=5", "MAX_REQUESTS=off"])
def test_variable_that_sets_no_limit_for_a_web_server_wraps_nothing(manage_server, directory, variable):
    name, value = variable.split("=")
    server = manage_server(
        servers.start(directory, "sync", entry="bare", workers=1, env={f"WORKER_KILLER_{name}": value})
    )
    server.wait_until_listening().get("/sleep/0.3")
    assert (server.get_started_pids(), (directory / "state").exists()) == ([], False)


def test_invalid_limit_stops_the_server_with_the_variables_name(manage_server, directory):
    server = manage_server(servers.start(directory, "sync", "max_memory=512", entry="environment", workers=1))
    assert server.process.wait(30) == 3
    assert "WORKER_KILLER_MAX_MEMORY='512' is not valid" in server.log


@pytest.mark.smoke
def test_ordinary_process_loads_neither_the_package_nor_psutil():
    code = "import sys; print(*(name in sys.modules for name in ('_worker_killer_startup', 'worker_killer', 'psutil')))"
    output = subprocess.check_output([sys.executable, "-c", code], env={"WORKER_KILLER_MAX_MEMORY": "1GiB"}, cwd="/")
    assert output.split() == [b"True", b"False", b"False"]


def test_replacement_gets_the_directory_and_environment_of_the_launch(manage_server, directory):
    (directory / "launcher.py").write_text(
        "import os, sys, types; sys.modules['setproctitle'] = types.ModuleType('setproctitle')\n"
        "open('launcher.py').close(); os.environ.pop('SECRET'); os.chdir('/')\n"
        "import app, uvicorn; uvicorn.run(app.asgi, port=int(sys.argv[1]))"
    )
    env = {"SECRET": "1", "WORKER_KILLER_MAX_AGE": "1h"}
    server = manage_server(Server(directory, [sys.executable, "-m", "launcher", "{port}"], env)).wait_until_ready(1)
    server.request_recycle(server.pid)
    wait_until(lambda: int(server.get("/")) != server.pid, "the replacement serves")


@pytest.mark.skipif(not (standalone.BIN / "datasette").exists(), reason="needs datasette")
def test_datasette_is_recycled_with_only_a_variable():
    cost = measure_recycles("datasette", recycle_count=2, max_requests=20)
    assert (cost.recycle_count >= 2, cost.lost_count, cost.max_pause) == (True, 0, 0)
