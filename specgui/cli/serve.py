"""`specgui serve`: the page and the API. Both are up while the model loads."""

import argparse
import errno
import logging
import os
import signal
import socket
import sys
import threading
import time
from urllib.parse import quote

from specgui.cli.flags import read_flags, read_settings
from specgui.cli.starting import StartingTurns
from specgui.cli.terminal import ProgressLine
from specgui.errors import SpecguiError
from specgui.runtime.loading import Loader
from specgui.runtime.local import LocalGenerator
from specgui.serving.access import is_shared, on_a_space
from specgui.serving.host import ModelHost
from specgui.serving.remote import Remote
from specgui.serving.service import Service
from specgui.serving.toolbox import Toolbox
from specgui.settings import ModelOptions, ServerOptions
from specgui.store.model_options import RememberedOptions
from specgui.system.files import data_folder

log = logging.getLogger(__name__)


def run(arguments: argparse.Namespace) -> None:
    server = read_flags(arguments, ServerOptions, ServerOptions(host="0.0.0.0") if on_a_space() else None)
    options, settings = read_flags(arguments, ModelOptions), read_settings(arguments)
    _require_free_port(server)
    Toolbox(server.mcp)  # a faulty list is refused before any download
    remembered = RememberedOptions(data_folder(server.data_dir))
    remote = (
        Remote(server.remote, server.remote_key, server.remote_timeout, is_shared(server)) if server.remote else None
    )
    turns = StartingTurns(ProgressLine())
    host = ModelHost(options, turns.report, remembered, remote)
    if os.environ.get("SPACES_ZERO_GPU", "").lower() in ("1", "t", "true") and not remote:
        from specgui.space import zerogpu

        loader = Loader(zerogpu.suited(options), ProgressLine(), chats=1)  # each has a process of its own
        host.adopt(LocalGenerator(loader, zerogpu.ForkingExecutor(loader)), loader, zerogpu.FIXED)
    else:
        turns.wait_for(host.start_first())
    service = Service(host, server)
    with turns.starting_page():
        from specgui.ui.launch import launch

        page = launch(service, settings, getattr(arguments, "system_prompt", ""))
    service.toolbox.start()
    _announce(service, page.local_url or "", page.share_url)
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    while not stopping.wait(0.5):  # on Windows, an endless wait would not see Ctrl-C
        pass
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    host.cancel()
    host.close()
    deadline = time.monotonic() + 5
    while service.running and time.monotonic() < deadline:  # their handlers save them, and tell the clients
        time.sleep(0.05)
    service.jobs.close()
    service.changes.close()
    service.toolbox.close()
    page.close(verbose=False)


def _announce(service: Service, address: str, link: str | None) -> None:
    access = service.access
    log.info("Chat at %s", address)
    if link:
        import segno

        log.info("Share this link, which lasts a week at most: %s", link)
        if sys.stderr.isatty():
            segno.make(link).terminal(sys.stderr, compact=True)
    if access.logins:
        log.info("The login %s is the owner's. Give visitors another, with a second --auth.", access.logins[0][0])
    if access.key_locks_page:
        log.info("The page asks for the API key too.")
    if access.is_public and not service.options.owner_token:  # one that the owner chose stays out of the log
        home = f"https://{os.environ['SPACE_HOST']}/" if os.environ.get("SPACE_HOST") else address
        log.info("Browsers are visitors. You are the owner at %s#owner=%s", home, quote(access.owner_token))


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
