"""The job that the queue tests run, and each queue's set-up. QUEUE selects one; JOB_OPTIONS configures the plugin."""

import itertools
import os
import sys
import time
from importlib import import_module
from importlib.metadata import version

from event_log import APP_DIRECTORY, on_event, record_event, wait_while

QUEUE = os.environ["QUEUE"]
REDIS = f"redis://127.0.0.1:{os.environ.get('REDIS_PORT')}"
OPTIONS = {"on_event": on_event, **eval(f"dict({os.environ['JOB_OPTIONS']})")}
NO_PLUGIN = "NO_PLUGIN" in os.environ  # for benchmarks
retained = []


def work(number):
    record_event("job began", number=number)
    retained.append(b"x" * int(os.environ.get("JOB_LEAK", 100_000)))
    wait_while(f"slow-job-{number}")
    time.sleep(float(os.environ.get("JOB_SECONDS", 0)))
    record_event("job", number=number)


if QUEUE == "celery":
    from celery import Celery, signals

    from worker_killer.jobs.celery import install

    app = Celery("queues", broker=REDIS)
    app.conf.update(
        task_ignore_result=True, task_acks_late="LATE_ACKS" in os.environ, worker_enable_remote_control=False
    )
    app.conf.task_reject_on_worker_lost = True
    NO_PLUGIN or install(app, **OPTIONS)
    if "EMPTY_RECEIVERS" in os.environ:  # for benchmarks: the least that a plugin which counts jobs can cost
        for signal in (signals.task_prerun, signals.task_postrun):
            signal.connect(lambda **_: None, weak=False)
    signals.task_failure.connect(lambda **_: record_event("job failed"), weak=False)
    enqueue = app.task(work, name="work").delay
    if "SLOW_EXIT" in os.environ:  # a child closes its pipes 0.2 s before it exits, and the parent does not poll
        import_module("celery.concurrency.asynpool").AsynPool.timers = {}
        os._exit = lambda status, original_exit=os._exit: (
            os.closerange(3, 256),
            time.sleep(0.2),
            original_exit(status),
        )
elif QUEUE == "rq":
    import redis
    import rq

    from worker_killer.jobs import rq as plugin

    Simple, Forking = type("Simple", (plugin.SimpleWorker,), OPTIONS), type("Forking", (plugin.Worker,), OPTIONS)
    Simple = rq.SimpleWorker if NO_PLUGIN else Simple
    queue = rq.Queue(connection=redis.Redis.from_url(REDIS))
    if "SLOW_FORK" in os.environ:
        os.register_at_fork(after_in_child=lambda: time.sleep(1))

    def enqueue(number):
        queue.enqueue("queues.work", number, result_ttl=0)
elif QUEUE == "dramatiq":
    import dramatiq
    from dramatiq.brokers.redis import RedisBroker

    from worker_killer.jobs.dramatiq import WorkerKiller

    dramatiq.set_broker(broker := RedisBroker(url=REDIS))
    NO_PLUGIN or broker.add_middleware(WorkerKiller(**OPTIONS))
    enqueue = dramatiq.actor(work, actor_name="work", max_retries=0).send
elif QUEUE == "django":
    import django
    from django.conf import settings

    from worker_killer.jobs.django import install

    TASKS = (
        "django_tasks" if django.VERSION < (6,) or version("django-tasks-db").startswith("0.12.") else "django.tasks"
    )
    if not settings.configured:
        settings.configure(
            INSTALLED_APPS=["django_tasks_db"],
            DATABASES={
                "default": {
                    "ENGINE": "django.db.backends.sqlite3",
                    "NAME": APP_DIRECTORY / "db",
                    "OPTIONS": {"transaction_mode": "EXCLUSIVE", "init_command": "PRAGMA synchronous=OFF"},
                }
            },
            TASKS={
                "default": {"BACKEND": "django_tasks_db.DatabaseBackend"},
                "inline": {"BACKEND": f"{TASKS}.backends.immediate.ImmediateBackend"},
            },
            USE_TZ=True,
        )
        django.setup()
    NO_PLUGIN or install(**OPTIONS)
    task = import_module(TASKS).task

    @task(backend="inline")
    def step():
        pass

    @task
    def job(number):
        if "SUBTASK" in os.environ:
            step.enqueue()
        work(number)

    enqueue = job.enqueue
elif QUEUE == "loop":
    import redis

    from worker_killer.jobs import Jobs

    redis_client = redis.Redis.from_url(REDIS)

    def enqueue(number):
        redis_client.rpush("jobs", number)


def fill(count):
    if QUEUE == "django":
        manage("migrate", "-v0")
    for number in range(count):
        enqueue(number)


def schedule_forever():
    """Send Celery short jobs, and a steady stream of countdown tasks, which its parent process retains."""
    for number in itertools.count():
        enqueue(number)
        app.send_task("work", ["x" * 200_000], countdown=3600)
        time.sleep(0.2)


def manage(*arguments):
    from django.core.management import execute_from_command_line

    execute_from_command_line(["manage.py", *(arguments or sys.argv[1:])])


def loop():
    jobs = Jobs(**OPTIONS)
    while jobs.wanted():
        if item := redis_client.blpop("jobs", timeout=0.2):
            with jobs.running("work"):
                work(int(item[1]))
