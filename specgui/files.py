"""Where specgui keeps things, and how it reads and writes them safely.

Libraries are imported where they are used, so that the engine runs with nothing but torch.
"""

import codecs
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from specgui.errors import SpecguiError

PACKAGE = Path(__file__).parent


def cache_folder() -> Path:
    """Holds only what can be made again: built kernels, quantized weights, compiled graphs."""
    if chosen := os.environ.get("SPECGUI_CACHE_DIR"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("specgui")


def data_folder(chosen: str | None) -> Path:
    import platformdirs

    return Path(chosen or platformdirs.user_data_dir("specgui")).expanduser()


def shipped_folder(name: str) -> Path:
    """`presets` and `assets` lie inside the package in a wheel, and beside it in a checkout."""
    return PACKAGE / name if (PACKAGE / name).is_dir() else PACKAGE.parent / name


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to. `path` then changes in one step, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # One name under a lock, so that the next attempt reclaims what a killed one left behind.
    partial = path.with_name(f".{path.name}.partial")
    with FileLock(path.with_name(".lock")):
        try:
            yield partial
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def read_text(path: Path, limit: int) -> str:
    """Read a file as people save it: UTF-8 or UTF-16, with any line ends. `limit` is in bytes."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise SpecguiError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    return decode_text(data, path.name, limit)


def decode_text(data: bytes, name: str, limit: int) -> str:
    if len(data) > limit:
        raise SpecguiError(f"{name} is larger than the limit of {limit:,} bytes. Use a smaller file.")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise SpecguiError(f"{name} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json_object(path: Path) -> dict[str, Any]:
    """One of a model's JSON files; empty if it has none by that name."""
    if not path.is_file():
        return {}
    try:
        content = json.loads(read_text(path, 64 << 20))
    except (json.JSONDecodeError, RecursionError) as error:
        raise SpecguiError(f"{path} is not valid JSON ({error}). Mend it or download it again.") from error
    if not isinstance(content, dict):
        raise SpecguiError(f"{path} should hold a JSON object. Mend it or download it again.")
    return content


def is_version(value: object, version: int) -> bool:
    """However an editor has respelled it."""
    return str(value).strip() in (f"{version}", f"{version}.0")
