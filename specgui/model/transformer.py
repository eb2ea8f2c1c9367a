"""The transformer, defined once over a handful of operations.

The torch back end carries the operations out. The CPU back end records them, and replays the
record in C.
"""

from dataclasses import dataclass
from typing import Protocol, TypeVar

from specgui.model.config import ModelConfig

Rows = TypeVar("Rows")


class Operations(Protocol[Rows]):
    """Each acts on the rows of one flat batch. Weights are named as in `weights_of`."""

    def embed(self, weight: str) -> Rows: ...

    def norm(self, x: Rows, weight: str) -> Rows:
        """RMSNorm."""

    def linear(self, x: Rows, weight: str, residual: Rows | None = None) -> Rows: ...

    def rotate(self, qkv: Rows) -> Rows:
        """Apply RoPE to the query and key heads."""

    def attend(self, qkv: Rows, layer: int) -> Rows:
        """Store each row's keys and values in its slot, then attend to the slots that it may see."""

    def gate(self, gate_up: Rows) -> Rows:
        """SwiGLU: SiLU of the first half, times the second."""

    def outputs(self, x: Rows) -> Rows:
        """Keep the rows that need logits."""


def forward(ops: Operations[Rows], config: ModelConfig) -> Rows:
    x = ops.embed("embedding")
    for layer in range(config.layers):
        qkv = ops.linear(ops.norm(x, f"attention_norm_{layer}"), f"qkv_{layer}")
        x = ops.linear(ops.attend(ops.rotate(qkv), layer), f"attention_out_{layer}", residual=x)
        gate_up = ops.linear(ops.norm(x, f"mlp_norm_{layer}"), f"gate_up_{layer}")
        x = ops.linear(ops.gate(gate_up), f"down_{layer}", residual=x)
    return ops.linear(ops.norm(ops.outputs(x), "norm"), head_name(config))


def head_name(config: ModelConfig) -> str:
    return "embedding" if config.tied_head else "head"


@dataclass(frozen=True)
class Weight:
    """A vector, or a matrix of one or more checkpoint tensors stacked by rows."""

    name: str
    parts: dict[str, tuple[int, ...]]

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = list(self.parts.values())
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) == 2


def weights_of(config: ModelConfig) -> list[Weight]:
    """Every weight, in the order of use."""
    width, mlp = config.width, config.mlp_width
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    each_layer: dict[str, dict[str, tuple[int, ...]]] = {
        "attention_norm": {"input_layernorm": (width,)},
        "qkv": {
            "self_attn.q_proj": (queries, width),
            "self_attn.k_proj": (keys, width),
            "self_attn.v_proj": (keys, width),
        },
        "attention_out": {"self_attn.o_proj": (width, queries)},
        "mlp_norm": {"post_attention_layernorm": (width,)},
        "gate_up": {"mlp.gate_proj": (mlp, width), "mlp.up_proj": (mlp, width)},
        "down": {"mlp.down_proj": (width, mlp)},
    }
    weights = [Weight("embedding", {"model.embed_tokens.weight": (config.vocabulary, width)})]
    for layer in range(config.layers):
        for name, parts in each_layer.items():
            stored = {f"model.layers.{layer}.{part}.weight": shape for part, shape in parts.items()}
            weights.append(Weight(f"{name}_{layer}", stored))
    weights.append(Weight("norm", {"model.norm.weight": (width,)}))
    if not config.tied_head:
        weights.append(Weight("head", {"lm_head.weight": (config.vocabulary, width)}))
    return weights
