#!/usr/bin/env python3
"""Measures serving: eight chats at once, start-up, the peak of a load, and how work grows with its size."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
from server import ready_server

import specgui
from specgui.bench import prompts, runs
from specgui.model.catalog import SMOLLM2_DRAFT
from specgui.store.conversations import Conversations
from specgui.store.records import Conversation, StoredMessage
from specgui.system import machine
from specgui.ui.drawing import Drawer

PARAGRAPH = "The tide comes in twice a day, and the **boats** go out with it. Is `x = 1` so?\n\n"


def chats(model: str | None) -> None:
    """Eight different chats, each of 128 tokens. Rates count from the first token to the last."""
    asked = prompts.read_chats(prompts.BUILT_IN)[:8]
    settings = specgui.Settings(seed=0, max_tokens=128, ban_eos_token=True, cache_prompt=False)
    alone, together = [], []
    with specgui.load(model) as generator, ThreadPoolExecutor(8) as threads:
        runs.timed(generator, runs.BURN_IN, settings)
        for half in (asked[:4], asked[4:]):  # in turns, so that a change in the machine's load hits both
            alone += [runs.timed(generator, chat, settings.changed(speculation="off")) for chat in half]
            together.append(list(threads.map(partial(runs.timed, generator, settings=settings), asked)))
    one = runs.summarize(alone)["tokens_per_second"]
    seconds = sum(
        max(r.seconds for r in batch) - min(r.stats[0].time_to_first_token for r in batch) for batch in together
    )
    eight = sum(run.decoded for batch in together for run in batch) / seconds
    same = all([run.texts for run in batch] == [run.texts for run in alone] for batch in together)
    assert same, "a reply in a batch differed from the same one alone"
    print(
        f"Eight chats at once, against one without speculation: {eight:.1f} and {one:.1f} tokens/s, {eight / one:.1f}×"
    )


def start(model: str | None) -> None:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "specgui", "--help"], capture_output=True, check=True)
    print(f"`specgui --help`: {time.perf_counter() - started:.1f} s")
    seconds = []
    for _ in range(4):  # the first may have to fill the caches
        started = time.perf_counter()
        with ready_server(*(["--model", model] if model else [])):
            seconds.append(time.perf_counter() - started)
    print(f"A server's start with full caches, until ready: {statistics.median(seconds[1:]):.1f} s")


def load(model: str | None) -> None:
    """A first load, with nothing quantized yet."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["SPECGUI_CACHE_DIR"] = cache
        with specgui.load(model):
            peak, loaded = machine.peak_memory(), psutil.Process().memory_info().rss
    print(f"Peak memory of a first load, against the memory after it: {peak / 1e9:.1f} and {loaded / 1e9:.1f} GB")


def growth(model: str | None) -> None:
    def conversations(count: int) -> Callable[[], object]:
        store = Conversations(None)
        store.create((Conversation(), [StoredMessage(role="user", content=PARAGRAPH * 20)]) for _ in range(count))
        return lambda: store.listing("found nowhere")

    def history(turns: int) -> Callable[[], object]:
        roles = ["user", "assistant"] * turns + ["user"]
        messages = [{"role": role, "content": PARAGRAPH * 5} for role in roles]
        return partial(generator.encode, messages, specgui.Settings(truncation="auto"))

    def drawing(paragraphs: int) -> Callable[[], object]:
        """As a worker does it, but in this process, where its memory can be seen."""
        return partial(Drawer().markdown, PARAGRAPH * paragraphs)

    jobs: dict[str, tuple[Callable[[int], Callable[[], object]], int]] = {
        "Encoding a message of {} paragraphs": (lambda n: partial(generator.encode, prompts.asking(PARAGRAPH * n)), 14),
        "Drawing a reply of {} paragraphs": (drawing, 20),
        "Fitting a history of {} turns": (history, 50),
        "Searching {} conversations": (conversations, 500),
    }
    with specgui.load(model or SMOLLM2_DRAFT) as generator:
        for name, (prepare, usual) in jobs.items():
            (seconds, memory), (more_seconds, more_memory) = (_cost(prepare(size)) for size in (usual, 10 * usual))
            time_ratio, memory_ratio = more_seconds / seconds, more_memory / memory
            print(f"{name.format(usual)}, times ten: {time_ratio:.1f}× the time, {memory_ratio:.1f}× the memory")


def _cost(job: Callable[[], object]) -> tuple[float, int]:
    seconds = min(timeit.repeat(job, number=1, repeat=7))
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak


def main() -> None:
    measures = {measure.__name__: measure for measure in (chats, start, load, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--model")
    arguments = parser.parse_args()
    measures[arguments.measure](arguments.model)


if __name__ == "__main__":
    main()
