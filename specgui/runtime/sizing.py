"""How long a context, and how large a cache, the free memory allows."""

from dataclasses import replace

from specgui.model.config import ModelConfig
from specgui.settings import ModelOptions

LEAST_CONTEXT, LONGEST_CONTEXT = 4096, 32768
CHATS = 4  # whole contexts that the cache should hold
# Of the memory that the weights leave. The context comes first; a pass and other programs need some too.
FOR_CONTEXT, FOR_CHATS = 0.8, 0.5
STEP = 1024  # so that the size seldom changes from one start to the next


def wanted_context(options: ModelOptions, config: ModelConfig) -> int:
    """A default never stretches RoPE, nor switches on its long factors."""
    config = replace(config, trained_context=options.trained_context or config.trained_context)
    plain = int(config.plain_context * options.rope_scale)
    return options.context or min(plain, LONGEST_CONTEXT, options.cache_tokens or LONGEST_CONTEXT)


def least_context(options: ModelOptions, config: ModelConfig) -> int:
    """A model that has no room for this much does not fit."""
    return options.context or min(LEAST_CONTEXT, wanted_context(options, config))


def sizes(options: ModelOptions, config: ModelConfig, spare_tokens: float, chats: int) -> tuple[int, int]:
    """The context and the cache, in tokens. `spare_tokens` is how many the memory beside the weights could hold."""
    wanted = wanted_context(options, config)
    if options.cache_tokens:
        return wanted, options.cache_tokens
    context = max(least_context(options, config), min(wanted, _rounded(FOR_CONTEXT * spare_tokens)))
    return context, max(context, min(chats * context, _rounded(FOR_CHATS * spare_tokens)))


def longest_context(options: ModelOptions, config: ModelConfig, spare_tokens: float) -> int:
    """That the memory allows, and that needs no more stretching of RoPE than was asked for."""
    trained = options.trained_context or config.trained_context
    return min(int(trained * options.rope_scale), _rounded(FOR_CONTEXT * spare_tokens), 1 << 20)


def _rounded(tokens: float) -> int:
    return int(tokens) // STEP * STEP
