"""Writes ahead-of-time packages, checks them against the options, and opens them."""

import json
import shutil
import tempfile
from dataclasses import asdict
from pathlib import Path

import torch

from specgui.backends import package
from specgui.backends.factory import Model
from specgui.backends.torch import devices
from specgui.backends.torch.backend import TorchBackend, attention_kernel
from specgui.backends.torch.network import Network, empty_cache, why_not_compiled
from specgui.errors import SpecguiError
from specgui.model import hub
from specgui.model.formats.stored import EXPORT_LIBRARY, EXPORT_MANIFEST, SINGLE
from specgui.settings import ModelOptions


def require_exportable(model: Model, destination: Path) -> None:
    if model.stored.format == "export":
        raise SpecguiError(f"{model.name} is exported already. Name the original model.")
    if model.stored.format not in SINGLE:
        raise SpecguiError(f"A {model.stored.format} model cannot be exported. Name its Hugging Face original.")
    if obstacle := why_not_compiled(model.config):
        raise SpecguiError(f"{model.name} cannot be exported: {obstacle}. Serve it as it is.")
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise SpecguiError(f"{destination} exists and is not empty. Name a new folder.")


def export(model: Model, network: Network, quantize: str, options: ModelOptions, destination: Path) -> None:
    from specgui.backends.torch import compiler

    destination.parent.mkdir(parents=True, exist_ok=True)
    manifest = package.Manifest(
        *(str(torch.__version__), network.device.type, devices.name_of(network.dtype), quantize),
        *(options.cache_dtype, options.attention, network.weight_bytes),
    )
    with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
        folder = Path(scratch, "package")
        folder.mkdir()
        try:
            with attention_kernel(options.attention):
                compiler.export(network, _cache_dtype(manifest), folder / EXPORT_LIBRARY)
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0][:300]
            raise SpecguiError(f"Exporting failed ({cause}). `specgui doctor` checks the compiler.") from error
        for name in hub.DESCRIPTION_FILES:
            if (model.stored.folder / name).is_file():
                shutil.copyfile(model.stored.folder / name, folder / name)
        (folder / EXPORT_MANIFEST).write_text(json.dumps(asdict(manifest), indent=2) + "\n")
        package.record_as_ours(folder)
        if destination.exists():
            destination.rmdir()
        folder.rename(destination)


def memory_needed(model: Model) -> int:
    manifest = package.read_manifest(model.stored.folder)
    return manifest.weight_bytes + model.config.cache_values(model.capacity.slots) * _cache_dtype(manifest).itemsize


def check(model: Model, options: ModelOptions, device: torch.device) -> None:
    manifest = package.read_manifest(model.stored.folder)
    flag = "--draft-quantize" if model.is_draft else "--quantize"
    asked: dict[str, tuple[str, str]] = {flag: (model.quantize, manifest.quantize)}
    if not model.is_draft:  # with an exported draft, the rest are for the target
        asked |= {
            "--dtype": (options.dtype, manifest.dtype),
            "--cache-dtype": (options.cache_dtype, manifest.cache_dtype),
            "--attention": (options.attention, manifest.attention),
        }
        if options.compile or options.compile_prefill:
            raise SpecguiError(f"{model.name} is compiled already. Leave out --compile and --compile-prefill.")
        if options.tensor_parallel > 1 or options.gpu_split or options.experts_per_token:
            raise SpecguiError(f"{model.name} is exported, so it cannot be split or changed. Name the original model.")
    asked["--device"] = (device.type, manifest.device)
    for flag, (wanted, built) in asked.items():
        if wanted not in ("auto", built):
            raise SpecguiError(
                f"{flag} {wanted} cannot apply to {model.name}, which was exported with {built}. "
                f"Use {flag} {built}, or export it again."
            )
    if manifest.torch_version != torch.__version__:
        raise SpecguiError(
            f"{model.name} was exported with torch {manifest.torch_version}, and this is {torch.__version__}. "
            "Export it again."
        )
    package.require_trust(model.stored.folder, options.trust_export)


def open_package(model: Model, device: torch.device) -> TorchBackend:
    from specgui.backends.torch.compiler import load_exported

    config, manifest = model.config, package.read_manifest(model.stored.folder)
    try:
        network = load_exported(model.stored.folder / EXPORT_LIBRARY, device)
    except RuntimeError as error:
        raise SpecguiError(f"{model.name} does not load ({str(error)[:200]}). Export it again here.") from error
    cache = empty_cache(config, model.capacity.slots, _cache_dtype(manifest), [device] * config.layer_count)
    description = f"{manifest.dtype}, exported, torch on {device}"
    return TorchBackend(config, network, model.capacity, cache, manifest.weight_bytes, description)


def _cache_dtype(manifest: package.Manifest) -> torch.dtype:
    return devices.cache_dtype(manifest.cache_dtype, getattr(torch, manifest.dtype))
