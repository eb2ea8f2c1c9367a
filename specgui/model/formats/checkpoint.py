"""Weights on disk, read one tensor at a time. This has what all formats share."""

from __future__ import annotations

import json
import zipfile
from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from specgui.errors import SpecguiError
from specgui.model.config import ModelConfig
from specgui.model.weights import Packed, Shapes, Weight, WeightSource, weights_of

if TYPE_CHECKING:
    import torch

# safetensors' name for each type that may be read as an array, with torch's and NumPy's.
TYPES = {
    "F64": ("float64", "<f8"),
    "F32": ("float32", "<f4"),
    "F16": ("float16", "<f2"),
    "BF16": ("bfloat16", "<u2"),
    "F8_E4M3": ("float8_e4m3fn", "u1"),
    "I64": ("int64", "<i8"),
    "I32": ("int32", "<i4"),
    "U32": ("uint32", "<u4"),
    "I16": ("int16", "<i2"),
    "I8": ("int8", "i1"),
    "U8": ("uint8", "u1"),
}
FLOATS = ("F64", "F32", "F16", "BF16")
MOST_RESIDENT = 16 << 20  # bytes read from a mapped pickle before it is let go
COMPARED_BYTES = 1 << 22  # at a time


class Checkpoint(WeightSource):
    """Every file and shape is checked on opening, before any memory is spent on weights."""

    def __init__(
        self, paths: Sequence[Path], config: ModelConfig, shapes: Shapes, weights: Sequence[Weight] = ()
    ) -> None:
        """`shapes` are those that the files have. They must hold `weights`, or else those of the config."""
        self.config = config
        self.notices: list[str] = []
        self.packing_notices: list[str] = []  # true only while the weights keep their packings
        for name, shape in (part for weight in weights or weights_of(config) for part in weight.parts.items()):
            if shapes.get(name) != shape:
                fault = f"has the shape {shapes[name]}, not {shape}" if name in shapes else "is missing"
                raise misfit(paths[0].parent, name, fault)
        self.identity = repr([(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths])
        self.origin = paths[0]

    def read(self, weight: Weight) -> torch.Tensor:
        import torch

        parts = [self._tensor(name) for name in weight.parts]
        whole = parts[0] if len(parts) == 1 else torch.cat(parts)
        if weight.kind == "convolution":
            return whole[:, 0].T.flatten()
        return whole.float() + self.config.norm_offset if weight.kind == "norm" else whole

    def _refuse_unread(self, path: Path, names: Collection[str]) -> None:
        """Tensors of the model's own layers, without which it would write something else."""
        if names:
            raise SpecguiError(
                f"{path} has {listing(names)}, for which its architecture and config have no place, and it would "
                "answer wrongly if that were skipped. Check that the config is this model's, or use another copy."
            )

    def _sound(self, name: str, packed: Packed) -> Packed:
        """The kernels would clamp a scale that float16 cannot hold."""
        if not (np.abs(packed.scales) <= np.finfo(np.float16).max).all():
            raise SpecguiError(
                f"{name} in {self.origin} has a scale that is too large, or no number. Download it again."
            )
        return packed

    @abstractmethod
    def _tensor(self, name: str) -> torch.Tensor: ...

    def _row_order(self, name: str, rows: int) -> NDArray[np.int64] | slice:
        """Meta's files and Llama GGUFs rotate adjacent rows of each query and key head; we rotate its halves."""
        if ".q_proj." not in name and ".k_proj." not in name:
            return slice(None)
        return np.arange(rows).reshape(-1, self.config.head_size // 2, 2).swapaxes(1, 2).ravel()


def misfit(folder: Path, name: str, fault: str) -> SpecguiError:
    return SpecguiError(
        f"The weights in {folder} do not fit their config: {name} {fault}. "
        "Check that the config is this model's, or download it again."
    )


def listing(names: Collection[str]) -> str:
    first = min(names)[:120]
    return f"the tensor {first}" if len(names) == 1 else f"the tensors {first} and {len(names) - 1} more"


class TensorFile:
    """safetensors, or torch's pickle with nothing but weights allowed in it.

    It is opened anew as it is read: one lasting map would keep the whole file resident.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._tensors: dict[str, torch.Tensor] = {}  # of a pickle, which is slow to open
        self._resident = 0
        if path.suffix.lower() == ".safetensors":
            with self._opened("numpy") as file:
                slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
                found = {name: (tensor.get_shape(), tensor.get_dtype()) for name, tensor in slices.items()}
        else:
            ours = {f"torch.{torchs}": kind for kind, (torchs, _) in TYPES.items()}
            found = {name: (t.shape, ours.get(str(t.dtype), t.dtype)) for name, t in self._unpickled().items()}
        self.shapes: Shapes = {name: tuple(shape) for name, (shape, _) in found.items()}
        self.types = {name: str(kind) for name, (_, kind) in found.items()}

    def read(self, name: str) -> torch.Tensor:
        if self._path.suffix.lower() != ".safetensors":
            tensor = self._unpickled()[name].detach()
            self._resident += tensor.nbytes
            if self._resident > MOST_RESIDENT and zipfile.is_zipfile(self._path):
                self._tensors, self._resident = {}, 0
            return tensor
        with self._opened("pt") as file:
            return file.get_tensor(name)

    def pieces(self, name: str) -> Iterator[bytes]:
        """The tensor's bytes. From safetensors they come without torch, which a start from the cache never imports."""
        if self._path.suffix.lower() != ".safetensors":
            import torch

            for piece in self.read(name).flatten().view(torch.uint8).split(COMPARED_BYTES):
                yield piece.numpy().tobytes()
            return
        with reading(self._path, ValueError, KeyError), self._path.open("rb") as file:
            start, end = self._spans[name]
            file.seek(start)
            for position in range(start, end, COMPARED_BYTES):
                yield file.read(min(COMPARED_BYTES, end - position))

    def array(self, name: str) -> NDArray[Any]:
        """Mapped, and likewise without torch. NumPy has no bfloat16 or FP8, so those come as their bits."""
        kind = TYPES[self.types[name]][1]
        if self._path.suffix.lower() != ".safetensors":
            return np.frombuffer(b"".join(self.pieces(name)), kind).reshape(self.shapes[name])
        with reading(self._path, ValueError, KeyError):
            return np.asarray(np.memmap(self._path, kind, "r", self._spans[name][0], self.shapes[name]))

    @cached_property
    def _spans(self) -> dict[str, tuple[int, int]]:
        with self._path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            offsets = {name: header[name]["data_offsets"] for name in self.shapes}
            return {name: (file.tell() + start, file.tell() + end) for name, (start, end) in offsets.items()}

    @contextmanager
    def _opened(self, framework: str) -> Iterator[Any]:
        from safetensors import SafetensorError, safe_open

        with reading(self._path, SafetensorError), safe_open(self._path, framework) as file:
            yield file

    def _unpickled(self) -> dict[str, torch.Tensor]:
        import torch

        if self._tensors:
            return self._tensors
        with reading(self._path, Exception):  # a damaged pickle can raise anything
            maps = zipfile.is_zipfile(self._path)  # the format from before torch 1.6 must be read whole
            try:
                content = torch.load(self._path, "cpu", weights_only=True, mmap=maps)
            except Exception as error:
                if "unsupported global" not in str(error).lower():
                    raise ValueError(type(error).__name__) from error
                raise SpecguiError(
                    f"{self._path} holds code as well as weights, and will not be run. Use a safetensors copy."
                ) from error
            content = content.get("model", content)
            tensors = {str(name): value for name, value in content.items() if isinstance(value, torch.Tensor)}
        self._tensors = tensors
        return tensors


@contextmanager
def reading(path: Path, *damage: type[Exception]) -> Iterator[None]:
    """Gives each way in which a weight file can be bad its own message."""
    if not path.is_file():
        raise SpecguiError(f"{path} is missing. Download the model again.")
    try:
        with path.open("rb") as raw:
            if raw.read(23) == b"version https://git-lfs":
                raise SpecguiError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
        yield
    except (SpecguiError, MemoryError):
        raise
    except OSError as error:
        raise SpecguiError(f"Cannot read {path}: {error}. Check its permissions.") from error
    except damage as error:
        raise SpecguiError(
            f"{path} is cut off or damaged ({str(error)[:200]}). Delete it and download it again."
        ) from error
