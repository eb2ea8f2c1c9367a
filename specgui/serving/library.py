"""The models on this machine, and those to be had: what they are, whether they fit, and which can draft for which."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path

from specgui.backends import choice
from specgui.backends.cpu.factory import CpuFactory
from specgui.backends.cpu.weight_cache import copies_of
from specgui.backends.executorch.program import require_runtime
from specgui.backends.factory import WORKING_MEMORY, BackendFactory, Model
from specgui.errors import InputError, NotReadyError, SpecguiError
from specgui.model import catalog, hub, hub_cache
from specgui.model.config import ModelConfig
from specgui.model.config_values import NotBuiltInError
from specgui.model.formats import stored
from specgui.model.formats.stored import Stored
from specgui.model.heads.base import OtherTargetError
from specgui.model.heads.mtp import MTP
from specgui.model.heads.registry import read_head
from specgui.runtime import sizing
from specgui.runtime.files import SIBLING, STRANGER, Files
from specgui.serving import offers
from specgui.serving.host import ModelHost
from specgui.serving.offers import Offer
from specgui.text.tokenizer import is_same_vocabulary

DEPTH = 3  # of folders under --models-dir: publisher, model, variant
STRIDE = 61  # a sample of each vocabulary is enough to list drafts by; loading compares all of it
# For models whose shape is not known yet: the bits of a weight with its scales, and a KV cache's share on top.
QUANTIZED_BITS, CACHE_SHARE = {"none": 16, "int8": 8.5, "int6": 7.0, "int4": 5.3}, 0.1
UNFINISHED = "It is not whole, or not of the main branch. Download it again, or remove it."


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
    is_recurrent: bool = False
    head_folder: Path | None = None  # if it is a draft head
    copies: int = 0  # bytes of our quantized copies
    is_downloaded: bool = False  # whether it lies in the Hugging Face cache


class Library:
    def __init__(self, host: ModelHost, folder: str | None) -> None:
        self._host, self.folder = host, Path(folder).expanduser() if folder else None
        self._described = lru_cache(256)(self._describe)

    def entries(self) -> list[Entry]:
        return [entry for entry in self._models_and_heads() if not entry.head_folder]

    def others(self) -> list[Entry]:
        """What takes room and can be removed, but not loaded as a model: draft heads, and unfinished downloads."""
        whole = {entry.name: entry for entry in self._models_and_heads()}
        unfinished = [
            Entry(name, size=sum(_sizes(download.files()).values()), fault=UNFINISHED, is_downloaded=True)
            for name, download in self._downloads().items()
            if name not in whole
        ]
        return [*(entry for entry in whole.values() if entry.head_folder), *unfinished]

    def is_downloaded(self, name: str) -> bool:
        return name in self._downloads()

    def is_on_disk(self, name: str) -> bool:
        """Quick, since it reads no model."""
        return name in self._names()

    def fits(self, entry: Entry) -> bool:
        """In place of the model that is loaded."""
        return self._has_room(entry.needed)

    def recommended(self) -> list[Offer]:
        """Needs no network."""
        offered = []
        for model, needed in zip(catalog.RECOMMENDED, self._needs_of_recommended, strict=True):
            fits = self._has_room(needed) if needed else None
            offered.append(Offer(model.name, model.about, model.size, fits, _is_whole(model.name)))
        return offered

    def search(self, words: str) -> list[Offer]:
        """Asks the hub. Whether each fits is an estimate."""
        return offers.search(words, list(filter(_is_whole, hub_cache.downloads())), self._would_fit)

    def quants(self, repo: str) -> list[Offer]:
        """Asks the hub. Whether each fits is an estimate."""
        return offers.quants(repo, self._would_fit)

    def freed_by(self, name: str) -> int:
        """The most that `remove` would free. It refuses what that would."""
        download, copies = self._removable(name)
        return sum(_sizes([*copies, *(download.files() if download else ())]).values())

    def remove(self, name: str) -> int:
        """Delete a download, and our quantized copies of it or of the user's own files. Gives the bytes freed."""
        download, copies = self._removable(name)
        sizes = _sizes([*copies, *(download.files() if download else ())])
        try:
            for copy in copies:  # first, since they are found by way of the model's files
                copy.unlink(missing_ok=True)
            if download:
                download.delete()
        except OSError as error:
            raise SpecguiError(f"Cannot remove all of {name}: {error}. Check the folder's permissions.") from error
        return sum(size for path, size in sizes.items() if not path.exists())  # another repository may share a blob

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
            if "ExecuTorch" in (entry.format, target.stored.format):
                return False, "ExecuTorch programs do not speculate"
            if entry.is_recurrent:
                return False, "has recurrent layers"
            if entry.weights >= _rough_size(target.config):
                return False, "no smaller than the model"
            return True, SIBLING if is_same_vocabulary(pieces, entry.pieces) else STRANGER

        others = {entry: judged(entry) for entry in self._models_and_heads() if entry.name != target.name}
        own = [(MTP, "the model's own head")] if target.config.has_mtp else []
        return own + [(e.name, others[e][1]) for e in sorted(others, key=lambda e: (not others[e][0], e.size))]

    def _removable(self, name: str) -> tuple[hub_cache.Download | None, list[Path]]:
        """The download, unless the files are the user's own; and our copies."""
        if download := self._downloads().get(name):
            download.refuse_links()
            files = download.files()
        elif name in self._names():
            files = found.paths if (found := hub.find_local(name)) else []
        else:
            raise InputError(
                f"{name[:200]!r} is not among the models on disk. Give its name as it is listed, with any quant; "
                "a folder of your own is listed with --models-dir."
            )
        if self._host.status.loading:  # which draft it will want is not known yet
            raise NotReadyError("A model is loading or downloading, and may need this one. Wait for it, or cancel it.")
        if loader := self._host.loader:
            real = set(map(os.path.realpath, files))
            for used, way_out in (
                (loader.target, "is loaded. Unload it, or load another model"),
                (loader.draft, "is the loaded model's draft. Choose another draft, or unload the model"),
            ):
                paths = used.stored.paths if used else []
                if any(os.path.realpath(path) in real or (download and download.holds(path)) for path in paths):
                    raise InputError(f"{name} {way_out}, and then remove it.")
        return download, copies_of(files)

    def _downloads(self) -> dict[str, hub_cache.Download]:
        """A name that is a path here too means that path, as it does to --model."""
        found = hub_cache.downloads() | hub_cache.leftovers()
        return {name: download for name, download in found.items() if not hub.local_path(name)}

    def _has_room(self, needed: float) -> bool:
        return needed + WORKING_MEMORY <= self._factory.available_memory() + self._host.reclaimable

    def _would_fit(self, weights: float, stored_bits: float | None) -> bool:
        usual = stored_bits or QUANTIZED_BITS["int8" if isinstance(self._factory, CpuFactory) else "none"]
        return self._has_room(
            weights * QUANTIZED_BITS.get(self._factory.options.quantize, usual) / 8 * (1 + CACHE_SHARE)
        )

    @cached_property
    def _needs_of_recommended(self) -> list[int]:
        def needed(model: catalog.Recommended) -> int:
            with suppress(SpecguiError):  # the server's flags may not suit it
                if self._factory.options.backend != "transformers":  # which counts the weights in the files
                    return self._needed(model.name, Stored(hub.cache_home(), "safetensors", ()), model.shape)
            return 0

        return list(map(needed, catalog.RECOMMENDED))

    def _needed(self, name: str, found: Stored, config: ModelConfig) -> int:
        context = sizing.least_context(options := self._factory.options, config)
        capacity = self._factory.capacity(context, context)
        return self._factory.memory_needed(Model(name, found, config, capacity, options.quantize, is_draft=False))

    def _models_and_heads(self) -> list[Entry]:
        entries, downloads = filter(None, map(self._entry, self._names())), self._downloads()
        return [replace(entry, is_downloaded=entry.name in downloads) for entry in entries]

    def _names(self) -> list[str]:
        return [*(self._in_folder(self.folder, DEPTH) if self.folder else ()), *hub_cache.downloads()]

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
        entry = self._described(name, found.folder, found.format, found.names, stamps)
        return replace(entry, copies=sum(_sizes(copies_of(found.paths)).values()))

    def _describe(
        self, name: str, folder: Path, kind: stored.Format, names: tuple[str, ...], stamps: tuple[tuple[int, int], ...]
    ) -> Entry:
        """Takes the parts of a `Stored`, so that the cache does not keep a GGUF header alive."""
        found, size = Stored(folder, kind, names), sum(size for size, _ in stamps)
        label: str = kind  # in case its config is at fault
        try:
            label = found.label
            if kind == "ExecuTorch":  # its runtime takes seconds to import, so the file is not opened
                require_runtime()
                return Entry(name, label, size, needed=size)
            if found.is_head:
                return Entry(name, label, size, head_folder=folder)
            files = Files.read(name, found, found.read_config())
            if kind != "export":
                found.open(files.config)
            weights, pieces = _rough_size(files.config), tuple(files.tokenizer.pieces[::STRIDE])
            needed = self._needed(name, found, files.config)
            return Entry(name, label, size, needed, weights, pieces, is_recurrent=bool(files.config.recurrences))
        except SpecguiError as error:
            return Entry(name, label, size, fault=str(error), needs_transformers=isinstance(error, NotBuiltInError))

    def _in_folder(self, folder: Path, depth: int) -> Iterator[str]:
        with suppress(OSError):
            names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
            yield from (str(folder / name) for name in (*stored.ggufs(names), *stored.programs(names)))
            has_weights = any(name.endswith((".safetensors", ".pth", ".bin", ".pt2")) for name in names)
            if has_weights and "adapter_config.json" not in names:
                yield str(folder)
            elif depth:
                for name in names:
                    yield from self._in_folder(folder / name, depth - 1)


def _is_whole(name: str) -> bool:
    with suppress(SpecguiError, OSError):
        return hub.find_local(name) is not None
    return False


def _sizes(paths: Iterable[Path]) -> dict[Path, int]:
    """Of the files themselves, so that one with several links to it counts once."""
    sizes = {}
    for path in paths:
        with suppress(OSError):  # a broken link, or a file that has just gone
            sizes[Path(os.path.realpath(path))] = path.stat().st_size
    return sizes


def _judged_head(folder: Path, target: ModelConfig) -> tuple[bool, str]:
    try:
        return True, f"{read_head(folder, target).kind} head"
    except SpecguiError as error:
        return False, "a head for another model" if isinstance(error, OtherTargetError) else "cannot be read"


def _rough_size(config: ModelConfig) -> int:
    return config.layer_count * config.hidden_size**2
