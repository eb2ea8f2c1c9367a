"""Exported packages on disk, and whether one may be run.

A package is a model folder whose weights are a compiled library. That is native code, so a package
runs only if this user's `specgui export` built it, or if they say that they trust it.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError

from specgui.errors import SpecguiError
from specgui.model.formats.stored import EXPORT_LIBRARY as LIBRARY
from specgui.model.formats.stored import EXPORT_MANIFEST as MANIFEST
from specgui.system.files import cache_folder, is_version, read_json_object

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Manifest:
    torch_version: str
    device: str
    dtype: Annotated[str, Field(pattern="^(float32|bfloat16|float16)$")]
    quantize: str
    cache_dtype: str
    attention: str
    weight_bytes: int
    version: int = FORMAT_VERSION


def read_manifest(folder: Path) -> Manifest:
    content = read_json_object(folder / MANIFEST)
    if not is_version(content.get("version"), FORMAT_VERSION):
        raise SpecguiError(
            f"{folder} was exported in a format that this specgui does not know. Upgrade, or export again."
        )
    try:
        return TypeAdapter(Manifest).validate_python(content)
    except ValidationError as error:
        raise SpecguiError(f"{folder / MANIFEST} is damaged. Export the model again.") from error


def _receipt(folder: Path) -> Path:
    digest = hashlib.sha256()
    with (folder / LIBRARY).open("rb") as library:
        while block := library.read(1 << 24):
            digest.update(block)
    return cache_folder() / "exported" / digest.hexdigest()


def record_as_ours(folder: Path) -> None:
    receipt = _receipt(folder)
    receipt.parent.mkdir(parents=True, exist_ok=True)
    receipt.touch()


def require_trust(folder: Path, trusted: bool) -> None:
    if not (folder / LIBRARY).is_file():
        raise SpecguiError(f"{folder / LIBRARY} is missing. Export the model again.")
    if not trusted and not _receipt(folder).exists():
        raise SpecguiError(
            f"{folder} holds native code that was not exported on this account, or has changed since. "
            "Export it again, or pass --trust-export if you trust where it came from."
        )
