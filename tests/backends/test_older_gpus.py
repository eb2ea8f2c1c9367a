"""GPUs without bfloat16 or torch's int4 kernel. The CPU stands in for one: only what it says of itself is mocked."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from rewriting import quantized, save_gguf
from support import IDS, logits_of, relative_error
from tiny_models import FAMILIES, expected_logits, oracle, save_llama, save_perturbed

from specgui.backends.torch import devices, linear
from specgui.backends.torch.factory import TorchFactory
from specgui.runtime.loading import Loader
from specgui.settings import ModelOptions
from specgui.system.progress import report_nothing


def mock_gpus(monkeypatch, *capabilities):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capabilities[device.index])


@pytest.fixture
def load_on(monkeypatch):
    """Chooses for the GPUs, and then runs what was chosen on the CPU."""

    def load_on(capabilities, model, **options):
        construct = TorchFactory.__init__

        def construct_for_gpus(factory, options):
            with monkeypatch.context() as patch:
                mock_gpus(patch, *capabilities)
                construct(factory, options)
            factory.device = torch.device("cpu")

        options = {"model": str(model), "draft": "none", "backend": "torch", "device": "cuda", "context": 256} | options
        with monkeypatch.context() as patch:
            patch.setattr(TorchFactory, "__init__", construct_for_gpus)
            return Loader(ModelOptions(**options), report_nothing)

    return load_on


T4, A100 = (7, 5), (8, 0)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """As in the real ones, its residual stream passes float16's largest number."""
    folder = save_llama(tmp_path_factory.mktemp("gemma"), **FAMILIES["Gemma 3"])

    def enlarge(name, weight):
        return 4e4 * (1 + weight) if "post_feedforward" in name else weight

    return save_perturbed(folder, tmp_path_factory.mktemp("large"), enlarge)


@pytest.mark.parametrize("backend", ["torch", "transformers"])
def test_gemma_gets_float32_where_there_is_no_bfloat16(load_on, gemma, backend):
    old, new = (load_on([gpu], gemma, backend=backend) for gpu in (T4, A100))
    assert np.abs(logits_of(old.build_backends()[0], IDS) - expected_logits(gemma, IDS)).max() < 1e-3
    assert "runs in float32" in old.notices[0] and not new.notices
    assert old.factory.memory_needed(old.models[0]) == 2 * new.factory.memory_needed(new.models[0])


def test_float16_can_be_insisted_on_with_a_warning(load_on, gemma):
    loader = load_on([T4], gemma, dtype="float16")
    assert "may write nonsense" in loader.notices[0]
    assert not np.isfinite(logits_of(loader.build_backends()[0], IDS)).all()


def test_each_model_of_a_pair_has_its_own_type(load_on, gemma, tiny):
    loader = load_on([T4], gemma, draft=str(tiny))
    target, draft = loader.build_backends()
    assert target.description.startswith("float32") and draft.description.startswith("float16")
    assert loader.factory.cache_dtype(loader.models[0]) == torch.float32  # which tensor-parallel ranks go by
    assert relative_error(logits_of(draft, IDS), expected_logits(tiny, IDS)) < 0.01


@pytest.mark.parametrize("kind", ["int4", "Q4_K_M"])
def test_4_bits_become_8_where_the_kernel_is_missing(load_on, tmp_path, kind):
    model, options = save_llama(tmp_path, hidden_size=256, intermediate_size=512), {"quantize": "int4"}
    expected = expected_logits(model, IDS)
    if kind == "Q4_K_M":
        model, options = quantized(save_gguf(model, tmp_path / "wide.gguf"), kind), {}
        expected = expected_logits(oracle(tmp_path, gguf_file=model.name), IDS)
    old, new = (load_on([gpu], model, **options) for gpu in (T4, A100))
    for loader, has_kernel in ((old, False), (new, True)):
        network = loader.factory.network(loader.models[0], report_nothing)
        assert any(isinstance(module, linear.Int4) for module in network.modules()) == has_kernel
    assert "no 4-bit kernel" in old.notices[0] and not new.notices
    backend = old.build_backends()[0]
    assert relative_error(logits_of(backend, IDS), expected) < 0.05
    held = sum(tensor.nbytes for tensor in [*backend._network.buffers(), *backend._cache])
    assert old.factory.memory_needed(old.models[0]) == pytest.approx(held, rel=0.02)


def test_a_copy_of_the_model_as_its_draft_falls_back_too(load_on, tiny):
    assert load_on([T4], tiny, draft="self").build_backends()[1].description.startswith("int8")


def test_the_oldest_of_several_gpus_decides(load_on, gemma):
    alone, spread = (load_on([A100, T4], gemma, quantize="int4", tensor_parallel=ranks) for ranks in (1, 2))
    choices = [
        (one.factory.dtype_of(one.models[0]), one.factory.quantization(one.models[0])) for one in (alone, spread)
    ]
    assert choices == [(torch.bfloat16, "int4"), (torch.float32, "int8")]


def test_the_default_model_is_sized_for_the_format_that_will_be_used(monkeypatch):
    monkeypatch.setattr(devices, "free_memory", lambda device: 12e9)
    for gpu, size in ((A100, "8B"), (T4, "3B")):
        mock_gpus(monkeypatch, gpu)
        assert size in TorchFactory(ModelOptions(device="cuda", quantize="int4")).default_model()


@pytest.mark.parametrize(("name", "expected"), [("gfx942:sramecc+:xnack-", True), ("gfx1100", False)])
def test_amd_gpus_go_by_their_architecture(monkeypatch, name, expected):
    mock_gpus(monkeypatch, (11, 0))
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(gcnArchName=name))
    assert devices.has_int4_kernel(torch.device("cuda:0")) == expected


def test_cudas_int8_product_does_not_overflow_float16():
    torch.manual_seed(0)
    weight, x = 0.02 * torch.randn(64, 64), torch.randn(3, 64)
    x[:, 5] = 2000  # a first token's activations reach this in Llama models
    packed = linear.Int8(weight, torch.float16)
    actual = linear.widened_product(x.half(), packed.weight, packed.scales.half())
    assert relative_error(actual.float().numpy(), (x @ weight.T).numpy()) < 0.02
