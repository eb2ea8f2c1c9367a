"""Chooses the back end. torch is imported only when it will be used: it takes seconds to start."""

import ctypes
import importlib.util
import logging
import os
import platform
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from specgui.backends.cpu.build import is_built
from specgui.backends.cpu.compiler import KernelsUnavailableError
from specgui.backends.cpu.factory import CpuFactory
from specgui.backends.factory import BackendFactory
from specgui.errors import SpecguiError
from specgui.model.catalog import CPU_DEFAULT
from specgui.model.formats.stored import EXPORT_MANIFEST
from specgui.model.hub import local_path
from specgui.settings import ModelOptions

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)


class TritonUnavailableError(SpecguiError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause} Leave out --backend triton.")
        self.cause = cause


def choose(options: ModelOptions, for_sizes: bool = False) -> BackendFactory:
    """A factory that is only `for_sizes` has not tried its kernels, and must not build a back end."""
    if options.backend == "transformers":
        from specgui.backends.torch.via_transformers import TransformersFactory

        return TransformersFactory(options)
    if options.backend == "triton":
        return _triton_factory(options, for_sizes)
    reason = _why_not_cpu(options)
    if options.backend == "cpu" and reason:
        raise SpecguiError(f"{reason} needs the torch back end. Leave out that, or --backend cpu.")
    missing = None
    if options.backend == "cpu" or (options.backend == "auto" and not reason and not _has_gpu(options)):
        try:
            return CpuFactory(options, for_sizes)
        except KernelsUnavailableError as error:
            if options.backend == "cpu" or options.kernels != "auto":
                raise
            missing = f"Running on torch, several times slower than the CPU kernels, and in more memory. {error}"
    if options.backend == "auto" and _has_gpu(options) and _device_of(options).type == "cuda":
        try:
            return _triton_factory(options, for_sizes)
        except TritonUnavailableError as error:
            missing = f"Running on torch, where speculation gains less, and rounding can change a reply. {error.cause}"
    from specgui.backends.torch.factory import TorchFactory
    from specgui.backends.torch.parallel import ParallelFactory

    factory = ParallelFactory(options) if options.tensor_parallel > 1 else TorchFactory(options)
    factory.notices += [missing] if missing else []
    return factory


def default_model(options: ModelOptions) -> str:
    """The one that suits the device."""
    is_on_gpu = options.backend != "cpu" and _has_gpu(options)
    return choose(options, for_sizes=True).default_model() if is_on_gpu else CPU_DEFAULT


def is_quick(options: ModelOptions) -> bool:
    """Whether `choose` will neither import torch nor compile."""
    is_native = options.backend == "cpu" or (options.backend == "auto" and not _may_have_gpu(options))
    return is_native and not _why_not_cpu(options) and is_built(options.kernels)


def _triton_factory(options: ModelOptions, for_sizes: bool) -> BackendFactory:
    if cause := why_not_triton(options):
        raise TritonUnavailableError(cause)
    try:
        from specgui.backends.triton.factory import TritonFactory

        factory = TritonFactory(options)
        if not for_sizes:
            factory.check_kernels()
        return factory
    except Exception as error:  # from an older Triton, a driver, a missing C compiler, or our own check
        log.debug("The Triton kernels failed", exc_info=True)
        told = str(error).strip().rpartition("\n")[2][:300]
        raise TritonUnavailableError(f"Our Triton kernels do not work here: {told}") from error


def why_not_triton(options: ModelOptions) -> str | None:
    import torch

    device = _device_of(options)
    is_cuda, reasons = device.type == "cuda", {"ZeroGPU": os.environ.get("SPACES_ZERO_GPU")} | _torch_only(options)
    reasons |= {
        "--no-compile": options.compile is False,
        "--dtype float32": is_cuda and options.dtype == "float32",
        "A GPU that is not NVIDIA's": device.type == "mps" or (is_cuda and torch.version.hip),
    }
    if reason := _first(reasons):
        return f"{reason} needs the torch back end."
    if is_cuda and torch.cuda.get_device_capability(device) < (8, 0):
        return "Our Triton kernels need a GPU of sm_80 (Ampere) or later."
    return None if importlib.util.find_spec("triton") else "Triton is not installed. It comes with torch's CUDA build."


def _why_not_cpu(options: ModelOptions) -> str | None:
    reasons = {
        f"--device {options.device}": options.device not in ("auto", "cpu"),
        "--quantize none": options.quantize == "none",
        "--draft-quantize none": options.draft_quantize == "none",
        "--dtype": options.dtype != "auto",
    }
    return _first(reasons | _torch_only(options))


def _torch_only(options: ModelOptions) -> dict[str, object]:
    return {
        "--compile": options.compile,
        "--compile-prefill": options.compile_prefill,
        "--attention": options.attention != "auto",
        "--tensor-parallel": options.tensor_parallel > 1,
        "--gpu-split": options.gpu_split,
        "An exported model": any(local_path(f"{name}/{EXPORT_MANIFEST}") for name in (options.model, options.draft)),
    }


def _first(reasons: Mapping[str, object]) -> str | None:
    return next((reason for reason, applies in reasons.items() if applies), None)


def _device_of(options: ModelOptions) -> "torch.device":
    from specgui.backends.torch.devices import choose_device

    return choose_device(options.device)


def _has_gpu(options: ModelOptions) -> bool:
    if not _may_have_gpu(options):
        return False
    import torch

    return torch.cuda.is_available() or options.device == "mps"


def _may_have_gpu(options: ModelOptions) -> bool:
    """As far as can be told without importing torch."""
    if options.device == "cpu" or options.kernels != "auto":
        return False
    if platform.system() == "Darwin":  # its GPU has only torch, where speculation can change a reply
        return options.device != "auto"
    spec = importlib.util.find_spec("torch")
    if not (spec and spec.origin):
        return True
    try:
        builds = re.findall(
            r"^(cuda|hip)\b.*= ['\"]", Path(spec.origin).with_name("version.py").read_text("utf-8"), re.M
        )
    except OSError:
        return True
    return "hip" in builds or ("cuda" in builds and _may_have_nvidia_driver())


def _may_have_nvidia_driver() -> bool:
    """pip's usual torch for Linux is a CUDA build, GPU or none. ZeroGPU shows its GPU only through torch."""
    if platform.system() != "Linux" or os.environ.get("SPACES_ZERO_GPU") or any(Path("/dev").glob("nvidia*")):
        return True
    try:
        ctypes.CDLL("libcuda.so.1")  # WSL has this, and no such device
    except OSError:
        return False
    return True
