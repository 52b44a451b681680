"""The hook, the factory and the middleware at start-up, and servers that must not be recycled."""

import signal
import sys

import pytest

from ..support import server as servers
from ..support.client import Load
from ..support.server import ASGI_SERVER_NAMES, SERVER_NAMES, Server, wait_for_exit, wait_until

pytestmark = pytest.mark.compat

USER_HOOKS_CONFIG = """
from event_log import record_event
def pre_fork(server, worker): record_event("user's pre_fork", version=%d)
def post_fork(server, worker): record_event("user's post_fork")
def child_exit(server, worker): record_event("user's child_exit")
def nworkers_changed(server, new, old): record_event("user's nworkers_changed")
"""


def assert_recycles(server, count=1):
    with Load(server.address, rate=100) as load:
        wait_until(lambda: len(load.pids - server.get_worker_pids()) >= count, "workers are replaced")
    assert not load.lost


@pytest.mark.parametrize("entry", ["hook", "python-hook"])
def test_hook_preserves_user_hooks_across_sighup(serve, directory, entry):
    server = serve("gthread", "max_requests=20", entry=entry, config=USER_HOOKS_CONFIG % 1)
    assert_recycles(server)
    server.wait_until_stable(2)
    for hook in ("pre_fork", "post_fork", "child_exit", "nworkers_changed"):
        assert server.read_events(f"user's {hook}")
    config_path = directory / "gunicorn.conf.py"
    config_path.write_text(config_path.read_text().replace("version=1", "version=22"))
    old_pids = server.get_worker_pids()
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: not old_pids & server.get_worker_pids(), "the old workers have exited")
    server.wait_until_stable(2)
    assert_recycles(server)
    assert server.read_events("user's pre_fork")[-1]["version"] == 22
    assert not server.read_log_events("no_coordinator_in_master")


def test_overwritten_hook_is_logged_and_restored(serve):
    config = "from worker_killer.gunicorn import install\ninstall(globals(), max_requests=20)\n"
    config += "from event_log import record_event\ndef pre_fork(server, worker): record_event('later')\n"
    server = serve("sync", entry="bare", config=config)
    assert_recycles(server)
    assert len(server.read_log_events("config_hook_replaced")) == 1
    assert server.read_events("later")


def test_hook_does_not_import_asyncio_in_the_master(manage_server, directory):
    code = "import sys, worker_killer.gunicorn as hook; hook.install({}); sys.exit('asyncio' in sys.modules)"
    assert manage_server(Server(directory, [sys.executable, "-c", code])).process.wait(30) == 0


@pytest.mark.parametrize("server_name", ["sync", "UvicornWorker"])
@pytest.mark.parametrize(("hook_limit", "middleware_limit"), [(5, 50), (50, 5)])
def test_hook_plus_middleware_count_once_and_the_lower_limit_applies(serve, server_name, hook_limit, middleware_limit):
    env = {"APP_OPTIONS": f"max_requests={middleware_limit}, max_age='1h', on_event=None"}
    server = serve(server_name, f"max_requests={hook_limit}, jitter=0", entry="hook", workers=1, env=env)
    assert "max_requests=5 max_age=60.0m" in server.log
    (pid,) = {int(server.get("/")) for _ in range(5)}
    wait_for_exit(pid)
    assert [event["sample"]["requests"] for event in server.read_events("recycle")] == [5]


@pytest.mark.parametrize("server_name", SERVER_NAMES)
def test_built_in_request_limit_is_replaced_by_max_requests(serve, server_name):
    server = serve(
        server_name,
        "max_age='1h'",
        extra=["--limit-max-requests" if server_name == "uvicorn" else "--max-requests", "80"],
    )
    assert_recycles(server, 3)
    assert server.read_events("recycle")[0]["reason"].startswith("max_requests")
    # Every exit has an event, so the server's built-in limit stopped no worker.
    exited_pids = set(server.get_started_pids()) - server.get_worker_pids()
    assert exited_pids <= {event["pid"] for event in server.read_events("exit")}


@pytest.mark.parametrize("server_name", ASGI_SERVER_NAMES)
def test_starlette_add_middleware_recycles_workers(serve, server_name):
    assert_recycles(serve(server_name, "max_requests=20", app="starlette_app:app"), 3)


@pytest.mark.parametrize(
    ("server_name", "serve_options"),
    [
        *((server_name, {"app": "starlette_app:app"}) for server_name in ASGI_SERVER_NAMES),
        ("sync", {}),
        ("sync", {"entry": "hook"}),
        ("sync", {"entry": "python-hook"}),
        ("uvicorn", {"entry": "factory"}),
    ],
    ids=str,
)
def test_invalid_option_stops_the_server_and_is_logged(manage_server, directory, server_name, serve_options):
    server = manage_server(servers.start(directory, server_name, "max_memory=512", workers=1, **serve_options))
    server.process.wait(30)
    assert 'is not valid: a bare number counts bytes; add a unit, such as "512MiB"' in server.log


DEV_SERVER_SCRIPT = "import app, werkzeug.serving as s; s.run_simple('127.0.0.1', {port}, app.wsgi, threaded=True)"
STANDALONE_ARGV = {
    "uvicorn": ["-m", "uvicorn", "app:asgi", "--port", "{port}"],
    "reload": ["-m", "uvicorn", "app:asgi", "--port", "{port}", "--reload"],
    "dev server": ["-c", DEV_SERVER_SCRIPT],
}


@pytest.mark.parametrize("kind", ["reload", "dev server"])
def test_unsupervised_server_is_not_recycled(manage_server, directory, kind):
    server = manage_server(
        Server(directory, [sys.executable, *STANDALONE_ARGV[kind]], {"APP_OPTIONS": "max_requests=3"})
    ).wait_until_listening()
    pids = {server.get("/") for _ in range(10)}
    server.wait_for_log_event("recycle_skipped")
    pids |= {server.get("/retire") for _ in range(10)}
    wait_until(lambda: len(server.read_events("limit")) >= 1, "a limit event is recorded")
    assert len(pids | {server.get("/sleep/1.5"), server.get("/")}) == 1
    ((_, line),) = server.read_log_events("recycle_skipped")
    assert ("In production, start it with" if kind == "reload" else "supervised=True") in line


RUNSERVER_SCRIPT = """
from django.conf import settings
from django.core.management import execute_from_command_line
settings.configure(DEBUG=True, SECRET_KEY="test", WSGI_APPLICATION="app.wsgi")
execute_from_command_line(["manage.py", "runserver", "--noreload", "--skip-checks", "127.0.0.1:{port}"])"""
FLASK_RUN_SCRIPT = """
import app, flask.cli
web = flask.Flask("web")
web.wsgi_app = app.wsgi
flask.cli.cli.main(["--app", "__main__:web", "run", "--port", "{port}"])"""


@pytest.mark.parametrize("code", [RUNSERVER_SCRIPT, FLASK_RUN_SCRIPT], ids=["runserver", "flask run"])
def test_development_server_is_named_as_the_disabled_reason(manage_server, directory, code):
    server = manage_server(
        Server(directory, [sys.executable, "-c", code], {"APP_OPTIONS": "max_requests=3"})
    ).wait_until_listening()
    assert "development server" in server.wait_for_log_event("recycling_disabled").line


def test_test_client_process_is_not_recycled(manage_server, directory):
    code = "import app, time, werkzeug.test as t; client = t.Client(app.wsgi)\n"
    code += "for _ in range(20): assert client.get('/sleep/0.05').status_code == 200"
    script = manage_server(Server(directory, [sys.executable, "-c", code], {"APP_OPTIONS": "max_requests=3"}))
    assert script.process.wait(30) == 0
    assert len(script.read_log_events("recycle_skipped")) == 1
    assert not (directory / "state").exists()


@pytest.mark.parametrize("kind", ["uvicorn", "dev server"])
def test_supervised_process_drains_and_exits(manage_server, directory, kind):
    env = {"APP_OPTIONS": "max_requests=2, jitter=0", "WORKER_KILLER_SUPERVISED": " Yes "}
    server = manage_server(Server(directory, [sys.executable, *STANDALONE_ARGV[kind]], env)).wait_until_listening()
    assert int(server.get("/sleep/1.5")) == server.pid
    assert server.process.wait(30) in (0, -signal.SIGTERM)


def test_custom_killer_is_called_once_instead_of_the_server_adapter(serve):
    setup = "class CustomKiller:\n def kill(self): record_event('killed')"
    server = serve("gthread", "max_requests=2, killer=CustomKiller()", workers=1, env={"APP_SETUP": setup})
    pids = {server.get("/") for _ in range(5)}
    wait_until(lambda: server.read_events("killed"), "the killer is called")
    assert len(pids | {server.get("/sleep/1.5")}) == len(server.read_events("killed")) == 1


def test_worker_keeps_serving_when_custom_killer_raises(serve):
    setup = "class CustomKiller:\n def kill(self): raise OSError('the orchestrator is down')"
    server = serve("sync", "max_requests=1, killer=CustomKiller()", workers=1, env={"APP_SETUP": setup})
    pid = server.get("/")
    assert "the orchestrator is down" in server.wait_for_log_event("kill_failed").line
    assert server.get("/") == pid


@pytest.mark.parametrize("server_name", ["sync", "gthread"])
def test_process_forked_by_the_app_is_not_treated_as_a_worker(serve, server_name):
    server = serve(server_name, "max_requests=1000", workers=1)
    pid = int(server.get("/fork/1.5"))
    wait_until(lambda: server.read_events("fork done"), "the fork has finished")
    assert server.get_started_pids() == [pid]
    assert not server.read_events("recycle")


@pytest.mark.parametrize(
    ("server_name", "setup", "name"),
    [
        ("gthread", "from gunicorn.workers.gthread import ThreadWorker as W; move(W, 'nr_conns')", "nr_conns"),
        ("uvicorn", "from uvicorn.server import Server as S; move(S, 'servers')", "servers"),
    ],
)
def test_missing_private_server_attribute_disables_recycling_only(serve, server_name, setup, name):
    server = serve(server_name, "max_requests=2", env={"APP_SETUP": f"from moved import move; {setup}"})
    worker_pids = server.get_worker_pids()
    for _ in range(10):
        server.get("/")
    assert f".{name}," in server.wait_for_log_event("recycling_disabled").line
    server.get("/sleep/1.5")
    assert server.get_worker_pids() == worker_pids


def test_retire_in_a_preloading_master_recycles_no_worker(serve):
    setup = "import worker_killer; worker_killer.retire('by mistake')"
    serve("gthread", "check_interval=0.1", extra=["--preload"], env={"APP_SETUP": setup}).assert_no_recycle(samples=5)


def test_warmup_runs_in_each_worker_after_the_master_has_called_the_app(serve, directory):
    (directory / "calling_app.py").write_text(
        "import time\nfrom app import wsgi\nfrom event_log import APP_DIRECTORY\n"
        "wsgi({'PATH_INFO': '/'}, lambda *response: None)\n"
        "while 'warming' not in (APP_DIRECTORY / 'event_log').read_text(): time.sleep(0.01)"
    )
    server = serve("gthread", "warmup=lambda: record_event('warming')", app="calling_app:wsgi", extra=["--preload"])
    worker_pids = server.wait_until_stable(2)
    assert sorted(entry["pid"] for entry in server.read_events("warming")) == sorted({server.pid, *worker_pids})
