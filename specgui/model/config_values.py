"""Reads the values of a config in the Hugging Face vocabulary, and says which file is at fault."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from specgui.errors import SpecguiError

Raw = dict[str, Any]


class NotBuiltInError(SpecguiError):
    """Our transformer cannot run the model, but transformers may."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what} is not built in. Try --backend transformers.")


@contextmanager
def blaming(origin: Path) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise SpecguiError(f"{origin} lacks {error}. Mend it or download it again.") from error
    except (TypeError, ValueError, AttributeError, ArithmeticError, IndexError) as error:
        raise SpecguiError(f"{origin} has a bad value: {str(error)[:200]}. Mend it or download it again.") from error


def refuse_quantized(raw: Raw) -> None:
    if packing := raw.get("quantization_config"):
        raise unreadable(str(packing.get("quant_method", "an unknown method"))[:40].upper())


def unreadable(kind: str) -> SpecguiError:
    return SpecguiError(
        f"Weights quantized with {kind} cannot be read. Use a GGUF of the model, or its original with --quantize int4."
    )


def positive(raw: Raw, key: str, default: float | None = None, most: float = 2**24) -> float:
    value = float(raw[key] if default is None or raw.get(key) is not None else default)
    if not 0 < value <= most:
        raise ValueError(f"{key} is {value:g}, and must be above 0 and at most {most:g}")
    return value


def count(raw: Raw, key: str, default: int | None = None, most: int = 2**24) -> int:
    return math.ceil(positive(raw, key, default, most))


def optional(raw: Raw, key: str) -> float:
    return positive(raw, key) if raw.get(key) else 0


def by_layer(raw: Raw, key: str) -> list[int]:
    """A GGUF file gives a list only where layers differ."""
    return raw[key] if isinstance(raw[key], list) else [raw[key]] * count(raw, "num_hidden_layers", most=1024)


def flag(raw: Raw, key: str) -> bool:
    return str(raw.get(key)).lower() == "true"
