#!/usr/bin/env python3
"""Times chat with twice as many threads as cores, and beside a process that keeps one core busy."""

import subprocess
import sys
from collections import defaultdict

import psutil

import specgui
from specgui.bench import prompts, runs
from specgui.system import machine

SETTINGS = specgui.Settings(temperature=0, max_tokens=48, cache_prompt=False)


def main() -> None:
    cores, done = machine.default_threads(), defaultdict[str, list[runs.Run]](list)
    usual, crowded = specgui.load(), specgui.load(threads=2 * cores)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        neighbour = psutil.Process(process.pid)
        try:
            for chat in [runs.BURN_IN, *prompts.read_chats(prompts.BUILT_IN)]:
                neighbour.suspend()
                done["usual"].append(runs.timed(usual, chat, SETTINGS))
                done["Twice as many threads as cores"].append(runs.timed(crowded, chat, SETTINGS))
                neighbour.resume()
                done["Beside one busy process"].append(runs.timed(usual, chat, SETTINGS))
        finally:
            process.kill()
    rates = {name: runs.summarize(each[1:])["tokens_per_second"] for name, each in done.items()}
    alone = rates.pop("usual")
    for name, rate in rates.items():
        print(f"{name}, against the usual: {rate:.1f} and {alone:.1f} tokens/s, {rate / alone:.2f}×")


if __name__ == "__main__":
    main()
