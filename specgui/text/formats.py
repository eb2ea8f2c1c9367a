"""Chat formats: from messages to a prompt's token ids."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from specgui.errors import SpecguiError
from specgui.system.files import read_json_object, read_text
from specgui.text.messages import Message
from specgui.text.template import Template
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


class ChatFormat(ABC):
    name: str
    end_names: tuple[str, ...] = ()
    stops: tuple[str, ...] = ()  # text that ends a turn, where no token does
    bos: int | None = None  # as the configs name it, whether or not prompts start with it
    is_guess = False  # whether the model's files left the format open

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    @property
    def ends(self) -> frozenset[int]:
        return frozenset(self.tokenizer.specials[name] for name in self.end_names if name in self.tokenizer.specials)

    def encode(self, messages: Sequence[Message]) -> list[int]:
        """If the last message is the assistant's, the prompt ends inside it, so that it is continued."""
        if messages[-1].role == "assistant":
            return self._encode(messages[:-1], messages[-1].text)
        return self._encode(messages, "")

    @abstractmethod
    def _encode(self, messages: Sequence[Message], begun: str) -> list[int]: ...


class MetaFormat(ChatFormat):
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


class PlainFormat(ChatFormat):
    """A transcript, for a model that was not trained to chat."""

    name = "plain"

    def _encode(self, messages: Sequence[Message], begun: str) -> list[int]:
        text = "".join(f"{message.role.capitalize()}: {message.text}\n\n" for message in messages)
        opening = [] if self.tokenizer.bos is None else [self.tokenizer.bos]
        return opening + self.tokenizer.encode(f"{text}Assistant:" + (f" {begun.lstrip()}" if begun else ""))


class TemplateFormat(ChatFormat):
    name = "the model's template"
    # Put inside a special token's spelling in a message, so that it is not taken for the template's.
    BREAK = "\ufdd0\ufdd1"

    def __init__(self, tokenizer: Tokenizer, source: str, variables: dict[str, str]) -> None:
        super().__init__(tokenizer)
        self._template, self._special = Template(source, variables), tokenizer.special_pattern
        self._special_start = re.compile(f"(?={self._special.pattern})(?P<first>.)", re.DOTALL)
        # Whatever the template puts after an answer ends a turn, whether or not the configs say so.
        answered = self._template.attempt([Message.of("user", "x"), Message.of("assistant", "probe")], open_reply=False)
        self.end_names = tuple(self._special.findall(answered.partition("probe")[2])[:1])
        if Llama3Format.mark in source:
            self.end_names += Llama3Format.end_names

    def _encode(self, messages: Sequence[Message], begun: str) -> list[int]:
        disarmed = [message.map_text(self._disarm) for message in messages]
        parts = enumerate(self._special.split(self._template.render(disarmed) + self._disarm(begun)))
        specials = self.tokenizer.specials
        return self.tokenizer.encode_parts(
            specials[part] if i % 2 else part.replace(self.BREAK, "") for i, part in parts
        )

    def _disarm(self, text: str) -> str:
        return self._special_start.sub(rf"\g<first>{self.BREAK}", text)


META_FORMATS: dict[str, type[Llama2Format | Llama3Format]] = {"llama2": Llama2Format, "llama3": Llama3Format}


def read_facts(folder: Path) -> ChatFacts:
    config = read_json_object(folder / "tokenizer_config.json")
    template = config.get("chat_template") or read_json_object(folder / "chat_template.json").get("chat_template")
    if (folder / "chat_template.jinja").is_file():
        template = read_text(folder / "chat_template.jinja", LARGEST_TEMPLATE)
    if isinstance(template, list):
        defaults = (entry for entry in template if isinstance(entry, dict) and entry.get("name") == "default")
        template = next(defaults, {}).get("template")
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
    chosen: ChatFormat
    if name in META_FORMATS:
        chosen = META_FORMATS[name](tokenizer)
    elif name or source:
        # A template that is given no names renders them as nothing.
        own = {"bos_token": tokenizer.bos, "eos_token": min(tokenizer.ends, default=None)}
        names = {key: tokenizer.spelling(token).decode() for key, token in own.items() if token is not None}
        chosen = TemplateFormat(tokenizer, CHATML if name else source, names | facts.names)
        chosen.stops = ("<|im_end|>",) if name == "chatml" and name not in fitting else ()
    else:
        chosen = PlainFormat(tokenizer)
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
