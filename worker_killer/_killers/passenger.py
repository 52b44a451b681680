"""Phusion Passenger, which drains a process itself once it is detached."""

import json
import os
import sys
from contextlib import suppress

from .._core.settings import Settings
from .._pool.master_info import MasterInfo
from .base import ServerAdapter


def detect_server(settings: Settings) -> ServerAdapter | None:
    loader = sys.modules["__main__"]
    return PassengerAdapter(loader) if str(getattr(loader, "__file__", "")).endswith("/wsgi-loader.py") else None


class PassengerAdapter(ServerAdapter):
    name = "Passenger"

    def __init__(self, loader: object) -> None:
        import shutil  # not at the top: every process loads this file

        self.require_attributes(loader, "options")
        options = getattr(loader, "options", {})  # contains a password: never log it
        self.master = MasterInfo(os.getppid(), os.path.basename(os.getcwd()), stops_on_sigterm=False, is_shared=True)
        self._environment = dict(os.environ)
        self._instance: list[str] = []
        if sockets := options.get("socket_dir"):
            self._environment["PASSENGER_INSTANCE_REGISTRY_DIR"] = os.path.dirname(os.path.dirname(sockets))
            with suppress(OSError, ValueError, KeyError), open(f"{os.path.dirname(sockets)}/properties.json") as file:
                self._instance = ["--instance", json.load(file)["name"]]  # required with multiple instances
        bin_directory = os.path.join(options.get("passenger_root", ""), "bin")
        path = os.pathsep.join((os.environ.get("PATH", os.defpath), bin_directory))
        self._program = shutil.which("passenger-config", path=path) or ""
        if not self._program:
            self.disabled_reason = "passenger-config is not on this app's PATH"

    def kill(self) -> None:
        import subprocess

        # The command needs a new session, since Passenger kills this process's group.
        command = [self._program, "detach-process", *self._instance, str(os.getpid())]
        result = subprocess.run(
            command, env=self._environment, capture_output=True, timeout=120, start_new_session=True
        )
        if result.returncode:
            output = (result.stderr + result.stdout).decode(errors="replace").strip()
            raise RuntimeError(f"passenger-config detach-process failed: {output}")
