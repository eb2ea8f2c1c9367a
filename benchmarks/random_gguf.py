#!/usr/bin/env python3
"""Writes a GGUF of random weights, with a published model's layer shapes and Q4_K_M's types, for `pass_race.py`.

Needs llama-cpp-python, whose quantizer makes the blocks.
"""

import argparse
import ctypes
import math
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import gguf
import llama_cpp
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

BLOCK, DISTINCT_BLOCKS = 256, 8192
USUAL, QUIET = 0.02, 0.005  # deviations. What a block adds is kept small, so that the router sees the token


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: Type = Type.Q4_K
    size: float = USUAL  # the deviation of quantized weights, and the mean of floats


Keys = dict[str, int | float | list[int]]


def floats(name: str, *shape: int, mean: float = 1) -> Tensor:
    return Tensor(name, shape, Type.F32, mean)


def finer(layer: int, layers: int) -> Type:
    """Q4_K_M gives 6 bits to some tensors of the outer layers, and of every third between."""
    is_inner = layers // 8 <= layer < 7 * layers // 8
    return Type.Q4_K if is_inner and (layer - layers // 8) % 3 != 2 else Type.Q6_K


def attention(hidden: int, queries: int, keys: int, head: int, values: Type) -> Iterator[Tensor]:
    yield from (floats(f"attn_{side}_norm.weight", head) for side in "qk")
    yield Tensor("attn_q.weight", (queries, hidden))
    yield Tensor("attn_k.weight", (keys, hidden))
    yield Tensor("attn_v.weight", (keys, hidden), values)
    yield Tensor("attn_output.weight", (hidden, 4096), size=QUIET)


def qwen3_30b() -> tuple[str, Keys, list[Tensor]]:
    """A third of its 48 layers, so that two engines can hold it at once in 16 GB."""
    layers, hidden, vocabulary, experts, inner = 16, 2048, 151936, 128, 768
    keys: Keys = {"block_count": layers, "embedding_length": hidden, "vocab_size": vocabulary}
    keys |= {"attention.head_count": 32, "attention.key_length": 128, "attention.value_length": 128}
    keys |= {"feed_forward_length": 6144, "expert_feed_forward_length": inner}
    keys |= {"expert_count": experts, "expert_used_count": 8}
    tensors = [
        Tensor("token_embd.weight", (vocabulary, hidden), size=1),
        Tensor("output.weight", (vocabulary, hidden), Type.Q6_K),
        floats("output_norm.weight", hidden),
    ]
    for index in range(layers):
        own = [
            *(floats(f"{block}_norm.weight", hidden) for block in ("attn", "ffn")),
            *attention(hidden, 4096, 512, 128, finer(index, layers)),
            floats("ffn_gate_inp.weight", experts, hidden, mean=0),
            *(Tensor(f"ffn_{kind}_exps.weight", (experts, inner, hidden)) for kind in ("gate", "up")),
            Tensor("ffn_down_exps.weight", (experts, hidden, inner), finer(index, layers)),
        ]
        tensors += [tensor._replace(name=f"blk.{index}.{tensor.name}") for tensor in own]
    return "qwen3moe", keys, tensors


def delta_net(hidden: int, inputs: Type) -> Iterator[Tensor]:
    yield Tensor("attn_qkv.weight", (8192, hidden), inputs)
    yield Tensor("attn_gate.weight", (4096, hidden))
    yield from (Tensor(f"ssm_{name}.weight", (32, hidden)) for name in ("alpha", "beta"))
    yield floats("ssm_a", 32, mean=-0.2)
    yield floats("ssm_dt.bias", 32, mean=0)
    yield floats("ssm_conv1d.weight", 8192, 4, mean=0.3)
    yield floats("ssm_norm.weight", 128)
    yield Tensor("ssm_out.weight", (hidden, 4096), size=QUIET)


def qwen35_4b() -> tuple[str, Keys, list[Tensor]]:
    layers, hidden, vocabulary, inner = 32, 2560, 248320, 9216
    keys: Keys = {"block_count": layers, "embedding_length": hidden, "vocab_size": vocabulary}
    keys |= {"attention.head_count": 16, "attention.key_length": 256, "attention.value_length": 256}
    keys |= {"feed_forward_length": inner, "rope.dimension_sections": [11, 11, 10, 0], "rope.dimension_count": 64}
    keys |= {"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16, "ssm.time_step_rank": 32}
    keys |= {"ssm.inner_size": 4096, "full_attention_interval": 4}
    tensors = [Tensor("token_embd.weight", (vocabulary, hidden), Type.Q6_K), floats("output_norm.weight", hidden)]
    for index in range(layers):
        fine = finer(index, layers)
        own = [
            *(floats(f"{block}_norm.weight", hidden) for block in ("attn", "post_attention")),
            *(attention(hidden, 8192, 1024, 256, fine) if index % 4 == 3 else delta_net(hidden, fine)),
            *(Tensor(f"ffn_{kind}.weight", (inner, hidden)) for kind in ("gate", "up")),
            Tensor("ffn_down.weight", (hidden, inner), fine, QUIET),
        ]
        tensors += [tensor._replace(name=f"blk.{index}.{tensor.name}") for tensor in own]
    return "qwen35", keys, tensors


SHAPES = {"Qwen3-30B-A3B": qwen3_30b, "Qwen3.5-4B": qwen35_4b}


@cache
def some_blocks(kind: Type, deviation: float) -> NDArray[np.uint8]:
    """Tensors are drawn from these, since quantizing gigabytes would take minutes."""
    library = ctypes.CDLL(str(min((Path(llama_cpp.__file__).parent / "lib").glob("*ggml-base*"))))
    values = np.random.default_rng(0).normal(0, deviation, (DISTINCT_BLOCKS, BLOCK)).astype(np.float32)
    blocks = np.empty((DISTINCT_BLOCKS, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    library.ggml_quantize_chunk(kind, values.ctypes, blocks.ctypes, *map(ctypes.c_int64, (0, *values.shape)), None)
    return blocks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("output", type=Path)
    arguments, random = parser.parse_args(), np.random.default_rng(0)
    architecture, keys, tensors = SHAPES[arguments.shape]()
    keys |= {"context_length": 32768, "attention.head_count_kv": 4}
    keys |= {"rope.freq_base": 1e6, "attention.layer_norm_rms_epsilon": 1e-6}
    writer = gguf.GGUFWriter(arguments.output, architecture)
    writer.add_tokenizer_model("none")
    for key, value in keys.items():
        value_type = gguf.GGUFValueType.UINT32 if isinstance(value, int) else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{architecture}.{key}", value, value_type)
    for name, shape, kind, _ in tensors:
        weights, stored = gguf.GGML_QUANT_SIZES[kind]
        writer.add_tensor_info(name, shape, np.dtype(np.float32), math.prod(shape) // weights * stored, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for _, shape, kind, size in tensors:
        if kind == Type.F32:
            writer.write_tensor_data(random.normal(size, USUAL, shape).astype(np.float32))
        else:
            chosen = random.integers(DISTINCT_BLOCKS, size=math.prod(shape) // BLOCK)
            writer.write_tensor_data(some_blocks(kind, size)[chosen])
    writer.close()


if __name__ == "__main__":
    main()
