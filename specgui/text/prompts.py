"""Checks messages, and fits them to the context."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from specgui.errors import InputError
from specgui.text.formats import ChatFormat, Message
from specgui.text.tokenizer import Tokenizer

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
MESSAGE_OVERHEAD = 4  # roughly, a format's tokens around each message


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    pinned: int = 0  # leading tokens that hold the system prompt
    dropped_turns: int = 0
    opens_turn: bool = False  # whether the reply starts a message, rather than going on with one
    notices: tuple[str, ...] = ()
    stops: tuple[str, ...] = ()


def clean(text: str) -> str:
    """JSON can carry half a surrogate pair, which no tokenizer accepts."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def read_messages(messages: Iterable[Mapping[str, Any]]) -> list[Message]:
    read = []
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or str(message.get("role")) not in ROLES:
            raise InputError(f"Message {number} needs a role: one of {', '.join(ROLES)}.")
        content = message.get("content")
        if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            content = "\n".join(part["text"] for part in content)
        if not isinstance(content, str):
            raise InputError(f"The content of message {number} must be text, or a list of text parts.")
        if unusable := [key for key in ("tool_calls", "function_call", "audio") if message.get(key)]:
            raise InputError(f"Message {number} has {unusable[0]}, which is not supported. Leave it out.")
        if message.get("name") and content.strip():  # no chat format has a place of its own for it
            content = f"{message['name']}: {content}"
        if content.strip() or ROLES[message["role"]] != "system":
            read.append(Message(ROLES[message["role"]], clean(content)))
    asked = [message for message in read if message.role == "user"]
    if not asked or not asked[-1].content.strip():
        raise InputError("The message is empty. Type something to send.")
    return read


def chat_prompt(messages: Sequence[Message], chat_format: ChatFormat, context: int, reserve: int) -> Prompt:
    """Keep the system prompt and drop the oldest whole turns until `reserve` tokens are free."""
    opening = next(index for index, message in enumerate(messages) if message.role != "system")
    system, turns = list(messages[:opening]), _turns(messages[opening:])
    tokenizer, budget = chat_format.tokenizer, context - reserve
    _refuse_if_huge(sum(len(message.content) for message in system + turns[-1]), tokenizer, context)
    for dropped in _cuts(turns, tokenizer, budget):
        ids = chat_format.encode(system + [message for turn in turns[dropped:] for message in turn])
        if len(ids) <= budget:
            break
    _refuse_if_long(len(ids), context)
    probes = (chat_format.encode([*system, Message("user", text)]) for text in "ab")
    pinned = len(os.path.commonprefix([ids, *probes]))
    opens_turn = messages[-1].role != "assistant" or not messages[-1].content
    return Prompt(ids, pinned, dropped, opens_turn, stops=chat_format.stops)


def raw_prompt(text: str | Sequence[int], tokenizer: Tokenizer, context: int) -> Prompt:
    """Ids are taken as they are."""
    if not isinstance(text, str):
        _refuse_if_long(len(text), context)
        return Prompt(list(text))
    _refuse_if_huge(len(text), tokenizer, context)
    opening = [] if tokenizer.bos is None else [tokenizer.bos]
    ids = opening + tokenizer.encode(clean(text))
    _refuse_if_long(len(ids), context)
    return Prompt(ids, pinned=len(opening))


def _turns(messages: Sequence[Message]) -> list[list[Message]]:
    turns: list[list[Message]] = []
    for message in messages:
        if message.role == "user" or not turns:
            turns.append([])
        turns[-1].append(message)
    return turns


def _cuts(turns: list[list[Message]], tokenizer: Tokenizer, budget: int) -> Iterator[int]:
    """Where the chat might start, earliest first.

    Cuts lie about half a budget apart, counted from the chat's beginning. They stay put as the
    chat grows, so that most turns find the previous turn's prompt in the cache.
    """
    longest = budget * tokenizer.longest_piece
    sizes = [sum(len(tokenizer.encode(m.content[:longest])) + MESSAGE_OVERHEAD for m in turn) for turn in turns]
    remaining, since_cut = sum(sizes), budget
    for index, size in enumerate(sizes[:-1]):
        if since_cut >= budget // 2:
            since_cut = 0
            if remaining <= 2 * budget:  # sizes are estimates, so only the hopeless are passed over
                yield index
        remaining, since_cut = remaining - size, since_cut + size
    yield len(turns) - 1


def _refuse_if_huge(characters: int, tokenizer: Tokenizer, context: int) -> None:
    """Without spending time on tokenizing it."""
    if characters > context * tokenizer.longest_piece:
        raise InputError(_too_long(f"{characters:,} characters", context))


def _refuse_if_long(tokens: int, context: int) -> None:
    if tokens >= context:
        raise InputError(_too_long(f"{tokens:,} tokens", context))


def _too_long(size: str, context: int) -> str:
    return (
        f"The message is too long: the prompt has {size}, and the context holds {context:,} tokens. "
        "Shorten it, or start with a larger --context."
    )
