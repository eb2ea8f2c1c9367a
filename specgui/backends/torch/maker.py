"""Makes torch back ends, and exported packages, from the model options."""

import json
import shutil
import tempfile
from dataclasses import asdict
from pathlib import Path

import torch

from specgui import machine
from specgui.backends import package
from specgui.backends.maker import Maker, Model
from specgui.backends.torch import devices
from specgui.backends.torch.backend import TorchBackend, attention_kernel
from specgui.backends.torch.network import FP8, Network, weight_memory
from specgui.errors import SpecguiError
from specgui.model import catalog, hub
from specgui.model.checkpoint import Checkpoint, WeightSource
from specgui.progress import Report
from specgui.settings import ModelOptions


class TorchMaker(Maker):
    def __init__(self, options: ModelOptions) -> None:
        super().__init__(options)
        self.device = devices.choose_device(options.device)
        self.dtype = devices.choose_dtype(options.dtype, self.device)
        self._compiles = options.compile_prefill or (
            self.device.type == "cuda" if options.compile is None else options.compile
        )
        if options.compile_prefill and options.compile is False:
            raise SpecguiError("--compile-prefill compiles decoding too. Leave out that, or --no-compile.")
        if options.cache_dtype == "8bit" and self.device.type == "mps":
            raise SpecguiError("mps has no FP8, which --cache-dtype 8bit needs. Leave it out, or use --device cpu.")
        if "int6" in (options.quantize, options.draft_quantize):
            raise SpecguiError("int6 exists only on the CPU kernels. Use int8 or int4 on the torch back end.")
        if options.kernels != "auto":
            raise SpecguiError("--kernels applies only to the CPU back end. Leave it out, or use --backend cpu.")
        if self.device.type != "cpu":
            self.chunk = 512

    def default_model(self) -> str:
        if self.device.type == "cpu":
            return super().default_model()
        size = {"int8": 1.2, "int4": 0.8}.get(self.options.quantize, self.dtype.itemsize)
        return catalog.gpu_default(self.available_memory(), size)

    def available_memory(self) -> int:
        return devices.free_memory(self.device)

    def measure_bandwidth(self) -> float:
        return devices.copy_bandwidth(self.device, 512 if self.device.type == "cpu" else 1024)

    def memory_needed(self, model: Model) -> int:
        if package.is_package(model.folder):
            manifest = package.read_manifest(model.folder)
            weights, cache_dtype = (
                manifest.weight_bytes,
                _cache_dtype(manifest.cache_dtype, getattr(torch, manifest.dtype)),
            )
        else:
            weights = weight_memory(model.config, self.dtype, _quantization(model))
            cache_dtype = _cache_dtype(self.options.cache_dtype, self.dtype)
        return weights + model.config.cache_values(model.capacity.slots) * cache_dtype.itemsize

    def fetch(self, model: Model, report: Report) -> None:
        if package.is_package(model.folder):
            self._check_package(model)
            return
        attention = self.options.attention
        if not devices.has_attention_kernel(attention, self.device, self.dtype, model.config.head_size):
            raise SpecguiError(
                f"torch has no {attention} attention kernel that takes a mask on {self.device.type} "
                f"in {_name(self.dtype)}, and draft trees need one. Use --attention auto or math."
            )
        super().fetch(model, report)

    def build(self, model: Model, report: Report, source: WeightSource | None = None) -> TorchBackend:
        # Both settings belong to the calling thread, which is the one that will decode.
        torch.set_num_threads(self.options.threads or machine.default_threads())
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if package.is_package(model.folder):
            return self._open_package(model)
        network = self._network(model, report, source)
        quantized = "" if _quantization(model) == "none" else f"{model.quantize} weights, "
        backend = TorchBackend(
            *(model.config, network, model.capacity, self.device, _cache_dtype(self.options.cache_dtype, self.dtype)),
            *(network.weight_bytes, f"{quantized}{_name(self.dtype)}, torch on {self.device}", self.options.attention),
        )
        if self._compiles and (failure := backend.compile(self.options.compile_prefill, report)):
            self.notices.append(failure)
        return backend

    def export(self, model: Model, destination: Path, report: Report) -> None:
        from specgui.backends.torch import compiler

        if package.is_package(model.folder):
            raise SpecguiError(f"{model.name} is exported already. Name the original model.")
        if destination.exists() and (destination.is_file() or any(destination.iterdir())):
            raise SpecguiError(f"{destination} exists and is not empty. Name a new folder.")
        options = self.options
        destination.parent.mkdir(parents=True, exist_ok=True)
        network = self._network(model, report)
        manifest = package.Manifest(
            *(str(torch.__version__), self.device.type, _name(self.dtype), _quantization(model)),
            *(options.cache_dtype, options.attention, network.weight_bytes),
        )
        report("Compiling", None)
        with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
            folder = Path(scratch, "package")
            folder.mkdir()
            try:
                with attention_kernel(options.attention):
                    cache_dtype = _cache_dtype(options.cache_dtype, self.dtype)
                    compiler.export(network, self.device, cache_dtype, folder / package.LIBRARY)
            except RuntimeError as error:
                cause = str(error).strip().partition("\n")[0][:300]
                raise SpecguiError(f"Exporting failed ({cause}). `specgui doctor` checks the compiler.") from error
            for name in hub.DESCRIPTION_FILES:
                if (model.folder / name).is_file():
                    shutil.copyfile(model.folder / name, folder / name)
            (folder / package.MANIFEST).write_text(json.dumps(asdict(manifest), indent=2) + "\n")
            package.record_as_ours(folder)
            if destination.exists():
                destination.rmdir()
            folder.rename(destination)

    def _network(self, model: Model, report: Report, source: WeightSource | None = None) -> Network:
        source = source or Checkpoint(model.folder, model.config)
        return Network(model.config, source, self.device, self.dtype, _quantization(model), report)

    def _check_package(self, model: Model) -> None:
        manifest, options = package.read_manifest(model.folder), self.options
        asked: dict[str, tuple[str, str]] = {
            "--draft-quantize" if model.is_draft else "--quantize": (model.quantize, manifest.quantize)
        }
        if not model.is_draft:  # with an exported draft, the rest are for the target
            asked |= {
                "--dtype": (options.dtype, manifest.dtype),
                "--cache-dtype": (options.cache_dtype, manifest.cache_dtype),
                "--attention": (options.attention, manifest.attention),
            }
            if options.compile or options.compile_prefill:
                raise SpecguiError(f"{model.name} is compiled already. Leave out --compile and --compile-prefill.")
        asked["--device"] = (self.device.type, manifest.device)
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
        package.require_trust(model.folder, options.trust_export)

    def _open_package(self, model: Model) -> TorchBackend:
        from specgui.backends.torch.compiler import load_exported

        manifest = package.read_manifest(model.folder)
        try:
            network = load_exported(model.folder / package.LIBRARY, self.device)
        except RuntimeError as error:
            raise SpecguiError(f"{model.name} does not load ({str(error)[:200]}). Export it again here.") from error
        return TorchBackend(
            *(model.config, network, model.capacity, self.device),
            _cache_dtype(manifest.cache_dtype, getattr(torch, manifest.dtype)),
            *(manifest.weight_bytes, f"{manifest.dtype}, exported, torch on {self.device}"),
        )


def _quantization(model: Model) -> str:
    return "none" if model.quantize == "auto" else model.quantize


def _cache_dtype(option: str, dtype: torch.dtype) -> torch.dtype:
    return FP8 if option == "8bit" else dtype


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
