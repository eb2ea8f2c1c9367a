"""Servers on loopback ports: the whole app in a process, the API alone in a thread, and mocks."""

import http.server
import json
import os
import re
import socket
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from base64 import b64encode
from contextlib import contextmanager, suppress

import psutil
import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from support import ROOT, eventually, llama_cpp

from specgui.api.gate import Gate
from specgui.api.routes import routes
from specgui.serving.host import ModelHost, Status
from specgui.serving.service import Service
from specgui.settings import ModelOptions, ServerOptions


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def status_of(url, **request):
    try:
        with urllib.request.urlopen(urllib.request.Request(url, **request), timeout=30) as response:
            return response.status
    except urllib.error.HTTPError as error:
        return error.code
    except OSError:
        return None


class Server:
    """`python app.py` on a loopback port."""

    def __init__(self, folder, *flags, ready=True, env=None, cwd=ROOT):
        self.env, self.cwd = os.environ | (env or {}), cwd
        self.folder, self.port, self.flags = folder, free_port(), list(map(str, flags))
        self.url, self.log = f"http://127.0.0.1:{self.port}", folder / "server.log"
        self.start(ready)

    def start(self, ready=True):
        command = [
            sys.executable,
            "app.py",
            "--port",
            str(self.port),
            "--data-dir",
            str(self.folder / "data"),
            *self.flags,
        ]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(command, cwd=self.cwd, env=self.env, stdout=log, stderr=log)
        wanted = (200,) if ready else (200, 503)
        eventually(lambda: self.process.poll() is not None or status_of(f"{self.url}/health") in wanted, 300)
        assert self.process.poll() is None, self.log.read_text()

    def kill(self):
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self.process.pid).children():
                child.kill()
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        assert not re.search("Traceback|Warning: Expected", self.log.read_text()), self.log.read_text()


def call(url, body=None, **headers):
    """The status, and the body: as JSON if it is that."""
    data = None if body is None else json.dumps(body).encode()
    named = {"Content-Type": "application/json"} | {name.replace("_", "-"): value for name, value in headers.items()}
    try:
        response = urllib.request.urlopen(urllib.request.Request(url, data, named), timeout=120)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        text = response.read().decode()
    return response.status, json.loads(text) if "json" in response.headers.get("Content-Type", "") else text


def hosting(generator):
    host = ModelHost(ModelOptions())
    host.current, host.status = generator, Status(loading=False)
    return host


@contextmanager
def api_server(host, **options):
    service, port = Service(host, ServerOptions(**options)), free_port()
    app = Starlette(routes=routes(service), middleware=[Middleware(Gate, service)])
    server = uvicorn.Server(uvicorn.Config(app, port=port, log_level="error"))
    threading.Thread(target=server.run, daemon=True).start()
    eventually(lambda: server.started)
    yield port
    server.should_exit = True


@contextmanager
def mock_server(respond):
    """`respond` is given the handler of each request."""

    class Handler(http.server.BaseHTTPRequestHandler):
        do_GET = do_HEAD = do_POST = respond

        def answer(self, status, body=b"", **headers):
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for name, value in ({"Content_Type": "application/json", "Content_Length": len(body)} | headers).items():
                self.send_header(name.replace("_", "-"), str(value))
            self.end_headers()
            self.wfile.write(body * (self.command != "HEAD"))

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def llama_server(file, *flags):
    port = free_port()
    command = [
        llama_cpp("llama-server"),
        "-m",
        file,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "-t",
        "1",
        "-c",
        "1024",
    ]
    with subprocess.Popen([*command, *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: process.poll() is not None or status_of(f"http://127.0.0.1:{port}/health") == 200, 120)
            assert process.poll() is None, "llama-server did not start"
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


OWNER = {"Authorization": "Bearer the-owners-token"}
PUBLIC = {"public": True, "owner_token": "the-owners-token"}


@contextmanager
def serving(generator, **options):
    with api_server(hosting(generator), **options) as port:
        yield f"http://127.0.0.1:{port}"


def basic(login):
    return {"Authorization": f"Basic {b64encode(login.encode()).decode()}"}
