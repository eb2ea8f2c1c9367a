"""Which device and number format to use."""

import warnings

import torch
from torch.nn import functional

from specgui.backends.torch.backend import attention_kernel
from specgui.backends.torch.network import FP8
from specgui.errors import SpecguiError
from specgui.system import machine

AMD_WITH_INT4 = ("gfx90a", "gfx942", "gfx950")  # the only ones that torch builds its int4 kernel for


def present_devices() -> list[str]:
    cuda = [f"cuda:{index}" for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]
    return [*cuda, "mps", "cpu"] if torch.backends.mps.is_available() else [*cuda, "cpu"]


def choose_device(name: str) -> torch.device:
    present = present_devices()
    wanted = {"auto": present[0], "cuda": "cuda:0"}.get(name, name)
    if wanted not in present:
        raise SpecguiError(
            f"There is no {name} device here. Choose from: {', '.join(present)}. `specgui doctor` says more."
        )
    return torch.device(wanted)


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if has_bfloat16(device):
        return torch.bfloat16
    # Without instructions for it, a CPU is slower in either half format than in float32.
    return torch.float32 if device.type == "cpu" else torch.float16


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    return torch.cpu._is_avx512_bf16_supported()


def has_int4_kernel(device: torch.device) -> bool:
    """On a GPU it multiplies in bfloat16, and so needs that."""
    if device.type == "cuda" and torch.version.hip:
        return torch.cuda.get_device_properties(device).gcnArchName.partition(":")[0] in AMD_WITH_INT4
    return device.type == "cpu" or has_bfloat16(device)


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return machine.available_memory()


def has_attention_kernel(name: str, device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Whether the kernel runs here with a mask, which draft trees and shared prompts need."""
    x = torch.zeros(1, 1, 16, head_size, dtype=dtype, device=device)
    try:
        with warnings.catch_warnings(), attention_kernel(name):
            warnings.simplefilter("ignore")
            functional.scaled_dot_product_attention(x, x, x, torch.ones(16, 16, dtype=torch.bool, device=device))
    except RuntimeError:
        return False
    return True


def cache_dtype(option: str, dtype: torch.dtype) -> torch.dtype:
    return FP8 if option == "8bit" else dtype


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def gpu_rooms() -> list[tuple[torch.device, int]]:
    """Each GPU, with its free bytes."""
    return [(gpu, free_memory(gpu)) for gpu in map(torch.device, present_devices()[:-1])]
