"""The package installed in a clean virtual environment, with only psutil and a server."""

import shutil
import signal
import subprocess
import sys

import pytest

from ..support.client import Load
from ..support.server import APPS, ROOT, Server, start, wait_until

EARLIER_RELEASE = "1dcb0e4"  # the last commit without a coordinator


def run_command(*arguments, **kwargs):
    return subprocess.run(
        list(map(str, arguments)), check=True, text=True, capture_output=True, timeout=300, **kwargs
    ).stdout


def copy_project(directory):
    copy = directory / "copy"
    shutil.copytree(ROOT / "worker_killer", copy / "worker_killer", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "worker_killer.start", "_worker_killer_startup.py"):
        shutil.copy(ROOT / name, copy)
    return copy


def create_environment(directory, *packages):
    run_command(sys.executable, "-m", "venv", "--without-pip", venv := directory / "venv")
    run_command(sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", *packages)
    return venv


def assert_recycles_without_loss(server):
    with Load(server.address, rate=200) as load:
        wait_until(lambda: len(load.pids - server.get_process_tree()) >= 3, "three workers are replaced")
    assert not load.lost


@pytest.mark.parametrize(("source", "server_name"), [("wheel", "gunicorn"), ("git", "uvicorn")])
def test_installed_copy_recycles_workers(manage_server, directory, source, server_name):
    copy = copy_project(directory)
    if source == "wheel":
        run_command(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", directory, copy)
        (target,) = directory.glob("*.whl")
    else:
        for git_arguments in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m."],
        ):
            run_command("git", *git_arguments, cwd=copy)
        target = f"git+file://{copy}"
    venv = create_environment(directory, target, server_name)
    shutil.rmtree(copy)
    assert list(venv.glob("lib/*/site-packages/worker_killer/py.typed"))
    shutil.copy(ROOT / "examples" / "plain_app.py", directory)
    arguments = (
        ["plain_app:wsgi", "-b", "127.0.0.1:{port}"]
        if server_name == "gunicorn"
        else ["plain_app:asgi", "--port", "{port}"]
    )
    env = {"PYTHONPATH": "", "HOME": directory, "WORKER_KILLER_MAX_REQUESTS": 50}
    server = manage_server(
        Server(directory, [venv / "bin" / server_name, *arguments, "--workers", "2"], env)
    ).wait_until_ready(2)
    assert_recycles_without_loss(server)
    assert not server.read_log_events("no_coordinator_in_master")
    assert "plain_app:" in run_command(venv / "bin/worker-killer", "list", env=server.env, cwd=directory)


def test_target_install_recycles_although_its_startup_file_does_not_run(manage_server, directory):
    venv = create_environment(directory, "gunicorn", "uvicorn")
    run_command(sys.executable, "-m", "pip", "install", "--target", directory / "target", copy_project(directory))
    env = {"PYTHONPATH": f"{APPS}:{directory}/target", "APP_OPTIONS": "max_requests=50"}
    for server_name, entry, worker_count, warning_count in (
        ("gthread", "middleware", 2, 1),
        ("gthread", "python-hook", 2, 0),
        ("uvicorn", "middleware", 2, 1),
        ("uvicorn", "middleware", 1, 0),
    ):
        kwargs = {"entry": entry, "workers": worker_count, "env": env, "python": venv / "bin/python"}
        with manage_server(start(directory, server_name, "max_requests=50", **kwargs)).wait_until_ready(
            worker_count
        ) as server:
            assert_recycles_without_loss(server)
            assert len(server.read_log_events("no_coordinator_in_master")) == warning_count


@pytest.mark.parametrize("entry", ["middleware", "hook", "python-hook"])
def test_gunicorn_recycles_after_package_upgrade_and_reload(manage_server, directory, entry):
    archive = subprocess.run(["git", "-C", ROOT, "archive", EARLIER_RELEASE], capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    (earlier_source := directory / "earlier").mkdir()
    subprocess.run(["tar", "-x", "-C", earlier_source], input=archive.stdout, check=True)
    python = create_environment(directory, earlier_source, "gunicorn") / "bin/python"
    server = manage_server(
        start(directory, "gthread", "max_requests=50", entry=entry, env={"PYTHONPATH": APPS}, python=python)
    )
    wait_until(lambda: server.log.count("max_requests=") == 2, "the earlier release has started")
    initial_pids = server.get_worker_pids()
    run_command(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--force-reinstall",
        "--no-deps",
        copy_project(directory),
    )
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: not initial_pids & server.get_worker_pids(), "the reload has replaced the workers")
    assert_recycles_without_loss(server)
    wait_until(lambda: len(server.get_worker_pids()) == 2, "the pool has two workers")
    assert "Traceback" not in server.log
