"""Chat with an open language model, sped up by speculation that never changes the reply."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from specgui.errors import SpecguiError
    from specgui.events import Finished, Progress, Text
    from specgui.runtime.generator import Generator
    from specgui.runtime.local import load
    from specgui.settings import Settings

__all__ = ["Finished", "Generator", "Progress", "Settings", "SpecguiError", "Text", "load"]
__version__ = "0.2.0"


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'specgui' has no attribute {name!r}")
    homes = {
        "SpecguiError": "errors",
        "Settings": "settings",
        "Generator": "runtime.generator",
        "load": "runtime.local",
    }
    return getattr(import_module(f"specgui.{homes.get(name, 'events')}"), name)
