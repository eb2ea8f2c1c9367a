"""Timed runs. None takes anything from the cache that another filled."""

import statistics
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from specgui.bench.prompts import Chat, asking
from specgui.events import Finished, Stats, Text
from specgui.runtime.generator import Generator
from specgui.settings import Settings
from specgui.system.progress import Report
from specgui.text.messages import Message

SPECULATIVE, TARGET, DRAFT = "speculative", "target only", "draft only"
SHARED, UNSHARED, IN_TURN = "shared prompt", "unshared caches", "one at a time"
BURN_IN = asking("Describe a walk through a town in autumn, and what one might see there.")


@dataclass(frozen=True)
class Run:
    texts: list[str]
    stats: list[Stats]
    seconds: float
    decode_seconds: float

    @property
    def decoded(self) -> int:
        return sum(stats.completion_tokens - 1 for stats in self.stats)


def timed(generator: Generator, chat: Chat, settings: Settings) -> Run:
    started, texts, stats = time.perf_counter(), [""] * settings.n, []
    for event in generator.chat(chat, settings):
        if isinstance(event, Text):
            texts[event.sample] += event.all_text
        elif isinstance(event, Finished):
            stats.append(event.stats)
    seconds = time.perf_counter() - started
    return Run(texts, stats, seconds, seconds - min(one.time_to_first_token for one in stats))


def compare_speculation(
    generator: Generator,
    draft: Generator | None,
    chats: Sequence[Chat],
    settings: Settings,
    burn_in: int,
    report: Report,
) -> dict[str, list[Run]]:
    """The modes take turns on each chat, and at going first, so that the machine's load hits all alike."""
    plain = settings.changed(speculation="off", cache_prompt=False)
    modes = {SPECULATIVE: (generator, settings.changed(cache_prompt=False)), TARGET: (generator, plain)}
    modes |= {DRAFT: (draft, plain)} if draft else {}
    runs: dict[str, list[Run]] = {mode: [] for mode in modes}
    for index, chat in enumerate([BURN_IN] * burn_in + list(chats)):
        report("Benchmarking", index / (burn_in + len(chats)))
        for mode, (model, its_settings) in list(modes.items())[:: -1 if (index - burn_in) % 2 else 1]:
            runs[mode].append(timed(model, chat, its_settings))
    return {mode: done[burn_in:] for mode, done in runs.items()}


def compare_sharing(
    generator: Generator, chats: Sequence[Chat], settings: Settings, burn_in: int, report: Report
) -> dict[str, list[Run]]:
    """`n` samples of one prompt, against the same number of separate requests. Speculation is off in all."""
    together = settings.changed(speculation="off", cache_prompt=False)
    singles = [together.changed(n=1, seed=(settings.seed or 0) + sample) for sample in range(settings.n)]
    for _ in range(burn_in):
        timed(generator, BURN_IN, together)
    runs: dict[str, list[Run]] = {SHARED: [], UNSHARED: [], IN_TURN: []}
    for index, chat in enumerate(chats):
        for step, (mode, done) in enumerate(runs.items()):
            report("Benchmarking", (3 * index + step) / (3 * len(chats)))
            if mode == SHARED:
                done.append(timed(generator, chat, together))
            elif mode == UNSHARED:
                done.append(_batched_apart(generator, chat, singles))
            else:
                each = [timed(generator, chat, single) for single in singles]
                done.append(_merged(each, sum(run.seconds for run in each), sum(run.decode_seconds for run in each)))
    return runs


def _batched_apart(generator: Generator, chat: Chat, singles: Sequence[Settings]) -> Run:
    """Each request starts with its own mark, so none shares slots. All are read before any decodes."""
    chats = [[Message.of("system", f"{index} {uuid.uuid4().hex[:6]}"), *chat] for index in range(len(singles))]
    cached = [single.changed(cache_prompt=True) for single in singles]
    started = time.perf_counter()
    for marked, single in zip(chats, cached, strict=True):
        timed(generator, marked, single.changed(max_tokens=1))
    read = time.perf_counter()
    with ThreadPoolExecutor(len(chats)) as threads:
        each = list(threads.map(timed, [generator] * len(chats), chats, cached))
    ended, first = time.perf_counter(), min(run.stats[0].time_to_first_token for run in each)
    return _merged(each, ended - started, ended - read - first)


def _merged(runs: Sequence[Run], seconds: float, decode_seconds: float) -> Run:
    return Run([run.texts[0] for run in runs], [run.stats[0] for run in runs], seconds, decode_seconds)


def summarize(runs: Sequence[Run]) -> dict[str, Any]:
    """Rates are total tokens over total time; the spread is their standard deviation from run to run."""
    every = [stats for run in runs for stats in run.stats]
    decoding = sum(run.decode_seconds for run in runs)
    lengths = sum((Counter(stats.accepted_lengths) for stats in every), Counter[int]())
    read = sum(
        s.bytes_per_second * (s.completion_tokens - 1) / s.tokens_per_second for s in every if s.tokens_per_second
    )
    return {
        "runs": len(runs),
        "seconds": sum(run.seconds for run in runs),
        "time_to_first_token": statistics.mean(run.stats[0].time_to_first_token for run in runs),
        "prompt_tokens_per_second": sum(s.prompt_tokens for s in every) / sum(s.time_to_first_token for s in every),
        "tokens_per_second": sum(run.decoded for run in runs) / decoding,
        "spread": statistics.pstdev(run.decoded / run.decode_seconds for run in runs),
        "bytes_per_second": read / decoding,
        "tokens_per_pass": sum(run.decoded for run in runs) / max(1, lengths.total()),
        "accepted_lengths": dict(sorted(lengths.items())),
        "peak_slots": max(stats.peak_slots for stats in every),
        "peak_memory": max(stats.peak_memory for stats in every),
    }
