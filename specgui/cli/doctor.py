"""`specgui doctor`: what this machine has, and what each missing piece costs."""

import argparse
import importlib.util
import os
import platform
import shutil
from collections.abc import Iterator

import torch

from specgui import __version__
from specgui.backends.cpu import build
from specgui.backends.cpu.native import Kernels
from specgui.backends.torch import devices
from specgui.system import machine
from specgui.system.files import cache_folder

WITHOUT_VNNI = "Without AVX-512 VNNI, fewer guesses are checked for free, and prompts are read more slowly."
PATH_COSTS = {
    "avx512bw": WITHOUT_VNNI,
    "avx2": WITHOUT_VNNI,
    "portable": "Without AVX2 or NEON dot products, the kernels are many times slower.",
}


def run(arguments: argparse.Namespace) -> None:
    for topic, finding, cost in _findings():
        print(f"{topic:<14}{finding}" + (f"\n{'':<14}! {cost}" if cost else ""), flush=True)


def _findings() -> Iterator[tuple[str, str, str | None]]:
    yield "specgui", f"{__version__}, Python {platform.python_version()}, torch {torch.__version__}", None
    yield from _devices()
    yield "Threads", f"{machine.default_threads()} of {os.cpu_count()} logical cores", None
    compiler = build.find_compiler()
    yield (
        "C compiler",
        " ".join(compiler or ["none"]),
        None if compiler else "The CPU kernels cannot be built. Install gcc or clang.",
    )
    free = machine.available_memory()
    try:
        kernels = Kernels(machine.default_threads())
        yield "CPU kernels", kernels.path, PATH_COSTS.get(kernels.path)
    except build.KernelsUnavailableError as error:
        yield "CPU kernels", "none", f"A CPU runs on torch: several times slower, and in more memory. {error}"
    cxx = shutil.which(os.environ.get("CXX", "g++")) or shutil.which("clang++") or shutil.which("cl")
    yield (
        "C++ compiler",
        cxx or "none",
        None if cxx else "`specgui export`, and --compile on a CPU, need one. Install g++.",
    )
    tight = "The default models need about 4 GB. Use --quantize int4, or a smaller model." if free < 4e9 else None
    yield "Memory", f"{free / 1e9:.1f} GB free", tight
    cache = cache_folder()
    nearest = next(folder for folder in (cache, *cache.absolute().parents) if folder.exists())
    locked = (
        None
        if os.access(nearest, os.W_OK)
        else "It is read-only, so each start builds and quantizes again. Set SPECGUI_CACHE_DIR."
    )
    yield "Cache", f"{cache} ({shutil.disk_usage(nearest).free / 1e9:.0f} GB free)", locked


def _devices() -> Iterator[tuple[str, str, str | None]]:
    gpus = [torch.device(name) for name in devices.present_devices()[:-1]]
    for gpu in gpus:
        name = torch.cuda.get_device_name(gpu) if gpu.type == "cuda" else "Apple GPU"
        lacks = gpu.type == "cuda" and not importlib.util.find_spec("triton")
        cost = (
            "Without Triton nothing is compiled, and kernel launches bound decoding. Install triton." if lacks else None
        )
        yield (
            "GPU",
            f"{gpu}: {name}, {devices.free_memory(gpu) / 1e9:.1f} GB free, {devices.choose_dtype('auto', gpu)}",
            cost,
        )
    if not gpus:
        unused = shutil.which("nvidia-smi") and not torch.version.cuda
        cost = "An NVIDIA driver is here, but this torch has no CUDA. Install a CUDA build." if unused else None
        yield (
            "GPU",
            "none",
            cost or "Models run on the CPU, where memory bandwidth limits them to a few billion weights.",
        )
