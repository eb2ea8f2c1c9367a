"""Keeps what was measured on this machine from one start to the next."""

import hashlib
import json
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from specgui.system.files import cache_folder, replacing

KEPT_SECONDS = 7 * 24 * 3600  # so that a measure taken on a busy day does not stay


def remembered(subject: str, measure: Callable[[], Any]) -> Any:
    """`subject` names all that the result depends on; if it is empty, nothing is kept. The result must suit JSON."""
    if not subject:
        return measure()
    file = cache_folder() / "measured" / f"{hashlib.sha256(subject.encode()).hexdigest()[:32]}.json"
    with suppress(OSError, ValueError):
        if time.time() - file.stat().st_mtime < KEPT_SECONDS:
            return json.loads(file.read_bytes())
    result = measure()
    with suppress(OSError), replacing(file) as partial:
        partial.write_text(json.dumps(result))
    return result
