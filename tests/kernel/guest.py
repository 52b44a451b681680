"""Runs inside the guest: the scenarios that the kernel's command line names. Results go to the second serial port."""

import json
import os
import re
import resource
import shutil
import socket
import subprocess
import sys
import time
import traceback
import tty
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tests.support.client import Load

from .scenarios import APP, SCENARIOS, SERVERS

MIB = 1024**2
ADDRESS = ("127.0.0.1", 8000)
CGROUPS = Path("/sys/fs/cgroup")
LOG = Path("/run/server.log")
BURST_INTERVAL = 3.0  # seconds, in which a killed worker is replaced
START_TIMEOUT = 60.0


def run_shell(command):
    return subprocess.run(command, shell=True, check=True, stdout=subprocess.PIPE, text=True).stdout


def mount_file_systems(platform):
    if platform != "systemd":
        run_shell("mount -t proc none /proc && mount -t sysfs none /sys && mount -t tmpfs none /run")
        run_shell("mkdir /dev/shm && mount -t tmpfs none /dev/shm && ip link set lo up")
    if platform == "v1":
        run_shell(f"mount -t cgroup -o memory none {CGROUPS}")
    elif platform == "v2":
        run_shell(f"mount -t cgroup2 none {CGROUPS} && echo +memory >{CGROUPS}/cgroup.subtree_control")
    run_shell("chmod 1777 /tmp")


class CgroupServer:
    """A server in a cgroup of its own, as a container runtime sets it up."""

    def __init__(self, scenario, is_enabled):
        self.cgroup = CGROUPS / f"server-{time.monotonic_ns()}"
        self.cgroup.mkdir()
        if scenario.platform == "v1":
            settings = {"limit_in_bytes": f"{scenario.memory_max}M"}
        else:
            settings = {"max": f"{scenario.memory_max}M", "oom.group": int(scenario.kills_group)}
            settings["high"] = f"{scenario.memory_high}M" if scenario.memory_high else "max"
        for name, value in settings.items():
            (self.cgroup / f"memory.{name}").write_text(str(value))
        command = f"echo $$ >{self.cgroup}/cgroup.procs"
        for path, size in (("/dev/shm/static", scenario.static_files), ("/tmp/cached", scenario.page_cache)):
            command += f" && busybox dd if=/dev/zero of={path} bs=1M count={size} conv=fsync status=none"
        command += f" && exec {sys.executable} -m {SERVERS[scenario.server]}"
        # Under our supervisor, uvicorn needs the start-up file to take the socket.
        uses_startup_file = scenario.server == "supervised" or (is_enabled and scenario.server != "elected")
        environment = os.environ | {"WORKER_KILLER_AUTOLOAD": str(int(uses_startup_file)), "UVICORN_ACCESS_LOG": "0"}
        if not is_enabled:
            environment["WORKER_KILLER_DRY_RUN"] = "1"  # for our supervisor, and for an app that has the middleware
        with LOG.open("a") as log:
            self._process = subprocess.Popen(command, shell=True, env=environment, stdout=log, stderr=log)

    def has_exited(self):
        return self._process.poll() is not None

    def stop(self):
        while pids := (self.cgroup / "cgroup.procs").read_text().split():
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(int(pid), 9)
            time.sleep(0.1)
        self._process.wait()
        run_shell("busybox rm -rf /dev/shm/* /tmp/cached")


class SystemdServer:
    """examples/shop.service, with a smaller MemoryMax= and the guest's app."""

    cgroup = CGROUPS / "system.slice/shop.service"

    def __init__(self, scenario, is_enabled):
        shutil.copy("/examples/shop.service", "/etc/systemd/system")
        Path("/srv/shop/fastapi_app.py").write_text(
            f"from {APP} import asgi\nimport worker_killer\napp = worker_killer.WorkerKillerMiddleware(asgi)\n"
        )
        Path("/etc/systemd/system/shop.service.d").mkdir(exist_ok=True)
        Path("/etc/systemd/system/shop.service.d/guest.conf").write_text(
            f"[Unit]\nDefaultDependencies=no\n[Service]\nMemoryMax={scenario.memory_max}M\nStandardOutput=append:{LOG}\n"
            f"Environment=UVICORN_ACCESS_LOG=0 WORKER_KILLER_DRY_RUN={int(not is_enabled)}\n"
        )
        run_shell("systemctl daemon-reload && systemctl start shop")
        self._main_pid = run_shell("systemctl show --value -p MainPID shop").strip()

    def has_exited(self):
        return not Path("/proc", self._main_pid).exists()

    def stop(self):
        run_shell("systemctl stop shop")


def send_request(path):
    """Return True if the response to one request for `path` has status 200."""
    with suppress(OSError), socket.create_connection(ADDRESS, timeout=120) as connection:
        connection.sendall(f"GET {path} HTTP/1.0\r\n\r\n".encode())
        return b" 200 " in connection.makefile("rb").readline()
    return False


def read_cgroup_results(cgroup, scenario):
    is_v1 = scenario.platform == "v1"
    events = (cgroup / ("memory.oom_control" if is_v1 else "memory.events")).read_text()
    peak = int((cgroup / ("memory.max_usage_in_bytes" if is_v1 else "memory.peak")).read_text())
    oom_kill_count = int(re.search(r"^oom_kill (\d+)", events, re.MULTILINE)[1])
    return {"oom_kill": oom_kill_count, "peak": round(100 * peak / (scenario.memory_max * MIB), 1)}


def measure_idle_cpu(cgroup, seconds):
    """Return the whole server's CPU usage as a percentage of the guest's core, once every worker has started."""
    usages = []
    for delay in (10, seconds):
        time.sleep(delay)
        usages.append(int((cgroup / "cpu.stat").read_text().split()[1]) / 1e6)
    return {"cpu": round(100 * (usages[1] - usages[0]) / seconds, 3)}


def apply_load(scenario, server):
    """Return the steady load's results, and the start time, end time and success of each burst."""
    bursts = []
    with Load(ADDRESS, scenario.rate, 3600, scenario.path, keep_alive=False) as load:
        while len(bursts) < scenario.burst_count and not server.has_exited():
            time.sleep(BURST_INTERVAL)
            used = int((server.cgroup / "memory.current").read_text()) // MIB if scenario.burst_peak else 0
            started_at = time.monotonic()
            has_succeeded = send_request(scenario.burst_path.format(scenario.burst_peak - used))
            bursts.append((started_at, time.monotonic(), has_succeeded))
        deadline = time.monotonic() + (BURST_INTERVAL if bursts else scenario.seconds)
        while time.monotonic() < deadline and not server.has_exited():
            time.sleep(1)
    return load.results, bursts


def run_scenario(scenario, is_enabled):
    LOG.write_text("")
    server = (SystemdServer if scenario.platform == "systemd" else CgroupServer)(scenario, is_enabled)
    try:
        deadline = time.monotonic() + START_TIMEOUT
        while not send_request("/"):
            if server.has_exited() or time.monotonic() > deadline:
                raise RuntimeError("the server did not start")
            time.sleep(0.5)
        if not scenario.rate:
            return {"results": measure_idle_cpu(server.cgroup, scenario.seconds), "events": {}}
        requests, bursts = apply_load(scenario, server)
        results = read_cgroup_results(server.cgroup, scenario) | {"exited": int(server.has_exited())}
        events = Counter(re.findall(r"\[event=(\w+) pid=", LOG.read_text()))
        history = [entry for path in Path("/dev/shm").glob("worker-killer-*/*/history") for entry in read_json(path)]
    finally:
        server.stop()
    lost = [request for request in requests if request.error]
    crash_count = sum(entry["duration"] is None for entry in history)
    results |= {"requests": len(requests), "lost": len(lost)}
    results |= {"recycles": len(history) - crash_count, "crashes": crash_count}
    if bursts:
        results["failed_bursts"] = sum(not has_succeeded for *_, has_succeeded in bursts)
        results["lost_outside_bursts"] = sum(not overlaps_burst(request, bursts) for request in lost)
        results["shortest_burst_ms"] = round(1000 * min(end - start for start, end, _ in bursts))
    return {"results": results, "events": events, "history": history}


def read_json(path):
    return json.loads(path.read_text())


def overlaps_burst(request, bursts):
    return any(
        request.scheduled_at <= end and start <= request.scheduled_at + request.latency for start, end, _ in bursts
    )


def main():
    os.environ["PATH"] = "/bin:/sbin"
    if os.getpid() == 1:
        platform = os.environ["GUEST_PLATFORM"]
        run_shell("busybox ln -sf busybox /bin/mount && busybox ln -sf busybox /bin/mkdir")
    else:
        platform = "systemd"
    mount_file_systems(platform)
    resource.setrlimit(resource.RLIMIT_NOFILE, (65536, 65536))
    with open("/dev/ttyS1", "w") as output:
        tty.setraw(output)
        for run in re.search(r"GUEST_RUNS=(\S+)", Path("/proc/cmdline").read_text())[1].split(","):
            name, _, mode = run.partition(":")
            try:
                report = run_scenario(SCENARIOS[name], is_enabled=mode == "on")
            except Exception:
                report = {"error": traceback.format_exc()}
            print(json.dumps({"run": run, "log": LOG.read_text()[-50_000:], **report}), file=output, flush=True)
    run_shell("busybox reboot -f")


if __name__ == "__main__":
    main()
