"""The gunicorn hook preserves the behaviour of user hooks, third-party worker classes and `--max-requests`."""

import pytest

from ..support.server import Server, build_command, wait_for_exit

NUMBERED_WORKERS_CONFIG = """
from event_log import record_event
def nworkers_changed(server, new, old):
    server.numbers = set(range(new))
def pre_fork(server, worker):
    worker.number = min(server.numbers - {other.number for other in server.WORKERS.values()})
    ages = [other.age for other in server.WORKERS.values()]
    record_event("forked", number=worker.number, ages=ages, count=len(server.numbers))
"""
NATIVE_APPS = {
    "aiohttp.GunicornWebWorker": """
import os
from aiohttp import web
async def pid(request):
    return web.Response(text=str(os.getpid()))
app = web.Application()
app.router.add_get("/", pid)
""",
    "tornado": """
import os
from tornado import web
class Pid(web.RequestHandler):
    def get(self):
        self.write(str(os.getpid()))
app = web.Application([("/", Pid)])
""",
}


def test_user_hooks_receive_the_extra_slot_during_a_recycle(serve):
    server = serve("sync", "max_age='1h'", entry="hook", config=NUMBERED_WORKERS_CONFIG)
    for _ in range(2):
        server.request_recycle(old_pid := min(server.get_worker_pids()))
        wait_for_exit(old_pid)
        server.wait_until_stable(2)
    forks = server.read_events("forked")
    assert [(fork["number"], fork["count"]) for fork in forks[:3]] == [(0, 2), (1, 2), (2, 3)]
    assert all(isinstance(age, int) for fork in forks for age in fork["ages"])


@pytest.mark.parametrize("worker_class", NATIVE_APPS)
def test_unsupported_worker_class_keeps_the_built_in_request_limit(manage_server, directory, worker_class):
    (directory / "native_app.py").write_text(NATIVE_APPS[worker_class])
    extra_arguments = ["--max-requests", "3", "-c", "python:worker_killer.gunicorn", "-k", worker_class]
    server = manage_server(
        Server(directory, [*build_command("sync", 1, "native_app:app"), *extra_arguments])
    ).wait_until_ready(1)
    assert server.read_log_events("recycling_disabled")
    request_count = 3 if worker_class == "tornado" else 4  # aiohttp's worker exits only above the limit.
    (pid,) = {server.get("/") for _ in range(request_count)}
    wait_for_exit(int(pid))
    assert server.get("/") != pid


@pytest.mark.compat
@pytest.mark.parametrize("entry", ["middleware", "hook"])
def test_built_in_max_requests_of_one_gives_each_request_a_new_process(serve, entry):
    server = serve("sync", "max_memory='1GiB'", entry=entry, extra=["--max-requests", "1"])
    assert len({server.get("/") for _ in range(6)}) == 6
