"""Start tests/apps/shop.py on a standalone uvicorn, with each common launcher."""

import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import psutil

from .server import APPS, Server, find_free_port

BIN = Path(sys.executable).parent
PORT = ["--port", "{port}"]
UVICORN = [BIN / "uvicorn", "shop:app", "--no-access-log"]
FACTORY = [BIN / "uvicorn", "--factory", "worker_killer.uvicorn:create_app", "--no-access-log"]

# Each value is the command and SHOP: the app's framework and how the middleware is applied.
LAUNCHERS = {
    "uvicorn": ([*UVICORN, *PORT], "starlette added"),
    "python -m uvicorn": ([sys.executable, "-m", "uvicorn", "shop:app", *PORT, "--no-access-log"], "starlette wrapped"),
    "uvicorn.run": ([sys.executable, "shop.py"], "starlette wrapped"),
    "factory": ([*FACTORY, *PORT], "starlette bare"),
}
if find_spec("fastapi_cli"):
    LAUNCHERS["fastapi run"] = ([BIN / "fastapi", "run", "shop.py", "--host", "127.0.0.1", *PORT], "fastapi wrapped")
if find_spec("litestar"):
    LAUNCHERS["litestar run"] = ([BIN / "litestar", "--app", "shop:app", "run", *PORT], "litestar wrapped")


def is_supervisor(pid):
    """Return True if process `pid` has re-executed as the supervisor, and so no longer runs the app."""
    return "-P" in psutil.Process(pid).cmdline()


def start(directory, arguments=None, shop="starlette added", options="", env=None, **popen):
    """Serve shop.py with the command `arguments`. `options` is the text of the middleware's keyword arguments."""
    shutil.copy(APPS / "shop.py", directory)
    port = find_free_port()
    env = {"SHOP": shop, "SHOP_OPTIONS": options, "PORT": port, **(env or {})}
    if arguments and "--factory" in arguments:
        env["WORKER_KILLER_APP"] = "shop:app"
        env.update({f"WORKER_KILLER_{name.upper()}": value for name, value in eval(f"dict({options})").items()})
    return Server(directory, arguments or [*UVICORN, *PORT], env, port=port, **popen)
