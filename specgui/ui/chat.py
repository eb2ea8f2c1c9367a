"""What the chat does when the user acts. Each action yields the parts of the page that change."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from html import escape
from typing import Any

from specgui.errors import InputError, SpecguiError
from specgui.runtime.generator import Generator
from specgui.serving.service import Service
from specgui.settings import Settings
from specgui.store.conversations import Conversations
from specgui.store.exchange import title_from
from specgui.store.records import Conversation, Recipe, StoredMessage
from specgui.text.messages import Message, clean
from specgui.ui import calls, lens, race, transcript
from specgui.ui.feeds import Feeds
from specgui.ui.markup import Markup
from specgui.ui.recipes import recipes_for, recipes_from, toolbox_of, with_tools
from specgui.ui.replaying import (
    NOT_BEGUN,
    begun_in,
    for_model,
    rolls_otherwise,
    settings_of,
    turns_dropped_by,
    without_turns,
)
from specgui.ui.session import PAGE, Form, Session
from specgui.ui.writing import Writing

Changes = dict[str, Any]

# The browser may share two cores with the model, and a redraw through Gradio costs tens of milliseconds.
FEED_SECONDS, REDRAW_SECONDS = 0.2, 0.3
SAVE_SECONDS = 1.0
WRITTEN = {"content", "reasoning", "tool_calls"}
LENS_ALTERNATIVES = 3
SHAPING_OPTIONS = """quantize dtype backend context cache_dtype rope_scale rope_alpha trained_context lora chat_format
    experts_per_token""".split()


class Chat:
    def __init__(self, service: Service, store: Conversations, feeds: Feeds) -> None:
        self._service, self._host, self._store, self._feeds = service, service.host, store, feeds
        self._markup = Markup()

    def store_of(self, session: Session) -> Conversations:
        return self._store.of(session.caller.visitor)

    def send(self, session: Session, form: Form, text: str) -> Iterator[Changes]:
        conversation = self.store_of(session).get(session.conversation)
        files = [file for file, _ in session.attachments]
        parent = conversation.current if conversation else None
        asked = StoredMessage(role="user", content=clean(text), attachments=files, parent=parent)
        steps = self._write(session, asked.id, recipes_from(self._service, session.caller, form), asked, form)
        first = next(steps)  # only now is the message known to be good, so only now is the box emptied
        session.attachments = []
        yield first | {"message": "", "files": self.render_files(session)}
        yield from steps

    def edit(self, session: Session, form: Form, target: str, text: str) -> Iterator[Changes]:
        old = self._message(session, target)
        new = StoredMessage(role=old.role, content=clean(text), attachments=old.attachments, parent=old.parent)
        new.reasoning, new.tool_calls, new.tool_call_id = old.reasoning, old.tool_calls, old.tool_call_id
        if old.role == "user":
            yield from self._write(session, new.id, recipes_from(self._service, session.caller, form), new, form)
        else:
            self._service.allowance.count(session.caller)
            self.store_of(session).append(self._open(session).id, [new], current=new.id, candidates=[])
            yield self.redraw(session)

    def regenerate(self, session: Session, form: Form, target: str) -> Iterator[Changes]:
        yield from self._reply_to(session, form, self._message(session, target).parent)

    def continue_reply(self, session: Session, form: Form, target: str) -> Iterator[Changes]:
        old = self._message(session, target)
        yield from self._reply_to(session, form, old.parent, replace(old.message, tool_calls=()).with_thought_apart())

    def answer_call(self, session: Session, form: Form, key: str, is_allowed: bool) -> Iterator[Changes]:
        """Once all of a reply's calls have their results, the model goes on."""
        session.require_idle()
        store, conversation = self.store_of(session), self._open(session)
        path = self._path(session, conversation.current)
        if not (call := calls.unanswered(path).get(key)):
            raise InputError("That call has been answered already, perhaps in another tab. Reload the page.")
        if is_allowed:
            session.caller.require_owner("run tools")
            self._service.toolbox.require(call.name)
        # The result's place is taken first, so that two tabs cannot both run the call.
        content = calls.UNFINISHED if is_allowed else calls.DENIED
        result = StoredMessage(role="tool", content=content, parent=conversation.current, tool_call_id=call.id)
        if not store.advance(conversation.id, result):
            raise InputError("The conversation has moved on in another tab. Reload the page.")
        if is_allowed:
            cancel = session.begin(writes=True)
            try:
                waiting = f'<p class="waiting" role="status">Running {escape(call.name)}</p>'
                yield self.redraw(session) | {"live": waiting}
                text = self._service.toolbox.run(call.name, call.tool_call.parsed(), cancel)
                result.content = calls.shortened(text, self._host.current.context if self._host.current else 0)
                store.update_replies([result], {"content"})
                is_stopped = cancel.is_set()
            finally:
                cancel.set()
            if not session.is_latest(cancel):
                return
        yield self.redraw(session)
        if not (calls.unanswered([*path, result]) or (is_allowed and is_stopped)):
            yield from self._reply_to(session, form, result.id)

    def replay(self, session: Session, target: str) -> Iterator[Changes]:
        old = self._message(session, target)
        made = self._recipe_of(old)
        recipe = recipes_for(self._service, made.system_prompt, settings_of(made), begun_in(made))[0]
        recipe.sample = made.sample
        changed = [name for name in SHAPING_OPTIONS if made.options.get(name) != recipe.options.get(name)]
        if "context" not in changed and rolls_otherwise(made, self._host.generator().context):
            changed.append("context")
        if changed:
            recipe.notices.append(f"The model is now loaded with another {' and '.join(changed)}, so this may differ.")
        yield from self._write(session, old.parent, [recipe], dropped_turns=turns_dropped_by(made))

    def show_prompt(self, session: Session, target: str) -> Changes:
        old, generator = self._message(session, target), self._host.generator()
        made = self._recipe_of(old)
        path = without_turns(self._path(session, old.parent), turns_dropped_by(made))
        tokens = generator.encode(for_model(path, made.system_prompt, begun_in(made)), settings_of(made))
        return {"live": lens.render_prompt(list(zip(tokens, generator.token_names(tokens), strict=True)))}

    def race(self, session: Session, form: Form, with_draft: bool) -> Iterator[Changes]:
        conversation = self.store_of(session).get(session.conversation)
        path = self._path(session, conversation.current if conversation else None)
        settings, last = (
            with_tools(self._service, session.caller, form.settings),
            self.store_of(session).messages([m.id for m in path[-1:]], ("marks",)),
        )
        if last and last[0].recipe and settings.seed in (None, -1):  # race the reply that is showing
            settings = settings.changed(seed=last[0].recipe.settings.get("seed"))
        while path and path[-1].role != "user":
            path.pop()
        if not path:
            raise InputError("There is nothing to race yet. Send a message first.")
        messages, cancel = for_model(path, form.system_prompt), session.begin()
        try:
            for card in race.run(self._service, session.caller, messages, settings.seeded(), with_draft, cancel):
                if session.is_latest(cancel):
                    yield {"live": card, "alert": "", "busy": True}
        finally:
            cancel.set()
        yield {"busy": session.is_busy}

    def switch(self, session: Session, target: str | None) -> Changes:
        """Show the latest branch under a message, or under the root."""
        session.require_idle()
        conversation = self._open(session)
        outline = self.store_of(session).outline(conversation.id)
        current = outline.latest_under(self._message(session, target).id if target else None)
        self.store_of(session).update(conversation.id, current=current, candidates=[])
        return self.redraw(session)

    def undo(self, session: Session, typed: str) -> Changes:
        """Step back before the last question, which returns to the box. The branch is kept."""
        session.require_idle()
        conversation = self._open(session)
        asked = [message for message in self._path(session, conversation.current) if message.role == "user"]
        if not asked:
            raise InputError("There is nothing to undo.")
        self.store_of(session).update(conversation.id, current=asked[-1].parent, candidates=[])
        if typed.strip() or session.attachments:
            return self.redraw(session)
        session.attachments = [(file, self.token_cost(file.text)) for file in asked[-1].attachments]
        return self.redraw(session) | {"message": asked[-1].content, "files": self.render_files(session)}

    def token_cost(self, text: str) -> int | None:
        with suppress(SpecguiError):  # no model, or one that does not show its tokens
            return len(self._host.generator().encode(text))
        return None

    def render_files(self, session: Session) -> str:
        context = self._host.current.context if self._host.current else None
        chips = []
        for index, (file, cost) in enumerate(session.attachments):
            size = f"{len(file.text):,} characters" if cost is None else f"{cost:,} tokens"
            over = f", more than the context of {context:,}" if cost and context and cost >= context else ""
            remove = transcript.button("×", "detach", str(index), "Remove this file")
            chips.append(
                f'<span class="chip{" over" if over else ""}">{escape(file.name)} · {size}{over}{remove}</span>'
            )
        return "".join(chips)

    def redraw(self, session: Session) -> Changes:
        changes = self._render(session)
        session.drawn = hash(changes["history"])
        return changes

    def catch_up(self, session: Session) -> Changes:
        """Show what another tab has done to this conversation, if anything."""
        before = session.drawn
        changes = {} if session.is_busy else self.redraw(session)
        return {} if session.drawn == before else {name: changes[name] for name in ("history", "stats")}

    def _render(self, session: Session) -> Changes:
        store = self.store_of(session)
        changes = {"live": "", "alert": "", "busy": session.is_busy}
        if not (conversation := store.get(session.conversation)):
            return changes | {"history": f'<div data-conversation="">{transcript.render_welcome()}</div>', "stats": ""}
        outline = store.outline(conversation.id)
        path, unread = outline.path_to(conversation.current), () if session.lens else ("marks",)
        # While replies stream they are drawn apart, so that a redraw never touches the history.
        settled = path[:-1] if session.is_writing or conversation.candidates else path
        # The window's start moves in steps, so that the text seldom shifts under a reader.
        start = max(0, len(path) - session.shown) // PAGE * PAGE
        messages = store.messages(settled[start:], unread)
        parts = (
            [f'<p class="more">{transcript.button(f"Show {start} earlier messages", "earlier")}</p>'] if start else []
        )
        is_at_end = len(settled) == len(path) and not session.is_busy
        controls = calls.controls_for(messages, toolbox_of(self._service, session.caller)) if is_at_end else {}
        parts += transcript.render_messages(self._markup, messages, outline, session.lens, controls)
        if conversation.candidates and not session.is_writing:
            messages = store.messages(conversation.candidates, unread)
            parts.append(transcript.render_candidates(self._markup, messages, session.lens))
        elif outline.children(conversation.current):
            parts.append(f'<p class="more">{transcript.button("Redo", "switch", conversation.current)}</p>')
        figures = next((m.recipe.figures for m in reversed(messages) if m.recipe and m.recipe.figures), None)
        marks = f'data-conversation="{escape(conversation.id)}" data-changes="{self._host.changes}"'
        history = f"<div {marks}>{''.join(parts)}</div>"
        return changes | {"history": history, "stats": transcript.render_stats(figures)}

    def _reply_to(
        self, session: Session, form: Form, parent: str | None, begun: Message = NOT_BEGUN
    ) -> Iterator[Changes]:
        recipes = recipes_from(self._service, session.caller, form, begun, calls.rounds(self._path(session, parent)))
        yield from self._write(session, parent, recipes, form=form)

    def _write(
        self,
        session: Session,
        parent: str | None,
        recipes: list[Recipe],
        asked: StoredMessage | None = None,
        form: Form | None = None,
        dropped_turns: int = 0,
    ) -> Iterator[Changes]:
        """Generate replies under `parent`, which may be the new message `asked`. Nothing is kept if it is refused."""
        generator, recipe = self._host.generator(), recipes[0]
        path = [*self._path(session, asked.parent), asked] if asked else self._path(session, parent)
        messages = for_model(without_turns(path, dropped_turns), recipe.system_prompt, begun_in(recipe))
        replies = [
            StoredMessage(role="assistant", parent=parent, content=r.begun, reasoning=r.begun_reasoning, recipe=r)
            for r in recipes
        ]
        writing = Writing(replies, dropped_turns)
        cancel = session.begin(writes=True)
        try:
            events = self._service.generate(session.caller, messages, _for_page(recipes, session, generator), cancel)
            self._keep(session, asked, writing.replies, form)
            with closing(events), self._feeds.opening() as feed:
                waiting = feed.holding(transcript.render_live(self._markup, writing.replies, session.lens, None))
                yield self.redraw(session) | {"live": waiting, "listing": True}
                saved = drawn = 0.0
                for event in events:
                    writing.add(event)
                    now = time.monotonic()
                    if now - saved > SAVE_SECONDS and any(
                        reply.content or reply.reasoning for reply in writing.replies
                    ):
                        self.store_of(session).update_replies(writing.replies, WRITTEN)
                        saved = now
                    # Several samples arrive in a burst; one redraw serves them all.
                    is_due = now - drawn > (FEED_SECONDS / 2 if feed.is_followed else REDRAW_SECONDS)
                    if (is_due or writing.reading and writing.reading.place) and session.is_latest(cancel):
                        html = transcript.render_live(self._markup, writing.replies, session.lens, writing.reading)
                        drawn = time.monotonic()  # after it, or a costly reply would be drawn at every event
                        feed.publish(html)
                        if not feed.is_followed:  # yielding is also how Gradio learns that a tab has closed
                            yield {"live": feed.holding(html)}
        finally:
            cancel.set()
            writing.close()
            self.store_of(session).update_replies(writing.replies, WRITTEN | {"recipe", "marks"})
        if session.is_latest(cancel):
            yield self.redraw(session)

    def _keep(
        self, session: Session, asked: StoredMessage | None, replies: Sequence[StoredMessage], form: Form | None
    ) -> None:
        store = self.store_of(session)
        if not (conversation := store.get(session.conversation)):
            if not asked:
                raise InputError("The conversation was deleted in another tab. Start a new one.")
            conversation = Conversation(title=title_from(asked.content or asked.message.text))
            store.create([(conversation, [])])
            session.conversation = conversation.id
        candidates = [reply.id for reply in replies] if len(replies) > 1 else []
        messages = [asked, *replies] if asked else replies
        chosen = {"current": replies[0].id, "candidates": candidates, **(form.stored if form else {})}
        store.append(conversation.id, messages, **chosen)

    def _recipe_of(self, reply: StoredMessage) -> Recipe:
        if not reply.recipe:
            raise InputError("This message was not generated here, so it has no prompt or seed.")
        if reply.recipe.model != self._host.generator().model:
            raise InputError(f"This reply was written by {reply.recipe.model}. Choose that model first.")
        return reply.recipe

    def _open(self, session: Session) -> Conversation:
        if not (conversation := self.store_of(session).get(session.conversation)):
            raise InputError("No conversation is open, or it was deleted in another tab. Send a message to start one.")
        return conversation

    def _message(self, session: Session, target: str) -> StoredMessage:
        session.require_idle()
        if target not in self.store_of(session).outline(self._open(session).id).parents:
            raise InputError("That message is not in this conversation. Reload the page.")
        return self.store_of(session).messages([target], ("marks",))[0]

    def _path(self, session: Session, last: str | None) -> list[StoredMessage]:
        ids = self.store_of(session).outline(session.conversation).path_to(last) if session.conversation else []
        return self.store_of(session).messages(ids, ("marks", "recipe"))


def _for_page(recipes: Sequence[Recipe], session: Session, generator: Generator) -> Settings:
    """None of these changes alters a reply."""
    settings = Settings.parse(recipes[0].settings)
    # On a GPU, reading each row of logits back is slow, so it is done only while the lens is on.
    alternatives = LENS_ALTERNATIVES if session.lens or generator.device == "cpu" else 0
    return settings.changed(
        n=recipes[-1].sample + 1,
        stream_interval=max(settings.stream_interval, FEED_SECONDS),
        top_logprobs=max(settings.top_logprobs, alternatives),
    )
