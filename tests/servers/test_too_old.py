"""Unsupported versions produce a message with the minimum version. Skipped unless such a version is installed."""

import sys
from importlib.metadata import version

import pytest
from packaging.version import Version

from ..support.server import Server


def skip_unless_older(package, release):
    return pytest.mark.skipif(Version(version(package)) >= Version(release), reason=f"needs {package} before {release}")


@skip_unless_older("uvicorn", "0.30")
def test_uvicorn_without_worker_respawn_keeps_serving(serve):
    server = serve("uvicorn", "max_requests=1")
    initial_pids = server.get_worker_pids()
    assert {int(server.get("/")) for _ in range(5)} <= initial_pids
    server.wait_for_log_text("Upgrade uvicorn to 0.30.2")
    assert server.get_worker_pids() == initial_pids


@skip_unless_older("rq", "2.6")
def test_rq_plugin_reports_its_minimum_rq_version(manage_server, directory):
    script = manage_server(Server(directory, [sys.executable, "-c", "import worker_killer.jobs.rq"]))
    assert script.process.wait(30) == 1
    assert "needs RQ 2.6 or newer" in script.log
