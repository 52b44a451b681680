"""Leak diagnosis after a recycle and with `worker-killer inspect`."""

import json
import re
import sys

import psutil
import pytest

from ..support.client import Load
from ..support.container import Container
from ..support.leaks import read_diagnoses, send_requests, send_until_limit, serve_leak_pattern
from ..support.server import APPS, Server, wait_for_exit, wait_until

MIB = 1024**2


def find_source_line(text):
    lines = (APPS / "leak_patterns/known.py").read_text().splitlines()
    return next(f"leak_patterns/known.py:{number}" for number, line in enumerate(lines, 1) if text in line)


def send_until_traced(server):
    """Send requests until a replacement has traced the leak, and return the two `diagnosis` events."""

    def send_batch():
        send_requests(server.address, ["/work", "/other"], 1)
        return server.read_events("diagnosis")[1:]

    wait_until(send_batch, "the leak is traced", 120)
    return server.read_events("diagnosis")


@pytest.mark.parametrize(("server_name", "extra"), [("sync", ["--preload"]), ("gevent", [])])
def test_diagnosis_reaches_the_log_an_event_and_the_command_line(manage_server, directory, server_name, extra):
    server = manage_server(serve_leak_pattern(directory, "beside_a_table", server_name, extra=extra))
    pid = send_until_limit(server.wait_until_ready(1))["pid"]
    wait_for_exit(pid, 120)
    (diagnosis,) = read_diagnoses(server)
    (retainer,) = diagnosis["holders"]
    line = find_source_line('results[f"secret')
    pattern = rf"pid {pid} grew by \S+: \S+ is retained by leak_patterns.known.results "
    pattern += r"\(dict, [\d,]+ entries of Invoice\), "
    assert re.fullmatch(f"{pattern}used in {line}", diagnosis["text"])
    assert retainer["bytes"] == pytest.approx(retainer["entries"] * 17_000, rel=0.25)
    assert f"[WARNING] worker_killer: {diagnosis['text']}" in server.log
    times = [server.read_events(kind)[0]["at"] for kind in ("drain", "diagnosis", "exit")]
    assert times == sorted(times)

    first, traced = send_until_traced(server)
    assert (first["reason"], first["variable"], first["source_line"]) == (diagnosis["text"], retainer["name"], None)
    assert (traced["variable"], traced["source_line"], traced["route"]) == (retainer["name"], line, "/work")
    assert re.fullmatch(f"{pattern}added to by {line} in beside_a_table, on /work", traced["reason"])
    assert f"[WARNING] worker_killer: {traced['reason']}" in server.log
    wait_until(lambda: traced["reason"] in server.run_cli("leaks").stdout, "the trace is stored")
    assert len(read_diagnoses(server)) == 1


def test_container_of_extension_objects_is_named_once_the_replacement_sees_it_grow(manage_server, directory):
    server = manage_server(serve_leak_pattern(directory, "hash_objects_beside_native_blocks")).wait_until_ready(1)
    wait_for_exit(send_until_limit(server)["pid"], 120)
    with Load(server.address, rate=15, path="/work"):
        first, traced = wait_until(lambda: (events := server.read_events("diagnosis"))[1:] and events, "it is traced")
    assert (first["variable"], traced["variable"]) == (None, "leak_patterns.regressions.handles")


def test_default_limit_leaves_room_for_the_diagnosis(manage_server, directory):
    with Container(directory, 512, tenant=300) as container:
        options = "max_growth=None, check_interval=1"
        started = serve_leak_pattern(directory, "class_attribute", options=options, env={"APP_CGROUPS": "1"})
        server = container.track(manage_server(started)).wait_until_ready(1)
        with Load(server.address, rate=60, path="/work"):
            pid = server.wait_for_log_event("recycle", timeout=120).pid
            wait_for_exit(pid, 120)
    assert read_diagnoses(server)[0]["holders"][0]["name"] == "leak_patterns.known.Validator.errors"
    assert container.peak < 0.97


def test_diagnosis_is_rate_limited_and_only_follows_memory_recycles(manage_server, directory):
    server = manage_server(serve_leak_pattern(directory, "class_attribute")).wait_until_ready(1)
    send_requests(server.address, ["/work"] * 150, 1)
    assert server.run_cli("recycle", "--wait", server.get_started_pids()[0]).returncode == 0
    assert not server.read_events("diagnosis")

    def pids(kind):
        return [event["pid"] for event in server.read_events(kind)]

    wait_until(
        lambda: send_requests(server.address, ["/work"] * 20, 1) or len(pids("drain")) >= 3,
        "two more have drained",
        120,
    )
    drained = pids("drain")[:3]
    wait_until(
        lambda: set(drained) <= set(pids("exit")), "the drained workers have exited", 120
    )  # the third may overtake the diagnosis
    assert [diagnosis["pid"] for diagnosis in read_diagnoses(server)] == [drained[1]]


def test_only_worker_is_diagnosed_before_it_stops_first(manage_server, directory):
    server = manage_server(serve_leak_pattern(directory, "class_attribute", options="overlap=False"))
    wait_for_exit(send_until_limit(server.wait_until_ready(1))["pid"], 120)
    (event,) = server.read_events("diagnosis")
    assert event["variable"] == "leak_patterns.known.Validator.errors"
    assert event["at"] < server.read_events("drain")[0]["at"]


def test_timeout_is_reported_and_leaves_the_next_recycle_its_diagnosis(manage_server, directory):
    env = {"APP_SETUP": "from worker_killer._worker import diagnoser; diagnoser.CPU_BUDGET = 0"}
    server = manage_server(serve_leak_pattern(directory, "class_attribute", env=env)).wait_until_ready(1)
    send_requests(server.address, ["/work"] * 100, 1)
    result = server.run_cli("inspect", server.pid, "--json")
    diagnosis = json.loads(result.stdout)
    assert (result.returncode, diagnosis["cause"]) == (1, "incomplete")
    assert "timed out" in diagnosis["stop_reason"]
    assert "memray" not in diagnosis["text"]
    wait_until(
        lambda: send_requests(server.address, ["/work"] * 20, 1) or len(server.read_events("diagnosis")) >= 3,
        "two recycles have each run a diagnosis",
        120,
    )


def test_inspect_fails_if_container_memory_is_low(manage_server, directory):
    server = manage_server(
        serve_leak_pattern(directory, "class_attribute", options="container_memory='30MiB'")
    ).wait_until_ready(1)
    result = server.run_cli("inspect", server.pid)
    assert (result.returncode, result.stdout) == (1, "")
    assert "too little free memory" in result.stderr


def test_job_worker_names_a_local_variable(manage_server, directory):
    (directory / "consumer.py").write_text("""
import time
from worker_killer import supervise
from worker_killer.jobs import Jobs
def main():
    jobs, done = Jobs(max_growth="30MiB", check_interval=0.1), []
    while jobs.wanted():
        with jobs.running("resize"):
            done.append(b"x" * 50_000)
            time.sleep(0.002)
if __name__ == "__main__":
    supervise(main)""")
    server = manage_server(Server(directory, [sys.executable, "consumer.py"]))
    server.wait_for_log_text("is retained by main.<locals>.done (list, ")
    server.wait_for_log_text("added to by consumer.py:9 in main, on resize")


@pytest.mark.parametrize("server_name", ["gthread", "gevent"])
def test_inspect_leaves_a_worker_serving_in_a_dry_run(manage_server, directory, server_name):
    env = {"APP_SETUP": "from worker_killer._worker import diagnoser; diagnoser.INSPECT_TRACE_TIMEOUT = 0.2"}
    server = manage_server(
        serve_leak_pattern(directory, "default_argument", server_name, options="dry_run=True", env=env)
    ).wait_until_ready(1)
    (pid,) = server.get_worker_pids()
    assert "too little to explain" in server.run_cli("inspect", pid).stdout
    send_requests(server.address, ["/work"] * 200, 1)
    assert f"To look for the variable: worker-killer inspect {pid}" in server.run_cli("leaks").stdout
    with Load(server.address, rate=50, path="/pid") as load:
        diagnosis = json.loads(server.run_cli("inspect", "leak_patterns.served:app", "--json").stdout)
    assert (diagnosis["pid"], diagnosis["cause"], diagnosis["holders"][0]["entries"]) == (pid, "held", 1000)
    assert (load.pids, load.lost) == ({pid}, {})
    assert diagnosis["text"] in server.run_cli("leaks").stdout


def test_inspect_traces_the_line_and_the_route(manage_server, directory):
    server = manage_server(serve_leak_pattern(directory, "label_for_each_path", options="dry_run=True"))
    send_requests(server.wait_until_ready(1).address, ["/work"] * 200, 1)
    with Load(server.address, rate=20, path="/work"):
        (retainer,) = json.loads(server.run_cli("inspect", server.pid, "--json").stdout)["holders"]
    assert (retainer["source_line"], retainer["route"]) == (find_source_line(".labels("), "/work")


def test_mapped_file_is_not_taken_for_a_leak(serve):
    server = serve("sync", "max_memory='1GiB'", workers=1, app="resource_leaks:wsgi")
    server.get("/map_file/50")
    assert "is pages of mapped files" in server.run_cli("inspect", server.pid).stdout


def test_inspect_says_when_the_report_is_off(serve):
    server = serve("sync", "max_requests=1000", workers=1)
    result = server.run_cli("inspect", server.pid)
    assert (result.returncode, "the leak report is off" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("name", "expected"), [("one_kilobyte", "render_keys"), ("never_freed_in_c", "gives no figures")]
)
def test_tcmalloc_adds_no_overhead_and_native_growth_is_unexplained(
    manage_server, directory, find_program, name, expected
):
    library = find_program(f"/usr/lib/{sys.implementation._multiarch}/libtcmalloc_minimal.so.4", "libtcmalloc-minimal4")
    server = manage_server(serve_leak_pattern(directory, name, env={"LD_PRELOAD": library})).wait_until_ready(1)
    send_requests(server.address, ["/work"] * 50, 1)
    wait_until(
        lambda: send_requests(server.address, ["/other"] * 10, 1) or list(directory.glob("state/*/*/leaks")),
        "the leak report has data",
    )
    (started,) = server.read_events("start")
    assert psutil.Process(started["pid"]).memory_info().rss < started["sample"]["memory"] + 30 * MIB
    wait_for_exit(send_until_limit(server)["pid"], 120)
    assert expected in read_diagnoses(server)[0]["text"]
