"""The draft tree that the CPU kernels grow."""

import numpy as np
import pytest
from random_backends import CAPACITY, IDS, ODD, RandomWeights, backend_on
from support import logits_of

from specgui.backends.base import DraftRequest, Effort, Segment
from specgui.backends.cpu.backend import CpuBackend
from specgui.backends.cpu.native import Kernels
from specgui.backends.cpu.weights import Precision
from specgui.sampling import noise
from specgui.sampling.sampler import SamplingParams


def test_each_guess_is_what_the_draft_would_say_after_its_parent(path):
    backend, alone = backend_on(path), backend_on(path)
    prompts, rule = [IDS[:9], IDS[20:25]], SamplingParams(stream=5, position=3, temperature=0.5)
    requests = [
        DraftRequest(Segment.chain([], prompt, range(20 * i, 20 * i + len(prompt)), 1), rule, 4, False, None, prompt)
        for i, prompt in enumerate(prompts)
    ]
    proposal = backend.draft(requests, range(100, 164), Effort([0] * 40, 0, 0.06, 4), 77)
    assert proposal.steps > 2
    for prompt, guesses in zip(prompts, proposal.guesses, strict=True):
        paths, firsts = {-1: prompt}, {}
        for index, guess in enumerate(guesses):
            paths[index] = [*paths[guess.parent], guess.token]
            firsts.setdefault(guess.parent, guess.token)
        assert len(firsts) > 2
        for parent, token in firsts.items():
            gumbel = noise.gumbel(5, 3 + len(paths[parent]) - len(prompt), np.arange(77))
            logits = logits_of(alone, paths[parent])[-1]
            shortlist = np.argsort(-logits)[:32]
            assert token == shortlist[(logits / 0.5 + gumbel)[shortlist].argmax()]


class Confident(RandomWeights):
    def read(self, weight):
        return super().read(weight) * (20 if weight.kind == "head" else 1)


def first_choices(backend, prompt, conversation, effort):
    """The draft's best branch, and the steps that it took."""
    request = DraftRequest(
        Segment.chain([], prompt, range(20), 1), SamplingParams(stream=5, position=0), 6, False, None, conversation
    )
    proposal = backend.draft([request], range(100, 164), effort, 77)
    tokens, parent = [], -1
    for index, guess in enumerate(proposal.guesses[0]):
        if guess.parent == parent:
            tokens, parent = [*tokens, guess.token], index
    return tokens, proposal.steps


def test_a_draft_goes_as_deep_in_fewer_steps_where_the_conversation_has_said_it_before(path):
    backend, prompt, said = CpuBackend(ODD, Confident(), CAPACITY, Kernels(2, path), Precision()), IDS[:20], []
    for _ in range(6):
        said.append(int(logits_of(backend, prompt + said)[-1].argmax()))
    wrong = [(token + 1) % 77 for token in said]
    (unaided, steps), (helped, fewer), (misled, _) = (
        first_choices(backend, prompt, conversation, Effort([0] * 40, 0, 0.06, 6))
        for conversation in ([], prompt + said + prompt, prompt + wrong + prompt)
    )
    assert unaided == helped == misled == said and fewer < steps
    # Where a row costs the draft as much as a step, a hunch saves nothing.
    assert first_choices(backend, prompt, prompt + said + prompt, Effort([0] * 40, 0, 1, 6)) == (said, steps)


@pytest.mark.parametrize("free_rows", [1, 2, 3])
def test_a_draft_stops_where_the_rows_of_the_target_become_dear(path, free_rows):
    backend = CpuBackend(ODD, Confident(), CAPACITY, Kernels(2, path), Precision())
    prices = [max(0, count - free_rows) for count in range(1, 41)]
    (tokens, steps), (all_tokens, _) = (
        first_choices(backend, IDS[:20], [], Effort(each, 0, 0.06, 6)) for each in (prices, [0] * 40)
    )
    assert steps <= free_rows < len(all_tokens) and tokens == all_tokens[:steps]


def test_c_has_the_same_noise(path):
    library, stream = Kernels(1, path).library, 2**64 - 12345
    in_c = [library.sg_gumbel(stream, 9, token) for token in range(500)]
    assert np.array_equal(in_c, noise.gumbel(stream, 9, np.arange(500)).astype(np.float32))
