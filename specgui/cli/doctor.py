"""`specgui doctor`: what this machine has, and what each missing piece costs."""

import argparse
import os
import platform
import shutil
from collections.abc import Iterator

import torch

from specgui import __version__
from specgui.backends import choice
from specgui.backends.cpu import compiler
from specgui.backends.cpu.native import Kernels
from specgui.backends.torch import devices
from specgui.settings import ModelOptions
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
    found = compiler.find_compiler()
    cost = "Triton cannot start, and the CPU kernels must have come built. Install gcc or clang."
    yield "C compiler", " ".join(found or ["none"]), None if found else cost
    free = machine.available_memory()
    try:
        kernels = Kernels(machine.default_threads())
        yield "CPU kernels", kernels.path, PATH_COSTS.get(kernels.path)
    except compiler.KernelsUnavailableError as error:
        yield "CPU kernels", "none", f"A CPU runs on torch: several times slower, and in more memory. {error}"
    cxx = shutil.which(os.environ.get("CXX", "g++")) or shutil.which("clang++") or shutil.which("cl")
    cost = "`specgui export`, and --compile on a CPU, need one. Install g++."
    yield "C++ compiler", cxx or "none", None if cxx else cost
    tight = "The default models need about 4 GB. Use --quantize int4, or a smaller model." if free < 4e9 else None
    yield "Memory", f"{free / 1e9:.1f} GB free", tight
    cache = cache_folder()
    nearest = next(folder for folder in (cache, *cache.absolute().parents) if folder.exists())
    cost = "It is read-only, so each start builds and quantizes again. Set SPECGUI_CACHE_DIR."
    room = f"{cache} ({shutil.disk_usage(nearest).free / 1e9:.0f} GB free)"
    yield "Cache", room, None if os.access(nearest, os.W_OK) else cost


def _devices() -> Iterator[tuple[str, str, str | None]]:
    gpus = [torch.device(name) for name in devices.present_devices()[:-1]]
    for gpu in gpus:
        name = torch.cuda.get_device_name(gpu) if gpu.type == "cuda" else "Apple GPU"
        cause = choice.why_not_triton(ModelOptions(device=str(gpu))) if gpu.type == "cuda" else None
        found = f"{gpu}: {name}, {devices.free_memory(gpu) / 1e9:.1f} GB free, {devices.choose_dtype('auto', gpu)}"
        cause = "It is used only with --device mps." if gpu.type == "mps" else cause
        yield "GPU", found, cause and f"It runs on torch, where speculation gains less. {cause}"
    if not gpus and shutil.which("nvidia-smi") and not torch.version.cuda:
        yield "GPU", "none", "An NVIDIA driver is here, but this torch has no CUDA. Install a CUDA build."
    elif not gpus:
        yield "GPU", "none", "Models run on the CPU, where memory bandwidth limits them to a few billion weights."
