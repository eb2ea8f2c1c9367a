#!/usr/bin/env python3
"""Times the loading and the passes of one GGUF file, against llama.cpp. Its weights may be random: the tokens are.

Needs llama-cpp-python, built by pip for this CPU. The two take turns, with the same number of threads.
"""

import argparse
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from llama_cpp import Llama

from specgui.backends.base import Backend, Segment
from specgui.backends.cpu.factory import CpuFactory
from specgui.backends.factory import Model
from specgui.cache.slots import NO_CELL
from specgui.model.formats.stored import recognise
from specgui.settings import ModelOptions
from specgui.system import machine
from specgui.system.progress import report_nothing

CONTEXT, PROMPT, STEPS, ROUNDS = 1024, 512, 24, 3


def first_load(file: Path, name: str) -> Backend:
    factory, stored = CpuFactory(ModelOptions()), recognise(file)
    with tempfile.TemporaryDirectory() as os.environ["SPECGUI_CACHE_DIR"]:
        started = time.perf_counter()
        model = Model(name, stored, stored.read_config(), factory.capacity(CONTEXT, CONTEXT), "auto", is_draft=False)
        backend, size = factory.build(model, report_nothing), file.stat().st_size
        speed, beyond = size / (time.perf_counter() - started), machine.peak_memory() - size
        print(
            f"{name}, a first load of {size / 1e9:.1f} GB: {speed / 1e6:.0f} MB/s, {beyond / 1e9:.2f} GB more at most"
        )
        backend.tune()
    return backend


def compute(backend: Backend, tokens: Sequence[int], start: int, count: int) -> None:
    for first in range(start, start + count, backend.capacity.chunk):
        rows = range(first, min(start + count, first + backend.capacity.chunk))
        chain = Segment.chain(range(first), tokens[first : rows.stop], rows, int(rows.stop == start + count))
        backend.forward([replace(chain, start=0 if first else NO_CELL, saves={len(rows) - 1: 0})])


def check_guesses(backend: Backend, tokens: Sequence[int], known: int) -> None:
    """A token and three guesses, of which two are kept."""
    chain = Segment.chain(range(known), tokens, range(known, known + 4), 4)
    backend.forward([replace(chain, start=0, saves={0: 0})])
    if backend.cells:
        backend.advance([Segment.replay(0, [1, 2])])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("--name", required=True, help="what to call the model")
    arguments, threads, seconds = parser.parse_args(), machine.default_threads(), defaultdict[str, float](float)
    ours = first_load(arguments.gguf, name := arguments.name)
    theirs = Llama(
        str(arguments.gguf), n_ctx=CONTEXT, n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False
    )

    def timed(what: str, work: Callable[[], object]) -> None:
        started = time.perf_counter()
        work()
        seconds[what] += time.perf_counter() - started

    theirs.eval(range(64))  # its file is mapped, and read as it is first used
    for seed in range(ROUNDS):
        tokens = np.random.default_rng(seed).integers(ours.config.vocabulary, size=CONTEXT).tolist()
        theirs.reset()
        timed("their prompt", partial(theirs.eval, tokens[:PROMPT]))
        timed("our prompt", partial(compute, ours, tokens, 0, PROMPT))
        for turn in range(PROMPT, PROMPT + STEPS, 8):  # in runs, since each side's threads spin for a while after one
            for at in range(turn, turn + 8):
                timed("their step", partial(theirs.eval, tokens[at : at + 1]))
            time.sleep(0.2)
            for at in range(turn, turn + 8):
                timed("our step", partial(compute, ours, tokens, at, 1))
                timed("our guesses", partial(check_guesses, ours, tokens[-at - 4 : -at], at + 1))
    for label, kind, count in (("plain decoding", "step", STEPS), ("reading a prompt", "prompt", PROMPT)):
        mine, other = (ROUNDS * count / seconds[f"{side} {kind}"] for side in ("our", "their"))
        print(f"{name}, {label}, against llama.cpp: {mine:.1f} and {other:.1f} tokens/s, {mine / other:.2f}×")
    print(f"{name}, a pass of 4 rows, over one of 1: {seconds['our guesses'] / seconds['our step']:.2f}×")


if __name__ == "__main__":
    main()
