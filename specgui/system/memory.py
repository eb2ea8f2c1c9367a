"""Running out of memory: foreseeing it, recognising it, and recovering."""

import ctypes
import gc
import sys

from specgui.errors import SpecguiError

ADVICE = (
    "Lower --context or --chunk-size, use --quantize int4, --cache-dtype 8bit or --draft none, "
    "or choose a smaller model."
)
OUT_OF_MEMORY = f"Out of memory. {ADVICE}"


class TooLittleMemoryError(SpecguiError):
    """Foreseen, before anything was loaded."""


def require_memory(name: str, needed: int, available: int) -> None:
    if needed > available:
        raise TooLittleMemoryError(
            f"Too little memory: {name} needs about {needed / 1e9:.1f} GB, "
            f"and {available / 1e9:.1f} GB is free. {ADVICE}"
        )


def is_out_of_memory(error: BaseException) -> bool:
    # torch raises a different type on each kind of device.
    phrases = ("out of memory", "can't allocate memory", "cannot allocate memory")
    return isinstance(error, MemoryError) or any(phrase in str(error).lower() for phrase in phrases)


def trim_heap() -> None:
    """glibc would keep what a tokenizer, a quantizer or a vision tower has freed, in a heap for each thread."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def return_memory() -> None:
    gc.collect()
    trim_heap()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
        if torch.backends.mps.is_available():
            torch.mps.empty_cache()
