"""Where specgui keeps things, and how it reads and writes them safely.

Libraries are imported where they are used, so that the engine runs with nothing but torch.
"""

import codecs
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from specgui.errors import InputError, SpecguiError

PACKAGE = Path(__file__).parents[1]
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# Central European text would pass for Western, with wrong letters, so its code page is looked for in order to refuse
# it. Western text is often taken for it too, but hardly ever with this much confidence.
LOOKALIKE, LOOKALIKE_CONFIDENCE = "cp1250", 0.05
# Five unlike bytes past ASCII in a row: no Western word has them, but Cyrillic, Greek or CJK in a code page does.
ANOTHER_SCRIPT = re.compile(rb"(?:([\x80-\xff])(?!\1)){5}")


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
    """Yield a path to write to. `path` then changes in one step, or not at all if nothing is written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # One name under a lock, so that the next attempt reclaims what a killed one left behind.
    partial = path.with_name(f".{path.name}.partial")
    with FileLock(path.with_name(".lock")):
        try:
            partial.unlink(missing_ok=True)
            yield partial
            if partial.exists():
                with partial.open("r+b") as file:
                    os.fsync(file.fileno())
                partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise SpecguiError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    _refuse_if_large(data, path.name, limit)
    return data


def read_text(path: Path, limit: int) -> str:
    """Read a file as people save it: in one of ENCODINGS, with any line ends. `limit` is in bytes."""
    return decode_text(read_bytes(path, limit), path.name, limit)


def decode_text(data: bytes, name: str, limit: int) -> str:
    import chardet

    _refuse_if_large(data, name, limit)
    found = chardet.detect(data, max_bytes=limit, include_encodings=(*ENCODINGS, LOOKALIKE))
    # chardet names no encoding for what has many control characters, as a coloured log in UTF-8 does.
    named = codecs.lookup(found["encoding"] or "utf-8").name
    encoding = "cp1252" if named == LOOKALIKE else named
    not_text = f"{name} is a binary file, or text in an unknown encoding. If it is text, save it as UTF-8."
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise InputError(not_text) from error
    is_lookalike = named == LOOKALIKE and found["confidence"] >= LOOKALIKE_CONFIDENCE and text != data.decode(named)
    if "\0" in text or is_lookalike or (encoding == "cp1252" and ANOTHER_SCRIPT.search(data)):
        raise InputError(not_text)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _refuse_if_large(data: bytes, name: str, limit: int) -> None:
    if len(data) > limit:
        raise SpecguiError(f"{name} is larger than the limit of {limit:,} bytes. Use a smaller file.")


def read_json_object(path: Path) -> dict[str, Any]:
    """One of a model's JSON files; empty if it has none by that name."""
    if not path.is_file():
        return {}
    try:
        # As bytes, which must be Unicode: a damaged byte in a model's file is no sign of a code page.
        content = json.loads(read_bytes(path, 64 << 20))
    except (ValueError, RecursionError) as error:
        raise SpecguiError(f"{path} is not valid JSON ({error}). Mend it or download it again.") from error
    if not isinstance(content, dict):
        raise SpecguiError(f"{path} should hold a JSON object. Mend it or download it again.")
    return content


def is_version(value: object, version: int) -> bool:
    """However an editor has respelled it."""
    return str(value).strip() in (f"{version}", f"{version}.0")


def keep_cache_of(library: str, variable: str) -> None:
    """In our cache folder, if that can be written and the user has named no other place."""
    with suppress(OSError):
        (cache_folder() / library).mkdir(parents=True, exist_ok=True)
        os.environ.setdefault(variable, str(cache_folder() / library))
