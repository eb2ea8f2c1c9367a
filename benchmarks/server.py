"""Starts a server for the benchmarks that measure one."""

import json
import socket
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil


def fetch(url: str, body: Any = None) -> bytes:
    with urllib.request.urlopen(url, body and json.dumps(body).encode()) as response:
        return response.read()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def ready_server(*flags: str) -> Iterator[tuple[psutil.Process, str, Path]]:
    """Its process, its URL, and a data folder of its own."""
    port = _free_port()
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "specgui", "serve", "--port", str(port), "--data-dir", folder, *flags]
        with psutil.Popen(command) as server:
            try:
                while not _is_ready(url):
                    if server.poll() is not None:
                        sys.exit("The server stopped.")
                yield server, url, Path(folder)
            finally:
                with suppress(psutil.NoSuchProcess):
                    server.kill()


def _is_ready(url: str) -> bool:
    time.sleep(0.2)
    with suppress(OSError):
        fetch(f"{url}/health")
        return True
    return False
