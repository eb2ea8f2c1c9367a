"""Weights as torch pickles: Hugging Face's .bin, Meta's shards and gpt-fast's files."""

import json
import os

import numpy as np
import pytest
import torch
from rewriting import save_gpt_fast, save_meta
from safetensors.torch import load_file
from support import FLOAT32, IDS, ask, backend_for, config_of, logits_of, relative_error
from tiny_models import copy_with, expected_logits, smollm_folder

import specgui
from specgui import SpecguiError


def save_bin(source, folder, **options):
    torch.save(load_file(source / "model.safetensors"), copy_with(source, folder) / "pytorch_model.bin", **options)
    (folder / "model.safetensors").unlink()
    return folder


WRITERS = {
    "bin": save_bin,
    "bin from before torch 1.6": lambda source, folder: save_bin(source, folder, _use_new_zipfile_serialization=False),
    "Meta, whole": lambda source, folder: save_meta(source, folder, 1),
    "Meta, Llama 2 shards": lambda source, folder: save_meta(source, folder, 2),
    "Meta, Llama 3 shards": lambda source, folder: save_meta(source, folder, 2, embedding_axis=0),
    "gpt-fast": save_gpt_fast,
}


@pytest.mark.parametrize("kind", WRITERS)
def test_each_layout_gives_the_originals_logits(tiny, tmp_path, kind):
    model = WRITERS[kind](tiny, tmp_path)
    for options in (FLOAT32, {"backend": "cpu"}):
        assert np.array_equal(*(logits_of(backend_for(name, **options), IDS) for name in (model, tiny)))


@pytest.mark.parametrize("options", [FLOAT32, {"backend": "cpu"}], ids=["torch", "cpu"])
def test_gpt_fasts_int8(tiny, tmp_path, options):
    actual = logits_of(backend_for(save_gpt_fast(tiny, tmp_path, int8=True), **options), IDS)
    assert relative_error(actual, expected_logits(tiny, IDS)) < 0.05


@pytest.mark.slow
def test_smollm2_rewritten_gives_the_originals_reply(tmp_path):
    def reply(model):
        with specgui.load(model, draft="none", context=256) as generator:
            return ask(generator, "What is the capital of France?", temperature=0, max_tokens=24).text

    original = smollm_folder()
    expected = reply(original)
    assert "Paris" in expected
    assert reply(save_meta(original, tmp_path / "meta", 3)) == expected
    assert reply(save_gpt_fast(original, tmp_path / "fast")) == expected
    assert reply(save_gpt_fast(original, tmp_path / "int8", int8=True)).startswith(expected.partition(".")[0])


def test_a_config_is_asked_for_and_config_json_will_do(tiny, tmp_path):
    file = save_gpt_fast(tiny, tmp_path)
    (tmp_path / "params.json").unlink()
    with pytest.raises(SpecguiError, match="holds no config. Put the model's config.json or params.json beside it"):
        specgui.load(file)
    (tmp_path / "config.json").write_bytes((tiny / "config.json").read_bytes())
    assert config_of(file) == config_of(tiny)


def test_scaled_rope_in_params_json(tiny, tmp_path):
    params = save_meta(tiny, tmp_path, 1) / "params.json"
    params.write_text(json.dumps(json.loads(params.read_text()) | {"use_scaled_rope": True, "rope_theta": 5e5}))
    scaling = config_of(tmp_path).rope.scaling
    assert (scaling.factor, scaling.original_context, config_of(tmp_path).trained_context) == (8, 8192, 131072)


@pytest.mark.parametrize("number", [0, 1])
def test_a_missing_meta_shard_is_named(tiny, tmp_path, number):
    (save_meta(tiny, tmp_path, 2) / f"consolidated.0{number}.pth").unlink()
    with pytest.raises(SpecguiError, match=f"consolidated.0{number}.pth is missing"):
        specgui.load(tmp_path)


def test_a_pickle_is_read_only_as_weights(tiny, tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    file = save_bin(tiny, tmp_path) / "pytorch_model.bin"
    whole = file.read_bytes()
    torch.save({"weight": Code()}, file)
    with pytest.raises(SpecguiError, match="holds code as well as weights"):
        specgui.load(tmp_path)
    assert not (tmp_path / "ran").exists()
    file.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(SpecguiError, match="cut off or damaged"):
        specgui.load(tmp_path)
