"""Chat formats: from messages to a prompt's token ids."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from specgui.errors import InputError, SpecguiError
from specgui.files import read_json_object, read_text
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


class ChatFacts(NamedTuple):
    """What a model's files say about chatting."""

    template: str
    names: dict[str, str]  # of bos_token, eos_token and their like
    end_ids: frozenset[int]


class Message(NamedTuple):
    role: str
    content: str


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
            return self._encode(messages[:-1], messages[-1].content)
        return self._encode(messages, "")

    @abstractmethod
    def _encode(self, messages: Sequence[Message], begun: str) -> list[int]: ...


class Llama2Format(ChatFormat):
    name = "Llama 2"
    end_names = ("</s>",)

    def _encode(self, messages: Sequence[Message], begun: str) -> list[int]:
        system = "\n\n".join(message.content for message in messages if message.role == "system")
        spoken = groupby((message for message in messages if message.role != "system"), lambda message: message.role)
        turns = [Message(role, "\n\n".join(message.content for message in run)) for role, run in spoken]
        texts = [""] * (not turns or turns[0].role == "assistant") + [turn.content for turn in turns]
        if len(texts) % 2 == 0:
            texts.append("")
        if system:
            texts[0] = f"<<SYS>>\n{system}\n<</SYS>>\n\n{texts[0]}"
        bos, eos, ids = self.tokenizer.specials["<s>"], self.tokenizer.specials["</s>"], []
        for user, answer in zip(texts[::2], texts[1::2], strict=False):
            ids += [bos, *self.tokenizer.encode(f"[INST] {user.strip()} [/INST] {answer.strip()} "), eos]
        last = f"[INST] {texts[-1].strip()} [/INST]" + (f" {begun.lstrip()}" if begun.strip() else "")
        return [*ids, bos, *self.tokenizer.encode(last)]


class Llama3Format(ChatFormat):
    name = "Llama 3"
    end_names = ("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>")

    def _encode(self, messages: Sequence[Message], begun: str) -> list[int]:
        specials, encode = self.tokenizer.specials, self.tokenizer.encode

        def header(role: str) -> list[int]:
            return [specials["<|start_header_id|>"], *encode(role), specials["<|end_header_id|>"], *encode("\n\n")]

        ids = [specials["<|begin_of_text|>"]]
        for role, content in messages:
            ids += [*header(role), *encode(content.strip()), specials["<|eot_id|>"]]
        return [*ids, *header("assistant"), *encode(begun.lstrip())]


class PlainFormat(ChatFormat):
    """A transcript, for a model that was not trained to chat."""

    name = "plain"

    def _encode(self, messages: Sequence[Message], begun: str) -> list[int]:
        text = "".join(f"{role.capitalize()}: {content}\n\n" for role, content in messages)
        opening = [] if self.tokenizer.bos is None else [self.tokenizer.bos]
        return opening + self.tokenizer.encode(f"{text}Assistant:" + (f" {begun.lstrip()}" if begun else ""))


class TemplateFormat(ChatFormat):
    """A Jinja template, in a sandbox."""

    name = "the model's template"
    # Put inside a special token's spelling in a message, so that it is not taken for the template's.
    BREAK = "\ufdd0\ufdd1"

    def __init__(self, tokenizer: Tokenizer, source: str, variables: dict[str, str]) -> None:
        from jinja2 import TemplateError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        super().__init__(tokenizer)
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, indent=None: json.dumps(value, ensure_ascii=False, indent=indent)
        # transformers' marks for training masks render as nothing.
        source = re.sub(r"({%-?\s*)(end)?generation\b", lambda m: m[1] + ("endif" if m[2] else "if true"), source)
        try:
            functions = {"raise_exception": _refuse, "strftime_now": lambda layout: datetime.now().strftime(layout)}
            self._template = environment.from_string(source, variables | functions)
        except (TemplateError, RecursionError) as error:
            raise SpecguiError(f"The chat template is broken ({error}). Mend it, or name a --chat-format.") from error
        self._special = tokenizer.special_pattern
        self._special_start = re.compile(f"(?={self._special.pattern})(?P<first>.)", re.DOTALL)
        self._has_system = "probe" in self._try([Message("system", "probe"), Message("user", "x")])
        # Whatever the template puts after an answer ends a turn, whether or not the configs say so.
        after = self._try([Message("user", "x"), Message("assistant", "probe")], False).partition("probe")[2]
        self.end_names = tuple(self._special.findall(after)[:1])

    def _encode(self, messages: Sequence[Message], begun: str) -> list[int]:
        if not self._has_system and len(messages) > 1 and messages[0].role == "system":
            folded = Message(messages[1].role, f"{messages[0].content}\n\n{messages[1].content}")
            messages = [folded, *messages[2:]]
        text = self._render([Message(role, self._disarm(content)) for role, content in messages]) + self._disarm(begun)
        parts = enumerate(self._special.split(text))
        specials = self.tokenizer.specials
        return self.tokenizer.encode_parts(
            specials[part] if i % 2 else part.replace(self.BREAK, "") for i, part in parts
        )

    def _disarm(self, text: str) -> str:
        return self._special_start.sub(rf"\g<first>{self.BREAK}", text)

    def _render(self, messages: Sequence[Message], open_reply: bool = True) -> str:
        try:
            text = self._template.render(messages=[m._asdict() for m in messages], add_generation_prompt=open_reply)
            return text.encode(errors="replace").decode()  # JSON can give a template half a surrogate pair
        except Exception as error:  # a template can raise anything
            raise InputError(f"The model's chat template refused these messages: {error}. Change them.") from error

    def _try(self, messages: Sequence[Message], open_reply: bool = True) -> str:
        try:
            return self._render(messages, open_reply)
        except InputError:
            return ""


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)


def read_facts(folder: Path) -> ChatFacts:
    config = read_json_object(folder / "tokenizer_config.json")
    template = config.get("chat_template") or read_json_object(folder / "chat_template.json").get("chat_template")
    if (folder / "chat_template.jinja").is_file():
        template = read_text(folder / "chat_template.jinja", LARGEST_TEMPLATE)
    if isinstance(template, list):
        template = next(
            (t.get("template") for t in template if isinstance(t, dict) and t.get("name") == "default"), None
        )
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
    if name == "auto":
        marks = {"llama3": "<|start_header_id|>", "llama2": "<<SYS>>"}
        name = next((n for n in fitting if not source or marks.get(n, "\0") in source), "")
    elif name not in NEEDED_TOKENS:
        name, source = "", _read_template(wanted)
    elif name not in fitting and name != "chatml":  # ChatML's marks also serve as plain text
        lacking = next(token for token in NEEDED_TOKENS[name] if token not in tokenizer.specials)
        raise SpecguiError(f"The {name} format needs the token {lacking}, which this model lacks. Use auto.")
    chosen: ChatFormat
    if name in ("llama2", "llama3"):
        chosen = (Llama2Format if name == "llama2" else Llama3Format)(tokenizer)
    elif name or source:
        chosen = TemplateFormat(tokenizer, CHATML if name else source, facts.names)
        chosen.stops = ("<|im_end|>",) * (name == "chatml" and name not in fitting)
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
