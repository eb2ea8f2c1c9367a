"""Each family that sees, on each back end, against transformers."""

import numpy as np
import pytest
from seeing_models import SEEING, noise, showing, their_logprobs
from support import FLOAT32, TRITON, ask, assert_all_slots_free, needs_triton

import specgui
from specgui.text.messages import Message

CHAT = [
    showing(noise(1), "Hello there"),
    Message.of("assistant", "the quick brown fox"),
    showing("hello", noise(2, 40, 120), noise(1), "the lazy dog"),
]
SHORT_CHAT = [showing("hello", noise(2, 40, 120), "the dog")]
KINDS = ["Gemma 3", "Gemma 4 MoE", "Qwen 3.5"]  # between them, all that a back end does for pictures


def largest_errors(folder, name, chat=CHAT, model=None, tokens=12, **options):
    """For each token of a reply, among the likeliest."""
    with specgui.load(model or folder, **{"draft": "none", "context": 1024} | options) as generator:
        answer = ask(generator, chat, max_tokens=tokens, top_logprobs=5, ban_eos_token=True)
        prompt, expected = their_logprobs(folder, name, chat, answer.ids)
        assert generator.encode(chat) == prompt and answer.stats.prompt_tokens == len(prompt)
        assert_all_slots_free(generator)
    rows = zip(answer.tokens, expected, strict=True)
    return np.array([max(abs(each.logprob - row[each.id]) for each in token.alternatives) for token, row in rows])


@pytest.mark.parametrize("name", SEEING)
def test_torch_matches_transformers_across_chunks(seeing, name):
    assert largest_errors(seeing(name), name, chunk_size=25, **FLOAT32).max() < 2e-3


@pytest.mark.parametrize("name", KINDS)
def test_the_cpu_kernels_match_transformers(seeing, name):
    assert np.median(largest_errors(seeing(name), name, backend="cpu", chunk_size=25)) < 0.1


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize("name", KINDS[1:])
def test_triton_matches_transformers(seeing, name, untimed):
    assert largest_errors(seeing(name), name, SHORT_CHAT, tokens=2, **TRITON | {"chunk_size": 48}).max() < 2e-3
