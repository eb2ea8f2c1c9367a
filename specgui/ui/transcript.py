"""The conversation as one tab shows it."""

from collections.abc import Sequence
from html import escape

from specgui.errors import SpecguiError
from specgui.runtime.countdown import ACTIVITIES
from specgui.runtime.output import BACKED_OFF
from specgui.serving.jobs import Job
from specgui.store.records import Conversation, Outline, StoredMessage
from specgui.ui import calls, composer, excerpts, lens, race, speed
from specgui.ui.elements import Parts, alert, button, holder, note, waiting
from specgui.ui.parts import Body, render_question, render_result
from specgui.ui.recipes import recipe_of
from specgui.ui.replaying import prompt_of, settings_of, turns_dropped_by
from specgui.ui.tab import PAGE, Tab
from specgui.ui.visit import Visit
from specgui.ui.writing import Writing

EXAMPLES = (
    "Explain how a heat pump can be more than 100% efficient.",
    race.FIRST_QUESTION,
    "Plan a picnic for six people, with a shopping list.",
    "Tell a short story about a robot who keeps bees.",
)
OUTCOMES = {"cancelled": "Stopped", "length": "Reached max_tokens", "unfinished": "Unfinished"}
NO_STATS = '<div id="stats"></div>'


class Transcript:
    def __init__(self, visit: Visit, tab: Tab) -> None:
        self._visit, self._tab, self._markup = visit, tab, visit.site.markup
        self._finished: dict[str, tuple[StoredMessage, Parts]] = {}  # such a message never changes
        self._growing: dict[str, Body] = {}
        self._writing: Writing | None = None
        self._has_pictures = False  # among the messages that are showing
        self._drawn_prompt: tuple[object, str] = None, ""

    def draw(self, system_prompt: str) -> Parts:
        visit = self._visit
        job = visit.job  # first, since a job saves its reply before it ends
        self._writing = job.state if job and isinstance(job.state, Writing) else None
        self._growing = {r.id: self._growing.get(r.id) or Body(self._markup, True) for r in self._live_replies}
        parts: Parts = {"=busy": ["yes"] if job else []}
        races, queue = race.render(visit), composer.render_queue(visit)
        if conversation := visit.conversation:
            parts |= self._draw_messages(conversation, job, races)
        else:
            parts["history"] = [*([] if queue else races.get("") or [self._welcome(system_prompt)]), NO_STATS]
        if job and isinstance(job.state, str):
            parts["history"].append(waiting(job.state))
        if failure := visit.prepared.get("failure"):
            parts["history"].append(alert(failure, "dismiss"))
        parts["history"] += queue
        parts["files"] = composer.render_files(visit, self._has_pictures)
        return parts | self.draw_progress()

    def draw_progress(self) -> Parts:
        """Only the replies that are being written."""
        parts: Parts = {}
        for reply in self._live_replies:
            parts |= self._growing[reply.id].draw(reply, reply.id in self._tab.lens)
            if self._writing and not self._writing.has_begun:
                parts[reply.id].append(_render_reading(self._writing))
        return parts

    @property
    def _live_replies(self) -> Sequence[StoredMessage]:
        return self._writing.replies if self._writing else ()

    def _draw_messages(self, conversation: Conversation, job: Job | None, races: Parts) -> Parts:
        visit, outline = self._visit, self._visit.store.outline(conversation.id)
        path, candidates = outline.path_to(conversation.current), conversation.candidates
        # The window's start moves in steps, so that the text seldom shifts under a reader.
        start = max(0, len(path) - self._tab.shown) // PAGE * PAGE
        keys = [*path[start : -1 if candidates else None], *candidates]
        messages, parts = self._read(keys)
        chain, edits = messages[: len(messages) - len(candidates)], visit.prepared.under("edit")
        self._has_pictures = any(file.needs_sight for message in chain for file in message.attachments)
        latest = {message.role: message for message in messages}
        timed = next(
            (m for m in reversed(messages) if m.recipe and m.recipe.figures and m.id not in self._growing), None
        )
        history = [_more(button(f"Show {start} earlier messages", "@earlier"))] if start else []
        tools: dict[str, str] = {}
        for message in chain:
            tools |= {call.id: call.name for call in message.tool_calls}
            if message.role == "tool":
                result = render_result(message, tools.get(message.tool_call_id, ""))
                history.append(f'<article class="tool">{result}{_branches(message.id, outline)}</article>')
            elif message.id in edits:
                history.append(_editor(message))
                parts[f"=edit:{message.id}"] = [edits[message.id]]
            else:
                actions = _branches(message.id, outline) + self._actions(message, message is latest[message.role])
                history.append(self._article(message, actions, message is timed))
            history += races.get(message.id, [])
            history += [self._prompt(message)] if message.id == self._tab.prompt else []
        if candidates:
            history.append(holder("candidates", "candidates"))
            parts["candidates"] = [
                self._article(reply, button("Go on with this one", "switch", reply.id), reply is timed)
                for reply in messages[len(chain) :]
            ]
        elif not job:
            history += self._ways_on(conversation, outline, chain)
            parts |= calls.render_approvals(chain, visit.toolbox)
        figures = timed.recipe.figures if timed and timed.recipe else None
        return parts | {"history": history + [NO_STATS] * (not timed), "context": speed.render_context(figures)}

    def _read(self, keys: Sequence[str]) -> tuple[list[StoredMessage], Parts]:
        """The messages, and the bodies of those that are not being written."""
        found, store = {reply.id: (reply, Parts()) for reply in self._live_replies}, self._visit.store
        for key in keys:
            if key in self._finished:
                found[key] = self._finished[key]
            elif key not in found:
                with_lens = key in self._tab.lens
                for message in store.messages([key], () if with_lens else ("marks",)):
                    found[key] = message, self._body(message, with_lens)
        self._finished = {key: entry for key, entry in found.items() if entry[1] and _is_finished(entry[0])}
        bodies = {name: items for _, parts in found.values() for name, items in parts.items()}
        return [found[key][0] for key in keys if key in found], bodies

    def _body(self, message: StoredMessage, with_lens: bool) -> Parts:
        if message.role == "assistant":
            return Body(self._markup, False).draw(message, with_lens)
        return {message.id: [render_question(self._markup, message)]} if message.role == "user" else {}

    def _article(self, message: StoredMessage, actions: str, is_latest_timed: bool) -> str:
        is_live, key = message.id in self._growing, message.id
        notes, figures = ("", "") if is_live else _footnotes(message, is_latest_timed)
        offer = excerpts.render_offer(self._visit, excerpts.context_needed_by(message), "read-whole", key)
        given = excerpts.render(message, "".join(offer) if is_latest_timed else "")
        marks = (
            f'class="{message.role} live"'
            if is_live
            else f'class="{message.role}" data-raw="{escape(message.content)}"'
        )
        return (
            f'<article {marks} data-key="{key}">{holder(key, "body")}'
            f'<footer>{given}{notes}{figures}<div class="actions">{actions}</div></footer></article>'
        )

    def _actions(self, message: StoredMessage, is_last_of_its_role: bool) -> str:
        key, showing = message.id, ""
        if self._speculates and message.recipe:
            is_open = str(key in self._tab.lens).lower()
            looking = button("Lens", "@lens", key, with_icon="lens", attributes=f'aria-pressed="{is_open}"')
            racing = "" if key in self._growing else button("Race", "race", key, with_icon="race")
            showing = f'<span class="showing">{looking}{racing}</span>'
        if key in self._growing:
            return showing
        actions = [button("Copy", "@copy", as_icon="copy"), button("Edit", "@edit", key, as_icon="edit")]
        if message.role == "assistant":
            actions.append(button("Regenerate", "regenerate", key, as_icon="regenerate"))
            actions += [] if message.tool_calls else [button("Continue", "continue", key, as_icon="continue")]
        elif is_last_of_its_role:
            actions.append(button("Undo: take this question back", "undo", as_icon="undo"))
        if message.recipe:
            actions.append(button("Replay with the same settings and seed", "replay", key, as_icon="replay"))
            actions.append(button("Show the exact prompt", "@prompt", key, as_icon="prompt"))
        actions.append(button("Delete", "delete-message", key, as_icon="delete"))
        return "".join(actions) + showing

    def _ways_on(self, conversation: Conversation, outline: Outline, chain: Sequence[StoredMessage]) -> list[str]:
        if outline.children(conversation.current):
            return [_more(button("Redo", "switch", conversation.current))]
        if chain and chain[-1].role != "assistant" and not calls.unanswered(chain):
            return [_more(button("Answer this", "answer", conversation.current))]
        return []

    def _prompt(self, reply: StoredMessage) -> str:
        """It is made again only if it may have changed, since that reads the chat's pictures."""
        visit = self._visit
        try:
            generator, made = visit.host.generator(), recipe_of(visit, reply)
            path = visit.store.outline(visit.chat).path_to(reply.id)
            sources = path, turns_dropped_by(made), visit.host.options, generator.model
            if sources != self._drawn_prompt[0]:
                tokens = generator.encode(prompt_of(visit.path_with_pictures(reply.parent), made), settings_of(made))
                named = list(zip(tokens, generator.token_names(tokens), strict=True))
                self._drawn_prompt = sources, lens.render_prompt(named)
            return self._drawn_prompt[1]
        except SpecguiError as error:
            return alert(str(error), "@prompt")

    @property
    def _speculates(self) -> bool:
        return not ((current := self._visit.host.current) and current.lacks("speculation"))

    def _welcome(self, system_prompt: str) -> str:
        examples = "".join(button(text, "@example") for text in EXAMPLES)
        offer = button("Watch a race, with guesses and without", "race", with_icon="race", attributes='class="offer"')
        return (
            '<div class="welcome"><h2>What shall we talk about?</h2>'
            "<p>A small model guesses ahead, and the large one checks: the same reply, sooner.</p>"
            f'{offer if self._speculates else ""}<div class="examples">{examples}</div>'
            f"{note(f'System prompt: {system_prompt[:300]}') if system_prompt else ''}</div>"
        )


def _is_finished(message: StoredMessage) -> bool:
    return not (message.recipe and message.recipe.outcome == "unfinished")


def _render_reading(writing: Writing) -> str:
    if (reading := writing.reading) and reading.place:
        return waiting(f"Waiting: you are number {reading.place} in the queue")
    if not reading:
        return waiting(ACTIVITIES["prompt"])
    return waiting(ACTIVITIES[reading.stage], reading.computed / reading.total, str(writing.countdown))


def _more(offer: str) -> str:
    return f'<p class="more">{offer}</p>'


def _editor(message: StoredMessage) -> str:
    key = message.id
    return (
        f'<section class="editor" data-key="{key}" data-raw="{escape(message.content)}">'
        f'<textarea data-field="edit:{key}" aria-label="Edit the message">'
        f'</textarea><div class="actions">{button("Cancel", "@cancel-edit", key)}{button("Save", "edit", key)}</div>'
        "</section>"
    )


def _branches(message: str, outline: Outline) -> str:
    siblings = outline.siblings(message)
    if len(siblings) == 1:
        return ""
    place, count = siblings.index(message), len(siblings)

    def step(label: str, to: int, as_icon: str) -> str:
        return button(
            label, "switch", siblings[to % count], as_icon=as_icon, attributes="disabled" * (not 0 <= to < count)
        )

    before, after = step("Previous version", place - 1, "left"), step("Next version", place + 1, "right")
    return f'<span class="branches">{before}{place + 1} / {count}{after}</span>'


def _footnotes(reply: StoredMessage, is_latest_timed: bool) -> tuple[str, str]:
    """What the user should know of it, and its speed."""
    if not (recipe := reply.recipe):
        return "", ""
    outcome = OUTCOMES.get(recipe.outcome)
    if recipe.outcome == "length" and not recipe.settings.get("max_tokens"):
        outcome = "Reached the length limit"
    notes = "".join(note(text) for text in (outcome, *recipe.notices) if text and text != BACKED_OFF)
    made = f"{recipe.model} · draft: {recipe.draft or 'none'} · {recipe.backend} · seed {recipe.settings.get('seed')}"
    details = [*(notice for notice in recipe.notices if notice == BACKED_OFF), made]
    return notes, speed.render_line(recipe.figures, details, ' id="stats"' * is_latest_timed) if recipe.figures else ""
