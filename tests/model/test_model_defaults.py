"""A model's own sampling settings lie under presets, flags and requests. Its remembered options are its own."""

from types import SimpleNamespace

import pytest
from servers import call, serving
from support import ask, user
from tiny_models import recommending

import specgui
from specgui import Settings
from specgui.backends import choice
from specgui.model.catalog import CPU_DEFAULT
from specgui.model.generation_defaults import read_defaults
from specgui.serving.host import ModelHost
from specgui.serving.remote import Remote
from specgui.settings import ModelOptions
from specgui.store.model_options import RememberedOptions

OWN = {"temperature": 1.6, "top_k": 5, "top_p": 0.8, "repetition_penalty": 1.3}


def test_they_apply_to_whatever_a_request_leaves_out(tiny, generator, tmp_path):
    with specgui.load(recommending(tiny, tmp_path, do_sample=True, max_new_tokens=2, **OWN)) as loaded:
        assert loaded.defaults == Settings(**OWN)
        assert ask(loaded).ids == ask(generator, **OWN).ids != ask(generator).ids
        usual = {name: getattr(Settings(), name) for name in OWN}  # chosen, though equal to specgui's defaults
        assert ask(loaded, **usual).ids == ask(generator).ids
        with serving(loaded) as behind, serving(Remote(behind, None, 60).open(None)) as in_front:
            for url in (behind, in_front):
                body = {"messages": user("Hello there"), "seed": 1, "max_tokens": 32, "top_k": 0}
                answer = call(f"{url}/v1/chat/completions", body)[1]["choices"][0]["message"]["content"]
                assert answer == ask(generator, **OWN | {"top_k": 0}).text


def test_a_preset_and_a_flag_lie_over_them(run, tiny, generator, tmp_path):
    (tmp_path / "mine.yaml").write_text("version: 1\ntemperature: 0.7\ntop_k: 2")
    flags = ["--preset", tmp_path / "mine.yaml", "--top-k", 0, "--seed", 1, "--max-tokens", 32]
    shown = run("generate", "--model", recommending(tiny, tmp_path / "model", **OWN), "--prompt", "Hello there", *flags)
    assert shown.out == ask(generator, **OWN | {"temperature": 0.7, "top_k": 0}).text + "\n"


def test_one_that_cannot_be_used_is_named_and_the_rest_apply(tiny, tmp_path):
    with specgui.load(recommending(tiny, tmp_path, top_p=7, top_k=-1, do_sample=False, temperature=0.6)) as loaded:
        assert loaded.defaults.given == {"temperature": 0, "top_k": 0} and "top_p cannot be 7" in loaded.notices[0]


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({"SAMPLING_TEMP": 0.6000000238418579, "SAMPLING_TOP_K": 20}, {"temperature": 0.6, "top_k": 20}),
        ({"SAMPLING_MIROSTAT": 2, "SAMPLING_PENALTY_LAST_N": 64}, {"mirostat": True}),
        ({"SAMPLING_PENALTY_REPEAT": 1.5, "SAMPLING_PENALTY_LAST_N": 0}, {}),
        (
            {"SAMPLING_PENALTY_REPEAT": 1.5, "SAMPLING_PENALTY_LAST_N": 64},
            {"repetition_penalty": 1.5, "penalty_range": 64, "repetition_decay": 0},
        ),
    ],
)
def test_a_ggufs_keys_by_the_gguf_packages_names(stored, expected):
    from gguf import Keys

    metadata = {getattr(Keys.General, name): value for name, value in stored.items()}
    defaults, notices = read_defaults(SimpleNamespace(format="GGUF", gguf=SimpleNamespace(metadata=metadata)))
    assert (defaults.given, notices) == (expected, [])


def test_a_gpus_default_model_gets_its_own_remembered_options(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(choice, "_has_gpu", lambda options: True)
    monkeypatch.setattr("specgui.backends.torch.factory.TorchFactory.default_model", lambda factory: str(tiny))
    remembered = RememberedOptions(tmp_path)
    remembered.set(CPU_DEFAULT, ModelOptions(context=111, chat_format="llama3"))
    remembered.set(str(tiny), ModelOptions(context=222, quantize="int4"))
    host = ModelHost(ModelOptions(quantize="auto", device="cpu"), remembered=remembered)
    host.start_first().join()
    with host.generator() as generator:
        assert (generator.model, generator.context, host.options.quantize) == (str(tiny), 222, "auto")
