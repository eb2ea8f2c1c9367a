"""Compiles passes with Inductor: at load, or ahead of time into a package."""

import os
import threading
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
from torch import Tensor

from specgui.backends.torch.batch import DECODE_ROWS
from specgui.backends.torch.network import Inputs, Network, Pass, empty_cache
from specgui.system.files import cache_folder, keep_cache_of


def _keep_cache_between_starts() -> None:
    """torch's default is a temporary folder, which it writes into the environment once it is used."""
    if Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", "torchinductor_")).name.startswith("torchinductor_"):
        os.environ.pop("TORCHINDUCTOR_CACHE_DIR", None)
        keep_cache_of("inductor", "TORCHINDUCTOR_CACHE_DIR")


def _allow_spaces_in_torchs_path() -> None:
    """Inductor does not quote torch's folder for the linker, so give it a link by a plainer name."""
    from torch.utils import cpp_extension

    folder = cpp_extension.TORCH_LIB_PATH
    if " " in folder:
        link = cache_folder() / f"torch-{zlib.crc32(folder.encode()):x}"
        with suppress(OSError):
            if not link.exists():
                link.symlink_to(folder)
            cpp_extension.TORCH_LIB_PATH = str(link)


@contextmanager
def warming_up() -> Iterator[None]:
    # Every model loaded in this process counts towards the limit, since they share their code.
    with torch._dynamo.config.patch(recompile_limit=256):
        yield


def _allow_graphs_on_this_thread() -> None:
    """Each loaded model has a new thread. Older torch releases prepare only the thread that imports this."""
    from torch._inductor.cudagraph_trees import local

    if not hasattr(local, "tree_manager_containers"):
        local.tree_manager_containers, local.tree_manager_locks = {}, defaultdict(threading.Lock)


def compiled(network: Pass, cache: list[Tensor]) -> Pass:
    """Sizes are symbolic, so Inductor runs only for one row and for several.

    On CUDA, each bucket of decoding rows then gets its own graph, which copies the inputs into
    static buffers and works on the cache where it lies.
    """
    _keep_cache_between_starts()
    _allow_spaces_in_torchs_path()
    for layer in cache:
        torch._dynamo.mark_static_address(layer, guard=False)
    options: dict[str, Any] = {"triton.cudagraphs": True} if cache[0].is_cuda else {}
    if options:
        _allow_graphs_on_this_thread()
    decode = torch.compile(network, fullgraph=True, dynamic=False, options=options)
    prefill = torch.compile(network, fullgraph=True, dynamic=False) if options else decode

    def run(inputs: tuple[Tensor, ...], cache: list[Tensor]) -> Tensor:
        named = Inputs(*inputs)
        torch._dynamo.maybe_mark_dynamic(named.visible, 0)
        masks = [named.mask] if named.near is None else [named.mask, named.near]
        for mask in masks:
            torch._dynamo.maybe_mark_dynamic(mask, 1)
        if len(named.tokens) > 1:
            for tensor in (named.tokens, named.angles, named.slots, named.outputs, *masks):
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        if options:
            torch.compiler.cudagraph_mark_step_begin()
        return (decode if len(named.tokens) <= DECODE_ROWS else prefill)(inputs, cache)

    return run


@torch.no_grad()
def export(network: Network, cache_dtype: torch.dtype, path: Path) -> None:
    """The cache and RoPE's angles are inputs, so a package serves any context."""
    _keep_cache_between_starts()
    _allow_spaces_in_torchs_path()
    config, device, (rows, keys, outputs, slots) = network.config, network.device, (5, 300, 3, 1000)

    def indices(count: int) -> Tensor:
        return torch.arange(count, device=device)

    example = Inputs(
        tokens=indices(rows) % config.vocabulary,
        angles=torch.ones(rows, sum(network.angle_sizes), device=device),
        slots=indices(rows),
        visible=indices(keys),
        mask=torch.ones(rows, keys, dtype=torch.bool, device=device),
        outputs=indices(outputs),
        near=torch.ones(rows, keys, dtype=torch.bool, device=device),
    )[: 6 + bool(config.window)]
    free = torch.export.Dim.DYNAMIC
    shapes = tuple(
        {0: free, 1: free} if part.dtype == torch.bool else {0: free} for part in example if part is not None
    )
    cache = empty_cache(config, slots, cache_dtype, network.layer_devices)
    program = torch.export.export(
        network, (example, cache), dynamic_shapes=(shapes, [{0: free} if layer.ndim == 3 else None for layer in cache])
    )
    torch._inductor.aoti_compile_and_package(program, package_path=str(path))


def load_exported(path: Path, device: torch.device) -> Pass:
    # The loader beneath aoti_load_package, which would first probe the CPU by running a compiler.
    loader = torch._C._aoti.AOTIModelPackageLoader(
        str(path), "model", False, 1, -1 if device.index is None else device.index
    )
    return lambda inputs, cache: loader.run([*inputs, *cache])[0]
