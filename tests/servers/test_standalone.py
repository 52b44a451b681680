"""A single uvicorn process with only the middleware, which becomes its own supervisor."""

import json
import os
import shlex
import signal
import socket
import ssl
import sys
from contextlib import closing

import psutil
import pytest
import trustme

from ..support import standalone
from ..support.client import Load
from ..support.server import Server, is_alive, wait_for_exit, wait_until
from ..support.standalone import BIN, LAUNCHERS, PORT, UVICORN, is_supervisor

MIB = 1024**2
PYTHON = sys.executable


@pytest.fixture
def start_standalone(manage_server, directory):
    return lambda *arguments, **kwargs: manage_server(
        standalone.start(directory, *arguments, **kwargs)
    ).wait_until_ready(1)


def get_event_pids(server, kind):
    return sorted(entry["pid"] for entry in server.read_events(kind))


def has_stopped_serving(pid):
    try:
        return not is_alive(pid) or is_supervisor(pid)
    except psutil.NoSuchProcess:  # exited between the two checks
        return True


def recycle_under_load(server, recycle_count=2, address=None, **kwargs):
    """Recycle the serving process `recycle_count` times under load, and assert that no request is lost."""
    with Load(address or server.address, rate=100, **kwargs) as load:
        for index in range(recycle_count):
            old_pid = server.get_started_pids()[index]
            wait_until(lambda: old_pid in load.pids, "the old worker has responded")  # noqa: B023
            server.request_recycle(old_pid)
            new_pid = server.wait_until_ready(index + 2).get_started_pids()[-1]
            wait_until(lambda: new_pid in load.pids, "the replacement has responded")  # noqa: B023
            wait_until(lambda: has_stopped_serving(old_pid), "the old worker has stopped serving")  # noqa: B023
    assert not load.lost
    assert "Traceback" not in server.log


@pytest.mark.compat
@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.smoke(only=lambda launcher: launcher == "uvicorn")
def test_churn_loses_no_requests_and_leaves_a_small_supervisor(start_standalone, launcher):
    server = start_standalone(*LAUNCHERS[launcher], options="max_requests=50")
    assert server.get_process_tree() == {server.pid}
    with Load(server.address, rate=150) as load:
        wait_until(lambda: len(load.pids) >= 3 and is_supervisor(server.pid), "two workers are replaced", 90)
    assert not load.lost
    assert server.pid in load.pids
    server.wait_until_stable(1)
    assert psutil.Process(server.pid).memory_info().rss < 25 * MIB
    server.process.terminate()
    assert server.process.wait(30) == -signal.SIGTERM  # same exit status as plain uvicorn
    assert get_event_pids(server, "lifespan startup") == get_event_pids(server, "lifespan shutdown")
    assert not server.get_process_tree()
    assert "Traceback" not in server.log


def test_list_and_leaks_use_the_same_name_before_and_after_a_recycle(start_standalone):
    server = start_standalone(options="max_memory='900MiB'")
    (first,) = json.loads(server.run_cli("list", "--json").stdout)
    assert (first["pid"], first["name"]) == (server.pid, "shop:app")
    assert server.run_cli("leaks").stdout.startswith("shop:app: ")
    assert server.run_cli("recycle", "--wait", "shop:app").returncode == 0
    (second,) = json.loads(server.run_cli("list", "--json").stdout)
    assert (second["pid"], second["name"], second["master"]) == (server.get_started_pids()[1], "shop:app", server.pid)


@pytest.mark.compat
@pytest.mark.parametrize("loop", ["auto", "asyncio"])
def test_unix_socket_file_exists_until_shutdown(start_standalone, directory, loop):
    path = directory / "socket"
    server = start_standalone([*UVICORN, "--uds", path, "--loop", loop])
    recycle_under_load(server, address=str(path), keep_alive=False)
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait(30) == 0
    assert not list(directory.glob("*socket*"))


def test_unix_socket_file_is_restored_after_a_failed_start(start_standalone, directory):
    path = directory / "socket"
    server = start_standalone([*standalone.FACTORY, "--uds", path], "starlette bare")
    (directory / "worker_killer").mkdir()  # shadows the package: uvicorn fails before the library loads
    (directory / "worker_killer" / "__init__.py").write_text("raise RuntimeError")
    server.request_recycle(server.pid)
    server.wait_for_log_event("replacement_failed", 2)
    wait_until(path.exists, "the socket file is restored")
    (directory / "worker_killer").rename(directory / "disabled")
    server.wait_until_ready(2)
    with Load(str(path), rate=50, keep_alive=False) as load:
        wait_until(lambda: server.get_started_pids()[1] in load.pids, "the replacement serves")
    assert not load.lost


def test_tls_server_is_recycled_without_lost_requests(start_standalone, directory):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := directory / "cert.pem")
    recycle_under_load(start_standalone([*UVICORN, *PORT, "--ssl-certfile", pem, "--ssl-keyfile", pem]), tls=context)


@pytest.mark.compat
def test_every_address_of_a_host_name_is_kept(start_standalone):
    code = "import shop, uvicorn; uvicorn.run(shop.app, host=['127.0.0.1', '127.0.0.2'], port={port})"
    server = start_standalone([PYTHON, "-c", code])
    with Load(("127.0.0.2", server.port), rate=50, keep_alive=False) as second:
        recycle_under_load(server, keep_alive=False)
        wait_until(lambda: server.get_started_pids()[-1] in second.pids, "the newest worker serves the second address")
    assert not second.lost


def test_direct_wrap_needs_no_lifespan(start_standalone):
    recycle_under_load(start_standalone([*UVICORN, *PORT, "--lifespan", "off"], "starlette wrapped"))


def test_inherited_socket_stays_open(start_standalone):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = start_standalone([*UVICORN, "--fd", listener.fileno()], pass_fds=[listener.fileno()])
        address = listener.getsockname()
    recycle_under_load(server, address=address)


PROCESS_STATE_SETUP = """
import atexit, subprocess
secret = os.environ.pop("SECRET")
os.chdir("/")
unflushed = open(os.environ["APP_DIRECTORY"] + f"/file-{os.getpid()}", "w")
atexit.register(lambda: (record_event("atexit"), unflushed.write("flushed")))
import worker_killer
record_event("helper", helper=subprocess.Popen(["sleep", "1000"]).pid)
"""


@pytest.mark.parametrize("launcher", ["uvicorn", "uvicorn.run"])
def test_replacement_gets_the_original_environment_and_the_first_process_exits_cleanly(
    start_standalone, directory, launcher
):
    server = start_standalone(*LAUNCHERS[launcher], env={"APP_SETUP": PROCESS_STATE_SETUP, "SECRET": "1"})
    before = json.loads(server.get("/facts"))
    recycle_under_load(server, recycle_count=1)
    after = json.loads(server.get("/facts"))
    assert (after["server"], after["client"][0]) == (before["server"], "127.0.0.1")
    assert get_event_pids(server, "atexit") == [server.pid]
    assert (directory / f"file-{server.pid}").read_text() == "flushed"
    wait_for_exit(server.read_events("helper")[0]["helper"])


LOCK_SETUP = "import fcntl; lock = open('lock', 'w'); fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)"
THREAD_SETUP = (
    "import atexit; atexit.register(record_event, 'atexit'); threading.Thread(target=time.sleep, args=(1000,)).start()"
)


@pytest.mark.parametrize(
    ("setup", "options"), [(LOCK_SETUP, ""), (THREAD_SETUP, "overlap=False")], ids=["retained lock", "endless thread"]
)
@pytest.mark.smoke(only=lambda setup, options: not options)
def test_stop_first_keeps_the_socket_open(start_standalone, setup, options):
    server = start_standalone(options=options, env={"APP_SETUP": setup})
    recycle_under_load(server, recycle_count=1, keep_alive=False)
    stops, imports = server.read_events("lifespan shutdown"), server.read_events("import")
    assert stops[0]["at"] < imports[1]["at"]
    assert get_event_pids(server, "atexit") == ([server.pid] if setup is THREAD_SETUP else [])


def test_replacements_are_recycled_while_the_first_process_drains(start_standalone):
    server = start_standalone([BIN / "uvicorn", "app:asgi", *PORT], env={"APP_OPTIONS": ""})
    with closing(server.connect()) as connection:
        connection.request("GET", "/events/0.05")
        stream = connection.getresponse()
        server.request_recycle(server.pid)
        server.request_recycle(second := server.wait_until_ready(2).get_started_pids()[1])
        wait_for_exit(second)
        assert int(server.get("/")) == server.wait_until_ready(3).get_started_pids()[2]
        assert not is_supervisor(server.pid)
        assert int(stream.readline()) == server.pid


def test_crashed_worker_is_restarted_and_sigterm_to_a_worker_stops_the_server(start_standalone):
    server = start_standalone()
    recycle_under_load(server, recycle_count=1)
    os.kill(server.get_started_pids()[1], signal.SIGKILL)
    os.kill(server.wait_until_ready(3).get_started_pids()[2], signal.SIGTERM)  # as an app's own "shut down" route does
    assert server.process.wait(30) == -signal.SIGTERM


def test_server_as_pid_1_recycles_and_reaps_workers(start_standalone, find_program):
    unshare = [find_program("unshare", "util-linux"), "--map-root-user", "--pid", "--fork", "--mount-proc"]
    server = start_standalone([*unshare, *UVICORN, *PORT], options="max_requests=30")
    (first,) = psutil.Process(server.pid).children()
    with Load(server.address, rate=100) as load:
        wait_until(lambda: len(load.pids) >= 3 and is_supervisor(first.pid), "two workers are replaced")
    assert (1 in load.pids, load.lost) == (True, {})
    wait_until(lambda: len(first.children()) == 1, "the old workers are reaped")
    first.terminate()
    assert server.process.wait(30) == 0


SD_NOTIFY = """
import atexit
from worker_killer._system.notify import notify
notify("READY=1")
notify("WATCHDOG=1")
atexit.register(notify, "STOPPING=1")
"""


KEPT_NOTIFY_SOCKET = """
import atexit, socket
(notifier := socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)).connect(os.environ["NOTIFY_SOCKET"].replace("@", "\\0"))
atexit.register(notifier.send, b"STOPPING=1")
"""


def test_systemd_receives_every_watchdog_message_and_no_stopping_on_recycle(start_standalone, directory):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(path := str(directory / "notify"))
        systemd.settimeout(20)
        server = start_standalone(env={"NOTIFY_SOCKET": path, "APP_SETUP": SD_NOTIFY + KEPT_NOTIFY_SOCKET})
        recycle_under_load(server)
        assert [systemd.recv(100) for _ in range(4)] == [b"READY=1", *[b"WATCHDOG=1"] * 3]
        server.process.terminate()
        assert systemd.recv(100) == b"STOPPING=1"


SERVER_CODE = """import asyncio, threading, time, uvicorn, shop
server = uvicorn.Server(uvicorn.Config(shop.app, port={port}))
"""
GATHER_CODE = "async def main(): await asyncio.gather(server.serve(), asyncio.sleep(1000))\nasyncio.run(main())"
UNRECYCLABLE_COMMANDS = {
    "side thread": [PYTHON, "-c", SERVER_CODE + "threading.Thread(target=server.run).start(); time.sleep(1000)"],
    "one task among others": [PYTHON, "-c", SERVER_CODE + GATHER_CODE],
    "no lifespan": [*UVICORN, *PORT, "--lifespan", "off"],
    "reload": [*UVICORN, *PORT, "--reload"],
}


def test_program_that_only_awaits_the_server_is_recycled(start_standalone):
    recycle_under_load(
        start_standalone([PYTHON, "-c", SERVER_CODE + "async def main(): await server.serve()\nasyncio.run(main())"]),
        recycle_count=1,
    )


@pytest.mark.parametrize("kind", UNRECYCLABLE_COMMANDS)
def test_unrecyclable_process_logs_a_working_command(manage_server, directory, kind):
    server = manage_server(
        standalone.start(directory, UNRECYCLABLE_COMMANDS[kind], options="max_requests=30")
    ).wait_until_listening()
    server.wait_for_log_event("recycling_disabled")
    assert [
        worker["pid"] for worker in json.loads(server.run_cli("list", "--json").stdout)
    ] == server.get_started_pids()
    assert "WARNING" in server.log.partition("with: ")[0].splitlines()[-1]
    suggested_command = shlex.split(server.log.partition("with: ")[2].partition(" [event=")[0])
    server.__exit__()
    env = {**server.env, "PATH": f"{BIN}:/usr/bin"}
    supervised_server = manage_server(
        Server(directory, suggested_command, env, port=server.port)
    ).wait_until_listening()
    with Load(supervised_server.address, rate=50, keep_alive=False) as load:
        wait_until(lambda: len(load.pids) >= 2, "a replacement serves")
        first = load.results[0].pid
        wait_until(lambda: has_stopped_serving(first), "the first worker has stopped serving")
    assert not load.lost


def test_process_is_not_replaced_in_a_dry_run_or_under_a_debugger(start_standalone):
    for env in ({"WORKER_KILLER_DRY_RUN": "1"}, {"APP_SETUP": "sys.settrace(lambda *_: None)"}):
        server = start_standalone(options="max_requests=1", env=env)
        server.get("/")
        server.wait_for_log_event("dry_run_recycle" if "WORKER_KILLER_DRY_RUN" in env else "recycle_skipped")
        assert server.get_process_tree() == {int(server.get("/"))} == {server.pid}
