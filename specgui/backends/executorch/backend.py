"""The program has one cache, by position. So a slot holds only its token, and the cache follows whichever lane asks."""

from collections.abc import Sequence

import numpy as np

from specgui.backends.base import Backend, Capacity, Result, Rows, Segment
from specgui.backends.executorch.program import Program
from specgui.errors import SpecguiError
from specgui.model.config import ModelConfig
from specgui.model.lora import Adapters
from specgui.sampling.filters import Floats
from specgui.system.progress import Report


class ExecuTorchBackend(Backend):
    description, slot_bytes = "ExecuTorch on cpu", 0

    def __init__(self, program: Program, config: ModelConfig, capacity: Capacity) -> None:
        self.config, self.capacity, self.weight_bytes = config, capacity, program.path.stat().st_size
        self._program, self._tokens = program, np.zeros(capacity.slots, np.int64)
        self._cached: list[int] = []  # the tokens whose keys and values the program has
        self._try_cache()

    def forward(self, segments: Sequence[Segment], held: object = None) -> Result:
        outputs = []
        for segment in segments:
            self._tokens[list(segment.slots)] = segment.tokens
            context, paths = self._tokens[list(segment.context)].tolist(), list[list[int]]()
            for row, (token, parent) in enumerate(zip(segment.tokens, segment.parents, strict=True)):
                paths.append([*(paths[parent] if parent >= 0 else context), token])
                logits = self._logits_after(paths[-1])
                if row >= len(segment.tokens) - segment.outputs:
                    outputs.append(logits)
        return Result(outputs.__getitem__)

    def adapt(self, adapters: Adapters | None, report: Report) -> None:
        if adapters:
            raise NotImplementedError("loading refuses adapters for a program")

    def states(self, slots: Sequence[int]) -> list[Rows]:
        return []

    def close(self) -> None:
        del self._program

    def _logits_after(self, tokens: list[int]) -> Floats:
        """Writing at a position takes the place of all that was cached from there on."""
        shared = min(len(self._cached), len(tokens) - 1)
        if self._cached[:shared] != tokens[:shared]:
            shared = next(place for place in range(shared) if self._cached[place] != tokens[place])
        del self._cached[shared:]
        for position in range(shared, len(tokens)):
            logits = self._program.step(tokens[position], position)
            self._cached.append(tokens[position])
        return logits

    def _try_cache(self) -> None:
        """A file need not say how long its cache is, nor that it has one which can be wound back."""
        name, context = self._program.path.name, self.capacity.context
        try:
            first, other, again = (self._logits_after([start, 2]) for start in (0, 1, 0))
        except RuntimeError as error:
            raise SpecguiError(f"{name} cannot take one token at a time. Export it as torchchat does.") from error
        if np.array_equal(first, other) or not np.allclose(first, again, atol=1e-3):
            raise SpecguiError(f"{name} has no KV cache that goes by position. Export it as torchchat does.")
        try:
            self._program.step(0, context - 1)
        except RuntimeError as error:
            raise SpecguiError(
                f"The cache in {name} is shorter than {context:,} tokens. Give its length as --context."
            ) from error
