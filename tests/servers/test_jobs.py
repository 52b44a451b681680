"""Job queue plugins, tested with real workers and a real Redis server."""

import sqlite3
import sys
from collections import Counter
from contextlib import closing

import pytest
import redis

from ..support.server import CLI, Server, is_alive, wait_for_exit, wait_until

PYTHON = sys.executable
RUN_COMMAND = [*CLI, "run", "--workers", "2", "--max-restarts", "0", "--"]
CELERY = [PYTHON, "-m", "celery", "-A", "queues", "worker", "--without-mingle", "--without-gossip", "-P"]
RQ = [PYTHON, "-m", "rq.cli"]
DJANGO = [PYTHON, "-c", "import queues; queues.manage()", "db_worker", "--no-startup-delay", "--interval", "0.1"]
LATE_ACKS_ENV = {"LATE_ACKS": "1"}

WORKER_CONFIGS = {
    "celery prefork": ([*CELERY, "prefork", "-c", "2"], {}),
    "celery prefork, late": ([*CELERY, "prefork", "-c", "2"], LATE_ACKS_ENV),
    "celery threads": ([*RUN_COMMAND, *CELERY, "threads", "-c", "4"], {}),
    "celery threads, late": ([*RUN_COMMAND, *CELERY, "threads", "-c", "4"], LATE_ACKS_ENV),
    "celery gevent": ([*RUN_COMMAND, *CELERY, "gevent", "-c", "4"], {}),
    "celery gevent, late": ([*RUN_COMMAND, *CELERY, "gevent", "-c", "4"], LATE_ACKS_ENV),
    "celery solo": ([*RUN_COMMAND, *CELERY, "solo"], {}),
    "celery solo, late": ([*RUN_COMMAND, *CELERY, "solo"], LATE_ACKS_ENV),
    "rq pool": ([*RQ, "worker-pool", "-n", "2", "-w", "queues.Simple"], {}),
    "rq forking": ([*RUN_COMMAND, *RQ, "worker", "-w", "queues.Forking"], {}),
    "dramatiq": ([f"{sys.prefix}/bin/dramatiq", "queues", "-p", "2", "-t", "2"], {}),
    "django": ([*RUN_COMMAND, *DJANGO], {}),
    "loop": ([*RUN_COMMAND, PYTHON, "-c", "import queues; queues.loop()"], {}),
    "loop in supervise": ([PYTHON, "-c", "import queues, worker_killer as w; w.supervise(queues.loop, workers=2)"], {}),
}
CONFIGS_WITHOUT_LATE_ACKS = [name for name in WORKER_CONFIGS if "late" not in name]


class QueueHarness:
    """A Redis server and the queue workers of `WORKER_CONFIGS[name]`."""

    def __init__(self, manage_server, directory, find_program, name, options, env):
        self.manage_server, self.directory, (self.command, config_env) = manage_server, directory, WORKER_CONFIGS[name]
        redis_server = manage_server(
            Server(
                directory,
                [find_program("redis-server", "redis-server"), "--port", "{port}", "--bind", "127.0.0.1", "--save", ""],
            )
        )
        port = redis_server.port
        self.redis_server, self.redis_client = redis_server, redis.Redis(port=port)
        redis_server.wait_for_log_text("Ready to accept")
        self.env = {"QUEUE": name.split()[0], "JOB_OPTIONS": options, "REDIS_PORT": port, **config_env, **env}
        self.env["RQ_REDIS_URL"] = f"redis://127.0.0.1:{port}"

    def enqueue_jobs(self, count):
        producer = self.manage_server(
            Server(self.directory, [PYTHON, "-c", f"import queues; queues.fill({count})"], self.env)
        )
        assert producer.process.wait(90) == 0
        return self

    def start_workers(self, command=None):
        self.server = self.manage_server(Server(self.directory, command or self.command, self.env))
        return self.server

    def stop_workers(self, gate_files=()):
        """Send SIGTERM, delete `gate_files` to unblock their jobs, and wait for all processes to exit."""
        self.server.process.terminate()
        for gate_file in gate_files:
            gate_file.unlink()
        assert self.server.process.wait(60) == 0
        wait_until(lambda: not self.server.get_process_tree(), "every process has exited")

    def stop_and_verify_jobs(self, count):
        """Wait for `count` jobs, stop the workers, and assert that each job succeeded once and was acknowledged."""
        server = self.server
        wait_until(
            lambda: len(server.read_events("job")) >= count or server.process.poll() is not None,
            "the jobs are done",
            150,
        )
        self.stop_workers()
        for kind in ("job began", "job"):
            assert Counter(entry["number"] for entry in server.read_events(kind)) == Counter(range(count))
        assert not server.read_events("job failed")
        assert "Traceback" not in server.log
        key_patterns = (
            "celery",
            "unacked",
            "rq:failed:default",
            "rq:queue:default",
            "rq:wip:default",
            "dramatiq:default*",
        )
        assert not [key for pattern in key_patterns for key in self.redis_client.keys(pattern)]
        if self.env["QUEUE"] == "django":
            with closing(sqlite3.connect(self.directory / "db")) as database:
                assert database.execute(
                    "select distinct status from django_tasks_database_dbtaskresult"
                ).fetchall() == [("SUCCESSFUL",)]


@pytest.fixture
def create_queue(manage_server, directory, find_program):
    harnesses = []

    def create_harness(name, options, **env):
        harnesses.append(QueueHarness(manage_server, directory, find_program, name, options, env))
        return harnesses[-1]

    yield create_harness
    for harness in harnesses:
        harness.redis_client.close()


@pytest.mark.parametrize("name", WORKER_CONFIGS)
def test_each_job_runs_once_across_recycles_and_a_sigterm(create_queue, directory, name):
    harness = create_queue(name, "max_jobs=40" if name == "dramatiq" else "max_jobs=70").enqueue_jobs(1000)
    # Block these jobs so that the queue cannot empty before SIGTERM is sent.
    gate_files = [directory / f"slow-job-{number}" for number in range(600, 620)]
    for gate_file in gate_files:
        gate_file.touch()
    server = harness.start_workers()
    wait_until(lambda: len(server.read_events("drain")) >= 3, "a third recycle begins", 90)
    harness.stop_workers(gate_files)
    assert len(server.read_events("job")) < 1000
    server = harness.start_workers()
    harness.stop_and_verify_jobs(1000)
    assert len({event["pid"] for event in server.read_events("drain")}) >= 10


def test_dramatiq_requeues_jobs_fetched_during_shutdown(create_queue):
    harness = create_queue("dramatiq", "max_jobs=4, jitter=0").enqueue_jobs(8)
    server = harness.start_workers([f"{sys.prefix}/bin/dramatiq", "late_fetch", "-p", "1", "-t", "2"])
    harness.stop_and_verify_jobs(8)
    assert len({job["pid"] for job in server.read_events("job")}) == 2


@pytest.mark.parametrize("name", ["celery prefork, late", "dramatiq"])
def test_max_memory_recycles_workers_without_losing_jobs(create_queue, name):
    options = "max_growth='1GiB', max_memory='120MiB', check_interval=0.05"
    harness = create_queue(name, options, JOB_LEAK=10_000_000, JOB_SECONDS=0.05).enqueue_jobs(100)
    server = harness.start_workers()
    harness.stop_and_verify_jobs(100)
    assert len([event for event in server.read_events("drain") if event["reason"].startswith("max_memory")]) >= 2


@pytest.mark.parametrize("name", CONFIGS_WITHOUT_LATE_ACKS)
def test_running_job_is_never_interrupted_and_an_idle_worker_is_recycled_too(create_queue, directory, name):
    (directory / "slow-job-0").touch()
    harness = create_queue(name, "max_age=2, check_interval=0.1, drain_timeout=0.1").enqueue_jobs(1)
    harness.env["WORKER_KILLER_DRAIN_TIMEOUT"] = "30"  # Applies to the supervisor's shutdown.
    timeout_arguments = ["--worker-shutdown-timeout", "1000"] if name == "dramatiq" else []
    server = harness.start_workers([*harness.command, *timeout_arguments])
    busy_pid = wait_until(lambda: server.read_events("job began"), "the job runs")[0]["pid"]
    idle_drain_event = wait_until(lambda: server.read_events("drain"), "the idle worker is recycled")[0]
    wait_for_exit(idle_drain_event["pid"])
    assert is_alive(busy_pid)
    (directory / "slow-job-0").unlink()
    wait_for_exit(busy_pid)
    harness.stop_and_verify_jobs(1)


@pytest.mark.parametrize("name", ["celery solo", "rq forking", "django", "loop"])
def test_unsupervised_worker_keeps_running_and_logs_one_warning(create_queue, name):
    harness = create_queue(name, "max_jobs=3").enqueue_jobs(10)
    server = harness.start_workers(WORKER_CONFIGS[name][0][len(RUN_COMMAND) :])
    server.wait_for_log_event("recycle_skipped")
    harness.stop_and_verify_jobs(10)
    assert len(server.read_log_events("recycle_skipped")) == 1


def test_custom_killer_is_called_between_jobs(create_queue):
    options = "max_jobs=2, jitter=0, killer=type('Mine', (), {'kill': lambda self: record_event('killed')})()"
    harness = create_queue("rq forking", options).enqueue_jobs(4)
    server = harness.start_workers(WORKER_CONFIGS["rq forking"][0][len(RUN_COMMAND) :])
    harness.stop_and_verify_jobs(4)
    assert len(server.read_events("killed")) == 1


@pytest.mark.smoke
def test_max_jobs_from_environment_is_exact(create_queue):
    harness = create_queue("rq pool", "", WORKER_KILLER_MAX_JOBS="3", WORKER_KILLER_MAX_REQUESTS="1000").enqueue_jobs(
        12
    )
    server = harness.start_workers([*RQ, "worker-pool", "-n", "2", "-w", "worker_killer.jobs.rq.SimpleWorker"])
    harness.stop_and_verify_jobs(12)
    assert max(Counter(entry["pid"] for entry in server.read_events("job")).values()) == 3
    assert "max_jobs: 3 reached the limit of 3" in server.log


def test_celery_child_with_slow_exit_is_replaced_without_the_parent_timer(create_queue):
    harness = create_queue("celery prefork", "max_jobs=2, jitter=0", SLOW_EXIT="1").enqueue_jobs(3)
    server = harness.start_workers([*CELERY, "prefork", "-c", "1"])
    wait_until(lambda: len(server.read_events("job")) == 3, "the next child has run the last job")
    harness.stop_and_verify_jobs(3)


def test_rq_worker_exits_while_its_scheduler_is_starting(create_queue):
    harness = create_queue("rq pool", "max_jobs=1, supervised=True", SLOW_FORK="1").enqueue_jobs(1)
    server = harness.start_workers([*RQ, "worker", "-w", "queues.Simple", "--with-scheduler"])
    assert server.process.wait(20) == 0
    harness.stop_and_verify_jobs(1)


def test_rq_burst_pool_skips_recycles(create_queue):
    harness = create_queue("rq pool", "max_jobs=1, supervised=True").enqueue_jobs(3)
    server = harness.start_workers([*RQ, "worker-pool", "-n", "1", "-w", "queues.Simple", "--burst"])
    assert server.process.wait(40) == 0
    harness.stop_and_verify_jobs(3)
    assert server.read_log_events("recycle_skipped")


def test_rq_worker_can_be_stopped_while_redis_is_down(create_queue):
    harness = create_queue("rq pool", "max_jobs=100")
    server = harness.start_workers([*RQ, "worker", "-w", "queues.Simple"])
    server.wait_for_log_text("Listening on")
    wait_until(lambda: harness.redis_client.info()["blocked_clients"], "the worker blocks on the queue")
    harness.redis_server.process.kill()
    server.wait_for_log_text("not connect to Redis")
    server.process.terminate()
    wait_for_exit(server.pid)


def test_dramatiq_is_reloaded_when_a_fork_server_starts_its_workers(create_queue, directory):
    """`forkserver` is the default multiprocessing start method on Linux."""
    script = directory / "run-dramatiq"
    script.write_text(
        f"#!{PYTHON}\nimport multiprocessing, sys, dramatiq.cli\nif __name__ == '__main__':\n"
        "    multiprocessing.set_start_method('forkserver')\n    sys.exit(dramatiq.cli.main())\n"
    )
    script.chmod(0o755)
    harness = create_queue("dramatiq", "max_jobs=2, jitter=0").enqueue_jobs(3)
    server = harness.start_workers([script, "queues", "-p", "1", "-t", "1"])
    wait_until(lambda: len(server.read_events("job")) == 3, "the reloaded worker takes the last job")
    harness.stop_and_verify_jobs(3)


def test_django_worker_under_the_autoreloader_is_not_recycled(create_queue):
    harness = create_queue("django", "max_jobs=1, supervised=True").enqueue_jobs(3)
    script = harness.directory / "manage.py"
    script.write_text("import queues\nqueues.manage()\n")
    server = harness.start_workers([PYTHON, script, *DJANGO[3:], "--reload"])
    wait_until(lambda: len(server.read_events("job")) == 3, "the jobs are done", 20)
    server.wait_for_log_text("--no-reload")


def test_nested_django_task_is_not_counted_as_a_job(create_queue):
    harness = create_queue("django", "max_jobs=3, jitter=0, supervised=True", SUBTASK="1").enqueue_jobs(3)
    server = harness.start_workers(DJANGO)
    assert server.process.wait(40) == 0
    harness.stop_and_verify_jobs(3)
    assert server.read_events("drain")[0]["at"] > server.read_events("job")[-1]["at"]


@pytest.mark.smoke
def test_celery_parent_that_retains_countdown_tasks_is_named_and_no_child_is_recycled(create_queue, manage_server):
    # The parent must reach the limit after its first 20 s, in which growth cannot be told from a start-up.
    harness = create_queue("celery prefork", "pool_memory='280MiB'", JOB_LEAK="0")
    server = harness.start_workers()
    manage_server(Server(harness.directory, [PYTHON, "-c", "import queues; queues.schedule_forever()"], harness.env))
    assert f"the master, pid {server.pid}" in server.wait_for_log_event("growth_outside_workers", timeout=90).line
    wait_until(lambda: (state := server.read_pool_state())["pool_usage"] > state["pool_limit"], "the pool is over", 150)
    job_count = len(server.read_events("job"))
    wait_until(lambda: len(server.read_events("job")) > job_count + 20, "the limit has been sampled three times")
    assert not server.read_events("recycle")
    assert [consumer["kind"] for consumer in server.read_pool_state()["consumers"]] == ["master"]


def test_environment_variable_alone_enables_celery_plugin(create_queue):
    harness = create_queue(
        "celery prefork", "", NO_PLUGIN="1", WORKER_KILLER_MAX_JOBS="3", WORKER_KILLER_JITTER="0"
    ).enqueue_jobs(12)
    server = harness.start_workers()
    harness.stop_and_verify_jobs(12)
    assert max(Counter(entry["pid"] for entry in server.read_events("job")).values()) == 3


def test_celery_plugin_option_overrides_environment_variable(create_queue):
    harness = create_queue("celery prefork", "max_jobs=4, jitter=0", WORKER_KILLER_MAX_JOBS="2").enqueue_jobs(12)
    server = harness.start_workers()
    harness.stop_and_verify_jobs(12)
    assert max(Counter(entry["pid"] for entry in server.read_events("job")).values()) == 4
