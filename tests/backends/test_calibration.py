"""Weights that the CPU kernels round, fitted to the inputs that each matrix gets."""

from dataclasses import replace

import numpy as np
import pytest
from quantized_files import save_quantized
from random_backends import CAPACITY, CONFIGS, IDS, ODD, RandomWeights, backend_on
from safetensors.torch import load_file, save_file
from support import FLOAT32, backend_for, logits_of, relative_error
from tiny_models import copy_with

from specgui.backends.cpu.backend import CpuBackend
from specgui.backends.cpu.layout import Precision, lay_out, places, total_size
from specgui.backends.cpu.native import Kernels
from specgui.model.catalog import RECOMMENDED
from specgui.model.weights import weights_of

PLAIN, CALIBRATED = Precision(4, 6), Precision(4, 6, is_calibrated=True)


class Changed(RandomWeights):
    def __init__(self, kind, change):
        self.kind, self.change = kind, change

    def read(self, weight):
        values = super().read(weight)
        return self.change(values) if weight.kind == self.kind else values


def with_outliers(norm):
    """Real models have them."""
    norm[::16] *= 16
    return norm / 4


def errors_of(config, source):
    kernels = Kernels(2)
    exact, *others = (
        logits_of(CpuBackend(config, source, CAPACITY, kernels, precision), IDS)
        for precision in (Precision(), PLAIN, CALIBRATED)
    )
    return [relative_error(logits, exact) for logits in others]


def test_a_few_large_inputs_get_the_precision():
    """This model is too shallow for any matrix to get 6 bits."""
    plain, calibrated = errors_of(ODD, Changed("norm", with_outliers))
    assert calibrated < 0.8 * plain


@pytest.mark.parametrize("kind", ["FP8", "GPTQ, groups of 16"])
def test_levels_that_must_be_rounded_again_are_fitted(roomy, tmp_path, kind):
    tensors = load_file(file := copy_with(roomy, tmp_path / "model") / "model.safetensors")
    save_file({name: with_outliers(each) if "norm" in name else each for name, each in tensors.items()}, file)
    quantized, floats = save_quantized(file.parent, tmp_path, kind)
    exact = logits_of(backend_for(floats, **FLOAT32), IDS[:20])
    fitted, plain = (
        logits_of(backend_for(quantized, backend="cpu", quantize=each), IDS[:20]) for each in ("auto", "int8")
    )
    assert relative_error(fitted, exact) < 0.8 * relative_error(plain, exact)


@CONFIGS
def test_even_inputs_lose_nothing(config):
    plain, calibrated = errors_of(config, RandomWeights())
    assert calibrated < 1.1 * plain


@pytest.mark.parametrize("kept", [0, 0.6])
def test_inputs_that_are_always_0_do_no_harm(kept):
    def silenced(matrix):
        matrix[int(kept * len(matrix)) :] = 0
        return matrix

    plain, calibrated = errors_of(ODD, Changed("gate_up", silenced))
    assert calibrated < 1.1 * plain


@CONFIGS
def test_every_path_and_chunking_gives_the_same_logits(path, config):
    expected = logits_of(backend_on("portable", config, 1, CALIBRATED), IDS[:20], 20)
    assert np.array_equal(logits_of(backend_on(path, config, 2, CALIBRATED), IDS[:20], 3), expected)


def test_the_values_and_the_outer_layers_last_matrices_get_6_bits():
    config = replace(ODD, layers=ODD.layers[:1] * 12, head_size=32)
    runs = places(lay_out(weights_of(config), CALIBRATED))
    wide = {part.removeprefix("model.layers.") for run in runs if run.packing == 6 for part in run.weight.parts}
    assert wide == {
        *("model.embed_tokens.weight", "lm_head.weight"),
        *(f"{layer}.self_attn.v_proj.weight" for layer in range(12)),
        *(f"{layer}.mlp.down_proj.weight" for layer in (0, 1, 10, 11)),
    }


def test_the_default_model_takes_no_more_than_the_tensors_of_its_q4_k_m_file():
    assert total_size(lay_out(weights_of(RECOMMENDED[2].shape), CALIBRATED)) <= 1_053_827_072
