"""Tensor parallelism, with Gloo ranks on loopback."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from servers import free_port
from support import (
    FLOAT32,
    IDS,
    ROOT,
    answers,
    ask,
    assert_all_slots_free,
    backend_for,
    eventually,
    logits_of,
    relative_error,
    user,
)
from tiny_models import FAMILIES, SMOLLM, expected_logits, save_adapter, save_llama

import specgui
from specgui import Settings, SpecguiError
from specgui.backends.torch.parallel import Share
from specgui.runtime.loading import Loader
from specgui.settings import ModelOptions
from specgui.system.progress import report_nothing

ENDLESS = Settings(max_tokens=10**6, ban_eos_token=True, truncation="auto")
slow = pytest.mark.slow


def ranks():
    return [
        child
        for child in psutil.Process().children()
        if child.status() != "zombie" and "specgui.runtime.follower" in " ".join(child.cmdline())
    ]


def logits_on_the_engines_thread(generator, ids):
    rows = []
    generator._executor._runner.change(lambda engine: rows.append(logits_of(engine.target, ids)))
    return rows[0]


def assert_like_one_process(model, count, text="Hello there", **options):
    with specgui.load(model, draft="none", context=256, **FLOAT32) as alone:
        expected, reply = logits_on_the_engines_thread(alone, IDS), ask(alone, text, temperature=0, max_tokens=20).ids
    with specgui.load(model, draft="self", context=256, tensor_parallel=count, **FLOAT32, **options) as sharded:
        assert len(ranks()) == count - 1 and not sharded.notices
        assert np.abs(logits_on_the_engines_thread(sharded, IDS) - expected).max() < 2e-3
        answer = ask(sharded, text, temperature=0, max_tokens=20, draft_tokens=3)
        assert answer.ids == reply and answer.stats.accepted
    assert not ranks()


@slow
@pytest.mark.parametrize("family", ["Llama with biases", "Mixtral", "Gemma 3"])
def test_two_ranks_match_one_process(tmp_path, family):
    assert_like_one_process(save_llama(tmp_path, **FAMILIES[family], intermediate_size=161), 2)


@slow
def test_three_ranks_of_smollm2_match_one_process():
    assert_like_one_process(SMOLLM, 3, "Why is the sky blue?")


@slow
def test_compiled_ranks_match_one_process(tiny, tiny_draft, torch_generator):
    with specgui.load(tiny, draft="none", context=128, tensor_parallel=2, compile=True, **FLOAT32) as sharded:
        assert "compiled" in sharded.description
        assert ask(sharded, "fox " * 9, draft_tokens=3).ids == ask(torch_generator, "fox " * 9).ids


@pytest.mark.parametrize("family", ["Llama 3", "Mixtral"])
@pytest.mark.parametrize("quantize", ["none", "int8", "int4"])
def test_each_of_two_ranks_holds_under_three_fifths_of_the_layers(tmp_path, family, quantize):
    folder = save_llama(tmp_path, **FAMILIES[family], hidden_size=256, intermediate_size=512)
    loader = Loader(ModelOptions(model=str(folder), quantize=quantize, tensor_parallel=2, **FLOAT32), report_nothing)

    def layer_bytes(network):
        in_layers = (module for name, module in network.weights.items() if name[-1].isdigit())
        return sum(buffer.untyped_storage().nbytes() for module in in_layers for buffer in module.buffers())

    whole = layer_bytes(loader.factory.network(loader.models[0], report_nothing))
    for rank in (0, 1):
        session = SimpleNamespace(rank=rank, count=2, sum_ranks=None)
        share = Share(loader.factory, loader.models[0], session, report_nothing)
        assert 0.45 * whole < layer_bytes(share.network) < 0.6 * whole


def test_heads_that_do_not_divide(tiny):
    with pytest.raises(SpecguiError, match="2 key-value heads do not divide among 3 ranks. Use one of: 1, 2"):
        specgui.load(tiny, tensor_parallel=3)


@slow
def test_quantized_ranks_take_adapters_several_replies_and_stop_and_then_one_dies(tiny, tmp_path):
    adapter = save_adapter(tiny, tmp_path)
    with specgui.load(tiny, tensor_parallel=2, quantize="int8", context=256, **FLOAT32) as sharded:
        assert relative_error(logits_on_the_engines_thread(sharded, IDS), expected_logits(tiny, IDS)) < 0.05
        sharded.use_adapters(adapter)
        expected = logits_of(backend_for(tiny, lora=[str(adapter)], **FLOAT32), IDS)
        assert relative_error(logits_on_the_engines_thread(sharded, IDS), expected) < 0.05
        endless = sharded.chat(user("Hi"), ENDLESS)
        next(endless)
        assert [len(a.ids) for a in answers(sharded.chat(user("Hello"), ENDLESS.changed(n=3, max_tokens=5)))] == [5] * 3
        endless.close()
        assert_all_slots_free(sharded)
        endless = sharded.chat(user("Hi"), ENDLESS)
        next(endless)
        ranks()[0].kill()
        with ThreadPoolExecutor(1) as thread, pytest.raises(SpecguiError, match="Rank 1 has stopped"):
            thread.submit(list, endless).result(30)
        with pytest.raises(SpecguiError, match="load the model again"):
            ask(sharded)
    assert not ranks() and not torch.distributed.is_initialized()


@slow
def test_no_rank_outlives_the_first(tiny):
    command = [sys.executable, "-m", "specgui", "generate", "--model", tiny, "--tensor-parallel", "2", "--prompt", "Hi"]
    with subprocess.Popen(
        [*command, "--ban-eos-token", "--max-tokens", "99999"], cwd=ROOT, stdout=subprocess.PIPE
    ) as first:
        first.stdout.read(5)
        (other,) = psutil.Process(first.pid).children()
        first.kill()
    eventually(lambda: not other.is_running() or other.status() == "zombie")


@slow
def test_torchrun_as_on_two_hosts(tiny, torch_generator):
    port, env = free_port(), os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

    def host(number):
        command = (
            f"-m torch.distributed.run --nnodes 2 --node-rank {number} --master-addr 127.0.0.1 --master-port {port}"
        )
        words = f"-m specgui generate --dtype float32 --seed 1 --max-tokens 32 --prompt Hi --json --model {tiny}"
        return subprocess.run(
            [sys.executable, *command.split(), *words.split()],
            cwd=ROOT,
            env=env,
            capture_output=True,
            text=True,
            timeout=200,
        )

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(host, (0, 1))
    assert (first.returncode, second.returncode, second.stdout) == (0, 0, ""), first.stderr + second.stderr
    assert "2 ranks" in first.stderr
    assert json.loads(first.stdout)["choices"][0]["message"]["content"] == ask(torch_generator, "Hi").text
