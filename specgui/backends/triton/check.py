"""Before the kernels are trusted on a GPU, a small random model must give the same logits on them as on eager torch."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import torch

from specgui.backends.base import Backend, Capacity, Segment
from specgui.backends.torch import network as eager
from specgui.backends.torch.backend import TorchBackend
from specgui.backends.triton.backend import TritonBackend
from specgui.backends.triton.network import Network
from specgui.backends.triton.weights import Format, Precision
from specgui.errors import SpecguiError
from specgui.model.config import ModelConfig
from specgui.model.layers import Attention, Layer, Mlp
from specgui.model.weights import HALVED, SHIFTED, Packed, Weight, WeightSource, weights_of
from specgui.sampling.filters import Floats
from specgui.sampling.sampler import SamplingParams
from specgui.system.progress import report_nothing

# Llama 3's size of head and of group. One matrix is in each of the usual formats.
CONFIG = ModelConfig(256, 256, (Layer(Attention(), Mlp(1024)),), 4, 1, 128, 512)
PACKINGS = {"q_proj": 4 | SHIFTED, "k_proj": 4 | SHIFTED, "v_proj": 6 | HALVED, "down_proj": 8}
PROMPT = 260  # tokens: more than one block of attention
CAPACITY = Capacity(context=288, slots=288, chunk=PROMPT, shared_chunk=PROMPT, decode_rows=16)
MOST_ERROR = 0.03  # bfloat16's rounding comes to less than half of this


class RandomWeights(WeightSource):
    """Seeded by their names. A part whose name has a key of `packings` is stored in that packing."""

    def __init__(self, config: ModelConfig, device: torch.device, packings: Mapping[str, int] | None = None) -> None:
        self._shapes = {name: shape for weight in weights_of(config) for name, shape in weight.parts.items()}
        self._device, self._packings = device, packings or {}

    def packing(self, part: str) -> int | None:
        return next((packing for key, packing in self._packings.items() if key in part), None)

    def read_packed(self, part: str) -> Iterator[Packed]:
        (rows, inputs), (bits, group, is_shifted, _) = self._shapes[part], Format.of(self.packing(part))
        random, zero = np.random.default_rng(zlib.crc32(part.encode())), 2 ** (bits - 1)
        numbers = random.normal(0, 1.7 / zero / inputs**0.5, (rows, inputs // 32, 32 // group + is_shifted))
        yield Packed(
            random.integers(-zero, zero, (rows, inputs), np.int8), numbers.astype(np.float16).astype(np.float32)
        )

    def read(self, weight: Weight) -> torch.Tensor:
        return torch.cat([self._unpacked(part) if self.packing(part) else self._floats(part) for part in weight.parts])

    def _floats(self, part: str) -> torch.Tensor:
        generator, shape = torch.Generator(self._device).manual_seed(zlib.crc32(part.encode())), self._shapes[part]
        values = torch.randn(shape, generator=generator, device=self._device)
        return values * shape[1] ** -0.5 if len(shape) == 2 else 1 + 0.1 * values

    def _unpacked(self, part: str) -> torch.Tensor:
        ((levels, numbers),), (_, group, is_shifted, _) = self.read_packed(part), Format.of(self.packing(part))
        scales, shifts = (numbers[..., 0], numbers[..., 1:]) if is_shifted else (numbers, 0)
        values = levels.reshape(len(levels), -1, group) * scales.reshape(len(levels), -1, 1) + shifts
        return torch.from_numpy(values.reshape(levels.shape)).to(self._device)


def require_agreement(device: torch.device, dtype: torch.dtype) -> bool:
    """Returns whether a row's logits were also the same, bit for bit, in a prompt and in a tree."""
    source = RandomWeights(CONFIG, device, PACKINGS)
    network = Network(CONFIG, weights_of(CONFIG), source, CAPACITY, Precision(dtype, "auto"), dtype, device)
    actual, draws = _run(TritonBackend(network).load(source, report_nothing))
    cache = eager.empty_cache(CONFIG, CAPACITY.slots, torch.float32, [device])
    expected, _ = _run(
        TorchBackend(CONFIG, eager.Network(CONFIG, source, device, torch.float32), CAPACITY, cache, 0, "")
    )
    error = float((np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)).max())
    if not error < MOST_ERROR:
        raise SpecguiError(f"Their logits differ from torch's by {error:.0%}.")
    if draws != actual.argmax(1).tolist():
        raise SpecguiError("They drew other tokens than the likeliest.")
    return np.array_equal(actual[2], actual[-1])


def _run(backend: Backend) -> tuple[Floats, list[int]]:
    """A prompt, and then a tree with a branch that repeats the prompt's end."""
    rows, draws, prompt = list[Floats](), list[int](), [7 * place % CONFIG.vocabulary for place in range(PROMPT)]
    guesses = [prompt[-3], 4, prompt[-2], 6, prompt[-1]]
    for segment in (
        Segment.chain([], prompt, range(PROMPT), 3),
        Segment(range(PROMPT - 3), guesses, range(PROMPT, PROMPT + 5), [-1, 0, 0, 1, 2], 5),
    ):
        result = backend.forward([replace(segment, params=SamplingParams(0, 0, temperature=1, top_k=1))])
        rows += [result.logits(row).copy() for row in range(segment.outputs)]
        draws += result.draws.values()
    return np.array(rows), draws
