"""RoPE's scaling and stretching, against transformers."""

import numpy as np
import pytest
from rewriting import save_gguf
from support import FLOAT32, IDS, backend_for, config_of, logits_of
from tiny_models import FAMILIES, LLAMA3_ROPE, copy_with, expected_logits, save_llama

from specgui.runtime.loading import Loader
from specgui.settings import ModelOptions
from specgui.system.progress import report_nothing

# Each model below is trained on 64 positions, and IDS has 150.
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}
LONG_PHI = {
    "family": "phi3",
    "pad_token_id": 0,
    "original_max_position_embeddings": 160,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8},
}


def short(tiny, folder, rope):
    return copy_with(tiny, folder, max_position_embeddings=64, rope_parameters=rope)


def assert_like_transformers(model, original, **options):
    actual = logits_of(backend_for(model, **FLOAT32, **options), IDS)
    assert np.abs(actual - expected_logits(original, IDS)).max() < 1e-3


@pytest.mark.parametrize("rope", [YARN, LINEAR], ids=["yarn", "linear"])
@pytest.mark.parametrize("options", [{}, {"rope_scale": 4}, {"trained_context": 64}], ids=str)
def test_a_context_that_the_config_provides_for_is_scaled_once(tiny, tmp_path, rope, options):
    folder = short(tiny, tmp_path, rope)
    assert_like_transformers(folder, folder, context=256, **options)


@pytest.mark.parametrize("rope", [YARN, LINEAR], ids=["yarn", "linear"])
def test_rope_scale_takes_the_place_of_the_configs_factor(tiny, tmp_path, rope):
    original = short(tiny, tmp_path / "eight", rope | {"factor": 8.0})
    assert_like_transformers(short(tiny, tmp_path / "four", rope), original, context=512, rope_scale=8)


def test_theta_rises_only_for_the_excess(tiny, tmp_path):
    raised = LINEAR | {"rope_theta": 1e4 * 2.62978 ** (16 / 14)}  # tabbyAPI's alpha for twice the length
    assert_like_transformers(short(tiny, tmp_path / "a", LINEAR), short(tiny, tmp_path / "b", raised), context=512)


def test_a_draft_is_scaled_once_too(tiny, tmp_path):
    draft = short(tiny, tmp_path, YARN)
    loader = Loader(
        ModelOptions(model=str(tiny), draft=str(draft), context=256, device="cpu", **FLOAT32), report_nothing
    )
    assert np.abs(logits_of(loader.build_backends()[1], IDS) - expected_logits(draft, IDS)).max() < 1e-3


@pytest.mark.parametrize(
    "rope",
    [
        YARN | {"truncate": False},
        YARN | {"mscale": 2.0, "mscale_all_dim": 0.5},
        YARN | {"mscale": 2.0},
        YARN | {"attention_factor": 0.8, "beta_fast": 4.0, "beta_slow": 2.0},
        {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 3.0},
    ],
    ids=["truncate", "both mscales", "one mscale", "betas", "dynamic"],
)
def test_each_option_acts_as_in_transformers(tiny, tmp_path, rope):
    folder = short(tiny, tmp_path, rope)
    assert_like_transformers(folder, folder, context=len(IDS))


@pytest.mark.parametrize(
    "config",
    [
        {"rope_scaling": YARN},  # beside the rope_parameters that transformers 5 saved
        {"rope_parameters": YARN, "original_max_position_embeddings": 512},
        {"partial_rotary_factor": 0.5},
    ],
    ids=["added by hand", "two original lengths", "a Llama is rotated whole"],
)
def test_keys_that_disagree_are_settled_as_in_transformers(tiny, tmp_path, config):
    folder = copy_with(tiny, tmp_path, **config)
    assert_like_transformers(folder, folder)


def test_the_plain_context_keeps_to_longropes_short_factors(tmp_path):
    folder = save_llama(tmp_path, **LONG_PHI)
    assert config_of(folder).plain_context == 160
    assert_like_transformers(folder, folder, context=160)
    assert backend_for(folder, backend="transformers").capacity.context == 160


def test_the_plain_context_of_other_scalings_is_their_whole_length(tiny, tmp_path):
    llama = copy_with(tiny, tmp_path / "llama", rope_parameters=LLAMA3_ROPE)
    assert config_of(llama).plain_context == config_of(save_gguf(llama, llama / "a.gguf")).plain_context == 2048
    assert config_of(short(tiny, tmp_path / "yarn", YARN)).plain_context == 256


def test_gemma_3s_length_counts_its_linear_factor(tmp_path):
    ropes = {"full_attention": LINEAR, "sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
    config = config_of(save_llama(tmp_path, **FAMILIES["Gemma 3"], rope_parameters=ropes))
    assert config.stretched(2048, 1, None).rope.theta == 1e4 < config.stretched(4096, 1, None).rope.theta
