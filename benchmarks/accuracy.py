#!/usr/bin/env python3
"""Measures how far the CPU kernels' distributions lie from float32 (transformers), over sampled chat replies.

With --gguf, llama.cpp (llama-cpp-python) is measured on the same tokens. With --stored, the kernels run a GGUF file
instead, against a float pass over its dequantized weights.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import specgui
from specgui.backends.base import Backend, Segment
from specgui.bench import prompts
from specgui.model.catalog import CPU_DEFAULT
from specgui.model.formats.stored import quant_of
from specgui.runtime.loading import Loader
from specgui.settings import ModelOptions
from specgui.system.progress import report_nothing

Chats = list[tuple[list[int], int]]
Logits = Callable[[list[int]], Any]


def sample_chats(model: str, tokens: int) -> Chats:
    """Whole chats as ids, each with the place of its last prompt token."""
    chats, asked, written = list[tuple[list[int], int]](), prompts.read_chats(prompts.BUILT_IN), 0
    with specgui.load(model) as generator:
        while written < tokens:
            chat = asked[len(chats) % len(asked)]
            events = generator.chat(chat, specgui.Settings(seed=len(chats), max_tokens=300))
            reply = [token.id for event in events if isinstance(event, specgui.Text) for token in event.tokens]
            prompt = generator.encode(chat)
            chats.append((prompt + reply[:-1], len(prompt) - 1))
            written += len(reply)
    return chats


def kernel_logits(backend: Backend, ids: list[int]) -> Any:
    rows = []
    for start in range(0, len(ids), backend.capacity.chunk):
        part = ids[start : start + backend.capacity.chunk]
        result = backend.forward([Segment.chain(range(start), part, range(start, start + len(part)), len(part))])
        rows += [result.logits(row).copy() for row in range(len(part))]
    return np.array(rows)


def gguf_logits(model: Any, ids: list[int]) -> Any:
    model.reset()
    model.eval(ids)
    return model.scores[: len(ids)]


def ours(**options: str) -> tuple[Logits, int]:
    """With the size of the weights."""
    loader = Loader(ModelOptions.parse(options | {"draft": "none", "backend": "cpu"}), report_nothing)
    backend = loader.build_backends()[0]
    return partial(kernel_logits, backend), backend.weight_bytes


def exact_logprobs(chats: Chats, model: str | Path, **options: str) -> torch.Tensor:
    reference: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, **options)
    with torch.no_grad():
        return torch.cat([reference(torch.tensor([ids])).logits[0, start:] for ids, start in chats]).log_softmax(1)


def measure(name: str, chats: Chats, exact: torch.Tensor, logits: Logits, size: int) -> None:
    actual = torch.cat([torch.tensor(logits(ids)[start:]) for ids, start in chats]).log_softmax(1)
    divergence = (exact.exp() * (exact - actual)).sum(1).mean()
    same = (exact.argmax(1) == actual.argmax(1)).float().mean()
    print(
        f"Accuracy of {name}: mean KL {divergence:.4f}, same top token {same:.1%}, in {size / 1e6:,.0f} MB", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=CPU_DEFAULT)
    parser.add_argument("--tokens", type=int, default=2000, help="of replies")
    parser.add_argument("--gguf", action="append", default=[])
    parser.add_argument("--stored", nargs="+", default=[], type=Path, metavar="GGUF")
    arguments = parser.parse_args()
    chats = sample_chats(arguments.model, arguments.tokens)
    for file in arguments.stored:
        measure(file.name, chats, exact_logprobs(chats, file.parent, gguf_file=file.name), *ours(model=str(file)))
    if arguments.stored:
        return
    exact = exact_logprobs(chats, arguments.model)
    for quantize, cache in (("int8", "auto"), ("int8", "8bit"), ("int6", "auto"), ("int4", "auto")):
        logits, size = ours(model=arguments.model, quantize=quantize, cache_dtype=cache)
        measure(f"{quantize} with an 8-bit cache" if cache == "8bit" else quantize, chats, exact, logits, size)
    for path in arguments.gguf:
        from llama_cpp import Llama

        theirs = Llama(path, n_ctx=1024, logits_all=True, n_threads=torch.get_num_threads(), verbose=False)
        measure(f"llama.cpp, {quant_of(path)}", chats, exact, partial(gguf_logits, theirs), Path(path).stat().st_size)


if __name__ == "__main__":
    main()
