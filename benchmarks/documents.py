#!/usr/bin/env python3
"""How often the right passage of a long PDF reaches the model, and how time and memory grow with the pages."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from handbook import facts_of, pages_with, write_pdf

import specgui
from specgui.retrieval.fitting import fit_files
from specgui.settings import INTERACTIVE
from specgui.store.attachments import read_attachment
from specgui.store.records import Attachment, StoredMessage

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


def cost(path: Path) -> None:
    """In a process of its own, since a peak of memory never falls. Linux gives that in kilobytes."""
    started = time.perf_counter()
    file = read_attachment(path)
    reading, worker = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    with specgui.load(MODEL, draft="none") as generator:
        Path("/proc/self/clear_refs").write_text("5")  # forgets the load's peak
        before, times = psutil.Process().memory_info().rss, []
        for fact in facts_of("tuning")[:5]:
            started = time.perf_counter()
            given(generator, file, fact.question)
            times.append(time.perf_counter() - started)
        peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    figures = {"reading s": reading, "worker MB": worker / 1024, "question s": sorted(times)[2]}
    figures["question MB"] = peak / 1024 - before / 2**20
    print(json.dumps({"pages": len(file.page_starts)} | {name: round(value, 2) for name, value in figures.items()}))


def growth(folder: Path) -> None:
    for pages in (100, 1000):
        path = write_pdf(folder / "handbook.pdf", pages_with(facts_of("tuning"), pages))
        subprocess.run([sys.executable, __file__, "cost", str(path)], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["recall", "growth", "cost"])
    parser.add_argument("file", nargs="?", type=Path, help="the PDF whose cost is measured")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        {"recall": recall, "growth": growth, "cost": cost}[arguments.measure](arguments.file or Path(folder))


if __name__ == "__main__":
    main()
