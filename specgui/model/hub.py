"""Finds a model's files: in a folder, in the Hugging Face cache, or by download."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from specgui.errors import SpecguiError
from specgui.model import hub_process
from specgui.model.formats import stored
from specgui.model.formats.quantized.registry import SIDE_FILES
from specgui.model.formats.stored import Stored
from specgui.system.progress import Report

TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.model"),  # one of these is needed
    *("tokenizer_config.json", "added_tokens.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json"),
)
DESCRIPTION_FILES: tuple[str, ...] = ("config.json", "generation_config.json", "params.json", *TOKENIZER_FILES)
DESCRIPTION_FILES += ("preprocessor_config.json", "processor_config.json", *SIDE_FILES)


class HubName(NamedTuple):
    """owner/model@revision:quant"""

    repo: str
    revision: str | None
    quant: str | None

    @classmethod
    def parse(cls, name: str, wanted: str = "a model folder, a GGUF file") -> "HubName":
        plain = re.sub(r"^(https://)?(huggingface|hf)\.co/", "", name).rstrip("/")
        match = re.fullmatch(
            r"((?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95})(?:@(\w[\w./-]{0,99}))?(?::(\w[\w./-]{0,199}))?", plain
        )
        if not match or ".." in name or match[1].lower().endswith((".gguf", ".pth", ".pte", ".safetensors")):
            raise SpecguiError(f"{name[:200]!r} is not {wanted} or a Hugging Face id such as owner/model.")
        return cls(*match.groups())

    def cached(self) -> Path | None:
        home = cache_home() / f"models--{self.repo.replace('/', '--')}"
        commit = self.revision or "main"
        with suppress(OSError):
            commit = (home / "refs" / commit).read_text().strip()
        return folder if commit and (folder := home / "snapshots" / commit).is_dir() else None


def cache_home() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).resolve()  # as the library does, so that its paths lie within this one


def local_path(name: str) -> Path | None:
    with suppress(OSError, ValueError, RuntimeError):  # a name too long for a path, or an unknown ~user
        if name and (path := Path(name).expanduser()).exists():
            return path
    return None


def find_local(name: str) -> Stored | None:
    """The model, if it is on this machine."""
    if path := local_path(name):
        return stored.recognise(path)
    if (path := local_path(name.rpartition(":")[0])) and path.is_dir():
        return stored.recognise(path, name.rpartition(":")[2])
    hub_name = HubName.parse(name)
    if folder := hub_name.cached():
        with suppress(SpecguiError):  # the hub may have what the cache lacks
            found = stored.among(folder, names_in(folder), hub_name.quant)
            if found.is_whole and (found.format == "GGUF" or _has_tokenizer(folder) or found.is_head):
                return found
    return None


def find_model(name: str, report: Report) -> Stored:
    """With its config and tokenizer. Where those have files of their own, weights wait until they are checked."""
    if found := find_local(name):
        return found
    hub_name = HubName.parse(name)
    folder, names = hub_process.look_up(hub_name.repo, hub_name.revision, [*DESCRIPTION_FILES, *stored.INDEXES], report)
    found = stored.among(folder, names, hub_name.quant)
    if found.format not in stored.SINGLE:
        fetch_weights(name, found, report)
    return found


def fetch_weights(name: str, found: Stored, report: Report) -> None:
    if found.is_whole or not found.folder.is_relative_to(cache_home()) or local_path(name):
        return
    repo = HubName.parse(name).repo
    missing = [file for file in found.names if not (found.folder / file).is_file()]
    labels = {file: name if len(found.names) == 1 else f"{repo}/{file}" for file in missing}
    hub_process.download(repo, found.folder.name, labels, report)


def find_extra(name: str, wanted: str, files: Sequence[str], needed: Sequence[str], report: Report) -> Path:
    """A tokenizer or an adapter: a local path, or a repository's `files` with the first of `needed` that it has."""
    if path := local_path(name):
        return path
    hub_name = HubName.parse(name, wanted)
    if (folder := hub_name.cached()) and any((folder / file).is_file() for file in needed):
        return folder
    # The needed file comes last, so that a download that was cancelled does not pass for a whole one.
    others = [file for file in files if file not in needed]
    folder, names = hub_process.look_up(hub_name.repo, hub_name.revision, others, report)
    if not (file := next((file for file in needed if file in names), None)):
        raise SpecguiError(f"{name} has no {' or '.join(needed)}. Name {wanted}, or a repository that has one.")
    hub_process.download(hub_name.repo, folder.name, {file: name}, report)
    return folder


def find_projector(name: str, model: str, report: Report) -> Path:
    """A file, or the likeliest one in a folder or a repository. `model` is the name of the file that it is for."""
    if (folder := local_path(name)) and folder.is_file():
        return folder
    hub_name = None if folder else HubName.parse(name, "an mmproj file, its folder")
    folder = folder or hub_name and hub_name.cached()
    names = names_in(folder) if folder else []
    if hub_name and not stored.projectors(names):
        folder, names = hub_process.look_up(hub_name.repo, hub_name.revision, [], report)
    if not (folder and (ranked := stored.likeliest_first(stored.projectors(names), model))):
        raise SpecguiError(f"{name} has no mmproj file. Name one, or a folder or a repository that has one.")
    fetch_weights(name, Stored(folder, "GGUF", (ranked[0],)), report)
    return folder / ranked[0]


def names_in(folder: Path) -> list[str]:
    return [Path(above, name).relative_to(folder).as_posix() for above, _, names in os.walk(folder) for name in names]


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in TOKENIZER_FILES[:2])
