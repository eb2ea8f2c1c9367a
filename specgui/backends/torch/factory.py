"""Makes torch back ends from the model options: on one device, or with the layers split over several."""

from collections.abc import Sequence

import torch

from specgui.backends.factory import WORKING_MEMORY, HeadModel, Model
from specgui.backends.torch import devices, exporting, linear, split
from specgui.backends.torch.backend import TorchBackend
from specgui.backends.torch.device_factory import DeviceFactory
from specgui.backends.torch.head import TorchHead
from specgui.backends.torch.network import Network, empty_cache, why_not_compiled
from specgui.errors import SpecguiError
from specgui.model.weights import Part
from specgui.settings import ModelOptions, Quantization
from specgui.system import machine
from specgui.system.progress import Report


class TorchFactory(DeviceFactory):
    smaller_formats: tuple[Quantization, ...] = ("int8", "int4")
    keeps_packings = False

    def __init__(self, options: ModelOptions) -> None:
        super().__init__(options)
        self._has_int4 = all(map(devices.has_int4_kernel, self.used))
        if not self._has_int4:
            self.bytes_per_weight["int4"] = self.bytes_per_weight["int8"]
        self._beside_target = 0  # bytes that the draft takes on the first device
        if options.gpu_split and (options.tensor_parallel > 1 or options.compile or options.compile_prefill):
            raise SpecguiError("--gpu-split cannot go with --tensor-parallel or compiling. Leave one out.")
        if options.compile_prefill and options.compile is False:
            raise SpecguiError("--compile-prefill compiles decoding too. Leave out that, or --no-compile.")
        if options.cache_dtype == "8bit" and self.device.type == "mps":
            raise SpecguiError("mps has no FP8, which --cache-dtype 8bit needs. Leave it out, or use --device cpu.")
        if "int6" in (options.quantize, options.draft_quantize):
            raise SpecguiError(
                "int6 exists only on the CPU kernels and on Triton. Use int8 or int4 on the torch back end."
            )

    def quantization(self, model: Model) -> Quantization:
        return "int8" if self._lacks_int4_for(model) else super().quantization(model)

    def memory_needed(self, model: Model) -> int:
        if model.stored.format == "export":
            return exporting.memory_needed(model)
        return self._part_memory(model, Part.whole(model.config))

    def require_memory(self, models: Sequence[Model], reclaimable: int) -> None:
        if not self.options.gpu_split:
            return super().require_memory(models, reclaimable)
        self._beside_target = sum(map(self.memory_needed, models[1:]))
        self._plan(models[0], reclaimable)
        return None

    def spare_memory(self, models: Sequence[Model], reclaimable: int) -> int:
        if not self.options.gpu_split:
            return super().spare_memory(models, reclaimable)
        rooms = split.rooms_for(self.options.gpu_split, [free for _, free in devices.gpu_rooms()], WORKING_MEMORY)
        # A larger cache must not push a layer off the GPUs, and each may leave nearly a layer's room unused.
        unused = len(rooms) * self._part_memory(models[0], Part(range(1), False))
        return sum(rooms) - unused - sum(map(self.memory_needed, models))

    def check_options(self, model: Model) -> None:
        if model.stored.format == "export":
            exporting.check(model, self.options, self.device)
            return
        if (self.options.compile or self.options.compile_prefill) and (obstacle := why_not_compiled(model.config)):
            raise SpecguiError(f"{model.name} cannot be compiled: {obstacle}. Leave that option out.")
        if self.options.gpu_split and not (model.is_draft or model.config.layers_stand_alone):
            raise SpecguiError(f"The layers of {model.name} share too much to be split. Leave out --gpu-split.")
        attention, dtype = self.options.attention, self.dtype_of(model)
        if not devices.has_attention_kernel(attention, self.device, dtype, model.config.largest_head):
            raise SpecguiError(
                f"torch has no {attention} attention kernel that takes a mask on {self.device.type} "
                f"in {devices.name_of(dtype)}, and draft trees need one. Use --attention auto or math."
            )

    def check_weights(self, model: Model) -> None:
        if model.stored.format == "export":
            return
        super().check_weights(model)

    def build(self, model: Model, report: Report) -> TorchBackend:
        self.claim_thread()
        if model.stored.format == "export":
            return exporting.open_package(model, self.device)
        backend = self._backend(model, f"{self._formats_of(model)}, torch on ", report)
        if self._compiles(model) and (failure := backend.compile(self.options.compile_prefill, report)):
            self.notices.append(failure)
        return backend

    def build_head(self, model: HeadModel, report: Report) -> TorchHead:
        formats = self.device, self.dtype_of(model.target), self.quantization(model)
        network = Network(model.config, model.source, *formats, report, listed=model.weights())
        cache = empty_cache(model.config, model.capacity.slots, self.cache_dtype(model.target), network.layer_devices)
        return TorchHead(model, network, cache, self.options.attention)

    def network(self, model: Model, report: Report) -> Network:
        return Network(model.config, model.source, self.device, self.dtype_of(model), self.quantization(model), report)

    def _backend(self, model: Model, description: str, report: Report) -> TorchBackend:
        is_split = self.options.gpu_split and not model.is_draft
        network = self._split_network(model, report) if is_split else self.network(model, report)
        cache = empty_cache(model.config, model.capacity.slots, self.cache_dtype(model), network.layer_devices)
        description += " and ".join(dict.fromkeys(map(str, network.layer_devices)))
        attention = self.options.attention
        return TorchBackend(model.config, network, model.capacity, cache, network.weight_bytes, description, attention)

    def _lacks_int4_for(self, model: Model) -> bool:
        if self._has_int4:
            return False
        wanted, source = super().quantization(model), model.known_source
        return any(linear.needs_int4_kernel(weight, wanted, source) for weight in model.weights())

    def _note_fallbacks(self, model: Model) -> None:
        super()._note_fallbacks(model)
        if self._lacks_int4_for(model):
            self.notices.append(
                f"torch has no 4-bit kernel for this GPU, so {model.name} runs with int8 weights, in more memory."
            )
        elif model.quantize == "auto" and self._widens_to_floats(model):
            self.notices.append(
                f"torch cannot keep all the levels of {model.name} packed, so it widens them to "
                f"{devices.name_of(self.dtype_of(model))}, in more memory. --quantize int8 takes less, and rounds them."
            )

    def _widens_to_floats(self, model: Model) -> bool:
        source, quantize = model.known_source, self.quantization(model)
        layers = (weight for weight in model.weights() if weight.kind != "embedding")
        return source is not None and any(linear.is_widened(weight, quantize, source) for weight in layers)

    def _compiles(self, model: Model) -> bool:
        # A compiled pass would read every expert, and one CUDA graph cannot span devices.
        config = model.config
        usual = self.device.type == "cuda" and not (config.experts or config.recurrences or self.options.gpu_split)
        return self.options.compile_prefill or (usual if self.options.compile is None else self.options.compile)

    def _part_memory(self, model: Model, part: Part) -> int:
        dtype, quantize, source = self.dtype_of(model), self.quantization(model), model.known_source
        weights = sum(linear.bytes_of(w, dtype, quantize, source) for w in model.weights(part))
        cache = model.config.cache_values(model.capacity.slots) * self.cache_dtype(model).itemsize
        cache += model.config.state_values(model.capacity.slots) * dtype.itemsize
        cache += 4 * sum(model.config.recurrent_values(model.capacity.slots).values())
        return weights + cache * len(part.layers) // model.config.layer_count

    def _plan(self, model: Model, reclaimable: int = 0) -> list[tuple[torch.device, Part]]:
        assert self.options.gpu_split
        gpus = devices.gpu_rooms()
        rooms = split.rooms_for(self.options.gpu_split, [free for _, free in gpus], WORKING_MEMORY)
        rooms[0] -= self._beside_target
        host_room = machine.available_memory() + reclaimable - WORKING_MEMORY
        evenly, config = self.options.gpu_split == "auto", model.config
        counts = split.plan(config.layer_count, lambda part: self._part_memory(model, part), rooms, host_room, evenly)
        homes = [*(device for device, _ in gpus[: len(rooms)]), torch.device("cpu")]
        if counts[-1] and not reclaimable:
            notice = f"{counts[-1]} of {config.layer_count} layers did not fit the GPUs, and run slowly on the CPU."
            self.notices[:] = [*(other for other in self.notices if "did not fit the GPUs" not in other), notice]
        return [(home, part) for home, part in zip(homes, split.parts_of(counts), strict=True) if part.layers]

    def _split_network(self, model: Model, report: Report) -> split.Stages:
        dtype, quantize = self.dtype_of(model), self.quantization(model)
        whole = model.config, model.source
        return split.Stages([Network(*whole, home, dtype, quantize, report, part) for home, part in self._plan(model)])
