#!/usr/bin/env python3
"""Runs the benchmarks in turn, and writes their figures into docs/speed.md. Nothing else should run meanwhile.

A benchmark prints a line of `measure: result` for each figure.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from specgui.backends.cpu.build import choose_library
from specgui.model.catalog import SMOLLM3
from specgui.system import machine

HERE = Path(__file__).resolve().parent
PAGE = HERE.parent / "docs/speed.md"
START, END = "<!-- Written by benchmarks/figures.py. -->\n", "<!-- End of the figures. -->\n"
FOUR_BITS = "--name=SmolLM2 at Q4_K_M", "--model"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", required=True, help="what to call this processor")
    parser.add_argument("target_gguf", help="the default model at Q8_0, for llama.cpp")
    parser.add_argument("draft_gguf", help="its draft, likewise")
    parser.add_argument("smollm3_gguf", help="SmolLM3-3B, likewise")
    parser.add_argument("four_bit_gguf", help="the default model at Q4_K_M")
    arguments, folder = parser.parse_args(), tempfile.TemporaryDirectory()
    random_files = {shape: f"{folder.name}/{shape}.gguf" for shape in ("Qwen3.5-4B", "Qwen3-30B-A3B")}
    for shape, file in random_files.items():
        subprocess.check_call([sys.executable, HERE / "random_gguf.py", shape, file])
    commands = [
        ["speculation.py"],
        ["extraction.py"],
        ["llama_cpp_race.py", arguments.target_gguf, arguments.draft_gguf],
        ["llama_cpp_race.py", arguments.smollm3_gguf, "--model", SMOLLM3, "--name=SmolLM3", "--system=/no_think"],
        ["llama_cpp_race.py", arguments.four_bit_gguf, arguments.draft_gguf, *FOUR_BITS, arguments.four_bit_gguf],
        ["formats_race.py", arguments.four_bit_gguf, arguments.target_gguf],
        ["threads.py"],
        *(["pass_race.py", file, "--name", shape] for shape, file in random_files.items()),
        *(["serving.py", measure] for measure in ("chats", "start", "load", "growth")),
        ["page.py"],
        ["gpu_host.py"],
        ["accuracy.py", "--gguf", arguments.target_gguf, "--gguf", arguments.four_bit_gguf],
    ]
    where = f"On {arguments.cpu}, with {machine.default_threads()} threads and the `{choose_library()[0]}` kernels:\n"
    lines = [where, "| Measure | Result | In `benchmarks/` |", "|---|---|---|"]
    for script, *words in commands:
        for line in subprocess.check_output([sys.executable, HERE / script, *words], encoding="utf-8").splitlines():
            lines.append("| {} | {} | `{}` |".format(*line.split(": ", 1), script))
            print(line, flush=True)
    text = PAGE.read_text("utf-8")
    PAGE.write_text(
        text[: text.index(START)] + START + "\n" + "\n".join(lines) + "\n\n" + text[text.index(END) :], "utf-8"
    )


if __name__ == "__main__":
    main()
