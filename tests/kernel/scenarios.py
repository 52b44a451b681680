"""The scenarios, and what each must show. The library runs with no arguments, except in examples/shop.service."""

import math
from dataclasses import dataclass, field

APP = "tests.kernel.app"
SERVERS = {
    "gthread": f"gunicorn --workers 2 --threads 4 --bind 127.0.0.1:8000 {APP}:wsgi",
    "elected": f"gunicorn --workers 2 --threads 4 --bind 127.0.0.1:8000 '{APP}:create_wrapped_wsgi()'",
    "uvicorn": f"uvicorn {APP}:asgi",
    "uvicorn-workers": f"uvicorn --workers 2 {APP}:asgi",
    "supervised": f"worker_killer run --workers 2 --bind 127.0.0.1:8000 -- /srv/shop/venv/bin/uvicorn {APP}:asgi",
}
RATE = 5  # requests per second
LEAK_KIB = 410  # per request, which makes 2 MiB/s
NO_HARM = {"oom_kill": (0, 0), "lost": (0, 0), "exited": (0, 0), "crashes": (0, 0)}
RECYCLED = NO_HARM | {"recycles": (1, math.inf)}
STATIC = NO_HARM | {"recycles": (0, 2), "pool_limit_too_low": (1, 1)}
OOM_KILLED = {"oom_kill": (1, math.inf)}


@dataclass(frozen=True)
class Scenario:
    server: str
    expected: dict[str, tuple[float, float]]
    """The inclusive range of each result with the library. A log event's name stands for its count."""
    expected_without: dict[str, tuple[float, float]] = field(default_factory=lambda: OOM_KILLED)
    """The same with no recycling, which shows that the scenario does what it claims."""
    path: str = "/"
    """Of the steady load."""
    rate: int = RATE
    seconds: int = 100
    """Of the steady load, unless there are bursts."""
    burst_path: str = ""
    burst_peak: int = 0
    """A `{}` in `burst_path` stands for the MiB that take the cgroup's usage to this many."""
    burst_count: int = 0
    """Requests for `burst_path`, sent one at a time beside the steady load."""
    platform: str = "v2"
    memory_max: int = 200
    """In MiB, like the other sizes."""
    memory_high: int | None = None
    kills_group: bool = True
    """The value of `memory.oom.group`, which cgroup v1 does not have."""
    static_files: int = 0
    """Written to /dev/shm from inside the cgroup, before the server starts."""
    page_cache: int = 0


def expect_kills(count):
    """Return the results of `count` runaway requests that each cost one worker, and no request outside them."""
    harmless = dict.fromkeys(("oom_kill", "exited", "lost_outside_bursts"), (0, 0))
    return harmless | dict.fromkeys(("failed_bursts", "crashes", "oom_prevented"), (count, count))


SCENARIOS = {
    f"{leak}-{server}": Scenario(server, RECYCLED, path=f"/{leak}/{LEAK_KIB}")
    for leak in ("heap", "tmpfs", "sockets")
    for server in ("gthread", "uvicorn", "uvicorn-workers")
}
SCENARIOS |= {
    f"{action}-{server}": Scenario(server, expect_kills(20), burst_path=f"/{action}/{chunk_size}", burst_count=20)
    for action, chunk_size in (("runaway", 1), ("populate", 1024))
    for server in ("gthread", "uvicorn-workers", "supervised")
}
SCENARIOS |= {
    "runaway-short": Scenario("gthread", expect_kills(3), burst_path="/runaway/1", burst_count=3),
    "runaway-elected": Scenario("elected", expect_kills(8), burst_path="/runaway/1", burst_count=8),
    "runaway-page-cache": Scenario("gthread", expect_kills(5), burst_path="/runaway/1", burst_count=5, page_cache=190),
    "runaway-tmpfs": Scenario("gthread", expect_kills(5), burst_path="/spool/1", burst_count=5),
    "burst-that-fits": Scenario(
        "gthread",
        NO_HARM | {"failed_bursts": (0, 0), "peak": (88, 100)},
        NO_HARM,
        burst_path="/burst/{}",
        burst_peak=186,
        burst_count=3,
    ),
    "static-files-gthread": Scenario("gthread", STATIC, NO_HARM, seconds=40, static_files=132),
    "static-files-uvicorn": Scenario("uvicorn", STATIC, NO_HARM, seconds=40, static_files=150),
    "idle": Scenario("gthread", {"cpu": (0.001, 1)}, {"cpu": (0.001, 0.2)}, rate=0, seconds=30, memory_max=512),
    "memory-high": Scenario(
        "gthread",
        NO_HARM | {"failed_bursts": (0, 0), "forced_close": (0, 0), "peak": (75, 100)},
        NO_HARM,
        burst_path="/burst/{}",
        burst_peak=152,
        burst_count=2,
        memory_high=150,
    ),
    "kernel-kill": Scenario(
        "gthread",
        {"oom_kill": (1, 1), "exited": (0, 0), "worker_oom_killed": (1, 1), "oom_prevented": (0, 0)},
        burst_path="/runaway/1",
        burst_count=1,
        kills_group=False,
    ),
    "heap-v1": Scenario("gthread", RECYCLED, path=f"/heap/{LEAK_KIB}", platform="v1"),
    "pipes-v1": Scenario("gthread", RECYCLED, path=f"/pipes/{LEAK_KIB}", platform="v1"),
    "heap-systemd": Scenario("shop.service", RECYCLED, path=f"/heap/{LEAK_KIB}", platform="systemd", memory_max=250),
    "kernel-kill-systemd": Scenario(
        "shop.service",
        {"oom_kill": (1, 1), "exited": (0, 0), "worker_oom_killed": (1, 1), "lost_outside_bursts": (0, 0)},
        burst_path="/runaway/1",
        burst_count=1,
        platform="systemd",
        memory_max=250,
    ),
}
SCENARIOS["kernel-kill-v1"] = Scenario(**vars(SCENARIOS["kernel-kill"]) | {"platform": "v1"})
DEFAULT_NAMES = ("tmpfs-uvicorn", "runaway-short", "kernel-kill")
