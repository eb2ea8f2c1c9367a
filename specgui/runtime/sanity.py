"""A last check on weights that could be misread with every shape in order."""

import math

import numpy as np

from specgui.backends.base import Backend, Segment
from specgui.errors import SpecguiError
from specgui.text.prompts import with_bos
from specgui.text.tokenizer import Tokenizer

SENTENCE = "The sun rises in the east and sets in the west, and there are seven days in a week."
# Of the surprise of guessing blindly. SmolLM2-135M at 4 bits has about 0.2, and with spoilt weights about 1.
MOST_SURPRISE = 0.5


def surprise_of(backend: Backend, tokenizer: Tokenizer) -> float:
    """At each token of the sentence, on average, as a share of that of guessing blindly. It writes to some slots."""
    capacity = backend.capacity
    ids = with_bos(tokenizer.encode(SENTENCE), tokenizer)[: min(capacity.context, capacity.decode_rows)]
    result = backend.forward([Segment.chain([], ids[:-1], range(len(ids) - 1), len(ids) - 1)])
    with np.errstate(all="ignore"):
        surprises = [np.logaddexp.reduce(row := result.logits(at)) - row[token] for at, token in enumerate(ids[1:])]
    return float(np.mean(surprises)) / math.log(backend.config.vocabulary)


def require_english(backend: Backend, tokenizer: Tokenizer, name: str, format_: str) -> None:
    if not surprise_of(backend, tokenizer) < MOST_SURPRISE:
        raise SpecguiError(
            f"{name} predicts plain English hardly better than chance, so its {format_} weights are damaged, or in a "
            "layout that is misread here. Use a GGUF of the model, or its original with --quantize int4."
        )
