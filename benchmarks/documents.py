#!/usr/bin/env python3
"""How often the right passage of a long PDF reaches the model, and how time and memory grow with the pages."""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import psutil
from handbook import facts_of, pages_with, write_pdf

import specgui
from specgui.retrieval.fitting import fit_files
from specgui.settings import INTERACTIVE
from specgui.store.attachments import MOST_CHARACTERS, read_attachment
from specgui.store.readers import pdf
from specgui.store.records import Attachment, StoredMessage
from specgui.system.memory import return_memory

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # only its tokenizer is used
LAYOUTS = 5  # handbooks, each with the facts in other places


def given(generator: specgui.Generator, file: Attachment, question: str) -> str:
    path = [StoredMessage(role="user", content=question, attachments=[file])]
    selection = fit_files(path, lambda kept: [turn.message for turn in kept], generator, INTERACTIVE)
    assert selection
    return " ".join(word for passage in selection.excerpts[0].passages for word in passage.text.split())


def recall(folder: Path) -> None:
    for context in (8192, 4096, 2048):
        with specgui.load(MODEL, draft="none", context=context) as generator:
            for group in ("tuning", "held out"):
                facts, found = facts_of(group), []
                for seed in range(LAYOUTS):
                    file = read_attachment(write_pdf(folder / "handbook.pdf", pages_with(facts, 100, seed)))
                    found.append(sum(fact.sentence in given(generator, file, fact.question) for fact in facts))
                print(f"Context {context}, {group}: {found} of {len(facts)}", flush=True)


def measured(step: Callable[[], object]) -> str:
    """The medians of its time, and of how far it raises this process's memory. Only Linux can reset that peak."""
    times, peaks = [], []
    for _ in range(5):
        return_memory()
        Path("/proc/self/clear_refs").write_text("5")
        before, started = psutil.Process().memory_info().rss, time.perf_counter()
        step()
        times.append(time.perf_counter() - started)
        peaks.append(1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) - before)
    return f"{median(times):.2f} s, {median(peaks) / 1e6:.1f} MB"


def growth(folder: Path) -> None:
    facts = facts_of("tuning")
    with specgui.load(MODEL, draft="none") as generator:
        for pages in (100, 1000):
            path = write_pdf(folder / "handbook.pdf", pages_with(facts, pages))
            reading = measured(partial(pdf.read, path.read_bytes(), path.name, MOST_CHARACTERS))  # as a worker does
            asking = measured(partial(given, generator, read_attachment(path), facts[0].question))
            print(f"{pages} pages. Reading: {reading}. Choosing passages: {asking}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["recall", "growth"])
    with tempfile.TemporaryDirectory() as scratch:
        (recall if parser.parse_args().measure == "recall" else growth)(Path(scratch))
