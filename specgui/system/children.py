"""Starts another Python process that runs one of our modules."""

import subprocess
import sys
from typing import Any

from specgui.system.files import PACKAGE


def start_child(module: str, *arguments: str, **options: Any) -> "subprocess.Popen[bytes]":
    """It calls the module's `serve`, which should exit when its standard input ends, so as never to outlive us."""
    # With our path, it imports this specgui, installed or not, and nothing from the current folder that we would not.
    path = [*map(str, sys.path), str(PACKAGE.parent)]
    command = [sys.executable, "-c", f"import sys; sys.path[:] = {path!r}; from {module} import serve; serve()"]
    # In a session or a group of its own, so that Ctrl-C reaches only us.
    if sys.platform == "win32":
        options["creationflags"] = subprocess.CREATE_NEW_PROCESS_GROUP
    return subprocess.Popen([*command, *arguments], stdin=subprocess.PIPE, start_new_session=True, **options)
