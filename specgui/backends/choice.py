"""Chooses the back end. torch is imported only when it will be used: it takes seconds to start."""

import ctypes
import importlib.util
import os
import platform
import re
from pathlib import Path

from specgui.backends.cpu.build import KernelsUnavailableError, is_built
from specgui.backends.cpu.factory import CpuFactory
from specgui.backends.factory import BackendFactory
from specgui.errors import SpecguiError
from specgui.model.catalog import CPU_DEFAULT
from specgui.model.formats.stored import EXPORT_MANIFEST
from specgui.model.hub import local_path
from specgui.settings import ModelOptions


def choose(options: ModelOptions) -> BackendFactory:
    if options.backend == "transformers":
        from specgui.backends.torch.via_transformers import TransformersFactory

        return TransformersFactory(options)
    reason = _why_torch(options)
    if options.backend == "cpu" and reason:
        raise SpecguiError(f"{reason} needs the torch back end. Leave out that, or --backend cpu.")
    missing = None
    if options.backend == "cpu" or (options.backend == "auto" and not reason and not _has_gpu(options)):
        try:
            return CpuFactory(options)
        except KernelsUnavailableError as error:
            if options.backend == "cpu" or options.kernels != "auto":
                raise
            missing = f"Running on torch, several times slower than the CPU kernels, and in more memory. {error}"
    from specgui.backends.torch.factory import TorchFactory
    from specgui.backends.torch.parallel import ParallelFactory

    factory = ParallelFactory(options) if options.tensor_parallel > 1 else TorchFactory(options)
    factory.notices += [missing] if missing else []
    return factory


def default_model(options: ModelOptions) -> str:
    """The one that suits the device."""
    return choose(options).default_model() if options.backend != "cpu" and _has_gpu(options) else CPU_DEFAULT


def is_quick(options: ModelOptions) -> bool:
    """Whether `choose` will neither import torch nor compile."""
    is_native = options.backend == "cpu" or (options.backend == "auto" and not _may_have_gpu(options))
    return is_native and not _why_torch(options) and is_built(options.kernels)


def _why_torch(options: ModelOptions) -> str | None:
    reasons = {
        f"--device {options.device}": options.device not in ("auto", "cpu"),
        "--quantize none": options.quantize == "none",
        "--draft-quantize none": options.draft_quantize == "none",
        "--dtype": options.dtype != "auto",
        "--compile": options.compile,
        "--compile-prefill": options.compile_prefill,
        "--attention": options.attention != "auto",
        "--tensor-parallel": options.tensor_parallel > 1,
        "--gpu-split": options.gpu_split,
        "An exported model": any(local_path(f"{name}/{EXPORT_MANIFEST}") for name in (options.model, options.draft)),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _has_gpu(options: ModelOptions) -> bool:
    if not _may_have_gpu(options):
        return False
    import torch

    return torch.cuda.is_available() or torch.backends.mps.is_available()


def _may_have_gpu(options: ModelOptions) -> bool:
    """As far as can be told without importing torch."""
    if options.device == "cpu" or options.kernels != "auto":
        return False
    spec = importlib.util.find_spec("torch")
    if platform.system() == "Darwin" or not (spec and spec.origin):
        return True
    try:
        builds = re.findall(r"^(cuda|hip)\b.*= ['\"]", Path(spec.origin).with_name("version.py").read_text(), re.M)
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
