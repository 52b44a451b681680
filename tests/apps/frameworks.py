"""The same four routes in each framework, under a prefix: one leaks, one leaks and raises, one spikes, one is clean."""

import logging
import time

import django.conf
import django.core.asgi
import django.core.wsgi
import fastapi
import flask
from django import http, urls
from event_log import on_event
from starlette import applications, responses, routing

from worker_killer import WorkerKillerMiddleware

ROUTE_KINDS, OPTIONS = ("leaks", "raises", "spikes", "clean"), {"max_growth": "40MiB", "on_event": on_event}
retained = []
for logger_name in ("django.request", __name__):
    logging.getLogger(logger_name).disabled = True
logging.getLogger("uvicorn.error").addFilter(lambda record: not record.exc_info)


def handle_request(kind):
    retained.append(b"x" * {"leaks": 100_000, "raises": 50_000}.get(kind, 0))
    if kind == "raises":
        raise RuntimeError("on purpose")
    temporary_block = b"x" * (2_000_000 * (kind == "spikes"))
    time.sleep(0.001)
    return str(len(temporary_block))


blueprint, router, django_routes, starlette_routes = flask.Blueprint("shop", __name__), fastapi.APIRouter(), [], []
for kind in ROUTE_KINDS:
    blueprint.add_url_rule(f"/{kind}/<name>", kind, lambda name, kind=kind: handle_request(kind))
    router.get(f"/{kind}/{{name}}")(lambda name, kind=kind: handle_request(kind))
    django_routes.append(
        urls.path(f"{kind}/<str:name>", lambda _, name, kind=kind: http.HttpResponse(handle_request(kind)))
    )
    starlette_routes.append(
        routing.Route(f"/{kind}/{{name}}", lambda _, kind=kind: responses.Response(handle_request(kind)))
    )

flask_app = flask.Flask(__name__)
flask_app.register_blueprint(blueprint, url_prefix="/shop")
flask_app.wsgi_app = WorkerKillerMiddleware(flask_app.wsgi_app, **OPTIONS)

fastapi_app = fastapi.FastAPI()
fastapi_app.include_router(router, prefix="/shop")
fastapi_app.add_middleware(WorkerKillerMiddleware, **OPTIONS)

starlette_app = applications.Starlette(routes=[routing.Mount("/shop", routes=starlette_routes)])
starlette_app = WorkerKillerMiddleware(starlette_app, **OPTIONS)


def oauth_middleware(get_response):
    def middleware(request):
        if not hasattr(request, "scope"):
            request.scope = "read write"  # Django sets this attribute only under ASGI
        return get_response(request)

    return middleware


django.conf.settings.configure(
    ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], LOGGING_CONFIG=None, MIDDLEWARE=[f"{__name__}.oauth_middleware"]
)
urlpatterns = [urls.path("shop/", urls.include(django_routes))]
django_wsgi_app = WorkerKillerMiddleware(django.core.wsgi.get_wsgi_application(), **OPTIONS)
django_asgi_app = WorkerKillerMiddleware(django.core.asgi.get_asgi_application(), **OPTIONS)
