"""A model's own multi-token head. transformers ignores its tensors, but has the layer that it is made of."""

import numpy as np
import pytest
import torch
from quantized_files import save_quantized
from rewriting import save_gguf
from safetensors.torch import load_file, save_file
from support import FLOAT32, IDS, ask, draft_model_of, relative_error
from tiny_models import FAMILIES, copy_with, oracle, save_llama

import specgui
from specgui.backends.base import Segment
from specgui.runtime.loading import Loader
from specgui.serving.host import ModelHost
from specgui.serving.library import Library
from specgui.settings import ModelOptions
from specgui.system.progress import report_nothing

ONE_LAYER = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}


@pytest.fixture(scope="module", params=["Qwen 3.5", "Qwen 3.5 MoE"])
def made(request, tmp_path_factory):
    """The folder; and the head's logits at each token, and then after a guess."""
    folder = tmp_path_factory.mktemp("mtp")
    target = oracle(save_llama(folder / "target", **FAMILIES[request.param]))
    head = oracle(save_llama(folder / "head", seed=1, **FAMILIES[request.param] | ONE_LAYER)).model
    own = {
        name[6:]: weight
        for name, weight in load_file(folder / "head/model.safetensors").items()
        if name[:6] == "model."
    }
    own |= {f"pre_fc_norm_{side}.weight": torch.randn(64) / 4 for side in ("embedding", "hidden")}
    own |= {"fc.weight": torch.randn(64, 128) / 11}
    del own["embed_tokens.weight"]
    whole = copy_with(folder / "target", folder / "whole", mtp_num_hidden_layers=1)
    tensors = load_file(whole / "model.safetensors") | {f"mtp.{name}": weight for name, weight in own.items()}
    save_file(tensors, whole / "model.safetensors")

    def states_after(tokens, states):
        sides = {"embedding": target.model.embed_tokens(torch.tensor(tokens)), "hidden": states}
        normed = [torch.rms_norm(x, [64], 1 + own[f"pre_fc_norm_{side}.weight"], 1e-6) for side, x in sides.items()]
        return head(inputs_embeds=(torch.cat(normed, 1) @ own["fc.weight"].T)[None]).last_hidden_state[0]

    with torch.no_grad():
        states = target.model(torch.tensor([IDS[:10]])).last_hidden_state[0]
        states = torch.cat([states, states_after(IDS[1:11], states)[-1:]])
        return whole, target.lm_head(states_after(IDS[1:12], states)).numpy()


@pytest.mark.parametrize("is_gguf", [False, True], ids=["safetensors", "GGUF"])
@pytest.mark.parametrize(("options", "bound"), [(FLOAT32, 1e-4), ({"backend": "cpu", "draft_quantize": "int8"}, 0.08)])
@pytest.mark.slow
def test_auto_takes_it_and_it_gives_the_references_logits(made, tmp_path, is_gguf, options, bound):
    model, expected = save_gguf(made[0], tmp_path / "model.gguf") if is_gguf else made[0], made[1]
    with specgui.load(model, draft="auto", context=128, **options) as generator:
        settings = {"max_tokens": 24, "cache_prompt": False}
        guessed = ask(generator, draft_tokens=12, speculation="draft", **settings)
        assert generator.draft == "mtp" and not generator.notices and guessed.stats.drafted
        assert guessed.ids == ask(generator, speculation="off", **settings).ids
        target, head = draft_model_of(generator).target, draft_model_of(generator).backend
        target.forward([Segment.chain([], IDS[:10], range(10), 0)])
        states, read = head.run("read", [Segment.chain([], IDS[1:11], range(10), 10)], *target.states(range(10)))
        _, step = head.run("step", [Segment.chain(range(10), IDS[11:12], [10], 1)], states[-1:])
        assert relative_error(np.concatenate([read, step]), expected) < bound


def test_a_fine_tune_that_dropped_the_tensors_runs_without_them(tmp_path):
    folder = save_llama(tmp_path, **FAMILIES["Qwen 3.5"], mtp_num_hidden_layers=1)
    with specgui.load(folder, draft="auto", context=128) as generator:
        assert ask(generator).ids and not generator.draft and "mtp." in generator.notices[0]


@pytest.mark.slow
def test_the_selector_offers_it_first_and_says_why_a_sibling_cannot_draft(made):
    loader = Loader(ModelOptions(model=str(made[0]), draft="none", context=128), report_nothing)
    (host := ModelHost(loader.options)).loader = loader
    first, *others = Library(host, str(made[0].parent)).drafts()
    assert first == ("mtp", "the model's own head")
    assert (str(made[0].parent / "target"), "has recurrent layers") in others


@pytest.mark.slow
def test_a_quantized_model_drafts_with_its_quantized_head(made, tmp_path):
    def logits(model, **options):
        head = Loader(ModelOptions(model=str(model), draft="mtp", **options), report_nothing).build_backends()[1]
        states = np.random.default_rng(0).normal(size=(4, 64)).astype(np.float32)
        given = torch.from_numpy(states) if options == FLOAT32 else states
        return np.array(head.run("read", [Segment.chain([], IDS[:4], range(4), 4)], given)[1])

    quantized, floats = save_quantized(made[0], tmp_path, "GPTQ, reordered", with_head=True)
    assert relative_error(logits(quantized, backend="cpu"), logits(floats, **FLOAT32)) < 0.08
