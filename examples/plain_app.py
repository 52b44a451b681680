"""Apps that do not import worker_killer, for the entry points that require no change to the app.

gunicorn -c gunicorn_hook.py plain_app:wsgi
WORKER_KILLER_MAX_REQUESTS=100 gunicorn -c python:worker_killer.gunicorn plain_app:wsgi
WORKER_KILLER_APP=plain_app:asgi WORKER_KILLER_MAX_REQUESTS=100 uvicorn --factory worker_killer.uvicorn:create_app --workers 2
"""  # noqa: E501

import os


def wsgi(environ, start_response):
    start_response("200 OK", [("Content-Type", "text/plain")])
    return [str(os.getpid()).encode()]


async def asgi(scope, receive, send):
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/plain")]})
        await send({"type": "http.response.body", "body": str(os.getpid()).encode()})
