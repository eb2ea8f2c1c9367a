"""Each family that sees, on each back end, against transformers."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont
from seeing_models import SEEING, SMOLVLM, as_parts, as_picture, noise, save_ggufs, showing, their_logprobs
from support import FLOAT32, IDS, TRITON, ask, assert_all_slots_free, backend_for, needs_triton, rows_of
from tiny_models import copy_with

import specgui
from specgui.backends.base import Segment
from specgui.cache.patches import EMBEDDING, OFFSETS, REACH, Stretch, patches_for
from specgui.model import hub
from specgui.system.progress import report_nothing
from specgui.text.messages import Message

CHAT = [
    showing(noise(1), "Hello there"),
    Message.of("assistant", "the quick brown fox"),
    showing("hello", noise(2, 40, 120), noise(1), "the lazy dog"),
]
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


@pytest.mark.parametrize(
    "name", [name if name in KINDS else pytest.param(name, marks=pytest.mark.slow) for name in SEEING]
)
def test_torch_matches_transformers_across_chunks(seeing, name):
    assert largest_errors(seeing(name), name, chunk_size=25, **FLOAT32).max() < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_the_cpu_kernels_match_transformers(seeing, name):
    assert np.median(largest_errors(seeing(name), name, backend="cpu", chunk_size=25)) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in SEEING if name != "Qwen 3.5 MoE"])
def test_a_gguf_file_with_its_projector_matches_transformers(seeing, tmp_path, monkeypatch, name):
    """A projector does not say how many rows Gemma 4 has. Gemma 3's has the names of older files."""
    model = save_ggufs(seeing(name), tmp_path, name, swapped=name == "Gemma 3")
    monkeypatch.setitem(SEEING[name]["preprocessing"], "max_soft_tokens", 280) if "Gemma 4" in name else None
    assert largest_errors(seeing(name), name, CHAT[:1], model, tokens=4, **FLOAT32).max() < 2e-3


def with_a_grid(name):
    """Two tokens, a picture of six rows, and two more."""
    is_qwen = name.startswith("Qwen")
    stretch = Stretch(2, np.random.default_rng(0).standard_normal((6, 64), np.float32), "", not is_qwen, 3 * is_qwen)
    return replace(
        Segment.chain([], IDS[:10], range(10), 10), patches=patches_for([stretch], range(10), 0), saves={9: 0}
    )


@pytest.mark.parametrize(
    "options", [{"backend": "cpu"}, pytest.param(TRITON, marks=needs_triton)], ids=["cpu", "triton"]
)
@pytest.mark.parametrize("name", KINDS[1:])
@pytest.mark.slow
def test_our_kernels_heed_all_that_torch_does_of_a_picture(seeing, name, options):
    backend, segment, reference = (
        backend_for(seeing(name), **options),
        with_a_grid(name),
        backend_for(seeing(name), **FLOAT32),
    )
    error = np.abs((ours := rows_of(backend, [segment])) - rows_of(reference, [segment])).mean()
    assert error < (0.05 if options["backend"] == "cpu" else 1e-5)
    segment.patches.table[:, 1:] = 0  # only the embeddings are left
    assert np.abs(rows_of(reference, [segment]) - ours).mean() > 1.5 * error
    for column, value in ((EMBEDDING, 6), (OFFSETS, 1), (OFFSETS, -4), (REACH, 7)):
        (segment := with_a_grid(name)).patches.table[3, column] = value
        with pytest.raises(ValueError, match="out of range"):
            backend.forward([segment])


def sign(text, colour):
    draw = ImageDraw.Draw(image := Image.new("RGB", (800, 200), "white"))
    draw.ellipse((20, 20, 180, 180), fill=colour)
    draw.text((230, 60), text, fill="black", font=ImageFont.load_default(64))
    return as_picture(image)


@pytest.mark.slow
def test_smolvlm_answers_as_it_does_in_transformers(tmp_path):
    """With half its usual tiles across, for the time's sake."""
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    hub.fetch_weights(SMOLVLM, found := hub.find_model(SMOLVLM, report_nothing), report_nothing)
    settings = copy_with(found.folder, tmp_path) / "preprocessor_config.json"
    settings.write_text(settings.read_text().replace("2048", "1024"))
    processor = AutoProcessor.from_pretrained(tmp_path)
    model = AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
    gate, exit_ = sign("Gate 47 closed", "red"), sign("Exit on the left", "blue")
    one = [showing(gate, "What does the sign say?")]
    chats = (
        one,
        [*one, Message.of("assistant", "Gate 47"), showing("What colour is the circle?")],
        [showing("Compare", gate, exit_)],
    )
    with specgui.load(tmp_path, **FLOAT32) as generator:
        answers = [ask(generator, chat, temperature=0, max_tokens=8) for chat in chats]
        for chat, answer in zip(chats, answers, strict=True):
            inputs = processor.apply_chat_template(
                as_parts(chat), add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
            )
            assert (
                generator.encode(chat) + answer.ids
                == model.generate(**inputs, do_sample=False, max_new_tokens=8)[0].tolist()
            )
    assert "47" in answers[0].text and "red" in answers[1].text.lower()
