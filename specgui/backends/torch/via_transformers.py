"""Any other causal model, run by transformers as a pass of our own loop. Its own code is never run."""

import importlib.util
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from specgui.backends.base import Segment
from specgui.backends.factory import HeadModel, Model
from specgui.backends.torch import devices
from specgui.backends.torch.backend import TorchBackend
from specgui.backends.torch.factory import TorchFactory
from specgui.backends.torch.network import Inputs, empty_states
from specgui.errors import SpecguiError, how_to_install
from specgui.model.config import ModelConfig
from specgui.model.config_values import refuse_quantized
from specgui.model.formats.checkpoint import TensorFile, listing
from specgui.model.formats.huggingface import HARMLESS
from specgui.model.formats.stored import SINGLE, Stored
from specgui.model.layers import Attention, Layer, Mlp
from specgui.settings import ModelOptions
from specgui.system.files import read_json_object
from specgui.system.memory import is_out_of_memory
from specgui.system.progress import Report

OURS_ONLY = """quantize draft_quantize compile compile_prefill attention cache_dtype kernels rope_scale rope_alpha
    draft_rope_scale draft_rope_alpha experts_per_token tensor_parallel gpu_split lora""".split()
# Local attention that goes by a key's place in the cache, which a short trial would not reveal.
INDEXED_ATTENTION = ("window_size", "attention_chunk_size")
SLOW = "transformers cannot share this architecture's cache, so each token recomputes the whole text, which is slow."


class TransformersFactory(TorchFactory):
    takes_pictures = False
    smaller_formats = ()

    def __init__(self, options: ModelOptions) -> None:
        if not importlib.util.find_spec("transformers"):
            raise SpecguiError(f"--backend transformers needs that library. {how_to_install('transformers')}")
        given = options.model_dump(exclude_defaults=True)
        if name := next((name for name in OURS_ONLY if given.get(name) not in (None, False, "none")), None):
            raise SpecguiError(f"--{name.replace('_', '-')} does not apply to --backend transformers. Leave it out.")
        super().__init__(options)

    def read_config(self, stored: Stored) -> ModelConfig:
        """Only the vocabulary, the context and the window are used; the rest tells roughly how large it is."""
        from transformers import AutoConfig

        if stored.format not in SINGLE:
            raise SpecguiError(f"--backend transformers does not read {stored.format} files. Leave it out.")
        stored.refuse_head()
        if stored.scheme:
            raise SpecguiError(f"--backend transformers does not read {stored.scheme.name} weights. Leave it out.")
        refuse_quantized(read_json_object(stored.folder / "config.json"))
        text = _explained(AutoConfig.from_pretrained, stored).get_text_config()

        def number(name: str, default: int) -> int:
            return value if isinstance(value := getattr(text, name, None), int) and value > 0 else default

        hidden, heads = number("hidden_size", 64), number("num_attention_heads", 1)
        shape = heads, number("num_key_value_heads", heads), hidden // heads
        context, window = number("max_position_embeddings", 2048), number("sliding_window", 0)
        # Past this length LongRoPE changes its factors in mid-reply, which would spoil the keys that are cached.
        if (rope := getattr(text, "rope_parameters", None) or {}).get("rope_type") == "longrope":
            context = min(context, rope.get("original_max_position_embeddings") or context)
        layers = (Layer(Attention(window=window), Mlp(number("intermediate_size", hidden))),) * number(
            "num_hidden_layers", 1
        )
        is_gemma = "gemma" in text.model_type
        return ModelConfig(text.vocab_size, hidden, layers, *shape, context, overflows_float16=is_gemma)

    def memory_needed(self, model: Model) -> int:
        if isinstance(model, HeadModel):
            return super().memory_needed(model)
        files = [TensorFile(path) for path in model.stored.paths] if model.stored.is_whole else []
        weights = sum(torch.Size(shape).numel() for file in files for shape in file.shapes.values())
        config, slots = model.config, model.capacity.slots
        return (weights + config.cache_values(slots) + config.state_values(slots)) * self.dtype_of(model).itemsize

    def check_options(self, model: Model) -> None:
        if not isinstance(model, HeadModel) and model.capacity.context > model.config.trained_context:
            raise SpecguiError(f"{model.name} has {model.config.trained_context} positions. Lower --context.")

    def check_weights(self, model: Model) -> None:
        if isinstance(model, HeadModel):
            return super().check_weights(model)
        for path in model.stored.paths:
            TensorFile(path)
        return self._note_fallbacks(model)

    def build(self, model: Model, report: Report) -> TorchBackend:
        from transformers import AutoModelForCausalLM

        self.claim_thread()
        report("Reading weights", None)
        load, dtype = AutoModelForCausalLM.from_pretrained, self.dtype_of(model)
        network, outcome = _explained(load, model.stored, dtype=dtype, weights_only=True, output_loading_info=True)
        if missing := sorted(outcome["missing_keys"]):
            raise SpecguiError(f"The weights of {model.name} lack {missing[0]}. Name a model that writes text.")
        if unread := [name for name in outcome["unexpected_keys"] if not HARMLESS.search(name)]:
            self.notices.append(f"{model.name} has {listing(unread)}, which transformers leaves out.")
        network = network.to(self.device).eval()
        tokens = torch.zeros((model.capacity.slots + 1, 2), dtype=torch.int64, device=self.device)
        cache = [tokens, *empty_states(model.config, model.capacity.slots, dtype, [self.device])]
        weight_bytes = sum(weight.nbytes for weight in network.parameters())
        description = f"{devices.name_of(dtype)}, transformers on {self.device}"
        recomputing, caching = (
            TorchBackend(
                model.config, kind(network, model.config.kept_states), model.capacity, cache, weight_bytes, description
            )
            for kind in (Recomputing, Caching)
        )
        if not any(hasattr(network.config, name) for name in INDEXED_ATTENTION) and _agree(recomputing, caching):
            return caching
        self.notices.append(SLOW)
        return recomputing


def _explained(load: Any, stored: Stored, **options: Any) -> Any:
    from transformers.utils import logging

    logging.disable_progress_bar()
    try:
        return load(stored.folder, trust_remote_code=False, local_files_only=True, **options)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        if "trust_remote_code" in str(error):
            raise SpecguiError(f"{stored.folder} needs its own code, which is never run. Choose another.") from error
        cause = str(error).strip().partition("\n")[0][:300]
        raise SpecguiError(f"transformers cannot load {stored.folder} as a causal model ({cause}).") from error


def _agree(slow: TorchBackend, fast: TorchBackend) -> bool:
    """Whether the model honours our positions and masks, tried on a tree in scattered slots."""
    passes = [
        Segment.chain([], [5, 6, 7], [9, 2, 4], 1),
        Segment([9, 2, 4], range(8, 13), [0, 1, 3, 5, 6], [-1, 0, 0, 0, 1], 5),
    ]
    try:
        results = [[backend.forward([segment]) for segment in passes][-1] for backend in (slow, fast)]
    except Exception as error:  # an architecture that does not can fail in any way
        if is_out_of_memory(error):
            raise
        return False
    expected, actual = (torch.stack([torch.from_numpy(r.logits(row)) for row in range(5)]) for r in results)
    tolerance = 1e-3 if "float32" in fast.description else 5e-2
    return bool((expected - actual).norm() < tolerance * (expected - expected.mean(1, keepdim=True)).norm())


def _keep(result: Any, layers: Sequence[int], cache: list[Tensor], slots: Tensor) -> None:
    for layer, table in zip(layers, cache[1:], strict=True):
        table[slots] = result.hidden_states[layer][0].to(table.dtype)


class Recomputing:
    """Right for any causal model: a slot holds only its token and position, and each output is worked out afresh."""

    def __init__(self, network: Any, kept_states: Sequence[int]) -> None:
        self._network, self._kept_states = network, kept_states

    def __call__(self, inputs: tuple[Tensor, ...], cache: list[Tensor]) -> Tensor:
        given, rows = Inputs(*inputs), []
        cache[0][given.slots] = torch.stack([given.tokens, given.mask.sum(1)], 1)
        for output in given.outputs:
            slots = given.visible[given.mask[output]]
            slots = slots[cache[0][slots, 1].argsort()]
            result = self._network(
                cache[0][slots, 0][None], use_cache=False, output_hidden_states=bool(self._kept_states)
            )
            _keep(result, self._kept_states, cache, slots)
            rows.append(result.logits[0, -1])
        return torch.stack(rows).float()


class Caching:
    """Keeps the model's keys and values in our slots, by standing in for its cache's `update`."""

    def __init__(self, network: Any, kept_states: Sequence[int]) -> None:
        self._network, self._kept_states = network, kept_states
        self._layers: dict[int, list[Tensor]] = {}
        # transformers is renaming this argument.
        self._cache_name = "cache" if "cache" in inspect.signature(network.forward).parameters else "past_key_values"

    def __call__(self, inputs: tuple[Tensor, ...], cache: list[Tensor]) -> Tensor:
        from transformers import DynamicCache

        given, network = Inputs(*inputs), self._network

        def update(keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, ...]:
            if layer not in self._layers:
                self._layers[layer] = [x.new_zeros(1, x.shape[1], len(cache[0]), x.shape[3]) for x in (keys, values)]
            for stored, new in zip(self._layers[layer], (keys, values), strict=True):
                stored[:, :, given.slots] = new
            return tuple(stored[:, :, given.visible] for stored in self._layers[layer])

        def additive(mask: Tensor) -> Tensor:
            return torch.where(mask, 0, torch.finfo(network.dtype).min).to(network.dtype)[None, None]

        slots: Any = DynamicCache()
        slots.update = update
        mask: Any = additive(given.mask if given.near is None else given.near)
        if given.near is not None and getattr(network.config.get_text_config(), "layer_types", None):
            mask = {"full_attention": additive(given.mask), "sliding_attention": mask}
        positions = given.mask.sum(1)[None] - 1
        result = network(
            given.tokens[None],
            attention_mask=mask,
            position_ids=positions,
            logits_to_keep=given.outputs,
            output_hidden_states=bool(self._kept_states),
            **{self._cache_name: slots},
        )
        _keep(result, self._kept_states, cache, given.slots)
        return result.logits[0].float()
