"""The race: one prompt with speculation and without. Runs take turns; page.js replays them together."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from html import escape

from specgui.errors import InputError
from specgui.events import Finished, Text
from specgui.runtime.loading import Loader
from specgui.runtime.local import LocalGenerator
from specgui.runtime.pacing import Events
from specgui.serving.access import Caller
from specgui.serving.remote import NOT_OURS
from specgui.serving.service import Service
from specgui.settings import Settings
from specgui.system.progress import report_nothing
from specgui.text.messages import Message

LONGEST_REPLY = 256


@dataclass(frozen=True)
class Run:
    label: str
    chunks: list[tuple[float, str]]  # seconds after the first token, and text
    end: Finished

    @property
    def text(self) -> str:
        return "".join(text for _, text in self.chunks)


def run(
    service: Service,
    caller: Caller,
    messages: list[Message],
    settings: Settings,
    with_draft: bool,
    cancel: threading.Event,
) -> Iterator[str]:
    """Yields what to show. Nothing is drawn during a run, so that the browser takes no time from it."""
    generator, loader = service.host.generator(), service.host.loader
    if generator.lacks("speculation"):
        raise InputError(f"{NOT_OURS}, so its speculation cannot be turned off for a race.")
    if with_draft:
        caller.require_owner("race the draft alone, which loads it as a model")
    max_tokens = min(settings.max_tokens or LONGEST_REPLY, LONGEST_REPLY)
    fair = settings.changed(n=1, cache_prompt=False, stream_interval=0, max_tokens=max_tokens)
    plain = fair.changed(speculation="off")
    entries = [("With speculation", fair.changed(speculation="auto") if fair == plain else fair), ("Without", plain)]
    alone = loader.draft_alone() if with_draft and generator.draft and loader and not service.host.fixed else None
    if alone:
        entries.append(("The draft alone", plain))
    runs: list[Run] = []
    with ExitStack() as loaded:
        for number, (label, its_settings) in enumerate(entries, 1):
            yield _card(f'<p class="waiting" role="status">Run {number} of {len(entries)}: {label.lower()}</p>')
            model = generator
            if alone and number == 3:
                model = loaded.enter_context(LocalGenerator(Loader(alone, report_nothing)))
            runs.append(_record(label, service.generate(caller, messages, its_settings, cancel, generator=model)))
            if runs[-1].end.reason == "cancelled":
                yield _card('<p class="note">The race was stopped.</p>')
                return
    notices = [*generator.notices, *runs[0].end.notices]
    if not generator.draft:
        notices.append("No draft model is loaded, so guesses came from lookup alone.")
    elif with_draft and loader and not loader.draft_alone():
        notices.append("A draft head cannot write by itself, so it has no run of its own.")
    yield _card(_result(runs, list(dict.fromkeys(notices))))


def _record(label: str, events: Events) -> Run:
    chunks = []
    for event in events:
        if isinstance(event, Text):
            chunks.append((time.perf_counter(), event.all_text))
    assert isinstance(event, Finished)
    return Run(label, [(moment - chunks[0][0], text) for moment, text in chunks], event)


def _result(runs: Sequence[Run], notices: Sequence[str]) -> str:
    fast, plain = (run.end.stats.tokens_per_second for run in runs[:2])
    speed = (
        f"Speculation ran at {fast / plain:.2f}× the speed." if plain and fast else "The reply was too short to time."
    )
    same = "The texts are identical." if runs[0].text == runs[1].text else "The texts differ."
    lanes = "".join(
        f'<div class="lane"><h4>{run.label}<small>{run.end.stats.tokens_per_second:.1f} tokens/s</small></h4>'
        '<div class="tokens">'
        + "".join(f'<span data-at="{moment:.3f}">{escape(text)}</span>' for moment, text in run.chunks)
        + "</div></div>"
        for run in runs
    )
    end = max((run.chunks[-1][0] for run in runs if run.chunks), default=0)
    notes = "".join(f'<p class="note">{escape(notice)}</p>' for notice in notices)
    return (
        f'<div class="lanes">{lanes}</div><div class="verdict" data-at="{end:.3f}"><p><b>{speed}</b> {same} '
        f'<button data-local="replay-race">Watch again</button></p>{notes}</div>'
    )


def _card(content: str) -> str:
    header = '<header><b>Race</b><button data-action="dismiss">Close</button></header>'
    return f'<section class="card race">{header}{content}</section>'
