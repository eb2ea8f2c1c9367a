"""The GPU's way of working, proved on a CPU with the real compiler. CUDA tests skip where there is none."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import (
    answers,
    ask,
    backend_for,
    draft_model_of,
    draft_of,
    drafter_on,
    engine_of,
    logits_of,
    specgui_command,
    user,
)
from torch._dynamo.utils import counters

import specgui
from specgui import Settings, SpecguiError
from specgui.backends.base import Capacity, Segment
from specgui.backends.torch.backend import TorchBackend
from specgui.backends.torch.network import Network, empty_cache
from specgui.model.formats.stored import recognise
from specgui.sampling.sampler import SamplingParams
from specgui.speculation.budget import Budget
from specgui.speculation.torch_drafter import TorchDrafter

FLOAT32 = {"backend": "torch", "dtype": "float32"}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]
IDS = list(range(3, 303))


def decode_step(folder, device):
    """Draft, verify and draw, up to the one read."""
    config, device = recognise(folder).read_config(), torch.device(device)
    network = Network(config, recognise(folder).open(config), device, torch.float32)
    target, draft = (
        TorchBackend(
            config,
            network,
            Capacity(64, 128, 16, 16, 64),
            empty_cache(config, 128, torch.float32, network.layer_devices),
            0,
            "",
        )
        for _ in range(2)
    )
    params = SamplingParams(1, 0, temperature=0.8, top_k=20, top_p=0.9, min_p=0.01)

    def step():
        drafts = [draft_of([5, 6], params, 3, slot, bias=np.zeros(320)) for slot in (0, 2)]
        _, held = drafter_on(TorchDrafter, draft).grow(drafts, Budget([0] * 8, 0))
        paths = [(), *((*path, guess.token) for path, guesses in drafts[0].guesses.items() for guess in guesses)]
        tokens, parents = [6, *(path[-1] for path in paths[1:])], [-1, *(paths.index(path[:-1]) for path in paths[1:])]
        return target.launch([Segment([], tokens, range(7), parents, 7, params)], held)

    return step


def test_a_decode_step_runs_on_meta_tensors_so_it_reads_no_value(tiny):
    logits, drawn, pending = decode_step(tiny, "meta")()
    assert logits.is_meta and pending.is_meta and logits.shape == (7, 320) and drawn == list(range(7))


def test_a_pass_may_not_choose_the_attention_kernel_that_plans_for_each_length(tiny, monkeypatch):
    allowed, attend = set(), torch.nn.functional.scaled_dot_product_attention

    def spy(*arguments, **options):
        allowed.add((torch.backends.cuda.cudnn_sdp_enabled(), torch.backends.cuda.mem_efficient_sdp_enabled()))
        return attend(*arguments, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    decode_step(tiny, "cpu")()
    assert allowed == {(False, True)}


def test_a_step_reads_from_the_device_once(torch_generator, monkeypatch):
    reads = []
    monkeypatch.setattr(engine_of(torch_generator).target, "draws_on_device", True)
    for name in ("tolist", "item", "cpu", "__bool__", "__int__"):
        real = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda self, real=real: reads.append(1) or real(self))
    reply = ask(torch_generator, "Hi", speculation="draft", draft_tokens=4)
    assert reply.stats.accepted and len(reads) == reply.stats.target_passes


@needs_cuda
def test_a_decode_step_does_not_synchronize_on_cuda(tiny):
    step = decode_step(tiny, "cuda")
    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        pending = step()[2]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert min(pending.tolist()) >= 0


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_compiled_chats_match_eager_and_never_recompile(tiny, tiny_draft, device):
    torch._dynamo.reset()
    counters.clear()
    options = {"draft": tiny_draft, "device": device, "context": 600, "chunk_size": 100, **FLOAT32}
    activities = set()
    compiled = specgui.load(tiny, compile_prefill=True, on_progress=lambda text, _: activities.add(text), **options)
    assert "compiled" in compiled.description and not compiled.notices and f"Compiling: {tiny}" in activities
    graphs = counters["stats"]["unique_graphs"]
    assert graphs and not counters["graph_break"]
    requests = [
        ("Hi", {"temperature": 0, "speculation": "off"}),
        ("x" * 230, {"draft_tokens": 3, "max_tokens": 40}),
        ("y" * 500, {"draft_tokens": 20, "top_k": 5}),
        ("the fox " * 9, {"speculation": "lookup", "draft_tokens": 6, "repetition_penalty": 1.2}),
        ("z" * 63, {"n": 5, "draft_tokens": 2}),
        ("dog", {"cfg_scale": 1.5, "draft_tokens": 1}),
    ]

    def replies(generator, request):
        return [
            a.ids
            for a in answers(generator.chat(user(request[0]), Settings(**{"seed": 2, "max_tokens": 16} | request[1])))
        ]

    with specgui.load(tiny, compile=False, **options) as eager:
        expected = [replies(eager, request) for request in requests]
    for backend in (engine_of(compiled).target, draft_model_of(compiled).backend):
        backend._network = None  # so that no pass can fall back to eager
    with compiled, ThreadPoolExecutor(3) as threads:
        assert [threads.submit(replies, compiled, request).result() for request in requests] == expected
        assert list(threads.map(lambda request: replies(compiled, request), requests)) == expected
    assert counters["stats"]["unique_graphs"] == graphs
    backend, reference = (backend_for(tiny, compile=on, device=device, context=600, **FLOAT32) for on in (True, False))
    for chunk in (1, 5, 64):
        assert np.abs(logits_of(backend, IDS, chunk) - logits_of(reference, IDS)).max() < 1e-3


def test_a_failed_compile_falls_back_to_eager_and_says_why(tiny, torch_generator, monkeypatch):
    def broken(*arguments, **options):
        raise RuntimeError("no working C++ compiler\nand a long story")

    monkeypatch.setattr(torch, "compile", broken)
    with specgui.load(tiny, compile=True, device="cpu", **FLOAT32) as generator:
        assert generator.notices == (
            "Compiling failed, so decoding is eager and slower (RuntimeError: no working C++ compiler).",
        )
        assert ask(generator).ids == ask(torch_generator).ids


@pytest.fixture(scope="module")
def exported(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "a package"
    run = specgui_command("export", "--model", tiny, "--dtype", "float32", "--output", folder)
    assert run.returncode == 0, run.stderr
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("role", ["target", "draft"])
def test_an_export_gives_the_eager_reply_in_a_fresh_process_with_no_compiler(exported, tiny, torch_generator, role):
    models = ["--model", exported, "--draft", tiny] if role == "target" else ["--model", tiny, "--draft", exported]
    flags = [
        "--prompt",
        "x" * 200,
        "--seed",
        1,
        "--max-tokens",
        32,
        "--draft-tokens",
        4,
        "--dtype",
        "float32",
        "--json",
    ]
    run = specgui_command("generate", *models, *flags, env={"CXX": "no-such-compiler", "PATH": ""})
    assert run.returncode == 0, run.stderr
    result = json.loads(run.stdout)
    assert (
        result["choices"][0]["message"]["content"] == ask(torch_generator, "x" * 200).text
        and result["stats"]["accepted"]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"quantize": "int8"},
        {"dtype": "float16"},
        {"compile": True},
        {"cache_dtype": "8bit"},
        {"attention": "math"},
        {"backend": "cpu"},
        {"draft": "self"},
    ],
    ids=str,
)
def test_flags_that_cannot_apply_to_an_export_are_refused(exported, options):
    with pytest.raises(SpecguiError, match="cannot apply|compiled already|needs the torch back end"):
        specgui.load(exported, device="cpu", **options)


@pytest.mark.slow
def test_an_export_from_elsewhere_runs_only_if_trusted(exported, tmp_path, monkeypatch):
    monkeypatch.setenv("SPECGUI_CACHE_DIR", str(tmp_path / "another account"))
    with pytest.raises(SpecguiError, match="native code.*--trust-export"):
        specgui.load(exported, device="cpu")
    with specgui.load(exported, device="cpu", trust_export=True) as generator:
        assert ask(generator).ids
    manifest = shutil.copytree(exported, tmp_path / "newer") / "specgui-export.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    with pytest.raises(SpecguiError, match="Upgrade"):
        specgui.load(manifest.parent, device="cpu", trust_export=True)
