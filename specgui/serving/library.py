"""The models on this machine: what they are, whether they fit, and which can draft for which."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from specgui.backends import choice
from specgui.backends.factory import WORKING_MEMORY, BackendFactory, Model
from specgui.errors import SpecguiError
from specgui.model import hub
from specgui.model.config import ModelConfig
from specgui.model.config_values import NotBuiltInError
from specgui.model.formats import stored
from specgui.model.formats.stored import Stored
from specgui.model.heads.base import OtherTargetError
from specgui.model.heads.registry import read_head
from specgui.runtime import sizing
from specgui.runtime.files import SIBLING, STRANGER, Files
from specgui.serving.host import ModelHost
from specgui.text.tokenizer import is_same_vocabulary

DEPTH = 3  # of folders under --models-dir: publisher, model, variant
STRIDE = 61  # a sample of each vocabulary is enough to list drafts by; loading compares all of it


@dataclass(frozen=True)
class Entry:
    name: str  # as --model takes it
    format: str = ""
    size: int = 0  # on disk
    needed: int = 0  # of memory, with the server's flags and the least context; 0 if that is not known
    weights: int = 0  # roughly, how many
    pieces: tuple[bytes, ...] = ()
    fault: str | None = None
    needs_transformers: bool = False
    head_folder: Path | None = None  # if it is a draft head


class Library:
    def __init__(self, host: ModelHost, folder: str | None) -> None:
        self._host, self.folder = host, Path(folder).expanduser() if folder else None
        self._described = lru_cache(256)(self._describe)

    def entries(self) -> list[Entry]:
        return [entry for entry in self._models_and_heads() if not entry.head_folder]

    def is_on_disk(self, name: str) -> bool:
        """Quick, since it reads no model."""
        return name in self._names()

    def fits(self, entry: Entry) -> bool:
        """In place of the model that is loaded."""
        return entry.needed + WORKING_MEMORY <= self._factory.available_memory() + self._host.reclaimable

    def drafts(self) -> list[tuple[str, str]]:
        """Each with its kind, as a draft for the loaded model; and then the others, with the reason against them."""
        loader = self._host.loader
        if not loader:
            return []
        target, pieces = loader.target, loader.target.tokenizer.pieces[::STRIDE]

        def judged(entry: Entry) -> tuple[bool, str]:
            if entry.head_folder:
                return _judged_head(entry.head_folder, target.config)
            if entry.needs_transformers:
                is_loadable = loader.options.backend == "transformers"
                return is_loadable, "through transformers" if is_loadable else "needs the transformers back end"
            if entry.fault:
                return False, "cannot be read"
            if entry.weights >= _rough_size(target.config):
                return False, "no smaller than the model"
            return True, SIBLING if is_same_vocabulary(pieces, entry.pieces) else STRANGER

        others = {entry: judged(entry) for entry in self._models_and_heads() if entry.name != target.name}
        return [(entry.name, others[entry][1]) for entry in sorted(others, key=lambda e: (not others[e][0], e.size))]

    def _models_and_heads(self) -> list[Entry]:
        return [entry for entry in map(self._entry, self._names()) if entry]

    def _names(self) -> list[str]:
        return [*(self._in_folder(self.folder, DEPTH) if self.folder else ()), *self._in_hub_cache()]

    @cached_property
    def _factory(self) -> BackendFactory:
        return choice.choose(self._host.options_for(None), for_sizes=True)

    def _entry(self, name: str) -> Entry | None:
        try:
            if not (found := hub.find_local(name)):
                return None
            stamps = tuple((stat.st_size, stat.st_mtime_ns) for stat in (p.stat() for p in found.paths if p.is_file()))
        except (SpecguiError, OSError) as error:
            return Entry(name, fault=str(error))
        return self._described(name, found.folder, found.format, found.names, stamps)

    def _describe(
        self, name: str, folder: Path, kind: stored.Format, names: tuple[str, ...], stamps: tuple[tuple[int, int], ...]
    ) -> Entry:
        """Takes the parts of a `Stored`, so that the cache does not keep a GGUF header alive."""
        found, size = Stored(folder, kind, names), sum(size for size, _ in stamps)
        label = f"GGUF {quant}" if kind == "GGUF" and (quant := stored.quant_of(names[0])) != names[0] else kind
        try:
            if found.is_head:
                return Entry(name, label, size, head_folder=folder)
            files = Files.read(name, found, found.read_config())
            if kind != "export":
                found.open(files.config)
            context = sizing.least_context(options := self._factory.options, files.config)
            capacity = self._factory.capacity(context, context)
            model = Model(name, found, files.config, capacity, options.quantize, is_draft=False)
            weights, pieces = _rough_size(files.config), tuple(files.tokenizer.pieces[::STRIDE])
            return Entry(name, label, size, self._factory.memory_needed(model), weights, pieces)
        except SpecguiError as error:
            return Entry(name, label, size, fault=str(error), needs_transformers=isinstance(error, NotBuiltInError))

    def _in_folder(self, folder: Path, depth: int) -> Iterator[str]:
        with suppress(OSError):
            names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
            yield from (str(folder / name) for name in stored.ggufs(names))
            has_weights = any(name.endswith((".safetensors", ".pth", ".bin", ".pt2")) for name in names)
            if has_weights and "adapter_config.json" not in names:
                yield str(folder)
            elif depth:
                for name in names:
                    yield from self._in_folder(folder / name, depth - 1)

    def _in_hub_cache(self) -> Iterator[str]:
        for home in sorted(hub.cache_home().glob("models--*")):
            repo = home.name.removeprefix("models--").replace("--", "/")
            if not (folder := hub.HubName(repo, None, None).cached()):
                continue
            names = hub.names_in(folder)
            files = stored.ggufs(names)
            quants = [stored.quant_of(file) for file in files]
            yield from (f"{repo}:{q if quants.count(q) == 1 else file}" for q, file in zip(quants, files, strict=True))
            if not files and ("config.json" in names or "params.json" in names):
                yield repo


def _judged_head(folder: Path, target: ModelConfig) -> tuple[bool, str]:
    try:
        return True, f"{read_head(folder, target).kind} head"
    except SpecguiError as error:
        return False, "a head for another model" if isinstance(error, OtherTargetError) else "cannot be read"


def _rough_size(config: ModelConfig) -> int:
    return config.layer_count * config.hidden_size**2
