"""The whole product on the Triton back end, under the interpreter, and what a CUDA graph would ask of it."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import FLOAT32, IDS, TRITON, answers, assert_all_slots_free, backend_for, engine_of, needs_triton
from tiny_models import save_llama, save_perturbed, save_tokenizer
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import specgui
from specgui import Settings
from specgui.backends.base import Segment
from specgui.engine.engine import Engine
from specgui.system.progress import report_nothing

pytestmark = [needs_triton, pytest.mark.usefixtures("untimed")]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    target = save_llama(tmp_path_factory.mktemp("target"), num_hidden_layers=1, num_key_value_heads=1)
    return target, save_perturbed(target, tmp_path_factory.mktemp("draft"))


def complete(generator, prompt=IDS[:5], **settings):
    return answers(generator.complete(prompt, Settings(**{"seed": 1, "max_tokens": 7} | settings)))


@pytest.mark.slow
def test_the_reply_is_the_same_with_speculation_company_and_a_warm_cache(pair):
    kinds = [
        {"temperature": 0},
        {"top_k": 20, "logit_bias": {9: 3}, "ban_eos_token": True},
        {"repetition_penalty": 1.3},
    ]
    with specgui.load(pair[0], draft=pair[1], **TRITON | {"dtype": "bfloat16"}, quantize="int8") as generator:
        alone = [complete(generator, speculation="off", cache_prompt=False, **kind)[0].ids for kind in kinds]
        with ThreadPoolExecutor(3) as threads:
            together = list(threads.map(lambda kind: complete(generator, draft_tokens=4, **kind)[0], kinds))
        again = complete(generator, n=2, **kinds[1])[0]
        assert [reply.ids for reply in together] == alone and again.ids == alone[1] and again.stats.cached_tokens
        assert all(0 < reply.stats.accepted < reply.stats.drafted for reply in together)
        assert generator.description == "int8 weights, bfloat16, Triton on cpu"
        assert_all_slots_free(generator)


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape", [{"family": "lfm2", "full_attn_idxs": [1]}, {"family": "mistral", "sliding_window": 3}], ids=str
)
def test_guesses_placed_on_the_device_leave_states_and_windows_right(pair, tmp_path, shape, monkeypatch):
    monkeypatch.setattr("specgui.model.config.WINDOWS_KEPT", 0)
    model, options = save_llama(tmp_path, **shape), {"context": 32, "cache_tokens": 160, "chunk_size": 4}
    settings = {"max_tokens": 7, "ban_eos_token": True, "logit_bias": {9: 30, 11: 30}, "temperature": 4}
    with specgui.load(model, draft=pair[1], **TRITON | options) as ours, specgui.load(model, **FLOAT32) as theirs:
        (reply,) = complete(ours, draft_tokens=3, speculation="draft", logprobs=True, **settings)
        (expected,) = complete(theirs, speculation="off", logprobs=True, **settings)
        assert reply.ids == expected.ids and reply.stats.accepted
        assert [t.logprob for t in reply.tokens] == pytest.approx([t.logprob for t in expected.tokens], abs=1e-4)
        assert engine_of(ours).pool.available_cells


@pytest.mark.slow
def test_a_draft_with_another_tokenizer_and_the_reply_that_torch_gives(pair, tmp_path):
    stranger = save_llama(tmp_path, seed=1, num_hidden_layers=1)
    save_tokenizer(stranger, "other words entirely, which make other pieces")
    with specgui.load(pair[0], draft=stranger, **TRITON) as ours, specgui.load(pair[0], **FLOAT32) as theirs:
        (reply,) = complete(ours, max_tokens=4, draft_tokens=3, speculation="draft", ban_eos_token=True)
        assert reply.ids == complete(theirs, max_tokens=4, ban_eos_token=True)[0].ids and reply.stats.drafted


class Watch(TorchDispatchMode):
    """Counts what the host asks of torch, apart from making views."""

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if not function.is_view and "lift_fresh" not in str(function):
            self.calls[str(function)] += 1
        return function(*arguments, **options or {})


def test_a_step_only_uploads_replays_and_reads(pair, monkeypatch):
    from specgui.backends.triton import batch, program

    steps, step, launch, events = [], Engine.step, program.Launch.__call__, []

    def unwatched_launch(self):
        events.append(self)
        with _disable_current_modes():
            launch(self)

    def watched_step(engine):
        events.clear()
        with Watch() as watch:
            step(engine)
        steps.append((watch.calls, list(events)))

    def note(owner, name, event):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda self: events.append(event) or real(self))

    with specgui.load(pair[0], draft=pair[1], **TRITON) as generator:
        target, drafter = engine_of(generator).target, engine_of(generator).speculator.drafters["draft"]
        monkeypatch.setattr(program.Launch, "__call__", unwatched_launch)
        monkeypatch.setattr(Engine, "step", watched_step)
        note(batch.Batch, "upload", "upload")
        for name in ("tolist", "cpu", "item"):
            note(torch.Tensor, name, "read")
        complete(generator, IDS[:2], max_tokens=5, speculation="draft", draft_tokens=3)
        checking = ["upload", *target.program.launches[16], "read"]
        level = [*drafter.backend.program.launches[16], *drafter.search.program.launches[64]]
        placing = ["upload", *drafter.search.placing.launches[64], *checking[1:]]

    def same(found, expected):
        """Launches must be the very ones that were captured, so no Python value can have reached them."""
        return len(found) == len(expected) and all(one is other for one, other in zip(found, expected, strict=True))

    assert steps[0][0] == {"aten.copy_.default": 1} and same(steps[0][1], checking)
    assert steps[1][0] == {"aten.copy_.default": 4} and same(steps[1][1], ["upload", *3 * level, *placing])


def test_capturing_leaves_the_cache_alone_and_a_graph_serves_any_pass(pair, monkeypatch):
    """A stand-in for CUDA's graphs: a launch in a capture is only noted."""
    from specgui.backends.triton import program

    backend, launch = backend_for(pair[0], **TRITON), program.Launch.__call__
    passes = [Segment.chain([], IDS[:3], range(3), 1), Segment(range(3), IDS[3:6], range(3, 6), [-1, 0, 0], 3)]
    expected = [backend.forward([segment]).logits(0).copy() for segment in passes]
    cache = backend.network.cache[0].clone()

    class Graph(list):
        def __enter__(self):
            monkeypatch.setattr(program.Launch, "__call__", lambda each: self.append(each))

        def __exit__(self, *error):
            monkeypatch.setattr(program.Launch, "__call__", launch)

        def replay(self):
            program._interpret(self)

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, capture_error_mode: graph)
    backend.capture(report_nothing)
    backend.program._replays[0] = program._captured(backend.program.launches[16])
    assert backend.network.cache[0].equal(cache)
    assert all((backend.forward([s]).logits(0) == row).all() for s, row in zip(passes, expected, strict=True))


def test_a_layer_is_eight_launches(tiny, pair):
    two, one = (len(backend_for(model, **TRITON).program.launches[16]) for model in (tiny, pair[0]))
    assert two - one == 8
