"""Pictures in the one loop: the cache, speculation, company, stopping, and what is refused."""

import json
import platform
import random
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from safetensors.torch import load_file, save_file
from seeing_models import noise, save_ggufs, showing
from support import answers, ask, assert_all_slots_free, draft_model_of
from tiny_models import CHATML, copy_with, save_perturbed

import specgui
from specgui import Settings
from specgui.engine.reply import Tenant
from specgui.errors import ContextError, InputError, SpecguiError
from specgui.events import Finished, Progress
from specgui.model.formats.stored import likeliest_first
from specgui.runtime import sight
from specgui.system.memory import return_memory
from specgui.text.messages import Message, ToolCall
from specgui.vision.smolvlm import SmolVlm

ASKED = [showing(noise(1), "Hello there")]


@pytest.fixture
def smolvlm(seeing, tiny):
    """Anew for each test, since it remembers the pictures that it has seen."""
    with specgui.load(seeing("SmolVLM"), draft=tiny, context=256) as generator:
        yield generator


def looked(generator, chat, tenant="", **settings):
    """Whether the tower ran, and the answer."""
    events = list(generator.chat(chat, Settings(seed=1, max_tokens=8, **settings), tenant=Tenant(cache_key=tenant)))
    return any(isinstance(event, Progress) and event.stage == "pictures" for event in events), answers(events)[0]


def test_the_cache_knows_a_picture_by_its_content(smolvlm):
    ran, first = looked(smolvlm, chat := [showing("hello", noise(11), "there")])
    start = smolvlm.encode(chat).index(smolvlm.encode("<image>", special_tokens=True)[0])
    assert ran and first.stats.prompt_tokens > smolvlm.picture_tokens(noise(11)) > 5 * 9
    ran, later = looked(smolvlm, [showing("hello", noise(11), "there"), Message.of("assistant", "a"), showing("b")])
    assert not ran and later.stats.cached_tokens >= first.stats.prompt_tokens
    ran, other = looked(smolvlm, [showing("hello", noise(12), "there")])
    assert ran and other.stats.cached_tokens == start and other.ids != first.ids
    for ran, again in (looked(smolvlm, chat, "another"), looked(smolvlm, chat, cache_prompt=False)):
        assert ran and not again.stats.cached_tokens and again.ids == first.ids


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc that keeps such memory")
def test_a_towers_working_memory_goes_back_to_the_system(smolvlm, monkeypatch):
    """What outlives a picture lies among what was freed, and so holds the whole heap in place."""

    def wastefully(*given):
        pins.extend([b"x" * 50_000 for _ in range(4000)][::100])
        return embed(*given)

    embed, pins = SmolVlm.embed, []
    looked(smolvlm, [showing(noise(21))])
    monkeypatch.setattr(SmolVlm, "embed", wastefully)
    return_memory()
    before = psutil.Process().memory_info().rss
    looked(smolvlm, [showing(noise(22))])
    assert pins and psutil.Process().memory_info().rss - before < 80e6


def test_a_text_drafter_reads_the_chat_without_the_picture(smolvlm, monkeypatch):
    drafter, read = draft_model_of(smolvlm), []
    new_lane = drafter._new_lane
    monkeypatch.setattr(drafter, "_new_lane", lambda *given: read.append(lane := new_lane(*given)) or lane)
    ask(smolvlm, ASKED, speculation="draft")
    assert "Hello there" in smolvlm.decode(read[0].tokens) and len(read[0].tokens) < len(smolvlm.encode(ASKED))
    assert 0 not in read[0].tokens[:3] and "<image>" not in smolvlm.decode(read[0].tokens)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SmolVLM", "Gemma 3", "Gemma 4 MoE", "Qwen 3.5"])
def test_a_reply_is_the_same_whatever_the_draft_the_chunks_and_the_company(seeing, tiny, tmp_path, name):
    """Long replies roll the window over their pictures. The small cache evicts, and the large has window slots."""
    rng, folder = random.Random(name), seeing(name)
    chats = [
        [showing(*rng.sample(["hello world", "the lazy dog " * 9, noise(1), noise(2), noise(3, 30, 90)], 3))]
        for _ in range(6)
    ]
    lengths = [rng.choice([20, 260]) for _ in chats]

    def reply(chat, length, **settings):
        return ask(generator, chat, max_tokens=length, ban_eos_token=True, truncation="auto", **settings)

    with specgui.load(folder, draft="none", context=320) as generator:
        expected = [reply(*each, speculation="off", cache_prompt=False) for each in zip(chats, lengths, strict=True)]
    assert any(answer.end.notices for answer in expected)
    draft = tiny if name == "Qwen 3.5" else save_perturbed(folder, tmp_path)
    for chunk, cache in ((7, 320), (50, 4096)):
        with specgui.load(folder, draft=draft, context=320, chunk_size=chunk, cache_tokens=cache) as generator:
            with ThreadPoolExecutor(6) as threads:
                together = list(threads.map(lambda *each: reply(*each, draft_tokens=2), chats, lengths))
            assert [answer.ids for answer in together] == [answer.ids for answer in expected]
            assert sum(answer.stats.drafted for answer in together)
            assert_all_slots_free(generator)


def test_encoding_shows_progress_holds_up_no_other_chat_and_can_be_stopped(smolvlm, monkeypatch):
    embed, go_on, cancel, tiles = SmolVlm.embed, threading.Event(), threading.Event(), []

    def slowly(*given):
        for tile in embed(*given):
            tiles.append(tile)
            go_on.wait(30)
            yield tile

    monkeypatch.setattr(SmolVlm, "embed", slowly)
    events = smolvlm.chat([showing(noise(21))], Settings(n=2), cancel=cancel)
    assert next(event for event in events if event.computed).computed < 100
    assert ask(smolvlm, "Hello there").ids
    cancel.set()
    go_on.set()
    assert [event.reason for event in events if isinstance(event, Finished)] == ["cancelled"] * 2 and len(tiles) <= 1
    assert looked(smolvlm, [showing(noise(21))])[0]


def test_a_marker_that_is_typed_stays_text(smolvlm):
    (row,), typed = smolvlm.encode("<image>", special_tokens=True), [showing("<image> \ufdd2", noise(1), "<image>")]
    assert smolvlm.encode(typed).count(row) == smolvlm.encode(ASKED).count(row)
    assert smolvlm.decode(smolvlm.encode(typed), special_tokens=False).count("<image>") == 2


def test_a_tools_picture_is_seen_and_so_is_one_under_a_template_that_knows_only_text(smolvlm, seeing, tmp_path):
    call = Message("assistant", ("",), tool_calls=(ToolCall("a", "look", "{}"),))
    assert looked(smolvlm, [showing("Hello"), call, Message("tool", (noise(31),), tool_call_id="a")])[0]
    (template := tmp_path / "text.jinja").write_text(CHATML)
    with specgui.load(seeing("SmolVLM"), chat_format=template) as generator:
        assert generator.encode(ASKED) == smolvlm.encode(ASKED)


def test_old_pictures_make_way_and_are_not_encoded(smolvlm):
    turns = [each for seed in range(40, 46) for each in (showing(noise(seed)), Message.of("assistant", "a"))]
    with pytest.raises(ContextError):
        smolvlm.chat([*turns, showing("b")], Settings(truncation="disabled"))
    dropped = looked(smolvlm, [*turns, showing("b")], truncation="auto")[1].stats.dropped_turns
    assert 0 < dropped < 6 and looked(smolvlm, turns[:1])[0] and not looked(smolvlm, turns[-2:-1])[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SmolVLM", "Gemma 3", "Gemma 4 E", "Qwen 3.5"])
def test_a_picture_of_any_shape_is_seen_or_refused_with_the_way_out(seeing, name):
    with specgui.load(seeing(name)) as generator:
        for size in ((1, 1), (3, 3), (3, 50), (50, 1), (1, 3000), (1500, 1100)):
            try:
                assert ask(generator, [showing(noise(0, *size))], max_tokens=1).ids
            except InputError as error:
                assert size == (1, 3000) and "Crop it" in str(error)


def test_a_model_that_cannot_see_says_so_and_still_reads(generator, seeing, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="cannot see pictures. Choose .*SmolVLM"):
        generator.chat(ASKED)
    with specgui.load(seeing("SmolVLM"), mmproj="none") as blind:
        assert "switched off" in blind.why_blind and blind.picture_tokens(noise(1)) is None
    monkeypatch.setattr(sight, "version", lambda name: "5.27.0" if (tmp_path / "vision").exists() else "4.57.1")
    with specgui.load(seeing("SmolVLM")) as blind:
        assert sys.executable not in blind.why_blind != "" and "pip install" in blind.notices[0] and ask(blind).ids
    (installer := tmp_path / "install").write_text("import sys; open(sys.path[0] + '/' + sys.argv[2], 'w')")
    monkeypatch.setenv(sight.INSTALLER, str(installer))
    with specgui.load(seeing("SmolVLM")) as installed:
        assert not installed.why_blind


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"hidden_size": 2**20}, "has not the shape"),
        ({"num_hidden_layers": 3}, "lacks vision_model.encoder.layers.2"),
        ({"num_attention_heads": 5}, "cannot be built"),
        ({"image_size": "large"}, "cannot be built"),
        ({"_attn_implementation": "someone/kernel", "attn_implementation": "someone/kernel"}, None),
    ],
    ids=str,
)
def test_a_towers_config_is_checked_and_names_no_code(seeing, tmp_path, change, complaint):
    vision = json.loads((seeing("SmolVLM") / "config.json").read_text())["vision_config"]
    with specgui.load(copy_with(seeing("SmolVLM"), tmp_path, vision_config=vision | change)) as generator:
        if complaint:
            with pytest.raises(SpecguiError, match=complaint):
                ask(generator, ASKED)
        assert ask(generator, "Hello" if complaint else ASKED).ids


def test_a_model_saved_without_its_tower_reads_text(seeing, tmp_path):
    weights = load_file(file := copy_with(seeing("SmolVLM"), tmp_path) / "model.safetensors")
    save_file({name: weights[name].clone() for name in weights if "text_model" in name or "lm_head" in name}, file)
    with specgui.load(tmp_path) as generator:
        assert "cannot see" in generator.why_blind and not generator.notices


@pytest.mark.slow
def test_the_projector_that_fits_is_found_or_can_be_named(seeing, tmp_path):
    ours, others = (save_ggufs(seeing(name), tmp_path / name, name) for name in ("SmolVLM", "Gemma 3"))
    own, wrong = (model.with_name("mmproj-model-F32.gguf") for model in (ours, others))
    wrong = shutil.copy(wrong, ours.with_name("mmproj-model-F16.gguf"))
    with specgui.load(ours) as generator:
        expected = ask(generator, ASKED).ids
    (tmp_path / "elsewhere").mkdir()
    moved = own.rename(tmp_path / "elsewhere" / own.name)
    with specgui.load(ours) as generator:
        assert generator.why_blind and "is not this model's projector" in generator.notices[0]
    with pytest.raises(SpecguiError, match="is not this model's projector"):
        specgui.load(ours, mmproj=wrong)
    with specgui.load(ours, mmproj=moved.parent) as generator:
        assert ask(generator, ASKED).ids == expected


def test_a_projector_with_the_models_name_comes_first_and_then_the_usual_type():
    names = ["mmproj-big-F16.gguf", "mmproj-F32.gguf", "mmproj-BF16.gguf", "mmproj-F16.gguf", "small.mmproj-Q8_0.gguf"]
    assert likeliest_first(names, "small.Q4_K_M.gguf")[0] == names[4]
    assert likeliest_first(names, "Big-Q4_K_M.gguf")[0] == names[0]
    assert likeliest_first(names[1:4], "other-Q4_K_M.gguf") == names[3:0:-1]
