"""What can be shown of real GPUs with none here: which back end they get, and what the compiler makes for them."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from support import ROOT, needs_triton

from specgui import SpecguiError
from specgui.backends import choice
from specgui.settings import ModelOptions

ONLY_TORCH = """
import os, runpy, sys
for name in "gradio pydantic huggingface_hub safetensors tokenizers psutil platformdirs yaml transformers".split():
    sys.modules[name] = None
sys.path.append("tests")
def hasten(event, given):
    if event == "import" and given[0] == "specgui.backends.triton.kernels.common" and "TRITON_INTERPRET" in os.environ:
        import quick_interpreter
sys.addaudithook(hasten)
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture
def gpu(monkeypatch):
    """Says that it is an A100, on which the check passes."""
    from specgui.backends.triton import check, factory

    monkeypatch.setattr(choice, "_may_have_gpu", lambda options: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(factory, "INTERPRETED", False)
    monkeypatch.setattr(check, "require_agreement", lambda device, dtype: True)
    monkeypatch.setenv("TRITON_CACHE_DIR", "unused")
    return monkeypatch


def chosen(**options):
    factory = choice.choose(ModelOptions(**options))
    return type(factory).__name__, " ".join(factory.notices)


@needs_triton
def test_auto_takes_triton_from_sm_80_up(gpu):
    assert chosen() == chosen(device="cuda", quantize="int6", dtype="float16") == ("TritonFactory", "")
    assert chosen(backend="torch") == ("TorchFactory", "")
    gpu.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert chosen()[0] == "TorchFactory" and "sm_80" in chosen()[1]


@needs_triton
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tensor_parallel": 2}, "--tensor-parallel"),
        ({"gpu_split": "auto"}, "--gpu-split"),
        ({"compile": True}, "--compile"),
        ({"compile": False}, "--no-compile"),
        ({"attention": "math"}, "--attention"),
        ({"dtype": "float32"}, "--dtype float32"),
        ({"compile": False}, "ZeroGPU"),
    ],
)
def test_what_only_torch_has_gets_torch_and_a_notice(gpu, options, cause):
    if cause == "ZeroGPU":
        gpu.setenv("SPACES_ZERO_GPU", "1")
    name, notice = chosen(**options)
    assert name in ("TorchFactory", "ParallelFactory") and f"{cause} needs the torch back end" in notice
    with pytest.raises(SpecguiError, match=f"{cause} needs the torch back end. Leave out --backend triton"):
        chosen(backend="triton", **options)


@needs_triton
def test_kernels_that_fail_their_check_are_not_used(gpu):
    def fail(device, dtype):
        raise RuntimeError("at 12:4:\nFailed to find C compiler.")

    gpu.setattr("specgui.backends.triton.check.require_agreement", fail)
    assert chosen()[0] == "TorchFactory" and chosen()[1].endswith("do not work here: Failed to find C compiler.")


@needs_triton
def test_a_gpu_that_rounds_by_the_size_of_a_pass_gets_a_notice(gpu):
    gpu.setattr("specgui.backends.triton.check.require_agreement", lambda device, dtype: False)
    assert chosen()[0] == "TritonFactory" and "speculation can change a reply" in chosen()[1]


@needs_triton
@pytest.mark.slow
def test_the_check_finds_a_wrong_kernel(monkeypatch):
    from specgui.backends.triton import check, weights

    monkeypatch.setattr(check, "PROMPT", 3)
    monkeypatch.setattr(check, "MOST_ERROR", check.MOST_ERROR / 2)  # so that sound kernels pass with room to spare
    assert check.require_agreement(torch.device("cpu"), torch.bfloat16)
    packed = weights._packed
    monkeypatch.setattr(weights, "_packed", lambda levels, bits: packed(levels | (bits == 4), bits))
    with pytest.raises(SpecguiError, match="differ from torch's"):
        check.require_agreement(torch.device("cpu"), torch.bfloat16)


@needs_triton
def test_a_cpu_needs_the_interpreter(monkeypatch):
    monkeypatch.setattr("specgui.backends.triton.factory.INTERPRETED", False)
    with pytest.raises(SpecguiError, match="TRITON_INTERPRET=1"):
        chosen(backend="triton", device="cpu")


def run(*words, **env):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | env
    done = subprocess.run([sys.executable, *map(str, words)], cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout.splitlines()[-1]


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "models", "rows"),
    [
        (80, ["8B", "1B-int6-FP8"], [16, 576]),
        (89, ["8B-int4", "1B"], [16, 576]),
        (90, ["8B-Q4_K_M", "1B"], [16, 576]),
        (120, ["8B-int8", "1B"], [16, 64]),
        (90, ["Gemma", "experts", "hybrid"], [16]),
    ],
    ids=str,
)
def test_every_kernel_compiles_and_fits(capability, models, rows, pytestconfig):
    """A part of the whole sweep, which is `benchmarks/gpu_kernels.py` with no flags."""
    words = "benchmarks/gpu_kernels.py", "--gpus", capability, "--models", *models, "--rows", *rows
    assert run(*words, TRITON_CACHE_DIR=str(pytestconfig.cache.mkdir("triton"))).endswith(" kernels, 0 faults")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Triton is not installed")
def test_the_gpu_check_passes_with_only_torch_and_triton():
    """On a GPU, if there is one."""
    report = json.loads(run("-c", ONLY_TORCH, "scripts/gpu_check.py", "--tiny"))
    assert list(report["passed"].values()) == [True] * 6 and report["int4, 16 rows over one"] > 0
