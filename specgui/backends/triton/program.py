"""A list of kernel launches: compiled, captured as a CUDA graph for each size of pass, and replayed."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import triton

from specgui.system.progress import Report

REGISTERS = 1 << 16  # of a processor


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    warps: int = 4
    stages: int = 1
    is_lean: bool = False  # whether the compiler may save registers so as to fit more programs, which can spill a few

    def __call__(self) -> None:
        self.kernel[self.grid](*self.arguments, **self._options)

    def compiled(self) -> Any:
        """For the present GPU. Triton keeps it, in memory and on disk."""
        return self.kernel.warmup(*self.arguments, grid=self.grid, **self._options)

    def fitted(self, shared_memory: int) -> "Launch":
        if self.compiled().metadata.shared > shared_memory and self.stages > 1:
            return replace(self, stages=self.stages - 1).fitted(shared_memory)
        return self

    @property
    def _options(self) -> dict[str, Any]:
        registers = None if self.is_lean else min(255, REGISTERS // (32 * self.warps))
        # Where the compiler fuses a product with a sum would differ from one size of tile to another.
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": registers, "enable_fp_fusion": False}


Step = Callable[[int], Launch]  # for a pass of at most so many rows


class Program:
    def __init__(self, steps: Sequence[Step], buckets: Sequence[int], device: torch.device, report: Report) -> None:
        """Runs the launches once, so their batch must be empty. After this, nothing compiles or allocates."""
        self.buckets = buckets
        self.launches: Mapping[int, Sequence[Launch]] = {rows: [step(rows) for step in steps] for rows in buckets}
        if device.type == "cuda":
            self.launches = fitted(self.launches, report)
            gc.collect()  # an old graph that was freed in the middle of a capture would spoil it
        self._replays = [
            _captured(launches) if device.type == "cuda" else partial(_interpret, launches)
            for launches in self.launches.values()
        ]

    def run(self, rows: int) -> None:
        self._replays[bisect_left(self.buckets, rows)]()


def fitted(launches: Mapping[int, Sequence[Launch]], report: Report) -> dict[int, list[Launch]]:
    """Compiled, each with as many stages as the GPU's shared memory allows."""
    driver, done = triton.runtime.driver.active, dict[int, list[Launch]]()
    limit = driver.utils.get_device_properties(driver.get_current_device())["max_shared_mem"]
    for rows, waiting in launches.items():
        done[rows] = []
        for launch in waiting:  # not on threads: Triton parses with `ast`, which some Pythons cannot do on two at once
            report("Compiling", (len(done) - 1) / len(launches))
            done[rows].append(launch.fitted(limit))
    return done


def _captured(launches: Sequence[Launch]) -> Callable[[], None]:
    for launch in launches:  # a kernel is loaded by its first launch, which a capture does not allow
        launch()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # another model's thread may be at work
        for launch in launches:
            launch()
    return graph.replay


@np.errstate(all="ignore")  # as a GPU does
def _interpret(launches: Sequence[Launch]) -> None:
    for launch in launches:
        launch()
