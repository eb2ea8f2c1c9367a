#!/usr/bin/env python3
"""Compiles the Triton kernels for GPUs that need not be here, just as a load would, and reads what the compiler made.

It fails on a kernel that does not fit in shared memory, that spills registers, that loads weights less than 16 bytes at
a time or unpacks them outside its registers, or whose matrix instructions differ between sizes of pass.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
from synthetic import CAPACITY, LLAMA_1B, LLAMA_8B, allocate
from triton.backends.compiler import GPUTarget

from specgui.backends.torch.network import FP8
from specgui.backends.triton import check, program
from specgui.backends.triton.backend import TritonBackend
from specgui.backends.triton.beams import BeamSearch
from specgui.backends.triton.kernels.products import product
from specgui.backends.triton.program import Launch
from specgui.backends.triton.weights import Precision, Weights
from specgui.model.config import ModelConfig
from specgui.model.families.gemma import Gemma3
from specgui.model.families.gpt_oss import GptOss
from specgui.model.families.mistral import Mixtral
from specgui.model.families.qwen3_5 import Qwen35Moe
from specgui.model.families.qwen4 import Qwen4Moe
from specgui.model.layers import Attention, DeltaNet, Indexer, Layer, Mlp
from specgui.model.rope import Rope
from specgui.model.weights import HALVED, SHIFTED, TABLED, PromisedExperts, Weight
from specgui.system.progress import report_nothing

META = torch.device("meta")
SHARED_MEMORY = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}  # the most that a program may have
Q4_K_M = {
    "v_proj": 6 | HALVED,
    "down_proj": 6 | HALVED,
    "lm_head": 6 | HALVED,
    "_proj": 4 | SHIFTED,
    "embed": 4 | SHIFTED,
}
# What Llama lacks: Gemma's large heads, norms and caps; Phi's heads; Qwen's biases and groups; Mixtral's experts.
GEMMA_LAYER = Layer(
    Attention(window=1024, qk_norm=True, score_cap=50, sees_whole_pictures=True), Mlp(10240, "gelu"), post_norms=True
)
GEMMA = ModelConfig(
    262208,
    2560,
    (GEMMA_LAYER,) * 2,
    8,
    4,
    256,
    8192,
    tied_head=True,
    logit_cap=30,
    kept_states=(1,),
    takes_pictures=True,
)
ODD_LAYER = Layer(Attention(), Mlp(14336, experts=8, experts_per_token=2), biased=frozenset({"qkv"}))
ODD = ModelConfig(32064, 2688, (ODD_LAYER,) * 2, 28, 4, 96, 8192, unrotated=24)
# And what came later: Qwen 3.5's DeltaNet, gates and experts; gpt-oss's sinks and clamps; Gemma 4's largest heads.
SMALL_EXPERTS = Mlp(512, "clamped", experts=256, experts_per_token=8, shared_size=512)
HYBRID_LAYERS = (
    Layer(DeltaNet(8192, 4, 16, 32, 128, 128), SMALL_EXPERTS),
    Layer(Attention(qk_norm=True, value_norm=True, gate="values", sinks=True), SMALL_EXPERTS),
)
HYBRID = ModelConfig(32064, 2048, HYBRID_LAYERS, 16, 2, 512, 8192, ropes=(Rope(query_growth=(0.1, 4096)),))
HYBRID = replace(HYBRID, names=GptOss.names | Qwen35Moe.names, rope_sections=(11, 11, 10), takes_pictures=True)
# Qwen 4's streams, indexer and 512 experts.
SPARSE_LAYER = Layer(Attention(qk_norm=True, indexer=Indexer(16, 256, 4, 512)), Mlp(512, "silu", 512, 10))
SPARSE = ModelConfig(32064, 2048, (SPARSE_LAYER,), 16, 2, 256, 8192, unrotated=192, streams=4, stream_rank=320)


class AbsentGpu:
    """As much of Triton's driver as compiling needs."""

    def __init__(self, capability: int) -> None:
        self._capability = capability
        self.utils = SimpleNamespace(get_device_properties=lambda _: {"max_shared_mem": SHARED_MEMORY[capability]})

    def get_current_device(self) -> int:
        return self._capability  # Triton keeps its kernels by device

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self._capability, 32)


def model(
    config: ModelConfig, quantize: str = "none", dtype: torch.dtype = torch.bfloat16, **more: Any
) -> TritonBackend:
    return allocate(replace(config, layers=config.layers[:2]), META, Precision(dtype, quantize), **more)


def with_lora(backend: TritonBackend) -> TritonBackend:
    network, listed = backend.network, []
    for name in ("qkv_0", "gate_up_0", "down_0"):
        shapes = {"a": (16, network.weights.inputs[name]), "b": (network.weights.matrices[name][0].outputs, 16)}
        listed += [Weight(f"{name}_lora_{side}", {name: shape}) for side, shape in shapes.items()]
    network.adapters = Weights(listed, backend.config, Precision(network.dtype), None, META)
    backend.record()
    return backend


MODELS = {
    "8B": lambda: model(LLAMA_8B),
    "8B-int8": lambda: model(LLAMA_8B, "int8"),
    "8B-int4": lambda: model(LLAMA_8B, "int4"),
    "8B-Q4_K_M": lambda: model(LLAMA_8B, "auto", source=check.RandomWeights(LLAMA_8B, META, Q4_K_M)),
    "8B-float16-FP8": lambda: model(LLAMA_8B, dtype=torch.float16, cache_dtype=FP8),
    "1B": lambda: model(LLAMA_1B),
    "1B-int6-FP8": lambda: model(LLAMA_1B, "int6", cache_dtype=FP8),
    "1B-LoRA": lambda: with_lora(model(LLAMA_1B)),
    "Gemma": lambda: model(replace(GEMMA, names=Gemma3.names, window_slots=2048)),
    "experts": lambda: model(replace(ODD, names=Mixtral.names), "int4"),
    "sparse": lambda: model(replace(SPARSE, names=Qwen4Moe.names), "int4"),
    "hybrid": lambda: model(HYBRID, "auto", source=PromisedExperts(6 | TABLED)),
}


def launches_of(backend: TritonBackend, buckets: list[int]) -> dict[int, list[Launch]]:
    noise_ids = np.zeros(backend.config.vocabulary, np.int32)
    search = BeamSearch(backend, backend, len(noise_ids), noise_ids)
    steps = [*backend.recorder.steps, *backend.advancer.steps, *search.steps, search.placing_step]
    return program.fitted({rows: [step(rows) for step in steps] for rows in buckets}, report_nothing)


def dump(kernel: Any, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)


def resources(kernel: Any) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"\b(REG|STACK):(\d+)", dump(kernel, "-res-usage"))}


def weight_load_widths(kernel: Any) -> Iterator[int]:
    """Of the loads that a product's loop has under way: the bytes that each thread takes of levels, or of floats."""
    text = kernel.asm["ttgir"]
    layouts = dict(re.findall(r"(#blocked\d*) = #ttg.blocked<{sizePerThread = \[\d+, (\d+)\].*order = \[1, 0\]", text))
    for bits, layout in re.findall(
        r"async_copy_global_to_local .*: tensor<\d+x(?:8|16|32|64)x!tt.ptr<(?:i|bf|f)(\d+)>, (#\w+)>", text
    ):
        if layout in layouts and (bits == "32" or "xi32, #shared" not in text):
            yield int(layouts[layout]) * int(bits) // 8


def product_loops(kernel: Any) -> list[str]:
    """The machine code from the target of each backward branch to that branch, if it multiplies matrices."""
    code = {int(at, 16): line for at, line in re.findall(r"/\*([0-9a-f]{4,})\*/ +(.*);", dump(kernel, "-sass"))}
    jumps = {at: int(match[1], 16) for at, line in code.items() if (match := re.search(r"BRA.* 0x(\w+)", line))}
    loops = (" ".join(code[at] for at in range(start, end, 16)) for end, start in jumps.items())
    return [loop for loop in loops if "MMA" in loop and "EXIT" not in loop]


def faults_of(launch: Launch, capability: int, shows: bool) -> Iterator[str]:
    kernel = launch.compiled()
    used, shared = resources(kernel), kernel.metadata.shared
    if shows:
        print(
            f"  {kernel.name:22}{launch.grid!s:16}{used['REG']:4} registers{shared >> 10:4} KB{launch.stages:2} stages"
        )
    if shared > SHARED_MEMORY[capability]:
        yield f"takes {shared} bytes of shared memory"
    if used["STACK"]:
        yield f"spills {used['STACK']} bytes"
    if launch.kernel is product and min(weight_load_widths(kernel), default=0) < 16:
        yield "does not load its weights ahead, 16 bytes at a time"
    if launch.kernel is product and any(re.search(r"\b(STS|SHFL)", loop) for loop in product_loops(kernel) or ["STS"]):
        yield "moves its weights between threads after unpacking them"


def instruction_of(launch: Launch) -> str:
    """What decides which products are summed together in one instruction."""
    return str(set(re.findall(r"kWidth = \d+|versionMajor = \d+", launch.compiled().asm["ttgir"])) - {"kWidth = 2"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", nargs="+", type=int, choices=SHARED_MEMORY, default=list(SHARED_MEMORY))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rows", nargs="+", type=int, default=[16, 32, 64, CAPACITY.rows], help="sizes of pass")
    parser.add_argument("--verbose", action="store_true", help="list each kernel")
    arguments, faults, seen = parser.parse_args(), list[str](), set[str]()
    for capability in arguments.gpus:
        triton.runtime.driver.set_active(AbsentGpu(capability))
        for name in arguments.models:
            print(where := f"sm_{capability}, {name}", flush=True)
            instructions = defaultdict[int, set[str]](set)
            for rows, launches in launches_of(MODELS[name](), arguments.rows).items():
                for index, launch in enumerate(launches):
                    instructions[index].add(instruction_of(launch))
                    if (kernel := launch.compiled()).hash not in seen:
                        seen.add(kernel.hash)
                        found = faults_of(launch, capability, arguments.verbose)
                        faults += [f"{where}, {rows} rows: launch {index}, {kernel.name}, {fault}" for fault in found]
            faults += [f"{where}: launch {i} sums in {kinds}" for i, kinds in instructions.items() if len(kinds) > 1]
    print(*faults, f"{len(seen)} kernels, {len(faults)} faults", sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
