"""`specgui serve`: the page and the API. Both are up while the model loads."""

import argparse
import errno
import logging
import signal
import socket
import sys
import threading

from specgui.cli.flags import read_flags, read_settings
from specgui.cli.terminal import ProgressLine
from specgui.errors import SpecguiError
from specgui.host import ModelHost
from specgui.settings import ModelOptions, ServerOptions

log = logging.getLogger(__name__)


def run(arguments: argparse.Namespace) -> None:
    options, server = read_flags(arguments, ModelOptions), read_flags(arguments, ServerOptions)
    settings = read_settings(arguments)
    _require_free_port(server)
    from specgui.ui.launch import launch

    host = ModelHost(options, ProgressLine())
    page = launch(host, server, settings)
    log.info("Chat at %s", page.local_url)
    # After the page, so that starting it does not disturb the measuring of passes.
    host.start_loading(options)
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    while not stopping.wait(0.5):  # on Windows, an endless wait would not see Ctrl-C
        pass
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    host.close()  # replies end, and their handlers save them
    page.close(verbose=False)


def _require_free_port(server: ServerOptions) -> None:
    try:
        family, kind, _, _, address = socket.getaddrinfo(server.host, server.port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as probe:
            if sys.platform != "win32":  # there it would let us share a port that is in use
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(address)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise SpecguiError(
                f"Port {server.port} is in use. Stop what is using it, or choose another with --port."
            ) from error
        raise SpecguiError(
            f"Cannot listen on {server.host}:{server.port} ({error}). Check --host and --port."
        ) from error
