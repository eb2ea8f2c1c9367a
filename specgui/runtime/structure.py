"""What a request asks of its reply's structure: thinking, a format and tool calls."""

import json
from dataclasses import dataclass, replace
from typing import Any

from specgui.errors import BusyError, InputError
from specgui.settings import Settings
from specgui.shapes import schema_in
from specgui.system.workers import Crowded, Unfinished, Workers
from specgui.text import grammar
from specgui.text.chat_format import ChatFormat, Extras
from specgui.text.messages import Message
from specgui.text.picture_format import PictureFormat
from specgui.text.prompts import Prompt
from specgui.text.syntax import THINK_TAGS, Syntax
from specgui.text.template_format import THINKING_SWITCHES
from specgui.text.tokenizer import Tokenizer

COMPILING_SECONDS = 5
MOST_WORKERS, PATIENCE_SECONDS = 2, 20
SCHEMA_SHOWN = "\nAnswer with JSON that fits this schema:\n"
MOST_FOR_SCHEMA = 1 / 4  # of the context
SCHEMA_NOT_SHOWN = "The schema is enforced, but is too long to be shown to the model. Say in the message what you want."
LEVELS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # templates know three


@dataclass(frozen=True)
class Structure:
    syntax: Syntax = Syntax()
    begun: tuple[int, ...] = ()  # tokens for what the prompt has of the reply
    grammar: str = ""
    budget: int | None = None
    closing: tuple[int, ...] = ()  # of the thinking, for when the budget is spent
    notices: tuple[str, ...] = ()


def extras_of(settings: Settings, chat_format: ChatFormat, pictures: PictureFormat | None = None) -> Extras:
    variables: dict[str, Any] = {}
    if (effort := settings.reasoning_effort) != "auto" and chat_format.thinking:
        variables = dict.fromkeys(THINKING_SWITCHES, effort != "none")
        variables["reasoning_effort"] = LEVELS.get(effort, effort)
    return Extras(settings.tools if settings.functions else (), variables | settings.chat_template_kwargs, pictures)


def with_schema_shown(
    messages: list[Message], settings: Settings, tokenizer: Tokenizer, context: int
) -> tuple[list[Message], tuple[str, ...]]:
    """And any notice. A model that has not seen the schema cannot know what its keys mean, nor read its descriptions.

    It goes after the last question, since a system message would displace the template's own.
    """
    schema, asked = schema_in(settings.response_format), [at for at, m in enumerate(messages) if m.role == "user"]
    if schema in (None, {"type": "object"}) or not asked:
        return messages, ()
    text, question = SCHEMA_SHOWN + json.dumps(schema, ensure_ascii=False), messages[asked[-1]]
    if len(tokenizer.encode(text)) > context * MOST_FOR_SCHEMA:
        return messages, (SCHEMA_NOT_SHOWN,)
    return [*messages[: asked[-1]], replace(question, parts=(*question.parts, text)), *messages[asked[-1] + 1 :]], ()


class Structures:
    def __init__(self) -> None:
        self._workers = Workers(grammar.build, MOST_WORKERS, PATIENCE_SECONDS)

    def of(self, settings: Settings, prompt: Prompt, chat_format: ChatFormat) -> Structure:
        _require_consistent(settings, prompt)
        tokenizer, is_exact = chat_format.tokenizer, bool(settings.formats) or settings.requires_call
        if not prompt.messages:
            structure = Structure(Syntax(is_exact=is_exact))
            return self._with_grammar(structure, settings, tokenizer, "") if is_exact else structure
        thinking, begun = chat_format.opening(prompt.messages, extras_of(settings, chat_format))
        budget = 0 if settings.reasoning_effort == "none" and thinking else settings.reasoning_budget
        if not (chat_format.thinking or is_exact):  # a fine-tune may think though its template does not say so
            thinking = THINK_TAGS
        forms = chat_format.tool_support.forms if settings.functions else ()
        if settings.formats and not settings.requires_call:  # a call must not look like the start of an answer
            forms = tuple(form for form in forms if not form.trigger.startswith("{"))
        structure = Structure(Syntax(thinking, forms, settings.functions, is_exact), tuple(begun))
        if thinking and budget is not None:
            closing = tokenizer.encode_within(
                tokenizer.spelled_parts(thinking.padding + thinking.closing + thinking.gap)
            )
            structure = replace(structure, budget=budget, closing=tuple(closing))
        if is_exact or forms or structure.closing or (thinking and thinking.answer_head):
            lead = " " if tokenizer.adds_space and prompt.opens_turn else ""
            return self._with_grammar(structure, settings, tokenizer, lead)
        return structure

    def check(self, settings: Settings) -> None:
        """The answer's format alone."""
        _require_consistent(settings, Prompt([]))
        self._build(Syntax(is_exact=True), settings, {}, "")

    def _with_grammar(self, structure: Structure, settings: Settings, tokenizer: Tokenizer, lead: str) -> Structure:
        markers = "\0".join(structure.syntax.markers())
        specials = {name: token for name, token in tokenizer.specials.items() if name in markers}
        built, notices = self._build(structure.syntax, settings, specials, lead)
        return replace(structure, grammar=built, notices=tuple(notices))

    def _build(self, syntax: Syntax, settings: Settings, specials: dict[str, int], lead: str) -> tuple[str, list[str]]:
        wanted = next(((name, getattr(settings, name)) for name in settings.formats), None)
        is_several = settings.parallel_tool_calls and settings.tool_choice in ("auto", "required")
        demand = grammar.Demand(
            syntax, specials, wanted, settings.requires_call and bool(syntax.forms), is_several, lead
        )
        try:
            return self._workers.run(demand, seconds=COMPILING_SECONDS)
        except Crowded:
            raise BusyError("Too many grammars are being compiled. Try again in a moment.") from None
        except Unfinished as reason:
            subject = " or ".join([*settings.formats, *["tools"] * bool(syntax.forms)]) or "the thinking"
            raise InputError(f"A grammar for {subject} could not be compiled ({reason}). Simplify it.") from reason


def _require_consistent(settings: Settings, prompt: Prompt) -> None:
    if len(settings.formats) > 1:
        raise InputError(f"{' and '.join(settings.formats)} are all set, and an answer has one format. Keep one.")
    if settings.formats and settings.stop:
        raise InputError(f"stop could cut the answer short of its {settings.formats[0]}. Leave one of them out.")
    if settings.requires_call and not prompt.messages:
        raise InputError("Only a chat can call tools. Leave out tool_choice.")
