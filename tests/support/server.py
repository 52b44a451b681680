"""Start and inspect real server processes on loopback, and always kill them by pid."""

import http.client
import json
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections import deque, namedtuple
from contextlib import closing, suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
APPS = ROOT / "tests" / "apps"

WSGI_CLASSES = {"sync": ["-k", "sync"], "gthread": ["-k", "gthread", "--threads", "4"], "gevent": ["-k", "gevent"]}
ASGI_CLASSES = {
    **({"asgi": ["-k", "asgi"]} if int(version("gunicorn").split(".")[0]) >= 25 else {}),
    "UvicornWorker": ["-k", f"{'uvicorn_worker' if find_spec('uvicorn_worker') else 'uvicorn.workers'}.UvicornWorker"],
}
GUNICORN = {**WSGI_CLASSES, **ASGI_CLASSES}
SERVER_NAMES = [*GUNICORN, "uvicorn"]
ASGI_SERVER_NAMES = [*ASGI_CLASSES, "uvicorn"]
EVENT_SOURCE = {"Accept": "text/event-stream"}
SOURCE_TEXT = "".join(path.read_text() for path in (ROOT / "worker_killer").rglob("*.py"))
LogEvent = namedtuple("LogEvent", "pid line")
_recent_ports = deque(maxlen=50)  # their servers may not have bound them yet


def wait_until(condition, description, timeout=40.0):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting until {description}"
        time.sleep(0.02)
    return result


def find_free_port():
    """Return an unused port below the ephemeral range, from a block of 1000 reserved for this xdist worker."""
    block_index = int(os.environ.get("PYTEST_XDIST_WORKER", "gw19")[2:]) % 20
    while True:
        port = 10000 + block_index * 1000 + random.SystemRandom().randrange(1000)
        if port not in _recent_ports:
            _recent_ports.append(port)
            with socket.socket() as probe, suppress(OSError):
                probe.bind(("127.0.0.1", port))
                return port


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for_exit(pid, timeout=40.0):
    wait_until(lambda: not is_alive(pid), f"pid {pid} has exited", timeout)


CLI = [sys.executable, "-m", "worker_killer"]


def build_command(server_name, workers=2, app=None, bind="127.0.0.1:{port}", python=sys.executable):
    if server_name == "supervised":
        worker_command = [python, "-m", "uvicorn", app or "app:asgi", "--fd", "{fd}", "--no-access-log"]
        return [python, "-m", "worker_killer", "run", "--workers", str(workers), "--bind", bind, "--", *worker_command]
    app = app or ("app:asgi" if server_name in ASGI_SERVER_NAMES else "app:wsgi")
    if server_name == "uvicorn":
        address = ["--uds", bind[5:]] if bind.startswith("unix:") else ["--port", "{port}"]
        return [python or sys.executable, "-m", "uvicorn", app, *address, "--workers", str(workers), "--no-access-log"]
    # Several servers share one home directory, where newer releases would put a control socket.
    control = ["--no-control-socket"] if "asgi" in GUNICORN else []
    program = [python, "-m", "gunicorn"] if python else [Path(sys.executable).with_name("gunicorn")]
    return [*program, app, "-b", bind, "-w", str(workers), *GUNICORN[server_name], *control]


class Server:
    """A running command, with its state, log and event_log in `directory`. "{port}" in `arguments` is substituted."""

    def __init__(self, directory, arguments, env=None, cwd=None, port=None, **popen):
        self.directory = Path(directory)
        self.port = port or find_free_port()
        self.address = ("127.0.0.1", self.port)
        self.env = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(map(str, (APPS, ROOT))),
            "PYTHONUNBUFFERED": "1",
            "PYTHONDONTWRITEBYTECODE": "",  # or each new worker would compile the library again
            "WORKER_KILLER_STATE_DIR": str(self.directory / "state"),
            "APP_DIRECTORY": str(self.directory),
            "APP_SERVER": os.urandom(8).hex(),
            **{name: str(value) for name, value in (env or {}).items()},
        }
        if "APP_CGROUPS" in self.env:
            self.env["PYTHONPATH"] += f"{os.pathsep}{APPS / 'container_site'}"
        self._log = self.directory / f"{self.port}.log"
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                [str(argument).replace("{port}", str(self.port)) for argument in arguments],
                stdout=log,
                stderr=log,
                env=self.env,
                cwd=cwd or self.directory,
                start_new_session=True,
                **{"stdin": subprocess.DEVNULL, **popen},
            )
        self.pid = self.process.pid

    def __enter__(self):
        return self

    def __exit__(self, *exc):
        with suppress(psutil.Error):
            self.process.poll() is None and psutil.Process(self.pid).suspend()  # so it cannot spawn workers
        while pids := self.get_process_tree():
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            wait_until(lambda: not any(map(is_alive, pids)), "the killed processes have exited")
        self.process.wait()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def wait_for_log_text(self, text, times=1, timeout=40.0):
        wait_until(lambda: self.log.count(text) >= times, f"the log contains {text!r} {times} time(s)", timeout)

    def read_log_events(self, event):
        """Return the pid and the line of each log record with this `event` field, oldest first."""
        assert f'"{event}"' in SOURCE_TEXT, f"the library has no log event named {event!r}"
        matches = re.finditer(rf"^.*\[event={event} pid=(\d+)\]", self.log, re.MULTILINE)
        return [LogEvent(int(match[1]), match[0]) for match in matches]

    def wait_for_log_event(self, event, count=1, timeout=40.0):
        """Wait until the log has `count` records with this `event` field, and return the last of them."""
        description = f"the log has {count} {event} record(s)"
        return wait_until(lambda: self.read_log_events(event)[count - 1 :], description, timeout)[0]

    def wait_until_ready(self, workers):
        """Wait until the log has `workers` worker_started records. Fail if the server exits first."""
        wait_until(
            lambda: len(self.get_started_pids()) >= workers or self.process.poll() is not None,
            "the workers have started",
        )
        assert self.process.poll() is None, self.log
        return self

    def wait_until_listening(self):
        def get_response():
            with suppress(OSError, http.client.HTTPException):
                return self.get("/")

        wait_until(get_response, "the server responds")
        return self

    def get_started_pids(self):
        return [record.pid for record in self.read_log_events("worker_started")]

    def read_events(self, kind):
        """Return the event_log entries of this `kind` (library events or app-defined ones), oldest first."""
        path = self.directory / "event_log"
        lines = path.read_text().split("\n")[:-1] if path.exists() else ()
        entries = (json.loads(line) for line in lines if f'"{kind}"' in line)
        return [entry for entry in entries if entry["kind"] == kind]

    def get_process_tree(self):
        """Return the pids of the command and its live descendants, including orphan processes."""
        found = {self.pid} if self.process.poll() is None else set()
        with suppress(psutil.Error):
            found.update(child.pid for child in psutil.Process(self.pid).children(recursive=True) if found)
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("APP_SERVER") == self.env["APP_SERVER"]:
                    found.add(process.pid)
        return {pid for pid in found if is_alive(pid)}

    def get_worker_pids(self):
        found = set()
        for child in psutil.Process(self.pid).children():
            with suppress(psutil.Error):
                if is_alive(child.pid) and "resource_tracker" not in " ".join(child.cmdline()):
                    found.add(child.pid)
        return found

    def read_records(self):
        found = []
        for path in (self.directory / "state").glob("*/pool.*/*.worker"):
            with suppress(FileNotFoundError):
                found.append(json.loads(path.read_text()))
        return [record for record in found if is_alive(record["pid"])]

    def read_pool_state(self):
        for path in (self.directory / "state").glob("*/pool.*/state"):
            with suppress(FileNotFoundError):
                return json.loads(path.read_text())
        return {}

    def run_cli(self, *arguments):
        """Run `worker-killer` with `arguments` in the server's environment."""
        return subprocess.run([*CLI, *map(str, arguments)], env=self.env, capture_output=True, text=True, timeout=60)

    def request_recycle(self, pid):
        """Write a recycle command for worker `pid`, as the CLI does."""
        (pool,) = (self.directory / "state").glob("*/pool.*")
        (pool / "command.tmp").write_text('"command: the test asked"')
        (pool / "command.tmp").rename(pool / f"{pid}.recycle")

    def assert_no_recycle(self, samples=15):
        """Assert that no worker is recycled while each takes `samples` more samples."""
        workers = self.get_worker_pids()
        wait_until(self.read_pool_state, "the coordinator runs")
        for _ in range(samples):
            previous = {record["pid"]: record["updated_at"] for record in self.read_records()}
            assert previous

            def has_new_samples(previous=previous):
                current = {record["pid"]: record["updated_at"] for record in self.read_records()}
                return all(current.get(pid, 0) > updated for pid, updated in previous.items())

            wait_until(has_new_samples, "each worker has taken a new sample")
        assert not self.read_events("recycle")
        assert self.get_worker_pids() == workers

    def wait_until_stable(self, size, stable_duration=0.0):
        """Wait until no replacement is active and the same `size` workers have run for `stable_duration` seconds."""
        stable_since = {}

        def get_stable_pids():
            running = frozenset(record["pid"] for record in self.read_records() if record["state"] == "running")
            if (
                self.read_pool_state().get("is_replacing", True)
                or len(running) != size
                or running != self.get_worker_pids()
            ):
                return stable_since.clear()
            return time.monotonic() - stable_since.setdefault(running, time.monotonic()) >= stable_duration and running

        return wait_until(get_stable_pids, f"the pool is stable at {size} worker(s)", 60)

    def connect(self):
        return http.client.HTTPConnection(*self.address, timeout=40)

    def get(self, path, connection=None):
        """GET `path`, assert status 200 and return the body. Open a new connection if `connection` is None."""
        if connection is None:
            with closing(self.connect()) as connection:
                return self.get(path, connection)
        connection.request("GET", path)
        response = connection.getresponse()
        body = response.read().decode()
        assert response.status == 200, (response.status, body)
        return body


def start(
    directory,
    server_name,
    options="",
    *,
    entry="middleware",
    workers=2,
    extra=(),
    env=None,
    config="",
    **command_options,
):
    """Serve tests/apps/app.py. `options` is the source text of the keyword arguments for entry point `entry`."""
    env, extra = dict(env or {}), list(extra)
    if entry == "elected":  # as when the start-up file has not run
        entry, env["WORKER_KILLER_AUTOLOAD"] = "middleware", "0"
    if entry == "middleware":
        env["APP_OPTIONS"] = options
    elif entry == "hook":
        config += "\nfrom event_log import on_event\nfrom worker_killer.gunicorn import install\n"
        config += f"install(globals(), on_event=on_event, {options})\n"
    elif entry != "bare":
        env.update({f"WORKER_KILLER_{name.upper()}": value for name, value in eval(f"dict({options})").items()})
        if entry == "factory":
            env["WORKER_KILLER_APP"] = command_options.get("app", "app:asgi")
            command_options["app"], extra = "worker_killer.uvicorn:create_app", [*extra, "--factory"]
        elif entry == "python-hook":
            extra += ["-c", "python:worker_killer.gunicorn"]
    if config:
        (Path(directory) / "gunicorn.conf.py").write_text(config)
    return Server(directory, [*build_command(server_name, workers, **command_options), *extra], env)


def copy_code_for_any_user(directory):
    """Copy the code into `directory` so that any user or interpreter can import it. Return the required environment."""
    for source in (ROOT / "worker_killer", APPS, Path(psutil.__file__).parent):
        shutil.copytree(source, directory / "code" / source.name)
    shutil.copy(ROOT / "_worker_killer_startup.py", directory / "code")
    (directory / "event_log").touch()
    (directory / "event_log").chmod(0o666)
    (directory / "state").mkdir()
    (directory / "state").chmod(0o1777)
    return {"PYTHONPATH": f"{directory}/code:{directory}/code/apps", "HOME": directory, "PYTHONDONTWRITEBYTECODE": "1"}


def get_external_entry(server_name):
    """Return the entry point for `server_name` that requires no change to the app."""
    return "factory" if server_name == "uvicorn" else "hook"
