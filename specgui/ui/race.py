"""The race: one prompt with speculation and without. Runs take turns; the browser replays them together."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from html import escape

from specgui.errors import InputError
from specgui.events import Finished, Text
from specgui.runtime.loading import Loader
from specgui.runtime.local import LocalGenerator
from specgui.runtime.pacing import Events
from specgui.sampling.noise import seed_of_sample
from specgui.serving.jobs import Steps
from specgui.serving.remote import NOT_OURS
from specgui.settings import Settings
from specgui.store.records import Record
from specgui.system.progress import report_nothing
from specgui.text.messages import Message
from specgui.text.picture_format import without_pictures
from specgui.ui.chat import Chat
from specgui.ui.elements import Parts, button, note, waiting
from specgui.ui.form import Form
from specgui.ui.recipes import recipe_of
from specgui.ui.replaying import prompt_of, settings_of
from specgui.ui.visit import Visit

LONGEST_REPLY = 256
FIRST_QUESTION = "Write a Python function that checks whether a year is a leap year."


class Run(Record):
    label: str
    chunks: list[tuple[float, str]]  # seconds after the first token, and text
    tokens_per_second: float

    @property
    def text(self) -> str:
        return "".join(text for _, text in self.chunks)


class Race(Record):
    reply: str  # empty on the welcome screen
    doing: str = ""  # until it is over
    runs: list[Run] = []
    notices: list[str] = []


def start(visit: Visit, target: str, with_draft: bool) -> None:
    """For a reply, as it was made. With no `target`, for a question of our own."""
    if visit.host.generator().lacks("speculation"):
        raise InputError(f"{NOT_OURS}, so its speculation cannot be turned off for a race.")
    if target:
        made = recipe_of(visit, reply := visit.message(target))
        messages, settings = prompt_of(visit.path_with_pictures(reply.parent), made), settings_of(made)
        settings = settings.changed(seed=seed_of_sample(settings.seeded().seed or 0, made.sample))
    else:
        form = Form.of(visit)
        messages = [Message.of("system", form.system_prompt), Message.of("user", FIRST_QUESTION)]
        settings = form.without_tools.seeded()
    work = partial(_keep, visit, Race(reply=target), messages, settings, with_draft)
    visit.service.jobs.start(visit.caller, visit.prepared.place, work, Chat(visit).go_on)


def render(visit: Visit) -> Parts:
    """The latest race's card, under the id of its reply."""
    if not (kept := visit.prepared.get("race")):
        return {}
    race = Race.model_validate_json(kept)
    if race.doing:
        content = waiting(race.doing) if visit.job else note("The race was stopped.")
    else:
        has_draft = (
            visit.caller.is_owner and visit.host.loader and visit.host.loader.draft_alone() and not visit.host.fixed
        )
        more = button("Race the draft alone too", "race-draft", race.reply) if has_draft and len(race.runs) < 3 else ""
        content = _result(race.runs, race.notices, more)
    title = "Race" if race.reply else f"Race: {FIRST_QUESTION}"
    header = f"<header><b>{title}</b>{button('Close', 'close-race', as_icon='close')}</header>"
    return {race.reply: [f'<section class="card race" data-key="race">{header}{content}</section>']}


def _keep(
    visit: Visit, race: Race, messages: list[Message], settings: Settings, with_draft: bool, cancel: threading.Event
) -> Steps:
    for _ in _run(visit, race, messages, settings, with_draft, cancel):
        visit.prepared.write({"race": race.model_dump_json()})
        yield race.model_copy()


def _run(
    visit: Visit, race: Race, messages: list[Message], settings: Settings, with_draft: bool, cancel: threading.Event
) -> Iterator[None]:
    """Yields when `race` has changed. Nothing is drawn during a run, so that the browser takes no time from it."""
    generator, loader = visit.host.generator(), visit.host.loader
    max_tokens = min(settings.max_tokens or LONGEST_REPLY, LONGEST_REPLY)
    fair = settings.changed(n=1, cache_prompt=False, stream_interval=0, max_tokens=max_tokens)
    fair = Settings.parse(visit.service.allowance.within_limits(visit.caller, fair.given))
    plain = fair.changed(speculation="off")
    entries = [("With speculation", fair.changed(speculation="auto") if fair == plain else fair), ("Without", plain)]
    alone = loader.draft_alone() if with_draft and generator.draft and loader and not visit.host.fixed else None
    if alone:
        entries.append(("The draft alone", plain))
    notices = list(generator.notices) if visit.caller.is_owner else []  # they can name paths
    with ExitStack() as loaded:
        for number, (label, its_settings) in enumerate(entries, 1):
            race.doing = f"Run {number} of {len(entries)}: {label.lower()}"
            yield
            model = generator
            if alone and number == 3:
                model = loaded.enter_context(LocalGenerator(Loader(alone, report_nothing)))
                messages = without_pictures(messages) if model.why_blind else messages  # as when it guesses
            run, end = _record(
                label, visit.service.generate(visit.caller, messages, its_settings, cancel, generator=model)
            )
            if end.reason == "cancelled":
                return
            race.runs.append(run)
            notices += end.notices if number == 1 else ()
    if not generator.draft:
        notices.append("No draft model is loaded, so guesses came from lookup alone.")
    race.doing, race.notices = "", list(dict.fromkeys(notices))
    yield


def _record(label: str, events: Events) -> tuple[Run, Finished]:
    chunks = []
    for event in events:
        if isinstance(event, Text):
            chunks.append((time.perf_counter(), event.all_text))
    assert isinstance(event, Finished)
    timed = [(moment - chunks[0][0], text) for moment, text in chunks]
    return Run(label=label, chunks=timed, tokens_per_second=event.stats.tokens_per_second), event


def _result(runs: Sequence[Run], notices: Sequence[str], more: str) -> str:
    fast, plain = (run.tokens_per_second for run in runs[:2])
    speed = (
        f"Speculation ran at {fast / plain:.2f}× the speed." if plain and fast else "The reply was too short to time."
    )
    same = "The texts are identical." if runs[0].text == runs[1].text else "The texts differ."
    lanes = "".join(
        f'<div class="lane"><p><b>{run.label}</b><small>{run.tokens_per_second:.1f} tokens/s</small></p>'
        '<div class="tokens" tabindex="0">'
        + "".join(f'<span data-at="{moment:.3f}">{escape(text)}</span>' for moment, text in run.chunks)
        + "</div></div>"
        for run in runs
    )
    end = max((run.chunks[-1][0] for run in runs if run.chunks), default=0)
    return (
        f'<div class="lanes">{lanes}</div><div class="verdict" data-at="{end:.3f}"><p><b>{speed}</b> {same}</p>'
        f'<div class="actions">{button("Watch again", "@replay-race")}{more}</div>{"".join(map(note, notices))}</div>'
    )
