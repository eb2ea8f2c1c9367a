"""LoRA adapters, against peft."""

import json
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from support import FLOAT32, IDS, ask, backend_for, engine_of, logits_of, relative_error
from tiny_models import FAMILIES, expected_logits, oracle, save_adapter, save_llama

import specgui
from specgui import SpecguiError

KINDS = {
    "every matrix": ({}, {}),
    "some matrices, and the head": ({}, {"target_modules": ["q_proj", "v_proj", "up_proj", "lm_head"]}),
    "rank-stabilised, by pattern": (
        {},
        {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"o_proj": 3}},
    ),
    "a pattern for a whole name": (
        {},
        {"alpha_pattern": {"^q_proj": 40, "^model.layers.1.mlp.up_proj": 40}, "init_lora_weights": "gaussian"},
    ),
    "joined matrices": (FAMILIES["Phi-3"], {}),
    "with biases": (FAMILIES["Qwen 2"], {}),
}


def with_peft(base, scales):
    from peft import PeftModel
    from peft.tuners.lora import LoraLayer

    names = {f"adapter{index}": folder for index, folder in enumerate(scales)}
    model = PeftModel.from_pretrained(oracle(base), names["adapter0"], "adapter0")
    for name in list(names)[1:]:
        model.load_adapter(names[name], name)
    model.base_model.set_adapter(list(names))
    for layer in (module for module in model.modules() if isinstance(module, LoraLayer)):
        for name, folder in names.items():
            layer.set_scale(name, scales[folder])
    return expected_logits(model.eval(), IDS)


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    return [
        save_adapter(tiny, tmp_path_factory.mktemp("first")),
        save_adapter(tiny, tmp_path_factory.mktemp("second"), 1, r=7, target_modules=["v_proj", "down_proj"]),
    ]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.filterwarnings("ignore:The following alpha_pattern keys")
def test_one_adapter_matches_peft(tmp_path, kind):
    base = save_llama(tmp_path / "base", **KINDS[kind][0])
    adapter = save_adapter(base, tmp_path / "adapter", **KINDS[kind][1])
    expected = with_peft(base, {adapter: 1})
    assert relative_error(expected_logits(base, IDS), expected) > 0.2
    assert np.abs(logits_of(backend_for(base, lora=[str(adapter)], **FLOAT32), IDS) - expected).max() < 1e-3


@pytest.mark.parametrize(
    ("options", "bound"),
    [
        (FLOAT32, 1e-5),
        (FLOAT32 | {"quantize": "int8"}, 0.05),
        ({"backend": "cpu"}, 0.06),
        ({"backend": "cpu", "quantize": "int4"}, 0.35),
    ],
    ids=str,
)
def test_several_with_scales_over_plain_and_quantized_weights(tiny, adapters, options, bound):
    expected = with_peft(tiny, dict(zip(adapters, (0.7, -1.5), strict=True)))
    assert relative_error(expected_logits(tiny, IDS), expected) > 0.6
    backend = backend_for(tiny, lora=[f"{adapters[0]}:0.7", f"{adapters[1]}:-1.5"], **options)
    assert relative_error(logits_of(backend, IDS), expected) < bound


@pytest.mark.parametrize("options", [{"backend": "cpu"}, FLOAT32], ids=["cpu", "torch"])
def test_swapping_keeps_the_model_and_never_reuses_the_cache(tiny, tiny_draft, adapters, options):
    with specgui.load(tiny, lora=adapters[0], **options) as fresh:
        adapted = ask(fresh, speculation="off").ids
    with specgui.load(tiny, draft=tiny_draft, **options) as generator:
        plain, target = ask(generator).ids, engine_of(generator).target
        for chosen, expected in (([adapters[0]], adapted), ([], plain)):
            generator.use_adapters(*chosen)
            answer = ask(generator, draft_tokens=3)
            assert answer.ids == expected and answer.stats.cached_tokens == 0
        assert adapted != plain and engine_of(generator).target is target


def test_an_adapter_for_another_model_is_refused_and_changes_nothing(generator, tmp_path):
    before = ask(generator).ids
    for fault, shape in {
        "has another size": {"hidden_size": 32},
        "this model has no": {"num_hidden_layers": 3},
    }.items():
        adapter = save_adapter(save_llama(tmp_path / "other", **shape), tmp_path / "adapter")
        with pytest.raises(SpecguiError, match=f"is for .*other: .*{fault}"):
            generator.use_adapters(adapter)
    assert ask(generator).ids == before and generator.adapters == ()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"use_dora": True}, "uses use_dora"),
        ({"use_bdlora": {"nblocks": 2}}, "uses use_bdlora"),
        ({"init_lora_weights": "loftq"}, "weights that loftq had changed"),
        ({"peft_type": "IA3"}, "not a LoRA"),
        ({"lora_alpha": "much"}, "bad value"),
    ],
)
def test_adapters_of_other_kinds(generator, adapters, tmp_path, change, cause):
    config = shutil.copytree(adapters[0], tmp_path, dirs_exist_ok=True) / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(SpecguiError, match=cause):
        generator.use_adapters(tmp_path)


@pytest.mark.parametrize("start", ["pissa", "pissa_niter_2", "olora"])
def test_an_adapter_that_changes_the_models_weights_is_refused(tiny, tmp_path, start):
    from peft import PeftModel

    adapter = save_adapter(tiny, tmp_path, init_lora_weights=start)
    under_it = PeftModel.from_pretrained(oracle(tiny), adapter).unload()
    assert relative_error(expected_logits(under_it, IDS), expected_logits(tiny, IDS)) > 0.1
    with pytest.raises(SpecguiError, match=f"weights that {start} had changed.*Merge it"):
        specgui.load(tiny, lora=adapter)


def test_a_saved_head_must_be_the_models_own(tiny, tmp_path):
    file = save_adapter(tiny, tmp_path, target_modules=["lm_head"]) / "adapter_model.safetensors"
    head = oracle(tiny).lm_head.weight.detach()

    def check(name):
        save_file(tensors | {f"base_model.model.{name}.base_layer.weight": head}, file)
        specgui.load(tiny, lora=tmp_path).close()

    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    check("lm_head")
    head[300] = head.mean(0)  # as for a token that was added
    for name in ("lm_head", "model.layers.0.mlp.up_proj"):
        with pytest.raises(SpecguiError, match=f"changes .*{name}.base_layer.weight"):
            check(name)


def test_an_adapter_and_a_model_in_each_others_place(tiny, adapters):
    with pytest.raises(SpecguiError, match="is a LoRA adapter. Name its base model"):
        specgui.load(adapters[0])
    with pytest.raises(SpecguiError, match="has no adapter_config.json"):
        specgui.load(tiny, lora=tiny)
