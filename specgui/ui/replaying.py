"""From stored messages and recipes back to what the model is given."""

from collections.abc import Sequence

from specgui.retrieval.selection import as_given
from specgui.settings import INTERACTIVE, Settings
from specgui.store.records import Recipe, StoredMessage, turn_starts
from specgui.text.messages import Message
from specgui.ui.calls import DENIED

NOT_BEGUN = Message.of("assistant", "")


def for_model(path: Sequence[StoredMessage], system_prompt: str, begun: Message = NOT_BEGUN) -> list[Message]:
    """A call that the user has passed over gets a result, since many templates and servers insist on one."""
    messages, waiting = [Message.of("system", system_prompt)], list[str]()
    for message in [*(stored.message for stored in path), begun]:
        if message.role == "tool":
            waiting = [key for key in waiting if key != message.tool_call_id]
        else:
            messages += [Message("tool", (DENIED,), tool_call_id=key) for key in waiting]
            waiting = [call.id for call in message.tool_calls]
        messages.append(message)
    return messages


def prompt_of(path: Sequence[StoredMessage], made: Recipe, dropped_turns: int = 0) -> list[Message]:
    """What a reply is given, if `path` leads to it. One that has been written has its own count of dropped turns."""
    kept = without_turns(as_given(path, made.selection), dropped_turns or turns_dropped_by(made))
    return for_model(kept, made.system_prompt, begun_in(made))


def begun_in(recipe: Recipe) -> Message:
    return Message("assistant", (recipe.begun,), recipe.begun_reasoning)


def settings_of(recipe: Recipe) -> Settings:
    return Settings.parse(recipe.settings).over(INTERACTIVE)


def turns_dropped_by(recipe: Recipe) -> int:
    """Where a chat is cut depends on the context, which follows the free memory. So a replay goes by the record."""
    return int(recipe.figures.extra("dropped_turns")) if recipe.figures else 0


def without_turns(path: Sequence[StoredMessage], count: int) -> Sequence[StoredMessage]:
    starts = turn_starts(path)
    return path[starts[count] :] if 0 < count < len(starts) else path


def rolls_otherwise(recipe: Recipe, context: int) -> bool:
    """Whether the reply outgrew its context or would outgrow this one, and the two differ."""
    if not (figures := recipe.figures) or figures.context == context:
        return False
    return figures.prompt_tokens + figures.completion_tokens > min(figures.context, context)
