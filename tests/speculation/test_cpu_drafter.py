"""The draft tree that the CPU kernels grow."""

import numpy as np
import pytest
from random_backends import CAPACITY, IDS, ODD, RandomWeights, backend_on
from support import draft_of, drafter_on, logits_of

from specgui.backends.cpu.backend import CpuBackend
from specgui.backends.cpu.layout import Precision
from specgui.backends.cpu.native import Kernels
from specgui.sampling import noise
from specgui.sampling.sampler import SamplingParams
from specgui.speculation.budget import Budget
from specgui.speculation.cpu_drafter import CpuDrafter
from specgui.speculation.drafter import Guess


def test_each_guess_is_what_the_draft_would_say_after_its_parent(path):
    drafter, alone = drafter_on(CpuDrafter, backend_on(path)), backend_on(path)
    prompts, params = [IDS[:9], IDS[20:25]], SamplingParams(stream=5, position=3, temperature=0.5)
    drafts = [draft_of(prompt, params, 4, 20 * index) for index, prompt in enumerate(prompts)]
    assert drafter.grow(drafts, Budget([0] * 40, 0))[0] > 2
    for prompt, draft in zip(prompts, drafts, strict=True):
        assert len(draft.guesses) > 2
        for guessed, (first, *_) in draft.guesses.items():
            gumbel = noise.gumbel(5, 3 + len(guessed), np.arange(77))
            logits = logits_of(alone, [*prompt, *guessed])[-1]
            shortlist = np.argsort(-logits)[:32]
            assert first.token == shortlist[(logits / 0.5 + gumbel)[shortlist].argmax()]


class Confident(RandomWeights):
    def read(self, weight):
        return super().read(weight) * (20 if weight.kind == "head" else 1)


def first_choices(backend, hinted=(), hurdles=(0,) * 40, row_share=0.06):
    """The draft's best branch, and the steps that it took."""

    def hints(guessed):
        return [Guess(token, 0.9) for token in hinted[len(guessed) :][:1]]

    drafter, draft = drafter_on(CpuDrafter, backend), draft_of(IDS[:20], SamplingParams(5, 0), 6, hints=hints)
    drafter.row_share = row_share
    (steps, _), tokens = drafter.grow([draft], Budget(hurdles, 0)), ()
    while guesses := draft.after(tokens):
        tokens = (*tokens, guesses[0].token)
    return list(tokens), steps


def test_a_draft_goes_as_deep_in_fewer_steps_where_a_hint_is_right(path):
    backend, said = CpuBackend(ODD, Confident(), CAPACITY, Kernels(2, path), Precision()), []
    for _ in range(6):
        said.append(int(logits_of(backend, IDS[:20] + said)[-1].argmax()))
    wrong = [(token + 1) % 77 for token in said]
    (unaided, steps), (helped, fewer), (misled, _), (unknown, _) = (
        first_choices(backend, hinted) for hinted in ([], said, wrong, [77] * 6)
    )
    assert unaided == helped == misled == unknown == said and fewer < steps
    # Where a row costs the draft as much as a step, a hunch saves nothing.
    assert first_choices(backend, said, row_share=1) == (said, steps)


@pytest.mark.parametrize("free_rows", [1, 2, 3])
def test_a_draft_stops_where_the_rows_of_the_target_become_dear(path, free_rows):
    backend = CpuBackend(ODD, Confident(), CAPACITY, Kernels(2, path), Precision())
    tokens, steps = first_choices(backend, hurdles=[0] * free_rows + [1] * 37)
    all_tokens, _ = first_choices(backend)
    assert steps <= free_rows < len(all_tokens) and tokens == all_tokens[:steps]


def test_c_has_the_same_noise(path):
    library, stream = Kernels(1, path).library, 2**64 - 12345
    in_c = [library.sg_gumbel(stream, 9, token) for token in range(500)]
    assert np.array_equal(in_c, noise.gumbel(stream, 9, np.arange(500)).astype(np.float32))
