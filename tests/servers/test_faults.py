"""Inject each fault at each recycle step. Gate files in the server directory pause the recycle."""

import json
import os
import random
import shutil
import signal
import time

import pytest

from ..support.client import Load
from ..support.server import APPS, ASGI_CLASSES, is_alive, wait_for_exit, wait_until

POOL_SIZE = 2
DRAIN_GATE_SETUP = """
from worker_killer import hold, stopping
def keep_draining():
    with hold(): wait_while("slow-drain")
stopping.add_callback(lambda: threading.Thread(target=keep_draining, daemon=True).start())
"""
STEPS = ["starting", "draining"]
FAULTS = ["kill old", "kill new", "kill both", "kill master", "HUP", "TERM", "TTIN", "TTOU", "USR2", "delete state"]
FAULTS += ["exception", "lasting exception"]
CASES = [(setup, step, fault) for setup in ("gunicorn", "uvicorn") for step in STEPS for fault in FAULTS]
CASES += [("hook", step, fault) for step in STEPS for fault in ("kill old", "HUP", "TTOU")]
CASES += [("elected", "draining", fault) for fault in ("kill old", "kill new", "HUP", "TTOU", "delete state")]
# Makes `make_plan` raise: once for the file "exception", and in the master while "lasting exception" exists.
FAILING_COORDINATOR = """
from event_log import APP_DIRECTORY
from worker_killer._coordinator import coordinator
make_plan = coordinator.make_plan
def fail_or_make_plan(pool):
    if (APP_DIRECTORY / "exception").exists():
        (APP_DIRECTORY / "exception").unlink()
        raise ZeroDivisionError
    is_in_master = pool.can_overlap
    return 1 / 0 if is_in_master and (APP_DIRECTORY / "lasting exception").exists() else make_plan(pool)
coordinator.make_plan = fail_or_make_plan
"""


def advance_recycle(server, step, setup):
    """Advance a recycle to `step`. Return the recycled pid and its replacement's (a sibling's for "elected")."""
    import_gate, drain_gate = server.directory / "slow-import", server.directory / "slow-drain"
    pids = server.get_worker_pids()
    import_gate.touch()
    drain_gate.touch()
    server.request_recycle(old_pid := max(pids))
    if setup != "elected":
        pids = wait_until(
            lambda: {entry["pid"] for entry in server.read_events("import")} - pids, "a replacement starts"
        )
    if step == "draining":
        import_gate.unlink()
        wait_until(lambda: server.read_events("drain"), "the old worker drains")
    return old_pid, min(pids)


def find_second_master(server):
    """Return the pid of the master that SIGUSR2 started, once all of its workers are running."""

    def find_second_pool():
        workers = json.loads(server.run_cli("list", "--json").stdout)
        workers = [worker for worker in workers if worker["master"] != server.pid and worker["state"] == "running"]
        return len(workers) == POOL_SIZE and workers

    (master,) = {worker["master"] for worker in wait_until(find_second_pool, "the second master's workers serve")}
    return master


@pytest.mark.compat
@pytest.mark.parametrize(("setup", "step", "fault"), CASES)
@pytest.mark.smoke(only=lambda setup, step, fault: CASES.index((setup, step, fault)) % 13 == 0)
def test_pool_handles_fault_during_recycle(serve, directory, setup, step, fault):
    rng = random.Random(f"{setup} {step} {fault}")
    worker_classes = ["sync", "gthread", "gevent", *ASGI_CLASSES]
    server_name = "uvicorn" if setup == "uvicorn" else rng.choice(worker_classes)
    env = {"APP_SETUP": DRAIN_GATE_SETUP}
    if "exception" in fault:
        (directory / "site").mkdir()
        (directory / "site" / "sitecustomize.py").write_text(FAILING_COORDINATOR)
        env["PYTHONPATH"] = f"{APPS}:{directory}/site"
    entry = setup if setup in ("hook", "elected") else "middleware"
    # SIGUSR2 re-executes the command by its path, which fails under `python -m`.
    launch_options = {"python": None} if fault == "USR2" else {}
    server = serve(server_name, "max_age='1h'", entry=entry, env=env, **launch_options)
    with Load(server.address, rate=40) as load:
        old_pid, new_pid = advance_recycle(server, step, setup)
        time.sleep(rng.uniform(0, 0.3))
        injected_at = time.monotonic()
        if fault == "kill master":
            server.process.kill()
        elif "exception" in fault:
            (directory / fault).touch()
            server.wait_for_log_event("coordinator_resigned" if fault == "lasting exception" else "exception_ignored")
        elif fault.startswith("kill"):
            for pid in {"old": [old_pid], "new": [new_pid], "both": [old_pid, new_pid]}[fault.split()[1]]:
                os.kill(pid, signal.SIGKILL)
                wait_for_exit(pid)
        elif fault == "delete state":
            (directory / "state").rename(directory / "deleted")
            shutil.rmtree(directory / "deleted", ignore_errors=True)
        else:
            server.process.send_signal(signal.Signals[f"SIG{fault}"])
        recovered_at = time.monotonic()
        time.sleep(rng.uniform(0.1, 0.7))
        for gate in ("slow-import", "slow-drain"):
            (directory / gate).unlink(missing_ok=True)
        if fault == "TERM":
            assert server.process.wait(25) == 0
            wait_until(lambda: not server.get_process_tree(), "every process has exited", 10)
        elif fault == "kill master":
            if server_name == "uvicorn":  # Orphaned uvicorn workers keep serving, with or without the library.
                server.get("/")
                return
            wait_until(lambda: not server.get_process_tree(), "every process has exited")
        elif fault == "USR2" and server_name != "uvicorn":
            second_master = find_second_master(server)
            wait_for_exit(old_pid)
            wait_until(lambda: len(server.get_worker_pids() - {second_master}) == POOL_SIZE, "the first pool is full")
            assert server.run_cli("recycle", "--wait", second_master).returncode == 0
            wait_until(lambda: len(server.get_process_tree()) == 2 * (POOL_SIZE + 1), "both pools are full")
        else:
            if fault == "HUP":
                wait_until(
                    lambda: not is_alive(old_pid) and not is_alive(new_pid), "the reload has replaced the workers"
                )
            expected_size = POOL_SIZE + {"TTIN": 1, "TTOU": -1}.get(fault, 0)
            recycled_pid = min(server.wait_until_stable(expected_size, stable_duration=1.5))
            server.request_recycle(recycled_pid)
            wait_for_exit(recycled_pid)
            workers = server.wait_until_stable(expected_size)
            # The remaining processes are the master and, on uvicorn, its multiprocessing resource tracker.
            assert len(server.get_process_tree() - workers) == (2 if server_name == "uvicorn" else 1)
    lost = [result for result in load.results if result.error]
    if fault in ("TERM", "kill master"):
        lost = [result for result in lost if result.scheduled_at + result.latency < injected_at]
    elif fault.startswith("kill"):  # Ignore requests in flight in the killed process.
        lost = [
            result for result in lost if not injected_at - result.latency <= result.scheduled_at <= recovered_at + 0.05
        ]
    elif fault in ("HUP", "TTOU") and "uvicorn" in server_name.lower():
        # uvicorn's own shutdown closes connections that have requests in transit, with or without the library.
        recycled_pids = {event["pid"] for event in server.read_events("exit")}
        shutdown_times = [
            entry["at"] for entry in server.read_events("lifespan shutdown") if entry["pid"] not in recycled_pids
        ]
        lost = [
            result
            for result in lost
            if not any(0 < shutdown_at - result.scheduled_at < result.latency + 1 for shutdown_at in shutdown_times)
        ]
    assert not lost
