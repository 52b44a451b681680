"""Third-party apps under their own commands, with telemetry and downloads off. Each can have a leak planted in it."""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support.server import ROOT

LEAK_SOURCE = "retained = []\n\n\ndef retain():\n    retained.append(b'x' * int({size}))\n"
ADDRESS = ["--host", "127.0.0.1", "--port", "{port}"]


@dataclass
class Launch:
    argv: list
    path: str
    expected_text: bytes
    """A response without this is incomplete."""
    env: dict = field(default_factory=dict)
    body: dict | None = None
    headers: dict = field(default_factory=dict)
    workers: int = 1


@dataclass
class App:
    requirements: tuple[str, ...]
    prepare: Callable[[Path, Path, bool], AbstractContextManager[Launch]]
    """Takes the environment's bin directory, the working directory, and whether `planted.retain` is to be called."""

    def install(self) -> Path:
        """Return the bin directory of an environment that has the app and this library."""
        if not self.requirements:  # it is among the test dependencies
            return Path(sys.executable).parent
        venv = ROOT / ".venv-apps" / self.requirements[0].partition("[")[0]
        if not (venv / "installed").exists():
            subprocess.run([sys.executable, "-m", "venv", venv], check=True)
            subprocess.run([venv / "bin/pip", "install", "--quiet", "--editable", ROOT, *self.requirements], check=True)
            (venv / "installed").touch()
        return venv / "bin"


@contextmanager
def prepare_datasette(bin_directory, directory, leaks):
    (directory / "plugins").mkdir()
    if leaks:
        plugin = "import datasette, planted\n\n@datasette.hookimpl\ndef extra_template_vars():\n    planted.retain()\n"
        (directory / "plugins" / "leak.py").write_text(plugin)
    yield Launch([bin_directory / "datasette", *ADDRESS, "--plugins-dir", "plugins"], "/", b"</html>")


@contextmanager
def prepare_wagtail(bin_directory, directory, leaks):
    subprocess.run([bin_directory / "wagtail", "start", "cms", directory], check=True, capture_output=True)
    with open(directory / "cms/settings/dev.py", "a") as settings:
        settings.write("\nDEBUG = False\nWAGTAIL_ENABLE_UPDATE_CHECK = False\n")
    subprocess.run([bin_directory / "python", "manage.py", "migrate"], cwd=directory, check=True, capture_output=True)
    if leaks:
        hook = (
            "import planted, wagtail.hooks\n\nwagtail.hooks.register('before_serve_page', lambda *_: planted.retain())"
        )
        (directory / "home/wagtail_hooks.py").write_text(hook)
    argv = [bin_directory / "gunicorn", "cms.wsgi:application", "--bind", "127.0.0.1:{port}", "--no-control-socket"]
    yield Launch(argv, "/", b"</html>")


@contextmanager
def prepare_mlflow(bin_directory, directory, leaks):
    if leaks:  # MLflow has no hook for a request, so Flask's signal stands in for one
        hook = "import flask, planted\n\nflask.request_started.connect(lambda *_, **__: planted.retain(), weak=False)\n"
        (directory / "sitecustomize.py").write_text(hook)
    argv = [bin_directory / "mlflow", "server", *ADDRESS, "--workers", "2", "--backend-store-uri", "sqlite:///runs.db"]
    path = "/api/2.0/mlflow/experiments/search?max_results=5"
    yield Launch(argv, path, b"Default", {"MLFLOW_DISABLE_TELEMETRY": "true"}, workers=2)


LITELLM_CALLBACK = """import planted
from litellm.integrations.custom_logger import CustomLogger


class Audit(CustomLogger):
    async def async_log_success_event(self, kwargs, response_obj, start_time, end_time):
        planted.retain()


audit = Audit()
"""


@contextmanager
def prepare_litellm(bin_directory, directory, leaks, token_count=1):
    with serve_mock_model(token_count) as port:
        model = {"model": "openai/mock", "api_base": f"http://127.0.0.1:{port}", "api_key": "unused"}
        config = {"model_list": [{"model_name": "mock", "litellm_params": model}]}
        if leaks:
            (directory / "audit.py").write_text(LITELLM_CALLBACK)
            config["litellm_settings"] = {"callbacks": ["audit.audit"]}
        (directory / "config.yaml").write_text(json.dumps(config))
        key = f"sk-{os.urandom(24).hex()}"
        yield Launch(
            [bin_directory / "litellm", *ADDRESS, "--config", "config.yaml", "--telemetry", "False"],
            "/v1/chat/completions",
            b"data: [DONE]",
            {"LITELLM_MASTER_KEY": key, "LITELLM_LOCAL_MODEL_COST_MAP": "True"},
            {"model": "mock", "stream": True, "messages": [{"role": "user", "content": "hello"}]},
            {"Authorization": f"Bearer {key}", "Content-Type": "application/json"},
        )


@contextmanager
def serve_mock_model(token_count) -> Iterator[int]:
    """Yield the port of an OpenAI-style endpoint that streams `token_count` tokens, 50 ms apart."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            for index in range(token_count):
                time.sleep(0.05 * bool(index))
                finish_reason = "stop" if index == token_count - 1 else None
                choice = {"index": 0, "delta": {"content": "token "}, "finish_reason": finish_reason}
                chunk = {"id": "1", "object": "chat.completion.chunk", "created": 1, "model": "mock"}
                self.wfile.write(f"data: {json.dumps(chunk | {'choices': [choice]})}\n\n".encode())
            self.wfile.write(b"data: [DONE]\n\n")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


APPS = {
    "datasette": App((), prepare_datasette),
    "wagtail": App(("wagtail", "gunicorn"), prepare_wagtail),
    "mlflow": App(("mlflow",), prepare_mlflow),
    "litellm": App(("litellm[proxy]",), prepare_litellm),
    "litellm-long": App(("litellm[proxy]",), lambda *arguments: prepare_litellm(*arguments, token_count=40)),
}
