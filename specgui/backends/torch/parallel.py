"""Tensor parallelism. Rank 0 decides everything; the others are told each pass, and run their share of it."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from specgui.backends.factory import Model
from specgui.backends.torch import ranks
from specgui.backends.torch.backend import TorchBackend, attention_kernel
from specgui.backends.torch.factory import TorchFactory
from specgui.backends.torch.network import Network, Pass, empty_cache
from specgui.errors import SpecguiError
from specgui.model.lora import Adapters
from specgui.model.shards import Shard, shard_config
from specgui.model.weights import Part, weights_of
from specgui.settings import Quantization
from specgui.system.memory import OUT_OF_MEMORY, is_out_of_memory
from specgui.system.progress import Report, report_nothing

INPUT_TYPES: tuple[torch.dtype, ...] = (
    torch.int64,
    torch.float32,
    torch.int64,
    torch.int64,
    torch.bool,
    torch.int64,
    torch.bool,
)
INPUT_TYPES += (torch.int32, torch.int64, torch.int64, torch.float32)


class ParallelFactory(TorchFactory):
    """The target is cut up among the ranks. A draft runs whole, on rank 0."""

    def quantization(self, model: Model) -> Quantization:
        wanted = super().quantization(model)
        if wanted != "auto" or model.is_draft:
            return wanted
        # A cut may fall inside a group.
        return "int8" if (source := model.known_source) and source.may_be_narrowed else "none"

    def memory_needed(self, model: Model) -> int:
        whole = super().memory_needed(model)
        if model.is_draft or model.stored.format == "export":
            return whole
        shard_config(model.config, 0, self.options.tensor_parallel)
        ends = self._part_memory(model, Part(range(0), True))
        # Ranks on a CPU may all share this machine's memory.
        return whole if self.device.type == "cpu" else ends + (whole - ends) // self.options.tensor_parallel

    def _backend(self, model: Model, description: str, report: Report) -> TorchBackend:
        if model.is_draft:
            return super()._backend(model, description, report)
        return ParallelBackend(self, model, f"{description}{self.options.tensor_parallel} ranks", report)


class Share:
    """One rank's weights and cache. Only rank 0 needs logits, so only it has the head."""

    def __init__(self, factory: TorchFactory, model: Model, session: ranks.Session, report: Report) -> None:
        self._whole, self._session, cut = model.config, session, (model.config, session.rank, session.count)
        config, part = shard_config(*cut), Part(range(model.config.layer_count), session.rank == 0)
        formats = factory.device, factory.dtype_of(model), factory.quantization(model)
        self.network = Network(config, Shard(model.source, *cut), *formats, report, part, session.sum_ranks)
        self.cache = empty_cache(config, model.capacity.slots, factory.cache_dtype(model), self.network.layer_devices)

    def adapt(self, adapters: Adapters | None) -> None:
        source = adapters and Shard(adapters, self._whole, self._session.rank, self._session.count)
        self.network.adapt(adapters.weights_for(weights_of(self._whole)) if adapters else [], source)


def together(session: ranks.Session, step: Callable[[], Any]) -> Any:
    """Every rank takes a step that may fail. If any does, all raise."""
    result, failure = None, None
    try:
        result = step()
    except Exception as error:
        failure = OUT_OF_MEMORY if is_out_of_memory(error) else str(error) or type(error).__name__
    if errors := session.outcomes(failure):
        raise SpecguiError(errors[0])
    return result


class ParallelBackend(TorchBackend):
    def __init__(self, factory: TorchFactory, model: Model, description: str, report: Report) -> None:
        report("Starting the ranks", None)
        count, on_gpus = factory.options.tensor_parallel, factory.device.type == "cuda"
        self._ranks = ranks.Ranks(count, on_gpus)
        assert self._ranks.session
        self._session = self._ranks.session
        with ExitStack() as on_failure:
            on_failure.callback(self._ranks.close)
            with self._ranks.guarded():
                given = {"model": model.name, "draft": "none", "lora": [], "context": model.capacity.context}
                given["cache_tokens"] = model.capacity.cache_tokens  # which was sized by this rank's memory
                given["quantize"] = model.quantize  # likewise
                ranks.broadcast({"do": "load", "options": factory.options.model_dump(mode="json") | given})
                self._share = together(self._session, partial(Share, factory, model, self._session, report))
            on_failure.pop_all()
        network, cache = self._share.network, self._share.cache
        weight_bytes, attention = count * network.weight_bytes, factory.options.attention
        super().__init__(model.config, network, model.capacity, cache, weight_bytes, description, attention)

    def adapt(self, adapters: Adapters | None, report: Report) -> None:
        with self._ranks.guarded():
            ranks.broadcast({"do": "adapt", "lora": adapters.entries if adapters else []})
            together(self._session, partial(self._share.adapt, adapters))
        self._compile_again(report)

    def close(self) -> None:
        self._ranks.close()
        del self._share
        super().close()

    def _invoke(self, network: Pass, inputs: tuple[Tensor, ...]) -> Tensor:
        with self._ranks.guarded():
            shapes = [tensor.shape for tensor in inputs]
            ranks.broadcast({"do": "pass", "shapes": shapes, "compiled": network is not self._network})
            self._session.share([tensor for tensor in inputs if tensor.numel()])
            return super()._invoke(network, inputs)


@torch.no_grad()
def follow(session: ranks.Session, prepare: Callable[[dict[str, Any]], tuple[TorchFactory, Model]]) -> None:
    """Do as rank 0 says, until it unloads the model. `prepare` makes a model of the options."""
    from specgui.backends.torch import compiler

    def load(options: dict[str, Any]) -> tuple[TorchFactory, Model, Share]:
        factory, model = prepare(options)
        factory.claim_thread()
        return factory, model, Share(factory, model, session, report_nothing)

    def adapt(entries: list[str]) -> None:
        share.adapt(Adapters(entries, model.config, report_nothing) if entries else None)

    compiled: Pass | None = None
    while (order := ranks.broadcast())["do"] != "unload":
        try:
            if order["do"] == "load":
                factory, model, share = together(session, partial(load, order["options"]))
            elif order["do"] == "adapt":
                together(session, partial(adapt, order["lora"]))
        except SpecguiError:
            continue  # rank 0 reports it
        if order["do"] == "pass":
            kinds = zip(order["shapes"], INPUT_TYPES, strict=False)
            inputs = tuple(torch.empty(shape, dtype=kind, device=factory.device) for shape, kind in kinds)
            session.share([tensor for tensor in inputs if tensor.numel()])
            with attention_kernel(factory.options.attention):
                if order["compiled"]:
                    compiled = compiled or compiler.compiled(share.network, share.cache)
                    with compiler.warming_up():
                        compiled(inputs, share.cache)
                else:
                    share.network(inputs, share.cache)
    session.leave()
