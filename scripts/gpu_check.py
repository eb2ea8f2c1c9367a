#!/usr/bin/env python3
"""Checks and times the Triton back end on seeded random weights, with the torch back end beside it.

It needs torch, NumPy, Triton and this checkout: no Gradio, hub or network. On a CPU it runs small models under Triton's
interpreter. Random weights say nothing of how often guesses are accepted, so it reports what passes cost, and no
speculative speed-up.
"""

import argparse
import gc
import json
import os
import statistics
import sys
import tempfile
import time
import traceback
from array import array
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = str(ROOT), str(ROOT / "benchmarks")
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="auto")
parser.add_argument("--tiny", action="store_true", help="Time small models. The default on a CPU.")
parser.add_argument("--timing-only", action="store_true", help="Skip the checks.")
parser.add_argument("--sweep", action="store_true", help="Only time tile sizes, and print the best for tiles.py.")
parser.add_argument("--compile", action="store_true", help="Also time torch compiled, which takes minutes.")
ARGUMENTS = parser.parse_args()
# Triton reads these as it is imported. The caches are cold, so that the times are those of a first start.
CACHE = tempfile.TemporaryDirectory()
for variable in ("SPECGUI_CACHE_DIR", "TRITON_CACHE_DIR"):
    os.environ.setdefault(variable, CACHE.name)
if ARGUMENTS.device == "cpu" or not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from synthetic import CAPACITY, LLAMA_1B, LLAMA_8B, Written, allocate  # noqa: E402

from specgui.backends.base import Backend, Segment  # noqa: E402
from specgui.backends.torch import devices, network  # noqa: E402
from specgui.backends.torch.backend import TorchBackend  # noqa: E402
from specgui.backends.triton import check, tiles  # noqa: E402
from specgui.backends.triton.backend import TritonBackend  # noqa: E402
from specgui.backends.triton.beams import Root  # noqa: E402
from specgui.backends.triton.weights import Precision  # noqa: E402
from specgui.engine.engine import Engine  # noqa: E402
from specgui.model.config import ModelConfig  # noqa: E402
from specgui.model.layers import Attention, Layer, Mlp  # noqa: E402
from specgui.sampling.sampler import SamplingParams  # noqa: E402
from specgui.speculation.costs import PassCosts  # noqa: E402
from specgui.speculation.drafter import Drafter  # noqa: E402
from specgui.speculation.speculator import Speculator  # noqa: E402
from specgui.speculation.triton_drafter import TritonDrafter  # noqa: E402
from specgui.system.progress import report_nothing  # noqa: E402

DEVICE, DTYPE = devices.choose_device(ARGUMENTS.device), torch.bfloat16
IS_TINY = ARGUMENTS.tiny or DEVICE.type == "cpu"
SMALL = ModelConfig(128, 64, (Layer(Attention(), Mlp(64)),), 4, 1, 16, 8192)
TARGET, DRAFT = (SMALL, SMALL) if IS_TINY else (LLAMA_8B, LLAMA_1B)
# The tree of `are_rows_independent` crosses from one block of attention to the next.
CONTEXT, TOKENS, REPEATS = (8, 4, 1) if IS_TINY else (510, 128, 15)
PROMPT = [7 * place % 120 for place in range(CONTEXT)]
COSTS = [1 + rows / 100 for rows in range(CAPACITY.decode_rows + 1)]  # trees have a fixed size here, so any will do


def timed(action: Callable[[], object]) -> float:
    """In seconds. The action must wait for the device."""
    seconds = []
    for _ in range(REPEATS):
        started = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def copy_bandwidth() -> float:
    """Bytes read plus bytes written, each second."""
    source = torch.rand((16 if IS_TINY else 4096) << 18, device=DEVICE)
    copy = torch.empty_like(source)
    return 2 * source.nbytes / timed(lambda: copy.copy_(source)[-1].item())


def build(config: ModelConfig, quantize: str = "none", fp8: bool = False) -> tuple[TritonBackend, float]:
    """With the seconds from when its weights are read until it is ready."""
    backend = allocate(config, DEVICE, Precision(DTYPE, quantize), cache_dtype=network.FP8 if fp8 else None)
    backend.network.read(check.RandomWeights(config, DEVICE), report_nothing)
    started = time.perf_counter()
    backend.capture(report_nothing)
    return backend, time.perf_counter() - started


def engine_for(target: Backend, *drafters: Drafter) -> Engine:
    return Engine(target, Speculator(target, PassCosts(COSTS), drafters))


def decoding(backend: Backend) -> tuple[float, float]:
    """Tokens and bytes a second, through the whole loop with the default samplers."""
    reply = Written(engine_for(backend), PROMPT, speculation="off", max_tokens=TOKENS).finished()
    seconds = reply.moments[-1] - reply.moments[0]
    return (TOKENS - 1) / seconds, reply.tally.bytes_read / seconds


def pass_seconds(backend: Backend, rows: int, keys: int = CONTEXT) -> float:
    outputs, tokens = rows if rows <= CAPACITY.decode_rows else 1, [place % 120 for place in range(rows)]
    segment = Segment.chain(array("i", range(keys)), tokens, range(keys, keys + rows), outputs)
    return timed(partial(backend.forward, [replace(segment, params=SamplingParams(1, 0, 0.7, top_p=0.95))]))


def last_logits(backend: Backend, *segments: Segment) -> Any:
    return backend.forward(segments).logits(sum(segment.outputs for segment in segments) - 1).copy()


def are_rows_independent(backend: Backend) -> bool:
    """One row: at the end of a prompt, alone, and on a branch of a tree among 15, 31 and 63 others."""
    whole, known = [*PROMPT, 1, 2, 3], len(PROMPT)
    expected = last_logits(backend, Segment.chain([], whole, range(len(whole)), 1))
    found = [last_logits(backend, Segment.chain(range(known + 2), [3], [known + 2], 1))]
    for rows in (16, 32, 64)[: 1 if IS_TINY else 3]:
        others = [Segment.chain(range(known), [lane], [known + 5 + lane], 1) for lane in range(rows - 5)]
        tree = Segment(range(known), [1, 9, 2, 8, 3], range(known, known + 5), [-1, 0, 0, 1, 2], 5)
        found.append(last_logits(backend, *others, tree))
    return bool(expected.any()) and all(np.array_equal(logits, expected) for logits in found)


class Check:
    def __init__(self) -> None:
        self.figures: dict[str, Any] = {}
        self.passed: dict[str, bool] = {}
        self._bandwidth = self._plain_rate = float("nan")

    def note(self, name: str, value: float, aim: str = "") -> None:
        self.figures[name] = round(value, 3)
        print(f"{name}: {value:.4g}" + (f" (aim: {aim})" if aim and not IS_TINY else ""), flush=True)

    def verify(self, name: str, holds: Callable[[], object]) -> None:
        if not ARGUMENTS.timing_only:
            self.passed[name] = bool(holds())
            print(f"{'ok  ' if self.passed[name] else 'FAIL'} {name}", flush=True)

    def run(self, *stages: Callable[[], None]) -> None:
        """Time on a GPU may be short, so a stage that fails does not stop the rest."""
        for number, stage in enumerate(stages):
            gc.collect()  # the last one's models
            try:
                stage()
            except Exception:
                self.passed[f"stage {number} ran"] = False
                traceback.print_exc()

    def bfloat16(self) -> None:
        self._bandwidth, (target, seconds) = copy_bandwidth(), build(TARGET)
        self._plain_rate, read = decoding(target)
        self.note("bfloat16, share of the copy's bandwidth", read / self._bandwidth, "0.75")
        self.note("bfloat16, tokens/s", self._plain_rate)
        self.note("copy, GB/s", self._bandwidth / 1e9)
        self.note("cold start, s", seconds, "60")
        self._rows("bfloat16", target)
        if not IS_TINY:
            self.note("bfloat16, a pass at 4,000 tokens, ms", 1e3 * pass_seconds(target, 1, 4000))
            self.note("bfloat16, prompt tokens/s", CAPACITY.chunk / pass_seconds(target, CAPACITY.chunk))

    def agreement(self) -> None:
        self.verify("the check that a load makes", partial(check.require_agreement, DEVICE, DTYPE))

    def quantized(self, quantize: str, fp8: bool = False) -> None:
        target, name = build(TARGET, quantize, fp8)[0], f"{quantize} with an FP8 cache" if fp8 else quantize
        self.note(f"{name}, speed over bfloat16", decoding(target)[0] / self._plain_rate, "2" if name == "int4" else "")
        self._rows(name, target)

    def drafting(self) -> None:
        (draft, seconds), levels = build(DRAFT), 2 if IS_TINY else 6
        target = build(DRAFT, "int6")[0]  # a quantized copy is right often enough, and wrong often enough, to try both
        drafter, params = TritonDrafter(draft, PassCosts(COSTS), target), SamplingParams(1, 0, 0.7, top_p=0.95)
        opening = replace(Segment.chain(array("i", range(CONTEXT)), [1], [CONTEXT], 1), params=params)
        search = partial(drafter.search.start, [Root(opening, params, levels, False)], 4, drafter.spare_slots, 0, -1)
        self.note("a step of the draft, ms", 1e3 * timed(lambda: search() and drafter.search.read()) / levels, "1.5")
        self.note("the draft's cold start, s", seconds)
        engine = engine_for(target, drafter)

        def is_same() -> bool:
            plain, fast = (
                Written(engine, PROMPT, speculation=mode, draft_tokens=6, top_k=8, max_tokens=TOKENS).finished()
                for mode in ("off", "draft")
            )
            return fast.tokens == plain.tokens and 0 < fast.tally.accepted < fast.tally.drafted

        self.verify("the same reply with speculation", is_same)

    def on_torch(self) -> None:
        model = network.Network(TARGET, check.RandomWeights(TARGET, DEVICE), DEVICE, DTYPE)
        capacity = replace(CAPACITY, context=1024, slots=1088)
        cache = network.empty_cache(TARGET, capacity.slots, DTYPE, model.layer_devices)
        backend = TorchBackend(TARGET, model, capacity, cache, model.weight_bytes, "")
        self.note("torch, eager, tokens/s", decoding(backend)[0])
        if ARGUMENTS.compile:
            if failure := backend.compile(False, report_nothing):
                raise RuntimeError(failure)
            self.note("torch, compiled, tokens/s", decoding(backend)[0])

    def sweep(self, quantize: str) -> None:
        """On eight layers, which are far larger than the GPU's cache. A tile that changes the logits cannot win."""
        backend = build(replace(TARGET, layers=TARGET.layers[:8], vocabulary=128), quantize)[0]
        is_packed = quantize != "none"
        sizes = {tiles.PROMPT_ROWS[is_packed]: CAPACITY.chunk} | {rows: rows for rows in tiles.BUCKETS}
        shapes = [(64, 4), (128, 4), (128, 8)]  # outputs and warps
        candidates = [tiles.Tile(*shape, stages) for shape, stages in product(shapes, (2, 3, 4, 6, 8))]
        if IS_TINY:
            sizes, candidates = {16: 2}, candidates[::10]
        trials = {rows: Segment.chain([], [5] * count, range(count), 1) for rows, count in sizes.items()}
        expected = {rows: last_logits(backend, segment) for rows, segment in trials.items()}
        times: dict[int, dict[tiles.Tile, float]] = {rows: {} for rows in sizes}
        for tile in candidates:
            backend.network.tiles = {**tiles.TILES, **{(is_packed, rows): tile for rows in sizes}}
            backend.record()
            backend.capture(report_nothing)
            for rows, count in sizes.items():
                if np.array_equal(last_logits(backend, trials[rows]), expected[rows]):
                    times[rows][tile] = pass_seconds(backend, count)
            print(quantize, tile, {rows: round(1e3 * times[rows].get(tile, np.nan), 3) for rows in sizes}, flush=True)
        for rows, seconds in times.items():
            best = min(seconds, key=seconds.__getitem__)
            self.figures[f"tile for {quantize} at {rows} rows"] = best
            print(f"    ({is_packed}, {rows}): Tile{tuple(best)},", flush=True)

    def _rows(self, name: str, backend: Backend) -> None:
        self.verify(f"{name}, a row's logits are the same in any pass", partial(are_rows_independent, backend))
        self.note(f"{name}, 16 rows over one", pass_seconds(backend, 16) / pass_seconds(backend, 1), "1.2")


def main() -> None:
    started, report = time.perf_counter(), Check()
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    if ARGUMENTS.sweep:
        report.run(*(partial(report.sweep, quantize) for quantize in ("none", "int4")))
    else:
        formats = [partial(report.quantized, *each) for each in (("int4",), ("int8",), ("int6", True))]
        report.run(report.bfloat16, report.agreement, formats[0], report.drafting, report.on_torch, *formats[1:])
    report.note("seconds", time.perf_counter() - started, "180")
    name = torch.cuda.get_device_name(DEVICE) if DEVICE.type == "cuda" else "the interpreter"
    where = {"device": name, "torch": torch.__version__, "tiny": IS_TINY, "passed": report.passed}
    print(json.dumps(where | report.figures))
    sys.exit(not all(report.passed.values()))


if __name__ == "__main__":
    main()
