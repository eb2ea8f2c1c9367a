#!/usr/bin/env python3
"""Times compiled float32 decoding on a CPU against transformers' `generate`, taking turns on each prompt."""

import argparse
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import specgui
from specgui.bench import prompts, runs
from specgui.model.catalog import SMOLLM2_DRAFT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2_DRAFT)
    parser.add_argument("--tokens", type=int, default=64)
    arguments = parser.parse_args()
    ours = specgui.load(arguments.model, draft="none", device="cpu", dtype="float32", compile=True)
    theirs: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    settings = specgui.Settings(
        temperature=0, max_tokens=arguments.tokens, ban_eos_token=True, speculation="off", cache_prompt=False
    )

    def generate(ids: list[int], count: int) -> float:
        started = time.perf_counter()
        theirs.generate(torch.tensor([ids]), do_sample=False, min_new_tokens=count, max_new_tokens=count)
        return time.perf_counter() - started

    generate(ours.encode(runs.BURN_IN), 8)
    chats, our_seconds, their_seconds = prompts.read_chats(prompts.BUILT_IN), 0.0, 0.0
    for chat in chats:
        our_seconds += runs.timed(ours, chat, settings).decode_seconds
        their_seconds += generate(ours.encode(chat), arguments.tokens) - generate(ours.encode(chat), 1)
    count = len(chats) * (arguments.tokens - 1)
    print(f"specgui ({ours.description}): {count / our_seconds:.1f} tokens/s")
    print(f"transformers: {count / their_seconds:.1f} tokens/s; ratio {their_seconds / our_seconds:.2f}")


if __name__ == "__main__":
    main()
