"""Our own chat formats, and the choice of a format from a model's files."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from specgui.errors import SpecguiError
from specgui.system.files import read_json_object, read_text
from specgui.text.chat_format import NO_EXTRAS, ChatFormat, Extras, split_begun, written_so_far
from specgui.text.messages import Message
from specgui.text.syntax import Thinking
from specgui.text.template import Template
from specgui.text.template_format import TemplateFormat
from specgui.text.tokenizer import Tokenizer

LARGEST_TEMPLATE = 1 << 20
NEEDED_TOKENS = {  # in the order of guessing
    "llama3": ("<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    "chatml": ("<|im_start|>", "<|im_end|>"),
    "llama2": ("<s>", "</s>"),
}
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Chats on which a model's template must agree with one of our encoders, for that to stand in for it.
_CHAT = [*map(Message.of, ("system", "user", "assistant", "user"), ("Be brief.", "First?", " One. ", " And? "))]
PROBES = (_CHAT[1:2], _CHAT[:2], _CHAT)
DATE_LINES = re.compile(r"Cutting Knowledge Date: .*\nToday Date: .*\n\n")
# All that is left of one with only those.
EMPTY_SYSTEM_TURN = "<|start_header_id|>system<|end_header_id|>\n\n<|eot_id|>"


class ChatFacts(NamedTuple):
    """What a model's files say about chatting."""

    template: str
    names: dict[str, str]  # of bos_token, eos_token and their like
    end_ids: frozenset[int]
    tool_template: str = ""  # where a model has another for chats with tools


class TextFormat(ChatFormat):
    """One that we write ourselves. It has no place for thinking or for tools, but in the text of messages."""

    def encode(self, messages: Sequence[Message], extras: Extras = NO_EXTRAS) -> list[int]:
        earlier, begun = split_begun(messages)
        return self._encode(self.tool_support.arrange(earlier, extras.tools), written_so_far(begun))

    def opening(self, messages: Sequence[Message], extras: Extras) -> tuple[Thinking | None, list[int]]:
        return None, self.tokenizer.encode_bytes(written_so_far(split_begun(messages)[1]).lstrip().encode())

    @abstractmethod
    def _encode(self, messages: Sequence[Message], begun: str) -> list[int]: ...


class MetaFormat(TextFormat):
    """As Meta's encoders do it: each stretch of text is encoded on its own."""

    bos_name: str
    mark: str  # that a template of this format has

    def stands_for(self, facts: ChatFacts) -> bool:
        """Whether the model's template says the same, date lines aside. A fine-tune's may say far more."""
        if self.mark not in facts.template:
            return False
        template = Template(facts.template, {"bos_token": self.bos_name, "eos_token": "</s>"} | facts.names)
        for probe in PROBES:
            theirs = DATE_LINES.sub("", template.attempt(probe)).replace(EMPTY_SYSTEM_TURN, "")
            parts = self._parts(probe, "")
            ours = "".join(self.tokenizer.spelling(part).decode() if isinstance(part, int) else part for part in parts)
            if theirs.removeprefix(self.bos_name) != ours.removeprefix(self.bos_name):
                return False
        return True

    def _encode(self, messages: Sequence[Message], begun: str) -> list[int]:
        ids: list[int] = []
        for part in self._parts(messages, begun):
            ids += [part] if isinstance(part, int) else self.tokenizer.encode(part)
        return ids

    @abstractmethod
    def _parts(self, messages: Sequence[Message], begun: str) -> list[str | int]:
        """Text, and the ids of special tokens."""


class Llama2Format(MetaFormat):
    name, bos_name, mark = "Llama 2", "<s>", "<<SYS>>"
    end_names = ("</s>",)

    def _parts(self, messages: Sequence[Message], begun: str) -> list[str | int]:
        system = "\n\n".join(message.text for message in messages if message.role == "system")
        spoken = groupby((message for message in messages if message.role != "system"), lambda message: message.role)
        turns = [Message.of(role, "\n\n".join(message.text for message in run)) for role, run in spoken]
        texts = [turn.text for turn in turns]
        if not turns or turns[0].role == "assistant":
            texts.insert(0, "")
        if len(texts) % 2 == 0:
            texts.append("")
        if system:
            texts[0] = f"<<SYS>>\n{system}\n<</SYS>>\n\n{texts[0]}"
        bos, eos = self.tokenizer.specials["<s>"], self.tokenizer.specials["</s>"]
        parts: list[str | int] = []
        for user, answer in zip(texts[::2], texts[1::2], strict=False):
            parts += [bos, f"[INST] {user.strip()} [/INST] {answer.strip()} ", eos]
        return [*parts, bos, f"[INST] {texts[-1].strip()} [/INST]" + (f" {begun.lstrip()}" if begun.strip() else "")]


class Llama3Format(MetaFormat):
    name, bos_name, mark = "Llama 3", "<|begin_of_text|>", "<|start_header_id|>"
    end_names = ("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>")

    def _parts(self, messages: Sequence[Message], begun: str) -> list[str | int]:
        specials = self.tokenizer.specials

        def header(role: str) -> list[str | int]:
            return [specials["<|start_header_id|>"], role, specials["<|end_header_id|>"], "\n\n"]

        parts: list[str | int] = [specials[self.bos_name]]
        for message in messages:
            parts += [*header(message.role), message.text.strip(), specials["<|eot_id|>"]]
        return [*parts, *header("assistant"), begun.lstrip()]


class PlainFormat(TextFormat):
    """A transcript, for a model that was not trained to chat."""

    name = "plain"

    def _encode(self, messages: Sequence[Message], begun: str) -> list[int]:
        text = "".join(f"{message.role.capitalize()}: {message.text}\n\n" for message in messages)
        opening = [] if self.tokenizer.bos is None else [self.tokenizer.bos]
        return opening + self.tokenizer.encode(f"{text}Assistant:" + (f" {begun.lstrip()}" if begun else ""))


META_FORMATS: dict[str, type[Llama2Format | Llama3Format]] = {"llama2": Llama2Format, "llama3": Llama3Format}


def read_facts(folder: Path) -> ChatFacts:
    config = read_json_object(folder / "tokenizer_config.json")
    template = config.get("chat_template") or read_json_object(folder / "chat_template.json").get("chat_template")
    if (folder / "chat_template.jinja").is_file():
        template = read_text(folder / "chat_template.jinja", LARGEST_TEMPLATE)
    named = (
        {str(e.get("name")): e.get("template") for e in template if isinstance(e, dict)}
        if isinstance(template, list)
        else {}
    )
    template, for_tools = named.get("default", template), named.get("tool_use")
    values: dict[str, Any] = {key: value for key, value in config.items() if key.endswith("_token")}
    names = {key: value.get("content") if isinstance(value, dict) else value for key, value in values.items()}
    ends: list[Any] = []
    for file in ("config.json", "generation_config.json"):
        value = read_json_object(folder / file).get("eos_token_id")
        ends += value if isinstance(value, list) else [value]
    return ChatFacts(
        template if isinstance(template, str) else "",
        {key: name for key, name in names.items() if isinstance(name, str)},
        frozenset(int(token) for token in ends if str(token).isdecimal()),
        for_tools if isinstance(for_tools, str) else "",
    )


def load_format(facts: ChatFacts, tokenizer: Tokenizer, wanted: str = "auto") -> ChatFormat:
    """`wanted` is auto, a name in NEEDED_TOKENS, or a template's file."""
    fitting = [name for name, tokens in NEEDED_TOKENS.items() if set(tokens) <= tokenizer.specials.keys()]
    source, name = facts.template, wanted.strip().lower()
    if name == "auto" and source:
        name = next((n for n in fitting if n in META_FORMATS and META_FORMATS[n](tokenizer).stands_for(facts)), "")
    elif name == "auto":
        name = next(iter(fitting), "")
    elif name not in NEEDED_TOKENS:
        name, source = "", _read_template(wanted)
    elif name not in fitting and name != "chatml":  # ChatML's marks also serve as plain text
        lacking = next(token for token in NEEDED_TOKENS[name] if token not in tokenizer.specials)
        raise SpecguiError(f"The {name} format needs the token {lacking}, which this model lacks. Use auto.")
    # A template that is given no names renders them as nothing.
    own = {"bos_token": tokenizer.bos, "eos_token": min(tokenizer.ends, default=None)}
    names = {key: tokenizer.spelling(token).decode() for key, token in own.items() if token is not None} | facts.names
    chosen: ChatFormat
    if name in META_FORMATS:
        chosen = META_FORMATS[name](tokenizer)
    elif name or source:
        chosen = TemplateFormat(tokenizer, CHATML if name else source, names)
        chosen.end_names += Llama3Format.end_names if not name and Llama3Format.mark in source else ()
        chosen.stops = ("<|im_end|>",) if name == "chatml" and name not in fitting else ()
    else:
        chosen = PlainFormat(tokenizer)
    if wanted.strip().lower() == "auto" and (for_tools := facts.tool_template or (name and source)):
        theirs = TemplateFormat(tokenizer, for_tools, names)
        chosen.for_tools = theirs if theirs.tool_support.shows_tools else None
    chosen.is_guess = not source and wanted.strip().lower() == "auto"
    chosen.bos = tokenizer.specials.get(facts.names.get("bos_token", ""), tokenizer.bos)
    return chosen


def _read_template(name: str) -> str:
    if not name.lower().endswith((".jinja", ".jinja2", ".j2")):
        raise SpecguiError(
            f"{name[:100]!r} is not a chat format. Use auto, {', '.join(NEEDED_TOKENS)} or a .jinja file."
        )
    if "messages" not in (source := read_text(Path(name).expanduser(), LARGEST_TEMPLATE)):
        raise SpecguiError(f"{name} never uses `messages`, so it is not a chat template. Choose another file.")
    return source


def end_tokens(facts: ChatFacts, chat_format: ChatFormat) -> frozenset[int]:
    """Every token that any config, the tokenizer or the format names as an end."""
    tokenizer = chat_format.tokenizer
    named = {token for name, token in tokenizer.specials.items() if name == facts.names.get("eos_token")}
    return facts.end_ids | named | tokenizer.ends | chat_format.ends
