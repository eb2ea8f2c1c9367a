"""A model's shape. Every family is a setting of these fields."""

from dataclasses import dataclass, replace

from specgui.model.rope import ListedScaling, Rope


@dataclass(frozen=True)
class ModelConfig:
    vocabulary: int
    hidden_size: int
    intermediate_size: int
    layer_count: int
    heads: int
    kv_heads: int
    head_size: int
    trained_context: int
    norm_epsilon: float = 1e-5
    tied_head: bool = False
    rope: Rope = Rope()
    unrotated: int = 0  # values at the end of each head that RoPE leaves alone

    window: int = 0  # tokens that a windowed layer sees, with its own
    windowed: frozenset[int] = frozenset()
    window_rope: Rope | None = None  # if those layers have their own
    biased: frozenset[str] = frozenset()  # kinds of matrix
    head_norms: bool = False  # on each query and key head
    post_norms: bool = False  # after attention and the MLP, as well as before
    norm_offset: float = 0  # added to norm weights as they are read
    gelu: bool = False
    embedding_scale: float = 1
    score_divisor: float = 0  # scores are divided by its root; 0 stands for the head size
    score_cap: float = 0
    logit_cap: float = 0
    experts: int = 0
    experts_per_token: int = 0
    joined: bool = False  # whether the checkpoint has one tensor for q, k and v, and one for gate and up
    overflows_float16: bool = False  # whether its activations pass 65,504
    shards: int = 1  # above 1, the heads and the MLP here are one rank's share

    @property
    def rotated(self) -> int:
        return self.head_size - self.unrotated

    @property
    def score_scale(self) -> float:
        return (self.score_divisor or self.head_size) ** -0.5

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope, self.window_rope) if self.window_rope else (self.rope,)

    @property
    def plain_context(self) -> int:
        """The longest trained context that needs neither stretching nor LongRoPE's long factors."""
        scaling = self.rope.scaling
        if isinstance(scaling, ListedScaling) and scaling.short != scaling.long:
            return min(self.trained_context, scaling.original_context)
        return self.trained_context

    def stretched(self, context: int, scale: float, alpha: float | None) -> "ModelConfig":
        """Adjust RoPE for a context. Unless `alpha` is given, theta rises only for what no factor provides for."""
        rope = self.rope if scale == 1 else self.rope.with_factor(scale)
        if alpha is None:
            provided = max(self.trained_context, self.rope.reach) * rope.factor / self.rope.factor
            alpha = rope.alpha_for(context / provided)
        theta = rope.theta * alpha ** (self.rotated / max(1, self.rotated - 2))
        return replace(self, rope=replace(rope, theta=theta))

    def cache_values(self, slots: int) -> int:
        return 2 * self.layer_count * self.kv_heads * self.head_size * slots
