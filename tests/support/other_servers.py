"""Launchers for the test app on servers other than gunicorn and uvicorn. Add one entry for each new server."""

import os
import shutil
import sys
from pathlib import Path

from .server import CLI, ROOT, Server, copy_code_for_any_user, find_free_port

PYTHON = sys.executable
BIND = "127.0.0.1:{port}"
RUN = [*CLI, "run", "--bind", BIND, "--"]
UWSGI = [Path(PYTHON).with_name("uwsgi"), "--virtualenv", sys.prefix, "--http-socket", BIND, "--module", "app:wsgi"]
UWSGI += ["--add-header", "Connection: close", "--disable-logging"]
HYPERCORN = [PYTHON, "-m", "hypercorn", "-b", BIND]
WAITRESS = "import app, waitress, worker_killer.supervisor as s; waitress.serve(app.wsgi, %s)"
NOBODY = {"user": "nobody", "group": "nogroup", "extra_groups": []} if os.geteuid() == 0 else {}
MODULES = "/usr/lib/apache2/modules"
APACHE_CLIENTS = 100  # concurrent requests
MOD_WSGI = ROOT / ".venv-apache"  # built by scripts/build-mod-wsgi
# Debian's Passenger 6.0.17 loads an app through `imp`, which Python no longer has. Later releases do not.
IMP = "import importlib\nload_source = lambda name, path: importlib.import_module(name)"


def make_launcher(*arguments):
    return lambda directory, env, find_program: Server(directory, arguments, env)


def passenger(directory, env, find_program, registry=None):
    registry = registry or directory / "run"
    (directory / "public").mkdir()
    (directory / "run").mkdir()
    (directory / "run").chmod(0o1777)
    (directory / "passenger_wsgi.py").write_text("from app import wsgi as application")
    env = env | copy_code_for_any_user(directory)
    (directory / "code" / "imp.py").write_text(IMP)
    python = os.path.realpath(PYTHON)  # the virtual environment may be unreadable by Passenger's user
    arguments = f"""start --engine=builtin --app-type wsgi --startup-file passenger_wsgi.py --python {python}
        --address 127.0.0.1 --port {{port}} --disable-security-update-check --disable-anonymous-telemetry
        --no-install-runtime --no-compile-runtime --pid-file {directory}/run/pid --log-file {directory}/run/log
        --instance-registry-dir {registry} --min-instances 2 --max-pool-size 3 --max-request-queue-size 0""".split()
    return Server(directory, [find_program("passenger", "passenger"), *arguments], env, **NOBODY)


def apache(daemon, interpreter="%{GLOBAL}"):
    def start(directory, env, find_program):
        module_path = find_program(f"{MOD_WSGI}/mod_wsgi.so", "apache2-dev, and run scripts/build-mod-wsgi")
        module, port = shutil.copy(module_path, directory), find_free_port()
        (directory / "site.wsgi").write_text("from app import wsgi as application")
        group = (
            f"WSGIDaemonProcess site processes=2 threads=4 home={directory}\nWSGIProcessGroup site" if daemon else ""
        )
        (directory / "httpd.conf").write_text(f"""
            LoadModule mpm_event_module {MODULES}/mod_mpm_event.so
            LoadModule authz_core_module {MODULES}/mod_authz_core.so
            LoadModule wsgi_module {module}
            ServerName localhost
            Listen 127.0.0.1:{port}
            PidFile {directory}/pid
            ErrorLog {directory}/{port}.log
            MaxKeepAliveRequests 0
            # Apache closes idle connections when a child runs out of threads, or is stopped for having too many.
            ServerLimit 1
            StartServers 1
            ThreadLimit {2 * APACHE_CLIENTS}
            ThreadsPerChild {2 * APACHE_CLIENTS}
            MaxRequestWorkers {2 * APACHE_CLIENTS}
            WSGISocketPrefix {directory}/wsgi
            WSGIPythonHome {(MOD_WSGI / "bin/python").resolve().parents[1]}
            {group}
            WSGIApplicationGroup {interpreter}
            WSGIScriptAlias / {directory}/site.wsgi
        """)
        arguments = [find_program("apache2", "apache2-bin"), "-d", directory, "-f", "httpd.conf", "-DFOREGROUND"]
        (directory / f"{port}.log").touch()
        (directory / f"{port}.log").chmod(0o666)
        return Server(directory, arguments, env | copy_code_for_any_user(directory), port=port, **NOBODY)

    return start


RECYCLED = {
    "Passenger": passenger,
    "uWSGI": make_launcher(*UWSGI, "--master", "--processes", "2"),
    "uWSGI, lazy and threaded": make_launcher(*UWSGI, "--master", "--processes", "2", "--threads", "4", "--lazy-apps"),
    "mod_wsgi": apache(daemon=True),
    "hypercorn": make_launcher(*HYPERCORN, "app:asgi", "-w", "2"),
    "hypercorn, supervised": make_launcher(
        *RUN, PYTHON, "-m", "hypercorn", "app:asgi", "-b", "fd://{fd}", "-w", "0", "-k", "uvloop"
    ),
    "daphne, supervised": make_launcher(*RUN, PYTHON, "-m", "daphne", "-v", "0", "--fd", "{fd}", "app:asgi"),
    "waitress, supervised": make_launcher(*RUN, PYTHON, "-c", WAITRESS % "sockets=[s.listener()]"),
}

# Modes in which recycling is disabled, each with the advice expected in the log message.
NOT_RECYCLED = {
    "uWSGI without a master": (make_launcher(*UWSGI), "--master"),
    "uWSGI, async": (make_launcher(*UWSGI, "--master", "--async", "4", "--ugreen"), "--threads"),
    "mod_wsgi, embedded": (apache(daemon=False), "WSGIDaemonProcess"),
    "hypercorn alone": (
        make_launcher(PYTHON, "-m", "hypercorn", "app:asgi", "-b", BIND, "-w", "0"),
        "worker-killer run",
    ),
    "granian": (
        make_launcher(PYTHON, "-m", "granian", "--interface", "asgi", "--port", "{port}", "app:asgi"),
        "--workers-max-rss",
    ),
    "daphne alone": (make_launcher(PYTHON, "-m", "daphne", "-p", "{port}", "app:asgi"), "worker-killer run"),
    "waitress alone": (make_launcher(PYTHON, "-c", WAITRESS % f"listen='{BIND}'"), "worker-killer run"),
}
