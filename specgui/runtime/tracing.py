"""Chrome traces of the engine at work."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from specgui.engine.engine import Engine

log = logging.getLogger(__name__)


@contextmanager
def chrome_trace(engine: Engine, path: Path) -> Iterator[None]:
    """The phases of each step are marked by hand, since torch cannot see into the C kernels."""
    from torch.profiler import profile, record_function

    def marked(label: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            with record_function(label):
                return method(*arguments)

        return call

    phases = [
        (engine, "step", "step"),
        (engine.speculator, "guess", "draft"),
        (engine.target, "forward", "target pass"),
    ]
    for owner, name, label in phases:
        setattr(owner, name, marked(label, getattr(owner, name)))
    try:
        with profile() as profiler:
            yield
    finally:
        for owner, name, _ in phases:
            delattr(owner, name)
    profiler.export_chrome_trace(str(path))
    log.info("Wrote a Chrome trace to %s", path)
