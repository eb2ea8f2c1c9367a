"""The actions that make the model write into a conversation. Each starts a job."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from specgui.errors import InputError, SpecguiError
from specgui.retrieval.fitting import fit_files
from specgui.serving.jobs import Job, Steps
from specgui.settings import Settings
from specgui.store.exchange import title_of
from specgui.store.records import Conversation, Mark, Recipe, StoredMessage
from specgui.text.messages import Message
from specgui.ui import calls, composer, excerpts, lens
from specgui.ui.form import Form, hand_on
from specgui.ui.recipes import recipe_of, recipes_for, recipes_from
from specgui.ui.replaying import (
    NOT_BEGUN,
    begun_in,
    for_model,
    prompt_of,
    rolls_otherwise,
    settings_of,
    turns_dropped_by,
)
from specgui.ui.visit import Answer, Visit
from specgui.ui.writing import Writing

FEED_SECONDS = 0.2  # the browser may share two cores with the model
SAVE_SECONDS = 1.0
WRITTEN = {"content", "reasoning", "tool_calls"}
LENS_ALTERNATIVES = 3
SHAPING_OPTIONS = """quantize dtype backend context cache_dtype rope_scale rope_alpha trained_context lora chat_format
    experts_per_token""".split()


class Chat:
    def __init__(self, visit: Visit, with_lens: bool = False) -> None:
        self._visit, self._store, self._with_lens = visit, visit.store, with_lens

    def send(self, key: str) -> Answer | None:
        """The queued message, unless it has gone already or must wait for a reply to end."""
        visit, conversation = self._visit, self._visit.conversation
        if not (queued := composer.queue_of(visit).get(key)) or (conversation and visit.job):
            return None
        if not conversation:
            visit.service.jobs.stop(visit.prepared.place)  # the welcome screen's race
        asked, form = composer.message_from(visit, key, queued), Form.of(visit)
        asked.parent = conversation.current if conversation else None
        new = Conversation(title=title_of(asked), system_prompt=form.system_prompt)
        chat = self if conversation else Chat(visit.to(new.id), self._with_lens)

        def keep() -> None:
            composer.forget(visit, key, queued)
            if not conversation:
                self._store.create([(new.model_copy(update={"settings": form.chosen}), [])])
                visit.prepared.write(dict.fromkeys(("system_prompt", "settings", "is_set_up", "race", "failure")))
                visit.prepared.move_to(chat._visit.prepared)
                hand_on(chat._visit)

        chat._start(partial(chat._write, asked.id, recipes_from(visit, form), asked=asked, keep=keep))
        return None if conversation else Answer(opened=new.id)

    def edit(self, target: str) -> None:
        """It stops a reply that is being written, since that answers what is now being changed."""
        visit, old = self._visit, self._visit.message(target)
        if (text := visit.prepared.get(f"edit:{target}")) is None:
            return
        visit.service.jobs.stop(visit.chat)
        new = StoredMessage(role=old.role, content=text, attachments=old.attachments, parent=old.parent)
        new.reasoning, new.tool_calls, new.tool_call_id = old.reasoning, old.tool_calls, old.tool_call_id
        close_editor = partial(visit.prepared.write, {f"edit:{target}": None})
        if old.role == "user":
            recipes = recipes_from(visit, Form.of(visit))
            self._start(partial(self._write, new.id, recipes, asked=new, keep=close_editor))
            return
        visit.service.allowance.count(visit.caller)
        with visit.transaction():
            self._store.append(visit.chat, [new], current=new.id, candidates=[])
            close_editor()

    def regenerate(self, target: str) -> None:
        self._start(partial(self._reply_to, self._visit.message(target).parent))

    def answer(self, target: str) -> None:
        """A question that has no reply, as at the end of an imported chat."""
        self._start(partial(self._reply_to, self._visit.message(target).id))

    def continue_reply(self, target: str) -> None:
        old = self._visit.message(target, with_marks=True)
        begun = replace(old.message, tool_calls=()).with_thought_apart()
        self._start(partial(self._reply_to, old.parent, begun=begun, marks=lens.marks_up_to(old.marks, begun)))

    def replay(self, target: str) -> None:
        visit, old = self._visit, self._visit.message(target, with_marks=True)
        made = recipe_of(visit, old)
        recipe = recipes_for(visit.service, made.system_prompt, settings_of(made), begun_in(made))[0]
        recipe.sample, recipe.selection = made.sample, made.selection
        changed = [name for name in SHAPING_OPTIONS if made.options.get(name) != recipe.options.get(name)]
        if "context" not in changed and rolls_otherwise(made, visit.host.generator().context):
            changed.append("context")
        if changed:
            recipe.notices.append(f"The model is now loaded with another {' and '.join(changed)}, so this may differ.")
        marks, dropped = lens.carried_marks(old), turns_dropped_by(made)
        self._start(partial(self._write, old.parent, [recipe], marks=marks, dropped_turns=dropped, is_fitted=True))

    def answer_with_whole_files(self, target: str) -> None:
        """Loads the model with a context that holds them, and then answers again."""
        old = self._visit.message(target)
        context = excerpts.require_offer(self._visit, excerpts.context_needed_by(old))
        self._start(partial(self._load_and_reply, context, old.parent))

    def answer_call(self, key: str, is_allowed: bool) -> None:
        self._start(partial(self._answer_call, key, is_allowed))

    def _start(self, work: Callable[[threading.Event], Steps]) -> None:
        self._visit.service.jobs.start(self._visit.caller, self._visit.chat, work, self.go_on)

    def go_on(self, ended: Job) -> None:
        """The next message in the queue is sent, unless the user has something to decide first."""
        visit = self._visit
        if visit.chat and not self._store.get(visit.chat):
            return
        visit.prepared.write({"failure": ended.failure})
        if ended.failure or ended.was_stopped or not (conversation := visit.conversation):
            return
        key, queued = next(iter(composer.queue_of(visit).items()), ("", None))
        if not queued or queued.fault or conversation.candidates or calls.unanswered(visit.path(conversation.current)):
            return
        if all(
            visit.prepared.get(f"chip:{file}") for file in queued.files
        ):  # else its tab sends it when they have come
            try:
                self.send(key)
            except SpecguiError as error:
                composer.enqueue(visit, key, queued.model_copy(update={"fault": str(error)}).model_dump_json())

    def _answer_call(self, key: str, is_allowed: bool, cancel: threading.Event) -> Steps:
        """Once all of a reply's calls have their results, the model goes on."""
        visit, conversation = self._visit, self._visit.begun()
        path, toolbox = visit.path(conversation.current), visit.service.toolbox
        if not (call := calls.unanswered(path).get(key)):
            raise InputError("That call has been answered already, perhaps in another tab.")
        if is_allowed:
            visit.caller.require_owner("run tools")
            toolbox.require(call.name)
        # The result's place is taken first, so that two servers cannot both run the call.
        content = calls.UNFINISHED if is_allowed else calls.DENIED
        result = StoredMessage(role="tool", content=content, parent=conversation.current, tool_call_id=call.id)
        if not self._store.advance(conversation.id, result):
            raise InputError("The conversation has moved on in another tab.")
        yield f"Running {call.name}" if is_allowed else None
        if is_allowed:
            text = toolbox.run(call.name, call.tool_call.parsed(), cancel)
            result.content = calls.shortened(text, visit.host.current.context if visit.host.current else 0)
            self._store.update_replies([result], {"content"})
        if not (calls.unanswered([*path, result]) or cancel.is_set()):
            yield from self._reply_to(result.id, cancel)

    def _load_and_reply(self, context: int, parent: str | None, cancel: threading.Event) -> Steps:
        host = self._visit.host
        loading = host.start_with_context(context)
        yield f"Loading the model with a context of {context:,} tokens"
        while loading.is_alive():
            if cancel.wait(FEED_SECONDS):
                return
        if host.status.error:
            raise SpecguiError(host.status.error)
        yield from self._reply_to(parent, cancel)

    def _reply_to(
        self, parent: str | None, cancel: threading.Event, begun: Message = NOT_BEGUN, marks: Sequence[Mark] = ()
    ) -> Steps:
        recipes = recipes_from(self._visit, Form.of(self._visit), begun, calls.rounds(self._visit.path(parent)))
        yield from self._write(parent, recipes, cancel, marks=marks)

    def _write(
        self,
        parent: str | None,
        recipes: list[Recipe],
        cancel: threading.Event,
        asked: StoredMessage | None = None,
        keep: Callable[[], None] = lambda: None,
        marks: Sequence[Mark] = (),
        dropped_turns: int = 0,
        is_fitted: bool = False,
    ) -> Steps:
        """Generate replies under `parent`, which may be the new message `asked`.

        Nothing is kept if it is refused. Otherwise `keep` runs in the transaction that stores the messages.
        """
        visit, recipe = self._visit, recipes[0]
        path = visit.path_with_pictures(asked.parent, asked) if asked else visit.path_with_pictures(parent)
        if not is_fitted:
            self._fit_files(path, recipes)
        messages = prompt_of(path, recipe, dropped_turns)
        begun = {"content": recipe.begun, "reasoning": recipe.begun_reasoning, "marks": marks}
        replies = [
            StoredMessage.model_validate({"role": "assistant", "parent": parent, "recipe": r} | begun) for r in recipes
        ]
        writing, saved = Writing(replies, dropped_turns), 0.0
        with closing(visit.service.generate(visit.caller, messages, self._for_page(recipes), cancel)) as events:
            with visit.transaction():
                keep()
                candidates = [reply.id for reply in replies] if len(replies) > 1 else []
                added = [asked, *replies] if asked else replies
                self._store.append(visit.chat, added, current=replies[0].id, candidates=candidates)
                visit.prepared.write({"failure": None, "race": None})
            try:
                yield writing
                for event in events:
                    writing.add(event)
                    if time.monotonic() - saved > SAVE_SECONDS and writing.has_begun:
                        self._store.update_replies(replies, WRITTEN)
                        saved = time.monotonic()
                    yield writing
            finally:
                writing.close()
                self._store.update_replies(replies, WRITTEN | {"recipe", "marks"})

    def _fit_files(self, path: Sequence[StoredMessage], recipes: Sequence[Recipe]) -> None:
        host, first = self._visit.host, recipes[0]
        framed = partial(for_model, system_prompt=first.system_prompt, begun=begun_in(first))
        selection = fit_files(path, framed, host.generator(), settings_of(first), host.longest_context)
        for recipe in recipes:
            recipe.selection = selection

    def _for_page(self, recipes: Sequence[Recipe]) -> Settings:
        """None of these changes alters a reply."""
        settings = Settings.parse(recipes[0].settings)
        # On a GPU, reading each row of logits back is slow, so it is done only while a lens is open.
        alternatives = LENS_ALTERNATIVES if self._with_lens or self._visit.host.generator().device == "cpu" else 0
        return settings.changed(
            n=recipes[-1].sample + 1,
            stream_interval=max(settings.stream_interval, FEED_SECONDS),
            top_logprobs=max(settings.top_logprobs, alternatives),
        )
