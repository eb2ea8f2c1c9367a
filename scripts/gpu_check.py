#!/usr/bin/env python3
"""Checks and times the torch back end on seeded random weights.

It needs torch (with NumPy) and this checkout: no Gradio, hub or network. Random weights say nothing
of how often guesses are accepted, so it reports what passes cost, and no speculative speed-up.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
import zlib
from array import array
from pathlib import Path
from typing import Any

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
# A cold compile cache, so that the times are those of a first start.
CACHE = tempfile.TemporaryDirectory()
os.environ.setdefault("SPECGUI_CACHE_DIR", CACHE.name)

from specgui.backends.base import Capacity, Segment  # noqa: E402
from specgui.backends.torch import devices  # noqa: E402
from specgui.backends.torch.backend import TorchBackend  # noqa: E402
from specgui.backends.torch.network import FP8, Network, empty_cache  # noqa: E402
from specgui.engine.engine import Engine  # noqa: E402
from specgui.engine.reply import Decision, Reply, Tally  # noqa: E402
from specgui.model.config import Attention, Layer, Mlp, ModelConfig  # noqa: E402
from specgui.model.rope import Llama3Scaling, Rope  # noqa: E402
from specgui.model.weights import Weight, WeightSource  # noqa: E402
from specgui.sampling.sampler import Sampler, TokenSets  # noqa: E402
from specgui.speculation.choice import speculator_for  # noqa: E402
from specgui.system.progress import report_nothing  # noqa: E402

ROPES = (Rope(500000, scaling=Llama3Scaling(8, 1, 4, 8192)),)
SMALL = ModelConfig(512, 128, (Layer(Attention(), Mlp(256)),) * 2, 4, 2, 32, trained_context=8192, ropes=ROPES)
LLAMA_8B = ModelConfig(128256, 4096, (Layer(Attention(), Mlp(14336)),) * 32, 32, 8, 128, 8192, ropes=ROPES)
LLAMA_1B = ModelConfig(
    128256, 2048, (Layer(Attention(), Mlp(8192)),) * 16, 32, 8, 64, 8192, tied_head=True, ropes=ROPES
)
CAPACITY = Capacity(context=1024, slots=1088, chunk=128, shared_chunk=128, decode_rows=64)
TARGET_SHARE = 0.75  # of the copy bandwidth, for compiled bfloat16 decoding on an H100
LAST_START = 6 * 60  # seconds after which the draft is timed without compiling, to end within eight minutes


class RandomWeights(WeightSource):
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def read(self, weight: Weight) -> torch.Tensor:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(weight.name.encode()))
        values = torch.randn(weight.shape, generator=generator, device=self._device)
        return values * weight.shape[1] ** -0.5 if weight.is_matrix else 1 + 0.1 * values


class BareSettings:
    """Stands in for `Settings`, which needs pydantic. Whatever is not named is off."""

    top_p = tfs = typical = repetition_penalty = 1
    acceptance = "match"

    def __init__(self, **values: Any) -> None:
        vars(self).update(values)

    def __getattr__(self, name: str) -> int:
        return 0


class Recorder:
    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.moments: list[float] = []

    def on_prompt(self, computed: int, total: int, place: int = 0) -> None:
        pass

    def on_token(self, decision: Decision) -> bool:
        self.tokens.append(decision.token)
        self.moments.append(time.perf_counter())
        return False

    def on_end(self, reason: Any) -> None:
        if isinstance(reason, Exception):
            raise reason


def build(
    config: ModelConfig, device: torch.device, dtype: torch.dtype, quantize: str = "none", fp8: bool = False
) -> TorchBackend:
    network = Network(config, RandomWeights(device), device, dtype, quantize)
    cache = empty_cache(config, CAPACITY.slots, FP8 if fp8 else dtype, network.layer_devices)
    backend = TorchBackend(config, network, CAPACITY, cache, network.weight_bytes, quantize)
    backend.draws_on_device = True
    return backend


def compile_whole(backend: TorchBackend) -> float:
    started = time.perf_counter()
    if failure := backend.compile(False, report_nothing):
        sys.exit(failure)
    return round(time.perf_counter() - started, 1)


def logits_of(backend: TorchBackend) -> Any:
    """Of a prompt, then of one row, then of a tree."""
    passes = [
        Segment.chain([], range(20), range(20), 20),
        Segment.chain(range(20), [7], [20], 1),
        Segment(range(21), [3, 4, 5, 6, 9], range(21, 26), [-1, 0, 0, 1, 2], 5),
    ]
    rows = []
    for segment in passes:
        result = backend.forward([segment])
        rows += [result.logits(row).copy() for row in range(segment.outputs)]
    return np.array(rows)


def reply(engine: Engine, **settings: Any) -> tuple[Recorder, Tally]:
    recorder, tally, prompt = Recorder(), Tally(), list(range(5, 37))
    bare: Any = BareSettings(**settings)
    sampler = Sampler(bare, 1, 0, prompt, engine.target.config.vocabulary, TokenSets())
    engine.add(Reply(prompt, sampler, recorder, tally, namespace=object()))
    while engine.replies:
        engine.step()
    return recorder, tally


def check_results(device: torch.device) -> dict[str, bool]:
    passed = {}

    def compare(name: str, actual: Any, expected: Any, least: float, most: float) -> None:
        """`least` is above 0 where no error at all would mean that the option did nothing."""
        error = float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
        passed[name] = least <= error <= most
        print(f"{'ok  ' if passed[name] else 'FAIL'} {name}: relative error {error:.2g}", flush=True)

    target, draft = build(SMALL, device, torch.float32), build(SMALL, device, torch.float32, "int4")
    lean = build(SMALL, device, torch.float32, "int8", fp8=True)
    exact = logits_of(target)
    compare("int8", logits_of(build(SMALL, device, torch.float32, "int8")), exact, 1e-4, 0.05)
    compare("int4", logits_of(draft), exact, 1e-2, 0.4)
    compare("FP8 cache", logits_of(build(SMALL, device, torch.float32, fp8=True)), exact, 1e-4, 0.12)
    for name, backend, most in (("float32", target, 1e-4), ("int4", draft, 0.03), ("int8 with FP8", lean, 0.06)):
        eager = logits_of(backend)
        compile_whole(backend)
        compare(f"compiled against eager, {name}", logits_of(backend), eager, 0, most)
    engine = Engine(target, speculator_for(target, draft))
    with torch.compiler.set_stance("fail_on_recompile"):
        for temperature in (0, 0.8):
            shared = {"temperature": temperature, "top_p": 0.9, "max_tokens": 48}
            plain, _ = reply(engine, speculation="off", **shared)
            fast, tally = reply(engine, speculation="auto", draft_tokens=5, **shared)
            name = f"speculation on against off, temperature {temperature}"
            passed[name] = fast.tokens == plain.tokens and 0 < tally.accepted < tally.drafted
            print(f"{'ok  ' if passed[name] else 'FAIL'} {name}", flush=True)
    return passed


def copy_bandwidth(device: torch.device, megabytes: int) -> float:
    """Bytes read plus bytes written, each second, by a large copy."""
    source = torch.ones(megabytes << 18, device=device)
    copy, seconds, repeats = torch.empty_like(source), [], 1 if device.type == "cpu" else 10
    for _ in range(8):
        started = time.perf_counter()
        for _ in range(repeats):
            copy.copy_(source)
        copy[-1].item()  # waits for the device
        seconds.append(time.perf_counter() - started)
    return 2 * repeats * source.nbytes / statistics.median(seconds[1:])


def decoding(backend: TorchBackend, bandwidth: float) -> dict[str, float]:
    """Through the whole loop, sampling included."""
    engine = Engine(backend, speculator_for(backend))
    recorder, tally = reply(engine, speculation="off", temperature=0.8, top_p=0.95, max_tokens=128)
    seconds = recorder.moments[-1] - recorder.moments[0]
    rate = tally.bytes_read / seconds
    return {
        "tokens/s": round(127 / seconds, 1),
        "GB/s": round(rate / 1e9, 1),
        "share of copy": round(rate / bandwidth, 3),
    }


def pass_milliseconds(backend: TorchBackend) -> dict[int, float]:
    costs = {}
    for rows in (1, 2, 4, 8, 16, 32):
        segment, times = Segment.chain(array("i", range(200)), [1] * rows, range(200, 200 + rows), rows), []
        for _ in range(11):
            started = time.perf_counter()
            backend.forward([segment])
            times.append(time.perf_counter() - started)
        costs[rows] = round(1e3 * statistics.median(times), 2)
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tiny", action="store_true", help="Time small models. The default on a CPU.")
    parser.add_argument("--timing-only", action="store_true", help="Skip the checks, which compile for minutes.")
    arguments = parser.parse_args()
    started, device = time.perf_counter(), devices.choose_device(arguments.device)
    tiny = arguments.tiny or device.type == "cpu"
    if device.type == "cuda":
        torch.cuda.set_device(device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    report: dict[str, Any] = {"device": name, "torch": torch.__version__, "tiny": tiny}

    def note(key: str, value: Any) -> None:
        report[key] = value
        print(f"{key}: {value}", flush=True)

    report["passed"] = {} if arguments.timing_only else check_results(device)
    bandwidth = copy_bandwidth(device, 64 if tiny else 4096)
    note("copy GB/s", round(bandwidth / 1e9, 1))
    dtype = torch.float32 if tiny else devices.choose_dtype("auto", device)
    target = build(SMALL if tiny else LLAMA_8B, device, dtype)
    note("eager decoding", decoding(target, bandwidth))
    note("target compile seconds", compile_whole(target))
    note("compiled decoding", decoding(target, bandwidth))
    note("target pass ms", pass_milliseconds(target))
    draft = build(SMALL if tiny else LLAMA_1B, device, dtype)
    note("draft compile seconds", compile_whole(draft) if time.perf_counter() - started < LAST_START else None)
    note("draft pass ms", pass_milliseconds(draft))
    if not tiny:
        note(f"reaches {TARGET_SHARE:.0%} of copy", report["compiled decoding"]["share of copy"] >= TARGET_SHARE)
    note("seconds", round(time.perf_counter() - started))
    print(json.dumps(report))
    sys.exit(not all(report["passed"].values()))


if __name__ == "__main__":
    main()
