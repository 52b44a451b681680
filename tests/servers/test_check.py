"""`worker-killer check`, and `recycle` as a rehearsal."""

import json
import re
import sys

import pytest

from ..support.server import CLI, Server, wait_until
from .test_import_first import SETUP as LIFESPAN_LOCK_SETUP


def run_check(server):
    wait_until(lambda: server.read_pool_state().get("container_limit"), "the coordinator has measured the pool")
    result = server.run_cli("check", "--json")
    (report,) = json.loads(result.stdout)
    assert result.returncode == (not report["can_recycle"])
    return report


@pytest.mark.parametrize(
    ("options", "setup", "strategy"),
    [("", "", "start-first"), ("", LIFESPAN_LOCK_SETUP, "import-first"), ("overlap=False", "", "stop-first")],
    ids=["start-first", "import-first", "stop-first"],
)
def test_check_predicts_the_strategy_and_the_pause_of_a_rehearsal(serve, options, setup, strategy):
    server = serve("uvicorn", options, workers=1, env={"APP_SETUP": f"time.sleep(1)\n{setup}"})
    report = run_check(server)
    assert (report["can_recycle"], report["strategy"], report["start_duration"] > 1) == (True, strategy, True)
    assert 0 < report["required_memory"] < report["free_memory"]
    assert not server.read_events("recycle")
    output = server.run_cli("recycle", "--wait", report["name"]).stdout
    pause = float(re.search(rf"strategy={strategy} duration=\S+ pause=([\d.]+)s", output)[1])
    assert (pause > 0, report["expected_pause"] > 0) == (strategy != "start-first",) * 2
    assert (report["expected_pause"] > 1) == (strategy == "stop-first")


def test_check_works_in_a_dry_run(serve):
    server = serve("uvicorn", "dry_run=True", workers=1, env={"APP_SETUP": LIFESPAN_LOCK_SETUP})
    report = run_check(server)
    assert (report["can_recycle"], report["dry_run"], report["strategy"]) == (True, True, "import-first")
    assert "import-first" in server.run_cli("check").stdout


def test_check_fails_for_a_pool_that_is_never_recycled(serve):
    report = run_check(serve("sync", "dry_run=True", workers=1, extra=["--max-requests", "1"]))
    assert "limit of 1" in report["blocked_reason"]


@pytest.mark.parametrize("fault", ["failing replacement", "syntax error"])
def test_recycle_and_check_give_the_reason_why_a_pool_cannot_be_recycled_at_present(serve, directory, fault):
    (directory / "views.py").write_text("pass")
    options = "overlap=False" * (fault == "syntax error")
    server = serve("gthread", options, workers=1, env={"APP_SETUP": "import views"})
    (directory / "views.py").write_text("def (")
    result = server.run_cli("recycle", "app:wsgi", *["--wait"] * (fault == "failing replacement"))
    assert (result.returncode, "views.py" in result.stderr) == (1, True)
    assert "views.py" in run_check(server)["blocked_reason"]


def test_name_that_list_shortens_selects_the_pool(serve):
    server = serve("sync", workers=1, extra=["--name", "litellm.proxy.proxy_server:app"])
    name = wait_until(lambda: re.search(r"litellm\S+\.\.\.", server.run_cli("list").stdout), "the pool is listed")[0]
    assert server.run_cli("history", name).returncode == 0


def test_request_limit_is_refused_for_a_command_without_the_library(manage_server, directory):
    command = [sys.executable, "-c", "import time; time.sleep(600)"]
    server = manage_server(Server(directory, [*CLI, "run", "--max-requests=10", "--start-timeout=2", "--", *command]))
    assert "--max-requests" in server.wait_for_log_event("request_limit_refused").line
