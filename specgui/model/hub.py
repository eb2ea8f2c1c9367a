"""Finds a model's files: in a folder, in the Hugging Face cache, or by download."""

import io
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from specgui.errors import SpecguiError
from specgui.model import stored
from specgui.model.stored import Stored
from specgui.progress import Report

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "chat_template.jinja")
DESCRIPTION_FILES = ("config.json", "generation_config.json", "params.json", *TOKENIZER_FILES)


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
        if not match or ".." in name or match[1].lower().endswith((".gguf", ".pth", ".safetensors")):
            raise SpecguiError(f"{name[:200]!r} is not {wanted} or a Hugging Face id such as owner/model.")
        return cls(*match.groups())

    def cached(self) -> Path | None:
        home = cache_home() / f"models--{self.repo.replace('/', '--')}"
        commit = self.revision or "main"
        with suppress(OSError):
            commit = (home / "refs" / commit).read_text().strip()
        return folder if commit and (folder := home / "snapshots" / commit).is_dir() else None

    def download(self, patterns: Sequence[str], report: Report) -> Path:
        from huggingface_hub import snapshot_download

        report(f"Looking up {self.repo}", None)
        with _explained(self.repo):
            bar = _progress_bar(self.repo, None)
            return Path(
                snapshot_download(self.repo, revision=self.revision, allow_patterns=[*patterns], tqdm_class=bar)
            )


def cache_home() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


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
            if found.is_whole and (found.format == "GGUF" or _has_tokenizer(folder)):
                return found
    return None


def find_model(name: str, report: Report) -> Stored:
    """With its config and tokenizer. Where those have files of their own, weights wait until they are checked."""
    if found := find_local(name):
        return found
    from huggingface_hub import HfApi

    hub_name = HubName.parse(name)
    folder = hub_name.download([*DESCRIPTION_FILES, *stored.INDEXES], report)
    with _explained(hub_name.repo):
        names = HfApi().list_repo_files(hub_name.repo, revision=hub_name.revision)
    found = stored.among(folder, names, hub_name.quant)
    if found.format not in stored.SINGLE:
        fetch_weights(name, found, report)
    return found


def fetch_weights(name: str, found: Stored, report: Report) -> None:
    if found.is_whole or not found.folder.is_relative_to(cache_home()) or local_path(name):
        return
    from huggingface_hub import hf_hub_download

    repo = HubName.parse(name).repo
    for file, path in zip(found.names, found.paths, strict=True):
        if not path.is_file():
            report(f"Looking up {repo}", None)
            with _explained(repo):
                bar = _progress_bar(name if len(found.names) == 1 else f"{repo}/{file}", report)
                hf_hub_download(repo, file, revision=found.folder.name, tqdm_class=bar)


def find_extra(name: str, wanted: str, files: Sequence[str], needed: Sequence[str], report: Report) -> Path:
    """A tokenizer or an adapter: a local path, or a repository's `files`. A cached one needs one of `needed`."""
    if path := local_path(name):
        return path
    hub_name = HubName.parse(name, wanted)
    folder = hub_name.cached()
    return folder if folder and any((folder / file).is_file() for file in needed) else hub_name.download(files, report)


def names_in(folder: Path) -> list[str]:
    return [Path(above, name).relative_to(folder).as_posix() for above, _, names in os.walk(folder) for name in names]


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in TOKENIZER_FILES[:2])


def _progress_bar(name: str, report: Report | None) -> Any:
    from tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            options.update(file=io.StringIO(), disable=False)
            super().__init__(*args, **options)

        def update(self, n: float | None = 1) -> None:
            """Not from `display`, where a report that cancels would leave tqdm's lock held for good."""
            super().update(n or 0)
            if report and self.total:
                report(f"Downloading {name} ({self.total / 1e9:.2f} GB)", self.n / self.total)

    return Bar


@contextmanager
def _explained(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except SpecguiError:
        raise
    except Exception as error:
        # When the hub refuses and nothing is cached, the refusal is only the cause of what is raised.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(cause, errors.GatedRepoError):
            message = f"{name} is gated. Accept its terms at huggingface.co/{name}, then set HF_TOKEN."
        elif isinstance(cause, errors.RevisionNotFoundError):
            message = f"{name} has no such revision. Check what follows the @."
        elif isinstance(cause, errors.EntryNotFoundError) and status == 404:
            message = f"{name} has no weights that can be read. Choose a repository with safetensors or GGUF files."
        elif isinstance(cause, errors.HFValidationError) or status in (401, 403, 404):
            message = f"No model named {name} was found. Check the spelling; if it is private, set HF_TOKEN."
        elif isinstance(cause, OSError) and cause.filename or getattr(cause, "errno", None) == 28:
            message = f"Cannot save {name}: {cause}. Free some space, or set HF_HOME to another folder."
        else:
            message = (
                f"Cannot reach Hugging Face to download {name} ({type(cause).__name__}). "
                "Check the network and HF_HUB_OFFLINE, or name a local folder."
            )
        raise SpecguiError(message) from error
