"""Under constant load and a low `max_requests`, workers are recycled and no request is lost."""

import socket

import pytest

from ..support.client import MAX_CONCURRENCY, Load, create_certificate
from ..support.server import ASGI_SERVER_NAMES, GUNICORN, SERVER_NAMES, Server, get_external_entry, wait_until


def assert_lossless_recycling(server, workers=2, address=None, rate=500, requests=2000, **load_options):
    with Load(address or server.address, rate, max_concurrency=MAX_CONCURRENCY, **load_options) as load:
        wait_until(lambda: len(load.results) >= requests, "the requests are made", 90)
        wait_until(lambda: len(load.pids - server.get_worker_pids()) >= 3, "three workers that served have exited", 90)
    assert not load.lost
    server.wait_until_stable(workers)
    assert "Traceback" not in server.log


@pytest.mark.compat
@pytest.mark.parametrize("server_name", SERVER_NAMES)
@pytest.mark.parametrize("is_external_entry", [False, True], ids=["middleware", "hook-or-factory"])
@pytest.mark.parametrize("keep_alive", ["75 s", "default"])
@pytest.mark.smoke(
    only=lambda server_name, is_external_entry, keep_alive: not is_external_entry and keep_alive == "default"
)
def test_recycling_under_load_loses_no_request(serve, monkeypatch, server_name, is_external_entry, keep_alive):
    if keep_alive == "default":
        monkeypatch.delenv("GUNICORN_CMD_ARGS")
        monkeypatch.delenv("UVICORN_TIMEOUT_KEEP_ALIVE")
    assert_lossless_recycling(
        serve(
            server_name,
            "max_requests=100",
            entry=get_external_entry(server_name) if is_external_entry else "middleware",
        ),
        requests=4000,
    )


@pytest.mark.parametrize("server_name", GUNICORN)
def test_recycling_with_preload_on_a_unix_socket_loses_no_request(serve, directory, server_name):
    socket_path = str(directory / "socket")
    assert_lossless_recycling(
        serve(server_name, "max_requests=100", extra=["--preload"], bind=f"unix:{socket_path}"),
        address=socket_path,
        rate=200,
        requests=0,
    )


@pytest.mark.parametrize("server_name", SERVER_NAMES)
def test_recycling_over_tls_loses_no_request(serve, directory, server_name):
    pem_path, tls_context = create_certificate(directory)
    prefix = "--ssl-" if server_name == "uvicorn" else "--"
    server = serve(server_name, "max_requests=30", extra=[f"{prefix}certfile", pem_path, f"{prefix}keyfile", pem_path])
    assert_lossless_recycling(server, rate=60, requests=0, tls=tls_context)


@pytest.mark.parametrize("server_name", ASGI_SERVER_NAMES)
def test_recycling_without_uvloop_or_keep_alive_loses_no_request(serve, directory, server_name):
    (directory / "uvloop.py").write_text("raise ImportError")
    assert_lossless_recycling(serve(server_name, "max_requests=50"), rate=200, requests=0, keep_alive=False)


@pytest.mark.parametrize("server_name", GUNICORN)
def test_recycling_with_reuse_port_loses_no_request(serve, server_name):
    assert_lossless_recycling(
        serve(server_name, "max_requests=50", extra=["--reuse-port"]), rate=200, requests=0, keep_alive=False
    )


NGINX_CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events { worker_connections 4096; }
http {
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    upstream app { server 127.0.0.1:%d max_fails=0; keepalive 16; keepalive_timeout 1s; }
    server {
        listen unix:%s;
        location / {
            proxy_pass http://app; proxy_http_version 1.1; proxy_set_header Connection ""; proxy_next_upstream off;
            proxy_set_header Host localhost;
        }
    }
}
"""


@pytest.mark.compat
@pytest.mark.parametrize("server_name", ["gthread", "UvicornWorker", "uvicorn"])
def test_recycling_behind_a_keep_alive_proxy_without_retries_loses_no_request(
    serve, manage_server, directory, find_program, server_name
):
    nginx, server, socket_path = (
        find_program("nginx", "nginx-light"),
        serve(server_name, "max_requests=100"),
        directory / "proxy",
    )
    (directory / "nginx.conf").write_text(NGINX_CONFIG % (server.port, socket_path))
    manage_server(Server(directory, [nginx, "-p", directory, "-c", "nginx.conf", "-e", "stderr"]))

    def is_listening():  # The socket file exists before listen() is called.
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(socket_path)) == 0

    wait_until(is_listening, "nginx listens")
    assert_lossless_recycling(server, address=str(socket_path))


def test_recycling_one_gthread_worker_without_keep_alive_loses_no_request(serve):
    server = serve("gthread", "max_requests=10", workers=1)
    assert_lossless_recycling(server, workers=1, rate=100, requests=200, keep_alive=False)
