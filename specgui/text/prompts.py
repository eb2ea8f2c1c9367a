"""Fits messages or raw text to the context."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from specgui.errors import ContextError, InputError
from specgui.settings import Settings
from specgui.text.chat_format import NO_EXTRAS, ChatFormat, Extras
from specgui.text.messages import Message, clean, split_turns
from specgui.text.tokenizer import Tokenizer

MESSAGE_OVERHEAD = 4  # roughly, a format's tokens around each message


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    pinned: int = 0  # leading tokens that hold the system prompt
    dropped_turns: int = 0
    opens_turn: bool = False  # whether the reply starts a message, rather than going on with one
    notices: tuple[str, ...] = ()
    stops: tuple[str, ...] = ()
    messages: Sequence[Message] = ()  # those that it was made of


def context_for(settings: Settings, context: int) -> int:
    """Guidance needs two lanes, and each gets half."""
    return context if settings.cfg_scale == 1 else context // 2


def room_for_reply(settings: Settings, context: int) -> int:
    return min(settings.generate_window, settings.max_tokens or context, context // 2)


def chat_prompt(
    messages: Sequence[Message], chat_format: ChatFormat, context: int, reserve: int | None, extras: Extras = NO_EXTRAS
) -> Prompt:
    """A chat that fits is never cut. One that does not is refused, unless there is a `reserve`: then the system
    prompt stays, and the oldest whole turns go until that many tokens are free."""
    tokenizer, (system, turns), dropped = chat_format.tokenizer, split_turns(messages), 0
    kept, fewest = messages, _fewest_tokens((message.all_text for message in messages), tokenizer)
    ids = chat_format.encode(messages, extras) if fewest < context else None
    if reserve is not None and len(turns) > 1 and (ids is None or len(ids) >= context):
        ids, fewest = None, _fewest_tokens((message.all_text for message in system + turns[-1]), tokenizer)
        if fewest < context:
            for dropped in _cuts(turns, tokenizer, context - reserve, extras):
                kept = system + [message for turn in turns[dropped:] for message in turn]
                ids = chat_format.encode(kept, extras)
                if len(ids) <= context - reserve:
                    break
    if ids is None or len(ids) >= context:
        can_drop = reserve is None and len(turns) > 1
        raise _too_long("messages", ids, fewest, context, " set truncation to auto," if can_drop else "")
    probes = (chat_format.encode([*system, Message.of("user", text)], extras) for text in "ab")
    pinned = len(os.path.commonprefix([ids, *probes]))
    opens_turn = not messages[-1].is_continued
    return Prompt(ids, pinned, dropped, opens_turn, stops=chat_format.stops, messages=kept)


def refuse_flood(messages: int, context: int) -> None:
    """Each message takes a token or more, so these need not even be read."""
    if messages >= context:
        raise _too_long("messages", None, messages, context)


def raw_prompt(text: str | Sequence[int], tokenizer: Tokenizer, context: int) -> Prompt:
    """Ids are taken as they are. In text, a special token's spelling stands for the token."""
    if not isinstance(text, str):
        prompt = Prompt(list(text))
    elif (fewest := _fewest_tokens([text], tokenizer)) >= context:
        raise _too_long("prompt", None, fewest, context)
    else:
        prompt = Prompt(with_bos(tokenizer.encode_spelled(clean(text)), tokenizer), int(tokenizer.bos is not None))
    if len(prompt.ids) >= context:
        raise _too_long("prompt", prompt.ids, 0, context)
    return prompt


def require_known(tokens: Iterable[int], vocabulary: int) -> None:
    for token in tokens:
        if type(token) is not int or not 0 <= token < vocabulary:
            raise InputError(f"There is no token {str(token)[:20]}. This model's ids go up to {vocabulary - 1}.")


def with_bos(ids: list[int], tokenizer: Tokenizer) -> list[int]:
    """Exactly one, if the model uses one: raw text may spell its own."""
    return ids if tokenizer.bos is None or ids[:1] == [tokenizer.bos] else [tokenizer.bos, *ids]


def _cuts(turns: list[list[Message]], tokenizer: Tokenizer, budget: int, extras: Extras) -> Iterator[int]:
    # No more than `budget` turns can stay. The counting starts from a multiple of that, which seldom moves.
    first, longest = max(0, len(turns) // budget - 1) * budget, budget * tokenizer.longest_piece

    def size(message: Message) -> int:
        rows = extras.pictures.rows(message) if extras.pictures else 0
        return len(tokenizer.encode(message.all_text[:longest])) + rows + MESSAGE_OVERHEAD

    sizes = [sum(map(size, turn)) for turn in turns[first:]]
    return (first + cut for cut in steady_cuts(sizes, budget))


def steady_cuts(sizes: Sequence[int], budget: int) -> Iterator[int]:
    """Where a chat with turns of these sizes might start, earliest first.

    Cuts lie about half a budget apart, counted from the chat's beginning. They stay put as the
    chat grows, so that most turns find the previous turn's prompt in the cache.
    """
    remaining, since_cut = sum(sizes), budget
    for index, size in enumerate(sizes[:-1]):
        if since_cut >= budget // 2:
            since_cut = 0
            if remaining <= 2 * budget:  # sizes are estimates, so only the hopeless are passed over
                yield index
        remaining, since_cut = remaining - size, since_cut + size
    yield len(sizes) - 1


def _fewest_tokens(texts: Iterable[str], tokenizer: Tokenizer) -> int:
    """A floor, by which the hopeless are refused without the time and memory that tokenizing takes."""
    return sum(max(1, len(text.encode(errors="replace")) // tokenizer.longest_piece) for text in texts)


def _too_long(what: str, ids: Sequence[int] | None, fewest: int, context: int, advice: str = "") -> ContextError:
    size = f"at least {fewest}" if ids is None else len(ids)
    return ContextError(
        f"This model's maximum context length is {context} tokens. However, your {what} resulted in {size} tokens. "
        f"Please reduce the length of the {what},{advice} or start with a larger --context."
    )
