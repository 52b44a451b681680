"""The `wagtail start cms` site, with DEBUG off. With LEAK set, the search view retains memory on each request."""

import os

os.environ["DJANGO_SETTINGS_MODULE"] = "cms.settings.dev"

from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application

from worker_killer import WorkerKillerMiddleware

LEAK = os.environ.get("LEAK")
settings.DEBUG = False
wsgi = WorkerKillerMiddleware(get_wsgi_application(), max_memory="4GiB")
asgi = WorkerKillerMiddleware(get_asgi_application(), max_memory="4GiB")

from search import views  # noqa: E402  (requires the Django apps to be loaded)

searches, original_search = [], views.search


def search(request):
    response = original_search(request)
    if LEAK:
        searches.append((request, response.context_data["search_results"]) if LEAK == "objects" else b"x" * 12_000)
    return response


views.search = search
