"""A draining worker makes HTTP/2 clients reconnect, and no request is lost."""

import pytest

from ..support.client import create_certificate
from ..support.http2 import Http2Load, get_server_options
from ..support.server import wait_until


@pytest.mark.parametrize("server_name", ["gthread", "gevent", "asgi", "uvicorn"])
def test_three_recycles_lose_no_requests(serve, directory, server_name):
    pem_path, tls_context = create_certificate(directory)
    server = serve(server_name, "max_requests=50", extra=get_server_options(server_name, pem_path))
    with Http2Load(server.address, rate=100, tls=tls_context) as load:
        wait_until(lambda: len(load.pids - server.get_worker_pids()) >= 3, "three workers that served have exited", 60)
    assert not load.lost
    assert not server.read_events("forced_close")
