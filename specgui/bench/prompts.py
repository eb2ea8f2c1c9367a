"""The chats that a benchmark runs."""

import json
import random
from pathlib import Path
from typing import Any

from specgui.errors import InputError, SpecguiError
from specgui.shapes import read_tools
from specgui.store.third_party import fields_of, read_turns
from specgui.system.files import read_text
from specgui.text.chat_format import ChatFormat
from specgui.text.messages import Message, read_messages

Chat = list[Message]

BUILT_IN = Path(__file__).with_name("prompts.jsonl")  # model-written


def asking(text: str) -> Chat:
    return [Message.of("user", text)]


def read_chats(path: Path) -> list[Chat]:
    chats = []
    for number, line in enumerate(read_text(path, 16 << 20).split("\n"), 1):
        try:
            if line.strip():
                chats.append(read_messages(_chat(json.loads(line))))
        except (ValueError, RecursionError) as error:
            raise SpecguiError(
                f"{path.name}, line {number}, is not JSON ({error}). Put one object on each line."
            ) from error
        except InputError as error:
            raise SpecguiError(f"{path.name}, line {number}: {error}") from error
    if not chats:
        raise SpecguiError(f'{path.name} has no prompts. Add lines such as {{"prompt": "Hello"}}.')
    return chats


def _chat(entry: Any) -> Chat:
    fields = fields_of(entry) if isinstance(entry, dict) else {"prompt": entry}
    if read_tools(fields.get("tools") or fields.get("functions")):
        raise InputError("it has `tools`, which are the same for every prompt here. Give them with --tools.")
    messages = fields.get("messages")
    if not isinstance(messages, list):
        turns = fields.get("turns")
        text = turns[0] if isinstance(turns, list) and turns else fields.get("prompt")
        if not isinstance(text, str):
            raise InputError("It needs `prompt` (text), `turns` (a list of texts) or `messages`.")
        messages = [{"role": "user", "content": text}]
    return read_turns(fields, messages)


def chat_of_length(tokens: int, chat_format: ChatFormat) -> Chat:
    """A made-up diary to write about. Its entries vary, so that the reply is no mere copy."""
    choose = random.Random(0).choice
    people = ["The baker", "A young sailor", "Our neighbour", "The night porter", "An old teacher", "The ferry pilot"]
    deeds = ["mended", "sold", "painted", "lost", "borrowed", "carried home", "argued about", "hid", "measured"]
    things = ["a lantern", "two goats", "the church clock", "a crate of pears", "some rope", "a map", "the red boat"]
    places = ["by the harbour", "before dawn", "in heavy rain", "at the market", "behind the mill", "after supper"]
    diary = " ".join(
        f"Day {day}: {choose(people)} {choose(deeds)} {choose(things)} {choose(places)}."
        for day in range(1, tokens // 8)
    )

    def message(characters: int) -> str:
        return f"{diary[:characters]}\n\nWrite an essay on what life in this village is like."

    low, high = 0, len(diary)
    while low < high:
        middle = (low + high + 1) // 2
        fits = len(chat_format.encode(asking(message(middle)))) <= tokens
        low, high = (middle, high) if fits else (low, middle - 1)
    return asking(message(low))
