import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.special import log_softmax

from specgui import Finished, Settings, Text
from specgui.backends.base import Segment
from specgui.cache.slots import NO_CELL, Lane
from specgui.engine.engine import Engine
from specgui.model.formats.stored import recognise
from specgui.runtime.loading import Loader
from specgui.settings import ModelOptions
from specgui.speculation.costs import PassCosts
from specgui.speculation.draft_lane import Draft
from specgui.system.progress import report_nothing

ROOT = Path(__file__).parent.parent
IDS = np.random.default_rng(0).integers(3, 320, 150).tolist()
USUAL_LOGITS = Engine._logits
FLOAT32 = {"backend": "torch", "dtype": "float32"}
# Under its interpreter, where a pass takes a good part of a second. `scripts/gpu_check.py` is the test for a GPU.
TRITON = {"backend": "triton", "device": "cpu", "dtype": "float32", "context": 320, "chunk_size": 80}
needs_zig = pytest.mark.skipif(not importlib.util.find_spec("ziglang"), reason="needs the ziglang package")
needs_triton = pytest.mark.skipif(
    not importlib.util.find_spec("triton") or torch.cuda.is_available(), reason="Triton's interpreter is not in use"
)


@dataclass
class Answer:
    chunks: list = field(default_factory=list)
    tokens: list = field(default_factory=list)
    end: Finished | None = None
    events: list = field(default_factory=list)

    @property
    def reasoning(self):
        return Text.joined(self.events).reasoning

    @property
    def calls(self):
        return [(call.name, json.loads(call.arguments)) for call in Text.joined(self.events).calls]

    @property
    def text(self):
        return "".join(self.chunks)

    @property
    def ids(self):
        return [token.id for token in self.tokens]

    @property
    def stats(self):
        return self.end.stats


def user(text):
    return [{"role": "user", "content": text}]


def answers(events):
    gathered = {}
    for event in events:
        answer = gathered.setdefault(event.sample, Answer())
        if isinstance(event, Text):
            answer.chunks.append(event.text)
            answer.tokens += event.tokens
            answer.events.append(event)
        elif isinstance(event, Finished):
            answer.end = event
    return [gathered[sample] for sample in sorted(gathered)]


def ask(generator, messages="Hello there", **settings):
    messages = user(messages) if isinstance(messages, str) else messages
    return answers(generator.chat(messages, Settings(**{"seed": 1, "max_tokens": 32} | settings)))[0]


def push(stream, piece, token=-1):
    return stream.show(stream.decode(piece, token))


def script(patch, generator, *replies):
    """The model now wants to write these, one for each request in turn, and then the last again.

    Each is text in which special tokens are spelled out. Where the reply leaves it, the model is its random self.
    """
    tokenizer, waiting, scripts = generator._tokenizer, list(replies), {}

    def logits(engine, work, result, output):
        sampler, row = work.reply.sampler, USUAL_LOGITS(engine, work, result, output).copy()
        if sampler not in scripts:
            scripts[sampler] = waiting.pop(0) if len(waiting) > 1 else waiting[0]
        written = b"".join(map(tokenizer.spelling, sampler.history[len(sampler.history) - sampler.position :]))
        if (wanted := scripts[sampler].encode()).startswith(written):
            rest = wanted[len(written) :]
            fitting = [
                t for t in range(len(tokenizer.pieces)) if (name := tokenizer.spelling(t)) and rest.startswith(name)
            ]
            row[max(fitting, key=lambda t: len(tokenizer.spelling(t))) if rest else min(generator._ends)] += 1000
        return row

    patch.setattr(Engine, "_logits", logits)


def in_latest_format(export):
    """What a conversation's export has gained since a sample was made is empty in that sample."""
    for message in export["messages"]:
        if export["version"] == 1:
            message |= {"reasoning": "", "tool_calls": [], "tool_call_id": ""}
            (message["recipe"] or {}).update(begun_reasoning="", thinking_seconds=0)
        (message["recipe"] or {}).setdefault("selection", None)
        plain_text = {"is_markdown": False, "page_starts": [], "is_deck": False, "scanned_pages": [], "pictures": []}
        message["attachments"] = [plain_text | file for file in message["attachments"]]
    return {"pinned": False, "pictures": {}} | export | {"version": 2}


def engine_of(generator):
    return generator._executor._runner.engine


def draft_model_of(generator):
    return engine_of(generator).speculator.drafters["draft"]


def drafter_on(kind, backend, vocabulary=320):
    target = SimpleNamespace(config=SimpleNamespace(vocabulary=vocabulary), weight_bytes=0)
    return kind(backend, PassCosts([1 + 0.06 * rows for rows in range(65)]), target)


def draft_of(prompt, params, depth, first_slot=0, **others):
    """For a draft model's `grow`, with nothing in its cache."""
    opening = Segment.chain([], prompt, range(first_slot, first_slot + len(prompt)), 1)
    return Draft(Lane(None, prompt), opening, params, depth, **others)


def measure_afresh(patch):
    """Made-up timings must not be kept for other tests, nor real ones taken in their place."""
    for module in ("backends.cpu.backend", "speculation.costs"):
        patch.setattr(f"specgui.{module}.remembered", lambda subject, measure: measure())


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def assert_all_slots_free(generator):
    engine = engine_of(generator)
    pools = [engine.pool, *([draft_model_of(generator).pool] if generator.draft else [])]
    eventually(lambda: not engine.replies and all(pool.available == pool.size for pool in pools))
    eventually(lambda: engine.pool.available_cells == engine.target.cells + engine.target.config.window_slots)
    eventually(lambda: not engine.speculator.drafters["lookup"]._automata)


def config_of(folder):
    return recognise(folder).read_config()


def backend_for(model, **options):
    loader = Loader(ModelOptions(**{"model": str(model), "draft": "none", "device": "cpu"} | options), report_nothing)
    return loader.build_backends()[0]


def rows_of(backend, segments):
    result = backend.forward(segments)
    return np.array([result.logits(row).copy() for row in range(sum(segment.outputs for segment in segments))])


def logits_of(backend, ids, chunk=64, slots=None):
    slots, rows = list(range(len(ids)) if slots is None else slots), []
    for start in range(0, len(ids), chunk):
        part = ids[start : start + chunk]
        segment = Segment.chain(slots[:start], part, slots[start : start + len(part)], len(part))
        rows.append(rows_of(backend, [replace(segment, start=0 if start else NO_CELL, saves={len(part) - 1: 0})]))
    return np.concatenate(rows)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def mean_divergence(actual, expected):
    """KL, from rows of logits."""
    ours, theirs = (log_softmax(rows, 1) for rows in (actual, expected))
    return (np.exp(theirs) * (theirs - ours)).sum(1).mean()


def llama_cpp(program):
    """The path of one of llama.cpp's programs."""
    if not (path := shutil.which(program)):
        pytest.skip(f"{program} is not on PATH")
    return path


def specgui_command(*words, env=None, **options):
    command = [sys.executable, "-m", "specgui", *map(str, words)]
    options = {"stdin": subprocess.DEVNULL} if "input" not in options else options
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=os.environ | (env or {}), **options)


def pdf_with(path, text):
    from matplotlib.figure import Figure

    figure = Figure()
    figure.text(0.1, 0.5, text)
    figure.savefig(path)
    return path
