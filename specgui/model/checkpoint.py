"""Reads weights from safetensors files, one tensor at a time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from specgui.errors import SpecguiError
from specgui.files import read_json_object
from specgui.model.config import ModelConfig
from specgui.model.transformer import Weight, weights_of

if TYPE_CHECKING:
    import torch

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"


class WeightSource(Protocol):
    @property
    def identity(self) -> str:
        """Changes whenever the weights do."""

    def read(self, weight: Weight) -> torch.Tensor: ...


def weight_files(folder: Path) -> list[str]:
    """The names of the files that should hold the weights."""
    shards = read_json_object(folder / INDEX).get("weight_map")
    if (folder / SINGLE).is_file() or not isinstance(shards, dict):
        return [SINGLE]
    # An index is the model's word, so it may not lead out of the folder.
    return sorted({Path(str(name)).name for name in shards.values()})


class Checkpoint:
    """Every file and shape is checked on opening, before any memory is spent on weights."""

    def __init__(self, folder: Path, config: ModelConfig) -> None:
        paths = [folder / name for name in weight_files(folder)]
        self._homes: dict[str, Path] = {}
        found = {}
        for path in paths:
            with _opened(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    self._homes[name] = path
                    found[name] = (tuple(file.get_slice(name).get_shape()), file.get_slice(name).get_dtype())
        for name, shape in (part for weight in weights_of(config) for part in weight.parts.items()):
            if name not in found or found[name][0] != shape:
                fault = f"has the shape {found[name][0]}, not {shape}" if name in found else "is missing"
                raise SpecguiError(
                    f"The weights in {folder} do not fit its config.json: {name} {fault}. Download the model again."
                )
            if found[name][1] not in ("F64", "F32", "F16", "BF16"):
                raise SpecguiError(f"{name} is stored as {found[name][1]}. Use the model's unquantized weights.")
        self.identity = repr([(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths])

    def read(self, weight: Weight) -> torch.Tensor:
        import torch

        parts = []
        for name in weight.parts:
            # Opened anew each time: one lasting map would keep the whole file resident.
            with _opened(self._homes[name], "pt") as file:
                parts.append(file.get_tensor(name))
        return parts[0] if len(parts) == 1 else torch.cat(parts)


@contextmanager
def _opened(path: Path, framework: str) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        raise SpecguiError(f"{path} is missing. Only safetensors weights can be read; download them again.")
    try:
        with safe_open(path, framework) as file:
            yield file
    except OSError as error:
        raise SpecguiError(f"Cannot read {path}: {error}. Check its permissions.") from error
    except SafetensorError as error:
        with path.open("rb") as raw:
            if raw.read(23) == b"version https://git-lfs":
                raise SpecguiError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.") from error
        raise SpecguiError(f"{path} is cut off or damaged ({error}). Delete it and download it again.") from error
