#!/usr/bin/env python3
"""Times GGUF files of the default model against its own int8, in turns. All have the default draft."""

import argparse
from collections import defaultdict
from pathlib import Path

import specgui
from specgui.bench import prompts, runs
from specgui.model.catalog import SMOLLM2_DRAFT
from specgui.model.formats.stored import quant_of

OURS = "int8"
MEASURES = (
    ("reading a prompt", "off", "prompt_tokens_per_second"),
    ("plain decoding", "off", "tokens_per_second"),
    ("speculation", "auto", "tokens_per_second"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ggufs", nargs="+")
    parser.add_argument("--prompts", type=Path, default=prompts.BUILT_IN)
    parser.add_argument("--tokens", type=int, default=96)
    arguments, done = parser.parse_args(), defaultdict[tuple[str, str], list[runs.Run]](list)
    generators = {quant_of(file): specgui.load(file, draft=SMOLLM2_DRAFT) for file in arguments.ggufs}
    generators[OURS] = specgui.load(quantize=OURS)
    settings = specgui.Settings(temperature=0, max_tokens=arguments.tokens, cache_prompt=False)
    turns = [(name, mode) for name in generators for mode in ("off", "auto")]
    for index, chat in enumerate([runs.BURN_IN, *prompts.read_chats(arguments.prompts)]):
        for name, mode in turns[:: -1 if index % 2 else 1]:
            done[name, mode].append(runs.timed(generators[name], chat, settings.changed(speculation=mode)))
    for name in list(generators)[:-1]:
        assert [run.texts for run in done[name, "off"]] == [run.texts for run in done[name, "auto"]], "replies differed"
        for label, mode, figure in MEASURES:
            theirs, ours = (runs.summarize(done[each, mode][1:])[figure] for each in (name, OURS))
            print(f"{name}, {label}, against {OURS}: {theirs:.1f} and {ours:.1f} tokens/s, {theirs / ours:.2f}×")


if __name__ == "__main__":
    main()
