#!/usr/bin/env python3
"""Times specgui against llama.cpp's plain, lookup and draft-model decoding, taking turns on each prompt.

Needs llama-cpp-python, built by pip for this CPU, and GGUF files of the same two models.
Both sides decode greedily from the same token ids, with the same number of threads.
"""

import argparse
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from llama_cpp import Llama
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from specgui import Settings
from specgui.bench import prompts, runs
from specgui.runtime.loading import Loader
from specgui.runtime.local import LocalGenerator
from specgui.settings import ModelOptions
from specgui.system import machine
from specgui.system.progress import report_nothing
from specgui.text.messages import Message

GUESSES = 3


def greedy(model: Llama, prompt: list[int], most: int) -> tuple[list[int], float, float]:
    """Tokens, seconds to the first, and seconds after it. What the model has seen of `prompt` is reused."""
    tokens, moments = [], [time.perf_counter()]
    for token in model.generate(prompt, temp=0, repeat_penalty=1):
        tokens.append(token)
        moments.append(time.perf_counter())
        if len(tokens) == most or token == model.token_eos():
            break
    return tokens, moments[1] - moments[0], moments[-1] - moments[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target_gguf")
    parser.add_argument("draft_gguf", nargs="?", help="it must have the target's vocabulary")
    parser.add_argument("--system", help="a system prompt for every chat")
    parser.add_argument("--name", default="SmolLM2", help="what to call the model")
    parser.add_argument("--model", help="specgui's model; the default is its CPU default")
    parser.add_argument("--quantize", default="auto")
    parser.add_argument("--prompts", type=Path, default=prompts.BUILT_IN)
    parser.add_argument("--prompt-length", type=int, help="one made-up prompt of this many tokens instead")
    parser.add_argument("--tokens", type=int, default=96)
    arguments = parser.parse_args()

    threads, context = machine.default_threads(), max(2048, (arguments.prompt_length or 0) + 1024)
    options = ModelOptions.parse(
        {"model": arguments.model, "quantize": arguments.quantize, "context": context, "backend": "cpu"}
    )
    loader = Loader(options, report_nothing)
    ours, length = LocalGenerator(loader), arguments.prompt_length
    chats = [prompts.chat_of_length(length, loader.chat_format)] if length else prompts.read_chats(arguments.prompts)
    if arguments.system:
        chats = [[Message.of("system", arguments.system), *chat] for chat in chats]
    shared: dict[str, Any] = {
        "n_ctx": context,
        "n_threads": threads,
        "n_threads_batch": threads,
        "flash_attn": True,
        "verbose": False,
    }
    plain, small = (
        Llama(arguments.target_gguf, **shared),
        arguments.draft_gguf and Llama(arguments.draft_gguf, **shared),
    )
    lookup = LlamaPromptLookupDecoding(max_ngram_size=3, num_pred_tokens=GUESSES)
    guessing = Llama(arguments.target_gguf, draft_model=lookup, logits_all=True, **shared)
    drafters: dict[str, Any] = {"lookup": lookup}
    if small:
        drafters["draft"] = lambda seen: np.array(greedy(small, seen.tolist(), GUESSES)[0], np.intc)
    tokens, seconds = Counter[str](), dict[str, float]()

    def record(name: str, count: int, spent: float) -> None:
        tokens[name] += count
        seconds[name] = seconds.get(name, 0) + spent

    for number, chat in enumerate(chats, 1):
        settings = Settings(temperature=0, max_tokens=arguments.tokens, cache_prompt=False)
        prompt = ours.encode(chat, settings)
        plain.reset()
        reply, reading, writing = greedy(plain, prompt, arguments.tokens)
        record("llama.cpp prefill", len(prompt), reading)
        record("llama.cpp plain", len(reply) - 1, writing)
        for name, mode in (("specgui plain", "off"), ("specgui", "auto")):
            run = runs.timed(ours, chat, settings.changed(speculation=mode))
            record("specgui prefill", len(prompt), run.stats[0].time_to_first_token)
            record(name, run.decoded, run.decode_seconds)
        if small:
            greedy(small, prompt, 1)  # in llama.cpp's favour, its draft reads the prompt off the clock
        for name, drafter in drafters.items():
            guessing.draft_model = drafter
            reply, _, writing = greedy(guessing, prompt, arguments.tokens)
            record(f"llama.cpp {name}", len(reply) - 1, writing)
        print(f"Prompt {number} of {len(chats)}", file=sys.stderr)
    rates = {name: tokens[name] / seconds[name] for name in tokens}
    rates["llama.cpp"] = max(rates[f"llama.cpp {mode}"] for mode in ("plain", *drafters))
    for label, mode in (("best mode", ""), ("plain decoding", " plain"), ("reading a prompt", " prefill")):
        mine, theirs = rates[f"specgui{mode}"], rates[f"llama.cpp{mode}"]
        print(
            f"{arguments.name}, {label}, against llama.cpp: {mine:.1f} and {theirs:.1f} tokens/s, {mine / theirs:.1f}×"
        )


if __name__ == "__main__":
    main()
