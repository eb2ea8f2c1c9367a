"""Llama's shapes with no checkpoint, and replies with no tokenizer. It needs only torch, NumPy and Triton."""

import time
from collections.abc import Sequence
from typing import Any

import torch

from specgui.backends.base import Capacity
from specgui.backends.triton.backend import TritonBackend
from specgui.backends.triton.network import Network
from specgui.backends.triton.weights import Precision
from specgui.engine.engine import Engine
from specgui.engine.reply import Decision, Reply, Tally
from specgui.model.config import ModelConfig
from specgui.model.layers import Attention, Layer, Mlp
from specgui.model.rope import Llama3Scaling, Rope
from specgui.model.weights import WeightSource, weights_of
from specgui.sampling.sampler import Sampler, TokenSets

ROPES = (Rope(500000, scaling=Llama3Scaling(8, 1, 4, 8192)),)
LLAMA_8B = ModelConfig(128256, 4096, (Layer(Attention(), Mlp(14336)),) * 32, 32, 8, 128, 8192, ropes=ROPES)
LLAMA_1B = ModelConfig(
    128256, 2048, (Layer(Attention(), Mlp(8192)),) * 16, 32, 8, 64, 8192, tied_head=True, ropes=ROPES
)
CAPACITY = Capacity(context=8192, slots=8256, chunk=512, shared_chunk=512, decode_rows=64)


def allocate(
    config: ModelConfig,
    device: torch.device,
    precision: Precision,
    source: WeightSource | None = None,
    cache_dtype: torch.dtype | None = None,
    capacity: Capacity = CAPACITY,
) -> TritonBackend:
    shape = config, weights_of(config), source, capacity
    return TritonBackend(Network(*shape, precision, cache_dtype or precision.dtype, device))


class BareSettings:
    """Stands in for `Settings`, which needs pydantic. It samples as that does, and whatever is not named is off."""

    temperature, top_p = 0.7, 0.95
    tfs = typical = repetition_penalty = 1
    acceptance = "match"

    def __init__(self, **values: Any) -> None:
        vars(self).update(values)

    def __getattr__(self, name: str) -> int:
        return 0


class Written:
    """A reply, started on an engine."""

    def __init__(self, engine: Engine, prompt: Sequence[int], **settings: Any) -> None:
        self.tokens: list[int] = []
        self.moments: list[float] = []
        self.tally, self._engine = Tally(), engine
        bare: Any = BareSettings(**settings)
        sampler = Sampler(bare, 1, 0, prompt, engine.target.config.vocabulary, TokenSets())
        engine.add(Reply(prompt, sampler, self, self.tally, namespace=object()))

    def finished(self) -> "Written":
        while self._engine.replies:
            self._engine.step()
        return self

    def on_prompt(self, computed: int, total: int, place: int = 0) -> None:
        pass

    def on_token(self, decision: Decision) -> bool:
        self.tokens.append(decision.token)
        self.moments.append(time.perf_counter())
        return False

    def on_end(self, reason: Any) -> None:
        if isinstance(reason, Exception):
            raise reason
