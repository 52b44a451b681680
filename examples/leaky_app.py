"""The app that scripts/demo serves. The /invoices route leaks every document that it renders."""

import os

from flask import Flask

from worker_killer import WorkerKillerMiddleware

app = Flask(__name__)
app.wsgi_app = WorkerKillerMiddleware(app.wsgi_app, max_memory="100MiB")
rendered = []


@app.post("/invoices/<int:number>")
def render_invoice(number):
    rendered.append(b"%PDF" * 50_000)
    return str(os.getpid())


@app.post("/reports/<int:number>")
def render_report(number):
    table = b"row," * 500_000  # much larger, but freed
    return str(os.getpid()), {"X-Rows": len(table) // 4}


@app.post("/products/<int:number>")
@app.post("/users/<int:number>")
def render_page(number):
    return str(os.getpid())
