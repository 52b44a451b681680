"""Run memory scenarios under a real kernel, each with the library and with no recycling. Exit 1 if one fails."""

import argparse
import fnmatch
import json
import subprocess
import tempfile
import time
from pathlib import Path

from . import image
from .scenarios import DEFAULT_NAMES, SCENARIOS

RUN_TIMEOUT = 3600.0  # seconds of wall time without a result
MODE_NAMES = {"on": "worker_killer", "off": "no recycling"}
LOG_DIRECTORY = image.CACHE / "logs"


def build_qemu_command(boot_directory, ram_image, directory, platform, runs):
    kernel_options = [
        *("console=ttyS0", "quiet", "loglevel=1", "panic=-1", "mitigations=off", "cryptomgr.notests", "reboot=t"),
        f"memmap={image.DISK_MIB}M!{image.DISK_OFFSET_MIB}M",
        f"GUEST_INIT={'/lib/systemd/systemd' if platform == 'systemd' else '/guest'}",
        *(f"GUEST_PLATFORM={platform}", f"GUEST_RUNS={','.join(runs)}", "systemd.unit=guest.service"),
    ]
    return [
        *("qemu-system-x86_64", "-nodefaults", "-display", "none", "-nic", "none", "-no-reboot"),
        # The guest's clock counts one nanosecond per instruction, so the host's load does not change the results.
        *("-accel", "tcg", "-cpu", "qemu64", "-smp", "1", "-icount", "shift=0,sleep=off", "-rtc", "clock=vm"),
        *("-m", str(image.RAM_MIB), "-machine", "memory-backend=ram"),
        *("-object", f"memory-backend-file,id=ram,size={image.RAM_MIB}M,mem-path={ram_image},share=off"),
        *("-kernel", boot_directory / "kernel", "-initrd", boot_directory / "initramfs"),
        *("-append", " ".join(kernel_options)),
        *("-serial", f"file:{directory}/console", "-serial", f"file:{directory}/reports"),
    ]


def run_guest(platform, runs):
    """Boot one guest, and yield the report of each of `runs` as it arrives."""
    root, boot_directory = image.build_guest(
        image.CGROUP_V1_KERNEL_PACKAGE if platform == "v1" else image.KERNEL_PACKAGE
    )
    with tempfile.TemporaryDirectory(dir=image.CACHE) as name:
        directory = Path(name)
        (reports := directory / "reports").touch()
        command = build_qemu_command(boot_directory, image.build_ram_image(root, directory), directory, platform, runs)
        with subprocess.Popen(command, stdin=subprocess.DEVNULL) as qemu:
            try:
                for index, run in enumerate(runs):
                    deadline, is_running = time.monotonic() + RUN_TIMEOUT, True
                    while len(lines := reports.read_text().split("\n")) <= index + 1:
                        if not is_running or time.monotonic() > deadline:
                            console = (directory / "console").read_text(errors="replace")[-5000:]
                            raise SystemExit(f"the guest gave no result for {run}. Its console:\n{console}")
                        time.sleep(0.5)
                        is_running = qemu.poll() is None
                    yield json.loads(lines[index])
            finally:
                qemu.kill()


def find_failures(report, expected):
    """Return a description of each result in `report` that is outside its range in `expected`."""
    if "error" in report:
        return [report["error"]]
    values = report["events"] | report["results"]
    return [
        f"{name} is {values.get(name, 0)}, expected {low} to {high}"
        for name, (low, high) in expected.items()
        if not low <= values.get(name, 0) <= high
    ]


def print_report(report):
    """Print `report` and save its log. Return True if it shows what its scenario expects."""
    name, _, mode = report["run"].partition(":")
    failures = find_failures(report, SCENARIOS[name].expected if mode == "on" else SCENARIOS[name].expected_without)
    results = " ".join(
        f"{key}={value}{'%' * (key in ('peak', 'cpu'))}" for key, value in report.get("results", {}).items()
    )
    print(f"{'FAIL' if failures else 'ok  '} {name}, {MODE_NAMES[mode]}: {results}", flush=True)
    log_path = LOG_DIRECTORY / f"{name}-{mode}.log"
    log_path.write_text(report["log"] + "".join(f"history: {entry}\n" for entry in report.get("history", ())))
    if failures:
        print(*failures, f"The end of {log_path}:", report["log"][-1500:], sep="\n", flush=True)
    return not failures


def main():
    parser = argparse.ArgumentParser("scripts/test-kernel", description=__doc__, epilog=", ".join(SCENARIOS))
    parser.add_argument("patterns", nargs="*", default=DEFAULT_NAMES, metavar="NAME", help="a scenario, or a glob")
    parser.add_argument("--no-baseline", action="store_true", help="skip the runs with no recycling")
    arguments = parser.parse_args()
    if unknown := [pattern for pattern in arguments.patterns if not fnmatch.filter(SCENARIOS, pattern)]:
        parser.error(f"no scenario matches {', '.join(unknown)}")
    runs_by_platform = {}
    for name in dict.fromkeys(name for pattern in arguments.patterns for name in fnmatch.filter(SCENARIOS, pattern)):
        modes = ["on"] if arguments.no_baseline else MODE_NAMES
        runs_by_platform.setdefault(SCENARIOS[name].platform, []).extend(f"{name}:{mode}" for mode in modes)
    LOG_DIRECTORY.mkdir(parents=True, exist_ok=True)
    outcomes = [print_report(report) for item in runs_by_platform.items() for report in run_guest(*item)]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    raise SystemExit(main())
