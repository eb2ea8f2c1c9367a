"""Tells a model's format from the names of its files, and opens it."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

from specgui.errors import SpecguiError
from specgui.model.config import ModelConfig
from specgui.model.families.registry import read_family
from specgui.model.formats import gguf, meta
from specgui.model.formats.checkpoint import Checkpoint
from specgui.model.formats.gguf_checkpoint import GgufCheckpoint
from specgui.model.formats.gguf_file import GgufFile
from specgui.model.formats.huggingface import HuggingFaceCheckpoint, Tensors
from specgui.model.formats.quantized.base import Scheme
from specgui.model.formats.quantized.registry import read_scheme, without_scheme
from specgui.model.heads.registry import is_head
from specgui.model.weights import Weight
from specgui.system.files import read_json_object

Format = Literal["safetensors", "bin", "GGUF", "Meta", "gpt-fast", "export", "ExecuTorch"]

EXPORT_MANIFEST, EXPORT_LIBRARY = "specgui-export.json", "model.pt2"
SINGLE: dict[Format, str] = {"safetensors": "model.safetensors", "bin": "pytorch_model.bin"}
INDEXES = tuple(f"{name}.index.json" for name in SINGLE.values())
SPLIT_GGUF = re.compile(r"(.*)-(\d{5})-of-0(\d{4})(\.gguf)", re.IGNORECASE)
EXL2_FILE = re.compile(r"output(-\d+-of-\d+)?\.safetensors")
USUAL_QUANTS = ("Q4_K_M", "Q8_0", "Q4_0")
PROJECTOR_TYPES = ("-F16", "-BF16", "-Q8_0", "-F32")  # best first


@dataclass(frozen=True)
class Stored:
    folder: Path
    format: Format
    names: tuple[str, ...]  # of the files that should hold the weights
    projectors: tuple[str, ...] = field(default=(), compare=False)  # mmproj files beside a GGUF model
    _opened: list[Tensors] = field(default_factory=list, init=False, compare=False, repr=False)

    @property
    def paths(self) -> list[Path]:
        return [self.folder / name for name in self.names]

    @property
    def is_whole(self) -> bool:
        return all(path.is_file() for path in self.paths)

    @cached_property
    def gguf(self) -> GgufFile:
        return GgufFile(self.paths)

    @cached_property
    def scheme(self) -> Scheme | None:
        """How the matrices in Hugging Face's files are quantized. An export's config says how its original's were."""
        if self.format not in (*SINGLE, "export"):
            return None
        return read_scheme(self.folder, any(map(EXL2_FILE.fullmatch, self.names)))

    @property
    def label(self) -> str:
        """The format, and how it is quantized."""
        if self.format == "GGUF" and (quant := quant_of(self.names[0])) != self.names[0]:
            return f"GGUF {quant}"
        if self.format == "gpt-fast" and (match := re.search("int[48]", self.names[0])):
            return f"gpt-fast {match[0]}"
        return self.scheme.label if self.format in SINGLE and self.scheme else self.format

    def tensors(self, config: ModelConfig) -> Tensors:
        """Kept, since a load opens its model several times, and a mixture has thousands of matrices to check."""
        if not self._opened:
            self._opened.append(Tensors(self.paths, self.scheme, config))
        return self._opened[0]

    def read_config(self) -> ModelConfig:
        if self.format == "GGUF":
            return gguf.read_config(self.gguf)
        if self.format in ("Meta", "gpt-fast"):
            return meta.read_config(self.paths)
        if self.format == "ExecuTorch":  # as a model, it is read by its own back end
            raise SpecguiError(f"{self.paths[0]} is an ExecuTorch program, and cannot draft. Choose another draft.")
        if not (raw := read_json_object(self.folder / "config.json")):
            if (self.folder / "adapter_config.json").is_file():
                raise SpecguiError(f"{self.folder} is a LoRA adapter. Name its base model, and give this to --lora.")
            raise SpecguiError(f"{self.folder} has no config.json. Name a model's folder, or a GGUF file.")
        self.refuse_head()
        config = read_family(without_scheme(raw) if self.scheme else raw, self.folder / "config.json")
        config = self.scheme.adjusted(config) if self.scheme else config
        has_more_to_say = (config.tied_head or self.scheme) and self.is_whole and self.format in SINGLE
        return self.tensors(config).completed(config) if has_more_to_say else config

    @property
    def is_head(self) -> bool:
        return self.format in SINGLE and is_head(read_json_object(self.folder / "config.json"))

    def refuse_head(self) -> None:
        if self.is_head:
            raise SpecguiError(
                f"{self.folder} is a draft head. Name the model that it is for, and give this to --draft."
            )

    def open(self, config: ModelConfig, more: Sequence[Weight] = ()) -> Checkpoint:
        """`more` are the weights of a head that is stored with the model."""
        if self.format == "GGUF":
            return GgufCheckpoint(self.gguf, config, more)
        if self.format in SINGLE:
            return HuggingFaceCheckpoint(self.tensors(config), config, more)
        return meta.MetaCheckpoint(self.paths, config)


def recognise(path: Path, quant: str | None = None) -> Stored:
    """A folder, or one of its weight files."""
    if path.is_dir():
        try:
            return among(path, os.listdir(path), quant)
        except OSError as error:
            raise SpecguiError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    suffix = path.suffix.lower()
    if suffix == ".pte":
        return Stored(path.parent, "ExecuTorch", (path.name,))
    if suffix == ".pth" and not path.name.startswith("consolidated"):
        return Stored(path.parent, "gpt-fast", (path.name,))
    if suffix == ".pth":
        return among(path.parent, [shard.name for shard in path.parent.glob("consolidated.*")])
    if suffix in (".safetensors", ".json") or path.name.startswith("pytorch_model"):
        found = recognise(path.parent)
        if suffix == ".safetensors" and _is_alternative(path, found):
            return Stored(path.parent, "safetensors", (path.name,))
        return found
    return _gguf(
        path.parent, path.name, [each.name for each in path.parent.glob("*")]
    )  # whatever its name: some programs keep them under a hash


def _is_alternative(path: Path, usual: Stored) -> bool:
    """Whether a file holds other weights than the folder's own, such as a fine-tune saved beside them."""
    return path.name not in usual.names and path.name != "consolidated.safetensors"  # Mistral's second copy


def among(folder: Path, names: Collection[str], quant: str | None = None) -> Stored:
    """`names` are in the folder, or are yet to be downloaded into it. Any index is there already."""
    if quant:
        return _gguf(folder, _pick_gguf(names, quant), names)
    if EXPORT_MANIFEST in names:
        return Stored(folder, "export", (EXPORT_LIBRARY,))
    outputs = sorted(filter(EXL2_FILE.fullmatch, names))
    if outputs and not any(re.fullmatch(r"model(-.*)?\.safetensors", name) for name in names):  # any index is stale
        return Stored(folder, "safetensors", _with_missing_parts(outputs))
    for kind, single in SINGLE.items():
        if single in names:
            return Stored(folder, kind, (single,))
        if isinstance(shards := read_json_object(folder / f"{single}.index.json").get("weight_map"), dict) and shards:
            # An index is the model's word, so it may not lead out of the folder.
            return Stored(folder, kind, tuple(sorted({Path(str(name)).name for name in shards.values()})))
    if numbers := [int(match[1]) for name in names if (match := re.fullmatch(r"consolidated\.(\d\d)\.pth", name))]:
        return Stored(folder, "Meta", tuple(f"consolidated.{number:02}.pth" for number in range(max(numbers) + 1)))
    int4s = sorted(name for name in names if re.fullmatch(r"model_?int4[\w.-]*\.pth", name))
    if name := next((name for name in ("model.pth", "model_int8.pth", *int4s) if name in names), None):
        return Stored(folder, "gpt-fast", (name,))
    if ggufs(names):
        return _gguf(folder, _pick_gguf(names, None), names)
    others = sorted(name for name in names if name.endswith(".safetensors") and "/" not in name)
    if not others and (found := programs(names)):
        if len(found) > 1:
            raise SpecguiError(f"Name the .pte file that is meant, by its path. There are: {', '.join(found)[:600]}.")
        return Stored(folder, "ExecuTorch", tuple(found))
    return Stored(folder, "safetensors", tuple(others) or (SINGLE["safetensors"],))


def _with_missing_parts(names: Sequence[str]) -> tuple[str, ...]:
    """So that a download that was cut short does not pass for a whole one."""
    count = int(match[1]) if (match := re.search(r"-of-0(\d{4})\.", names[0])) else 0
    return tuple(f"output-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)) or tuple(names)


def ggufs(names: Collection[str]) -> list[str]:
    """One name for each GGUF model: a split one's first part, and no image projectors."""
    found = (name for name in names if name.lower().endswith(".gguf") and "mmproj" not in name.lower())
    return sorted(name for name in found if not (split := SPLIT_GGUF.fullmatch(name)) or int(split[2]) == 1)


def programs(names: Collection[str]) -> list[str]:
    return sorted(name for name in names if name.lower().endswith(".pte"))


def projectors(names: Collection[str]) -> tuple[str, ...]:
    return tuple(name for name in names if name.lower().endswith(".gguf") and "mmproj" in name.lower())


def likeliest_first(names: Collection[str], model: str) -> list[str]:
    """A folder may hold several models' projectors, and a repository has one in several types."""

    def rank(name: str) -> tuple[int, int]:
        stem, types = Path(name).stem.upper(), (*PROJECTOR_TYPES, "")
        kind = next(each for each in types if each in stem)
        bare = stem.replace(kind, "").replace("MMPROJ", "").strip("-_.")
        return -len(os.path.commonprefix([bare, Path(model).name.upper()])), types.index(kind)

    return sorted(sorted(names), key=rank)


def quant_of(name: str) -> str:
    """Such as Q4_K_M, or UD-Q4_K_XL for one of Unsloth's mixes; else the whole name."""
    found = re.findall(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d\w*|B?FP?(?:16|32)|(?:MX|NV)FP4\w*)(?=[-.])", name.upper())
    return found[-1] if found else name


def _pick_gguf(names: Collection[str], quant: str | None) -> str:
    files = ggufs(names)
    for wanted in [quant] if quant else USUAL_QUANTS:
        matches = [name for name in files if wanted.upper() in (name.upper(), quant_of(name).upper())]
        matches = matches or [name for name in files if quant_of(name) == f"UD-{wanted.upper()}"]
        if len(matches) == 1:
            return matches[0]
    if len(files) == 1 and not quant:
        return files[0]
    choices = [quant_of(name) for name in files]
    if not choices:
        raise SpecguiError(f"It has no GGUF files, so :{quant} names nothing. Leave that out, or name a GGUF copy.")
    listed = ", ".join(choices if len(set(choices)) == len(choices) else files)
    raise SpecguiError(f"Say which GGUF file is meant, after a colon. There are: {listed[:600]}.")


def _gguf(folder: Path, name: str, beside: Collection[str]) -> Stored:
    if not (split := SPLIT_GGUF.fullmatch(name)):
        return Stored(folder, "GGUF", (name,), projectors(beside))
    count = max(1, int(split[3]))
    parts = tuple(f"{split[1]}-{i + 1:05}-of-{count:05}{split[4]}" for i in range(count))
    return Stored(folder, "GGUF", parts, projectors(beside))
