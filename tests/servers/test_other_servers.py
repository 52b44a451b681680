"""Integration tests for servers other than gunicorn and uvicorn."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from worker_killer._worker.drain import IDLE_TIMEOUT

from ..support.client import Load
from ..support.other_servers import (
    APACHE_CLIENTS,
    HYPERCORN,
    NOT_RECYCLED,
    PYTHON,
    RECYCLED,
    RUN,
    UWSGI,
    apache,
    passenger,
)
from ..support.server import EVENT_SOURCE, Server, is_alive, wait_for_exit, wait_until


@pytest.mark.parametrize("server_name", RECYCLED)
def test_twenty_recycles_lose_no_requests(manage_server, directory, find_program, server_name):
    server = manage_server(
        RECYCLED[server_name](directory, {"APP_OPTIONS": "max_requests=20"}, find_program)
    ).wait_until_listening()
    with Load(
        server.address, rate=100, seconds=200, max_concurrency=APACHE_CLIENTS if server_name == "mod_wsgi" else None
    ) as load:
        wait_until(lambda: sum(not is_alive(pid) for pid in load.pids) >= 20, "twenty workers have been replaced", 180)
    assert not load.lost
    assert len(server.read_events("recycle")) >= 20
    assert server.get("/")
    assert "Traceback" not in server.log


@pytest.mark.parametrize("server_name", RECYCLED)
@pytest.mark.smoke(only=lambda server_name: server_name in ("uWSGI", "hypercorn", "waitress, supervised"))
def test_slow_request_and_held_work_finish(manage_server, directory, find_program, server_name):
    env = {
        "APP_OPTIONS": "limiters=lambda sample: os.path.exists(f'{APP_DIRECTORY}/{os.getpid()}'), check_interval=0.1"
    }
    env["APP_SETUP"] = "from event_log import APP_DIRECTORY"
    server = manage_server(RECYCLED[server_name](directory, env, find_program)).wait_until_listening()
    with ThreadPoolExecutor() as threads:
        slow_response = threads.submit(server.get, "/sleep/3")
        pid = wait_until(lambda: server.read_events("sleeping"), "the request is in progress")[0]["pid"]
        (directory / str(pid)).touch()
        assert int(slow_response.result()) == pid
    wait_for_exit(pid)
    (directory / str(pid := int(server.get("/start_hold/3")))).touch()
    wait_for_exit(pid)
    assert server.read_events("hold finished")


@pytest.mark.parametrize("mode", NOT_RECYCLED)
def test_mode_without_respawn_keeps_serving_and_logs_advice(manage_server, directory, find_program, mode):
    start, advice = NOT_RECYCLED[mode]
    server = manage_server(start(directory, {"APP_OPTIONS": "max_requests=3"}, find_program)).wait_until_listening()
    pids = {server.get("/") for _ in range(10)}
    server.wait_for_log_event("recycle_skipped")
    assert len(pids | {server.get("/sleep/1"), server.get("/")}) == 1
    ((_, line),) = server.read_log_events("recycle_skipped")
    assert advice in line


def test_passenger_process_that_cannot_be_detached_keeps_serving(manage_server, directory, find_program):
    (directory / "passenger-config").write_text("#!/bin/sh\necho not allowed >&2; exit 1")
    (directory / "passenger-config").chmod(0o755)
    env = {"APP_OPTIONS": "max_requests=3", "APP_SETUP": f"os.environ['PATH'] = '{directory}'"}
    server = manage_server(RECYCLED["Passenger"](directory, env, find_program)).wait_until_listening()
    pids = {int(server.get("/")) for _ in range(10)}
    assert "not allowed" in server.wait_for_log_event("kill_failed").line
    assert all(map(is_alive, pids))
    assert server.get("/")


SHORT_DRAIN_ENV = {"APP_OPTIONS": "drain_timeout=0.2"}


@pytest.mark.parametrize("pause", [0.1, 1000], ids=["frequent events", "idle"])
def test_waitress_closes_an_event_stream_cleanly_at_the_deadline(manage_server, directory, find_program, pause):
    server = manage_server(RECYCLED["waitress, supervised"](directory, SHORT_DRAIN_ENV, find_program)).wait_until_ready(
        1
    )
    with closing(server.connect()) as connection:
        connection.request("GET", f"/events/{pause}", headers=EVENT_SOURCE)
        events = connection.getresponse()
        pid = int(events.readline())
        server.get("/retire")
        wait_until(lambda: server.read_events("forced_close"), "the drain times out", 15)
        events.read()  # raises unless the last chunk arrives
    wait_for_exit(pid)
    assert "1 WebSocket or EventSource stream closed" in server.read_events("forced_close")[0]["reason"]
    assert "Traceback" not in server.log


@pytest.mark.parametrize("server_name", ["waitress, supervised", "daphne, supervised"])
def test_upload_is_not_treated_as_an_idle_connection(manage_server, directory, find_program, server_name):
    server = manage_server(RECYCLED[server_name](directory, SHORT_DRAIN_ENV, find_program)).wait_until_ready(1)
    with closing(server.connect()) as connection:
        connection.request("POST", "/", b"half", {"Content-Length": "8"})
        pid = int(server.get("/retire"))
        wait_until(lambda: server.read_events("drain"), "the worker drains")
        time.sleep(IDLE_TIMEOUT + 0.5)
        connection.send(b"more")
        assert int(connection.getresponse().read()) == pid
    wait_for_exit(pid)


def test_hypercorn_finishes_a_wsgi_request_and_closes_its_connections(manage_server, directory):
    (gate := directory / "sleeping").touch()  # the request's 1 s sleep starts when this file is deleted
    env = {
        **SHORT_DRAIN_ENV,
        "APP_SETUP": "record_event = lambda kind, original=record_event: (original(kind), wait_while(kind))",
    }
    server = manage_server(
        Server(directory, [*HYPERCORN, "app:wsgi", "--graceful-timeout", "0"], env)
    ).wait_until_ready(1)
    with ThreadPoolExecutor() as threads, closing(server.connect()) as connection:
        slow_response = threads.submit(server.get, "/sleep/1")
        wait_until(lambda: server.read_events("sleeping"), "the request is in progress")
        pid = int(server.get("/retire", connection))
        wait_until(lambda: server.get("/", connection) and not connection.sock, "the server closes the connection", 15)
        gate.unlink()
        assert int(slow_response.result()) == pid
    wait_for_exit(pid)


def test_hypercorn_does_not_wait_for_a_disconnected_client(manage_server, directory):
    arguments = [*HYPERCORN, "app:asgi", "-w", "2", "--keep-alive", "75"]
    server = manage_server(Server(directory, arguments, {"APP_OPTIONS": "drain_timeout=10"})).wait_until_ready(2)
    wait_for_exit(int(server.get("/retire")))
    assert not server.read_events("forced_close")


def test_hypercorn_in_a_custom_event_loop_is_recycled(manage_server, directory):
    code = "import app, asyncio, hypercorn.asyncio as h; config = h.Config(); config.bind = 'fd://{fd}'\n"
    code += "asyncio.new_event_loop().run_until_complete(h.serve(app.asgi, config))"
    server = manage_server(Server(directory, [*RUN, PYTHON, "-c", code], SHORT_DRAIN_ENV)).wait_until_listening()
    wait_for_exit(int(server.get("/retire")), 15)
    assert server.get("/")


@pytest.mark.parametrize("threads", ["1", "2"])
def test_uwsgi_finishes_a_download_to_a_slow_client(manage_server, directory, threads):
    size = 30_000_000  # exceeds the socket buffers
    code = f"def big(environ, start): start('200 OK', [('Content-Length', '{size}')]); return [bytes({size})]\n"
    (directory / "big.py").write_text(f"import app\n{code}wsgi = app.WorkerKillerMiddleware(big)")
    arguments = [str(argument).replace("app:wsgi", "big:wsgi") for argument in UWSGI]
    arguments += ["--socket-timeout", "60"]  # by default uWSGI disconnects a client that reads nothing for 4 s
    server = manage_server(
        Server(directory, [*arguments, "--master", "--threads", threads], {"APP_OPTIONS": ""})
    ).wait_until_ready(1)
    downloads = []
    for _ in range(int(threads)):
        (connection := server.connect()).request("GET", "/")
        downloads.append(connection.getresponse())
    server.request_recycle(pid := server.get_started_pids()[0])
    wait_until(lambda: server.read_events("exit"), "the worker records its exit event")
    time.sleep(0.2)
    assert [len(download.read()) for download in downloads] == [size] * int(threads)
    wait_for_exit(pid)


def test_mod_wsgi_sub_interpreter_exits_without_being_aborted(manage_server, directory, find_program):
    env = {"APP_OPTIONS": "", "APP_SETUP": "import atexit; atexit.register(record_event, 'atexit')"}
    server = manage_server(
        apache(daemon=True, interpreter="%{RESOURCE}")(directory, env, find_program)
    ).wait_until_listening()
    wait_for_exit(pid := int(server.get("/retire")))
    assert pid in {entry["pid"] for entry in server.read_events("atexit")}


def test_daphne_closes_a_websocket_with_a_code_that_it_can_send(manage_server, directory, find_program):
    server = manage_server(RECYCLED["daphne, supervised"](directory, SHORT_DRAIN_ENV, find_program)).wait_until_ready(1)
    with connect(f"ws://127.0.0.1:{server.port}/", sock=socket.create_connection(server.address)) as websocket:
        websocket.send("who")
        server.request_recycle(pid := int(websocket.recv(10)))
        with pytest.raises(ConnectionClosed) as closed:
            websocket.recv(30)
    assert closed.value.rcvd.code == 4012
    wait_for_exit(pid)


def test_passenger_recycles_beside_a_second_instance(manage_server, directory, find_program):
    (second_directory := directory / "other").mkdir()
    second_directory.chmod(0o777)
    server = manage_server(RECYCLED["Passenger"](directory, {"APP_OPTIONS": ""}, find_program)).wait_until_listening()
    manage_server(passenger(second_directory, {}, find_program, registry=directory / "run")).wait_until_listening()
    wait_for_exit(int(server.get("/retire")))
    assert not server.read_log_events("kill_failed")
