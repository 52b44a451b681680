"""gunicorn django_app:application --workers 2 --threads 4

In a real project, only the last statement is needed, in wsgi.py (or asgi.py, with get_asgi_application).
"""

import os

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import get_resolver, path

from worker_killer import WorkerKillerMiddleware

settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["localhost", "127.0.0.1"])
urlpatterns = [path("", lambda request: HttpResponse(str(os.getpid())))]

application = WorkerKillerMiddleware(
    get_wsgi_application(),
    max_requests=100,
    max_memory="512MiB",
    warmup=lambda: get_resolver().url_patterns,  # Django would import the views on the first request
)
