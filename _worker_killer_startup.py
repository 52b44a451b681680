"""Runs at the start of every interpreter, from `worker_killer.start`.

It records how the process was launched, and patches a few server modules if they are ever imported. The patches are
dormant: they import the package, which takes over 100 ms, only once a worker registers or a limit is set.
"""

import os
import sys

TYPE_CHECKING = False  # `typing` takes several milliseconds to import
if TYPE_CHECKING:
    from _socket import socket
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

ENABLING_OPTIONS = ("MAX_REQUESTS", "MAX_JOBS", "MAX_MEMORY", "MAX_GROWTH", "MAX_AGE", "POOL_MEMORY", "DRY_RUN")
HAS_INPUT = "has input"


def get_stdin_state() -> int | str | None:
    """Return the offset of a regular file, the state of a pipe, or None for any other standard input."""
    import stat

    try:
        mode = os.fstat(0).st_mode
    except OSError:
        return None
    if stat.S_ISREG(mode):
        return os.lseek(0, 0, os.SEEK_CUR)
    if not stat.S_ISFIFO(mode):
        return None
    import select

    poller = select.poll()
    poller.register(0, select.POLLIN)
    events = dict(poller.poll(0)).get(0, 0)
    return HAS_INPUT if events & select.POLLIN else "closed" if events else "empty"


def _get_launch_directory() -> str | None:
    try:
        return os.getcwd()
    except OSError:  # deleted
        return None


launch_directory = _get_launch_directory()
launch_environment: dict[str, str] | None = None
"""None if the start-up file did not run. `launch_directory` is then the one in which the package was imported."""
launch_stdin_state: int | str | None = None
_bound_sockets: list[socket] = []


def install() -> None:
    """Record the environment and install the import hook, unless WORKER_KILLER_AUTOLOAD is off."""
    global launch_environment, launch_stdin_state
    if launch_environment is None:  # a site directory can be processed twice
        launch_environment = dict(os.environ)
        if sys.platform != "win32" and not _is_switched_off():
            sys.meta_path.insert(0, _ImportHook)
        launch_stdin_state = get_stdin_state() if sys.platform != "win32" else None


def _is_switched_off() -> bool:
    value = os.environ.get("WORKER_KILLER_AUTOLOAD", "").strip(" \t\r\n\"'").lower()
    return value in ("0", "false", "no", "off", "none", "null")


def _may_autoload() -> bool:
    """Return True if a variable is set that could enable the library. The package then parses the values."""
    return any(os.environ.get(f"WORKER_KILLER_{name}") for name in ("AUTOLOAD", *ENABLING_OPTIONS))


def get_master_address(pid: int) -> str:
    """Return the name of the socket on which the master `pid` is woken. Containers of one pod may share pids."""
    namespace_path = "/proc/self/ns/pid"
    return f"worker-killer-master-{os.stat(namespace_path).st_ino if os.path.exists(namespace_path) else 0}-{pid}"


def resolve_address(name: str) -> str:
    """Return the Unix socket address for `name`: abstract on Linux, where it needs no writable directory."""
    return f"\0{name}" if sys.platform == "linux" else f"/tmp/{name}"


def bind_socket(name: str) -> socket:
    """Return a non-blocking datagram socket bound to `name`, which a forked child does not keep open."""
    import _socket  # not `socket`, which gevent may have patched

    listener = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
    listener.setblocking(False)
    try:
        if sys.platform != "linux":
            _remove_socket_file_at_exit(resolve_address(name))
        listener.bind(resolve_address(name))
    except OSError:
        listener.close()
        raise
    if not _bound_sockets:
        os.register_at_fork(after_in_child=_close_bound_sockets)
    _bound_sockets[:] = [*(other for other in _bound_sockets if other.fileno() >= 0), listener]
    return listener


def _remove_socket_file_at_exit(path: str) -> None:
    import atexit
    from pathlib import Path

    Path(path).unlink(missing_ok=True)  # left by a killed process that had this pid
    atexit.register(lambda pid: Path(path).unlink(missing_ok=True) if pid == os.getpid() else None, os.getpid())


def _close_bound_sockets() -> None:
    for bound_socket in _bound_sockets:
        bound_socket.close()


def bind_master_socket(master: Any) -> socket | None:
    """Return the socket on which workers register with `master`, or None if it cannot be bound."""
    if not hasattr(master, "worker_killer_socket"):
        try:
            master.worker_killer_socket = bind_socket(get_master_address(os.getpid()))
        except OSError:
            master.worker_killer_socket = None
    return master.worker_killer_socket  # type: ignore[no-any-return]


def _call_before(owner: Any, method_name: str, callback: Callable[[Any], object]) -> None:
    """Patch a method of the class `owner`, if it has one, to call `callback(self)` first."""
    if method := getattr(owner, method_name, None):

        def patched_method(self: Any, *args: Any, **kwargs: Any) -> Any:
            callback(self)
            return method(self, *args, **kwargs)

        setattr(owner, method_name, patched_method)


def _import_package_module(name: str) -> Any:
    import importlib

    return importlib.import_module(f"worker_killer.{name}")


def _listen_for_workers(master: Any, server_name: str) -> None:
    """Attach the coordinator to `master` once a worker has registered. Called in each pass of the master's loop."""
    import _socket

    if (listener := bind_master_socket(master)) and not hasattr(master, "worker_killer_coordinator"):
        try:
            listener.recv(1, _socket.MSG_PEEK)
        except OSError:
            return
        master.worker_killer_coordinator = None
        try:
            _import_package_module(f"_coordinator.masters.{server_name}").attach(master)
        except Exception as error:  # the workers find the socket closed, and elect a coordinator
            listener.close()
            print(f"worker_killer: cannot run in the master: {error!r} [event=master_attach_failed]", file=sys.stderr)


def _autoload(function_name: str) -> Callable[[Any], object]:
    return lambda target: _may_autoload() and getattr(_import_package_module("_autoload"), function_name)(target)


def _patch_gunicorn_master(module: Any) -> None:
    _call_before(module.Arbiter, "manage_workers", lambda arbiter: _listen_for_workers(arbiter, "gunicorn"))
    _call_before(module.Arbiter, "spawn_worker", _preload_worker_modules)


def _preload_worker_modules(arbiter: Any) -> None:
    """Import in gunicorn's master what its workers will import, so that they share those pages."""
    if _may_autoload() or getattr(arbiter, "worker_killer_coordinator", None):
        try:  # noqa: SIM105 (contextlib is slow to import)
            _import_package_module("_autoload").preload_gunicorn_modules()
        except Exception:  # The worker repeats the import, and reports the error.
            pass


def _patch_uvicorn_master(module: Any) -> None:
    if hasattr(module.Multiprocess, "handle_signals"):  # from 0.30
        _call_before(module.Multiprocess, "init_processes", bind_master_socket)
        _call_before(module.Multiprocess, "handle_signals", lambda master: _listen_for_workers(master, "uvicorn"))


def _patch_uvicorn_config(module: Any) -> None:
    load = module.Config.load

    def load_and_wrap(config: Any) -> None:
        load(config)
        _autoload("wrap_uvicorn_app")(config)

    module.Config.load = load_and_wrap


_PATCHES: dict[str, Callable[[Any], None]] = {
    "gunicorn.arbiter": _patch_gunicorn_master,
    "gunicorn.workers.base": lambda module: _call_before(module.Worker, "init_process", _autoload("wrap_gunicorn_app")),
    "uvicorn.supervisors.multiprocess": _patch_uvicorn_master,
    "uvicorn.config": _patch_uvicorn_config,
    "celery.worker.worker": lambda module: _call_before(module.WorkController, "start", _autoload("install_celery")),
}


class _ImportHook:
    """A meta path finder that leaves the import to the other finders, and applies the module's patch after it."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not (patch := _PATCHES.pop(name, None)):
            return None
        import importlib.util

        try:
            spec = importlib.util.find_spec(name)
        finally:
            _PATCHES[name] = patch
        if spec and spec.loader:
            spec.loader = _PatchingLoader(spec.loader, patch)  # type: ignore[assignment]
        return spec


class _PatchingLoader:
    def __init__(self, loader: Any, patch: Callable[[Any], None]) -> None:
        self._loader = loader
        self._patch = patch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        try:  # noqa: SIM105 (contextlib is slow to import)
            self._patch(module)
        except AttributeError:  # a release has moved the class; the server then runs unpatched
            pass
