"""gunicorn flask_app:app --workers 2"""

import os

from flask import Flask

from worker_killer import WorkerKillerMiddleware

app = Flask(__name__)
app.wsgi_app = WorkerKillerMiddleware(app.wsgi_app, max_requests=100, max_growth="200MiB", exclude="/health")


@app.route("/", methods=["GET", "POST"])
def get_pid():
    return str(os.getpid())


@app.get("/health")
def get_health():
    return "ok"
