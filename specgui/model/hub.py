"""Finds a model's files: in a folder, in the Hugging Face cache, or by download."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from specgui.errors import SpecguiError
from specgui.model.checkpoint import INDEX, SINGLE, weight_files
from specgui.progress import Report

DESCRIPTION_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "chat_template.jinja",
)


def find_description(name: str, report: Report) -> Path:
    """The model's folder, with its config and tokenizer. Weights wait until these have been checked."""
    path = Path(name).expanduser()
    if _is_folder(name):
        return path
    if not re.fullmatch(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", name) or path.is_file():
        raise SpecguiError(f"{name[:200]!r} is not a model folder or a Hugging Face id such as owner/model.")
    if (cached := _cached_folder(name)) and _is_complete(cached):
        return cached
    from huggingface_hub import snapshot_download

    report(f"Looking up {name}", None)
    with _explained(name):
        patterns = [*DESCRIPTION_FILES, INDEX]
        return Path(snapshot_download(name, allow_patterns=patterns, tqdm_class=_progress_bar(name, None)))


def fetch_weights(name: str, folder: Path, report: Report) -> None:
    if _is_folder(name):
        return
    from huggingface_hub import hf_hub_download

    for file in weight_files(folder):
        if not (folder / file).is_file():
            with _explained(name):
                bar = _progress_bar(name if file == SINGLE else f"{name}/{file}", report)
                hf_hub_download(name, file, revision=folder.name, tqdm_class=bar)


def cached_models() -> list[str]:
    """Ids of the complete Llama models in the Hugging Face cache."""
    from huggingface_hub.constants import HF_HUB_CACHE

    from specgui.model.config import read_config

    names = []
    for entry in sorted(Path(HF_HUB_CACHE).glob("models--*")):
        name = entry.name.removeprefix("models--").replace("--", "/")
        try:
            if (folder := _cached_folder(name)) and _is_complete(folder) and read_config(folder):
                names.append(name)
        except SpecguiError:
            continue
    return names


def _is_folder(name: str) -> bool:
    try:
        return bool(name) and Path(name).expanduser().is_dir()
    except OSError:  # a name too long for a path
        return False


def _cached_folder(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with _explained(name):
        config = try_to_load_from_cache(name, "config.json")
    return Path(config).parent if isinstance(config, str) else None


def _is_complete(folder: Path) -> bool:
    has_tokenizer = (folder / "tokenizer.json").is_file() or (folder / "tokenizer.model").is_file()
    return has_tokenizer and all((folder / file).is_file() for file in weight_files(folder))


def _progress_bar(name: str, report: Report | None) -> Any:
    from tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            options.update(file=io.StringIO(), disable=False)
            super().__init__(*args, **options)

        def display(self, *args: Any, **options: Any) -> None:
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
        elif isinstance(cause, errors.EntryNotFoundError) and status == 404:
            message = f"{name} has no safetensors weights. Choose a repository that has them."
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
