"""The pattern that PATTERN names, in its framework. /work runs it, and /other does nothing."""

import inspect
import itertools
import os

from event_log import on_event

from worker_killer import WorkerKillerMiddleware

from . import PATTERNS, further, known, more, regressions, traced, unseen  # noqa: F401

PATTERN, numbers = PATTERNS[os.environ["PATTERN"]], itertools.count()


def work(request):
    for _ in range(PATTERN.times):
        PATTERN.step(next(numbers), request)
    return str(os.getpid())


if PATTERN.framework == "flask":
    import flask

    app = flask.Flask(__name__)
    app.add_url_rule("/work", "work", lambda: work(flask.request._get_current_object()), methods=["GET", "POST"])
    app.add_url_rule("/other", "other", lambda: "ok")
    app.add_url_rule("/pid", "pid", lambda: str(os.getpid()), methods=["POST"])
elif PATTERN.framework == "django":
    from django.conf import settings
    from django.core.wsgi import get_wsgi_application
    from django.http import HttpResponse
    from django.urls import path

    databases = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
    settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], SECRET_KEY="none", DATABASES=databases)
    urlpatterns = [path("work", lambda request: HttpResponse(work(request))), path("other", lambda _: HttpResponse())]
    app = get_wsgi_application()
else:
    import fastapi

    app = fastapi.FastAPI()
    app.get("/other")(lambda: "ok")

    @app.api_route("/work", methods=["GET", "POST"])
    async def run_pattern_async(request: fastapi.Request):
        for _ in range(PATTERN.times):
            if inspect.isawaitable(result := PATTERN.step(next(numbers), request)):
                await result
        return os.getpid()


exec(os.environ.get("APP_SETUP", ""))
if PATTERN.prepare:
    PATTERN.prepare()
options = {
    "max_growth": "40MiB",
    "check_interval": 0.1,
    "overlap": True,
    "drain_timeout": 2,
    **eval(f"dict({os.environ.get('APP_OPTIONS', '')})"),
}
app = WorkerKillerMiddleware(app, on_event=on_event, **options)
