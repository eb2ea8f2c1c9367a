"""The torch back end. Guesses stay on the device, and a step reads back once: its draws and guesses."""

import logging
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from specgui.backends.base import Backend, Capacity, Result, Segment, links_of
from specgui.backends.torch import sampling
from specgui.backends.torch.batch import DECODE_ROWS, Buckets, HostBatch, Shape, upload
from specgui.backends.torch.network import Inputs, Pass, slot_bytes_in
from specgui.errors import CancelledError, SpecguiError
from specgui.model.config import ModelConfig
from specgui.model.lora import Adapters
from specgui.model.weights import weights_of
from specgui.sampling.sampler import SamplingParams
from specgui.system import machine
from specgui.system.memory import is_out_of_memory
from specgui.system.progress import Report

log = logging.getLogger(__name__)

KERNELS = {"flash": SDPBackend.FLASH_ATTENTION, "efficient": SDPBackend.EFFICIENT_ATTENTION, "math": SDPBackend.MATH}


def attention_kernel(name: str) -> AbstractContextManager[object]:
    # `auto` leaves out cuDNN's kernel, which plans anew for each length, and so for each token.
    return sdpa_kernel(list(KERNELS.values()) if name == "auto" else KERNELS[name])


def peak_memory_of(device: torch.device) -> int:
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else machine.peak_memory()


class TorchBackend(Backend):
    def __init__(
        self,
        config: ModelConfig,
        network: Pass,
        capacity: Capacity,
        cache: list[Tensor],
        weight_bytes: int,
        description: str,
        attention: str = "auto",
    ) -> None:
        self.config, self.capacity, self.weight_bytes, self.description = config, capacity, weight_bytes, description
        self.slot_bytes, device = slot_bytes_in(cache, config), cache[0].device
        # On a CPU the host's samplers are quicker, since they skip the rows that were rejected.
        self.draws_on_device = device.type != "cpu"
        self.device_type = device.type
        self._network, self._cache, self.device, self._attention = network, cache, device, attention
        self._angles = np.hstack(config.angles(capacity.context))
        self._buckets: Buckets | None = None
        self._compiled: Pass = network

    def compile(self, prefill: bool, report: Report) -> str | None:
        """Compile, and run every bucket so that no request has to. On failure, stay eager and say why."""
        from specgui.backends.torch.compiler import compiled, warming_up

        started, buckets = time.perf_counter(), Buckets.covering(self.capacity, prefill)
        shapes, batch = buckets.shapes(), HostBatch([Segment.chain([], [0], [0], 1)])
        try:
            self._compiled = compiled(self._network, self._cache)
            with warming_up():
                for index, shape in enumerate(shapes):
                    report("Compiling", index / len(shapes))
                    # A CUDA graph is recorded on its second run, and replayed from the third.
                    for _ in range(3 if self.device.type == "cuda" else 1):
                        self._call(self._compiled, batch, shape, None)
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, CancelledError):
                raise
            log.debug("Compiling failed", exc_info=True)
            cause = str(error).strip().partition("\n")[0][:300]
            return f"Compiling failed, so decoding is eager and slower ({type(error).__name__}: {cause})."
        self._buckets, self.description = buckets, self.description.removesuffix(", compiled") + ", compiled"
        log.info("Compiled in %.1f s", time.perf_counter() - started)
        return None

    def adapt(self, adapters: Adapters | None, report: Report) -> None:
        if not hasattr(self._network, "adapt"):
            raise SpecguiError(
                "LoRA needs a built-in family that is not exported. Merge the adapter with peft instead."
            )
        self._network.adapt(adapters.weights_for(weights_of(self.config)) if adapters else [], adapters)
        self._compile_again(report)

    def forward(self, segments: Sequence[Segment], held: object = None) -> Result:
        assert held is None or isinstance(held, Tensor)
        logits, drawn_rows, pending = self.launch(segments, held)
        values = pending.tolist()  # the step's one wait for the device
        draws = dict(zip(drawn_rows, values, strict=False))
        return Result(lambda output: logits[output].cpu().numpy(), draws, values[len(drawn_rows) : -1])

    @torch.no_grad()
    def launch(self, segments: Sequence[Segment], held: Tensor | None) -> tuple[Tensor, list[int], Tensor]:
        """Queue a pass and its draws. Returns logits, the outputs drawn for, and what to read back."""
        batch = HostBatch(segments)
        logits = self.run(batch, held)
        params = _params_by_output(segments, batch) if self.draws_on_device else {}
        parts = [] if held is None else [held]
        if params:
            rows = logits if len(params) == len(logits) else logits[upload(np.array(list(params)), self.device)]
            parts.insert(0, sampling.draw(rows, list(params.values())))
        # Never empty, so that reading it always waits for the pass, and the engine can time it.
        return logits, list(params), torch.cat([*parts, logits.new_zeros(1, dtype=torch.int64)])

    def run(self, batch: HostBatch, held: Tensor | None) -> Tensor:
        """Queue a pass. Its logits stay on the device."""
        shape = None if batch.has_embeddings or not self._buckets else self._buckets.around(batch.shape)
        # An exported model cannot take an empty dimension.
        plain = batch.shape._replace(outputs=max(1, batch.shape.outputs))
        logits = self._call(self._compiled if shape else self._network, batch, shape or plain, held)
        return logits[: batch.shape.outputs]

    @torch.no_grad()
    def advance(self, segments: Sequence[Segment]) -> None:
        batch = HostBatch(segments)
        self._network.advance(self._uploaded(batch, batch.shape), self._cache)  # type: ignore[attr-defined]

    def states(self, slots: Sequence[int]) -> list[Tensor]:
        places, tables = np.array(slots, np.int64), self._cache[len(self._cache) - len(self.config.kept_states) :]
        return [table[upload(places, table.device)].to(self.device) for table in tables]

    def padded_rows(self, rows: int) -> int:
        shape = self._buckets and self._buckets.around(Shape(rows, 1, 1))
        return shape.rows if shape else rows

    def peak_memory(self) -> int:
        return peak_memory_of(self.device)

    def close(self) -> None:
        del self._network, self._compiled, self._cache

    def _compile_again(self, report: Report) -> None:
        buckets, self._buckets = self._buckets, None
        if buckets and (failure := self.compile(buckets.rows[-1] > DECODE_ROWS, report)):
            log.warning("%s", failure)

    @torch.no_grad()
    def _call(self, network: Pass, batch: HostBatch, shape: Shape, held: Tensor | None) -> Tensor:
        tokens, *rest = self._uploaded(batch, shape)
        if held is not None and batch.tokens.min() < 0:
            tokens = torch.where(tokens < 0, held[(-1 - tokens).clamp_min(0)], tokens)
        return self._invoke(network, (tokens, *rest))

    def _uploaded(self, batch: HostBatch, shape: Shape) -> tuple[Tensor, ...]:
        window = self.config.window or (self.capacity.context if self.cells else 0)
        arrays = batch.padded(shape, self.config, self._angles, self.capacity.slots, window)
        links = [torch.from_numpy(links_of(batch.segments))] if self.cells else []  # these stay on the host
        positions = [upload(batch.visible_positions(), self.device)] if self.config.indexers else []
        inputs = [*(upload(array, self.device) for array in arrays), *links, *positions]
        if batch.has_embeddings:
            inputs += [torch.empty(0, device=self.device)] * (Inputs._fields.index("patched") - len(inputs))
            inputs += [upload(array, self.device) for array in batch.embedded()]
        return tuple(inputs)

    def _invoke(self, network: Pass, inputs: tuple[Tensor, ...]) -> Tensor:
        with attention_kernel(self._attention):
            return network(inputs, self._cache)


def _params_by_output(segments: Sequence[Segment], batch: HostBatch) -> dict[int, SamplingParams]:
    params = {}
    for segment, end in zip(segments, accumulate(segment.outputs for segment in segments), strict=True):
        outputs = range(end - segment.outputs, end)
        is_plain = segment.params and segment.params.bias is None and segment.params.allowed is None
        for output in outputs if is_plain else ():
            depth = batch.positions[batch.outputs[output]] - batch.positions[batch.outputs[outputs[0]]]
            assert segment.params
            params[output] = replace(segment.params, position=segment.params.position + depth)
    return params
