#!/usr/bin/env python3
"""Measures what the Triton back end asks of the host: launches, and Python's time for a step. It needs no GPU.

A stand-in takes each graph's place. It waits for as long as an H100 should, and makes up draws and guesses. Its time is
not counted, and neither is the CUDA driver's.
"""

import heapq
import statistics
import time
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from synthetic import LLAMA_1B, LLAMA_8B, Written, allocate

from specgui.backends.triton.beams import SHORTLIST
from specgui.backends.triton.weights import Precision
from specgui.engine.engine import Engine
from specgui.model.layers import Attention, Layer, Mlp
from specgui.speculation.costs import PassCosts
from specgui.speculation.lookup import LookupDrafter
from specgui.speculation.speculator import Speculator
from specgui.speculation.triton_drafter import TritonDrafter

CONTEXT, TOKENS = 4000, 1500
TARGET_SECONDS, DRAFT_SECONDS = 6.5e-3, 1.5e-3
CHANCES = np.array([0.7, 0.13, 0.05, 0.03, 0.02, *[0.07 / (SHORTLIST - 5)] * (SHORTLIST - 5)])  # of a draft's guesses
PRECISION = Precision(torch.bfloat16)


class StandIn:
    """For the graphs of a target and its draft, which are to write a made-up text."""

    def __init__(self) -> None:
        self._launches: list[float] = []  # in this step, by the host's own time
        self.seconds, self._random = 0.0, np.random.default_rng(0)
        self.text = self._random.zipf(1.3, CONTEXT + TOKENS + 64) % LLAMA_8B.vocabulary
        small = replace(LLAMA_8B, hidden_size=16, head_size=16, layers=(Layer(Attention(), Mlp(16)),))
        self.target, self.draft = (allocate(small, torch.device("cpu"), PRECISION) for _ in range(2))
        self.drafter = TritonDrafter(self.draft, PassCosts(_curve(DRAFT_SECONDS)), self.target)
        self.target.program = self._graph(self._draw, TARGET_SECONDS)
        self.draft.program = self._graph(lambda: None, DRAFT_SECONDS)
        self.drafter.search.program = self._graph(lambda: None, 0)
        self.drafter.search.placing = self._graph(self._place, 0)

    def _graph(self, work: Any, seconds: float) -> Any:
        def run(rows: int) -> None:
            started = time.perf_counter()
            self._launches.append(started - self.seconds)
            work()
            while time.perf_counter() - started < seconds * _growth(rows):
                pass
            self.seconds += time.perf_counter() - started

        return SimpleNamespace(run=run)

    def _draw(self) -> None:
        batch = self.target.network.batch.host_now
        self.target.drawn.numpy()[:] = self.text[np.take(batch.positions, batch.outputs) + 1]

    def _place(self) -> None:
        """Fills the blanks, best guess first. One of each level's guesses is right, as often as its confidence says."""
        batch, depth = self.target.network.batch.host_now, self.draft.network.batch.host_next.depths[0]
        parents, tokens, confidences, passes = (part.numpy() for part in self.target.placements)
        rights, passes[0] = self._random.choice(SHORTLIST, depth, p=CHANCES), depth
        offers = [(-float(chance), 0, 0, place) for place, chance in enumerate(CHANCES)] + [(0, 0, 0, 0)] * len(parents)
        for row in np.flatnonzero(np.array(batch.tokens[: batch.row_count[0]]) < 0):
            value, parents[row], level, place = heapq.heappop(offers)
            is_right, batch.positions[row] = place == rights[level], batch.positions[0] + level + 1
            tokens[row] = self.text[self._position + level] if is_right else self._random.integers(1000, 100_000)
            confidences[row] = CHANCES[place]
            for place, chance in enumerate(CHANCES if level + 1 < depth else ()):
                heapq.heappush(offers, (value * chance, int(row), level + 1, place))

    def step_seconds(self, speculation: str) -> tuple[float, float, float]:
        """The median; that of the part between a step's first launch and its last; and the tokens that a step gave."""
        drafters: Any = [LookupDrafter(), self.drafter]
        engine = Engine(self.target, Speculator(self.target, PassCosts(_curve(TARGET_SECONDS)), drafters))
        reply, seconds = Written(engine, self.text[:CONTEXT].tolist(), speculation=speculation, max_tokens=TOKENS), []
        overlapped = []
        while engine.replies:
            self._launches.clear()
            self._position, started = CONTEXT + len(reply.tokens), time.perf_counter() - self.seconds
            engine.step()
            seconds.append(time.perf_counter() - self.seconds - started)
            overlapped.append(self._launches[-1] - self._launches[0])
        return statistics.median(seconds), statistics.median(overlapped), TOKENS / len(seconds)


def _growth(rows: int) -> float:
    return 1 + rows / 100


def _curve(seconds: float) -> list[float]:
    return [seconds * _growth(rows) for rows in range(65)]


def main() -> None:
    for name, config in (("Llama-3.1-8B", LLAMA_8B), ("Llama-3.2-1B", LLAMA_1B)):
        whole, shorter = (
            len(allocate(replace(config, layers=layers), torch.device("meta"), PRECISION).recorder.steps)
            for layers in (config.layers, config.layers[1:])
        )
        print(f"GPU launches for {name}: {whole - shorter} a layer, {whole} a pass")
    device = StandIn()
    for name, speculation in (("plain decoding", "off"), ("speculation", "auto")):
        seconds, overlapped, tokens = device.step_seconds(speculation)
        print(f"The host's part of a GPU step at 4,000 tokens, {name}: {1e3 * seconds:.2f} ms for {tokens:.1f} tokens")
    print(f"Of that, what overlaps the draft's run: {1e3 * overlapped:.2f} ms")


if __name__ == "__main__":
    main()
