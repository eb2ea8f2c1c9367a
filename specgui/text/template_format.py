"""The chat format that a model's Jinja template gives."""

import re
from collections.abc import Sequence
from functools import cached_property

from specgui.shapes import Json, map_strings
from specgui.text.chat_format import NO_EXTRAS, ChatFormat, Extras, split_begun, written_so_far
from specgui.text.messages import Message
from specgui.text.picture_format import pictures_in, with_stand_ins
from specgui.text.syntax import THINKINGS, Thinking
from specgui.text.template import Template
from specgui.text.tokenizer import Tokenizer
from specgui.text.tools import ToolSupport

THINKING_SWITCHES = ("enable_thinking", "thinking")  # the second is DeepSeek's


class TemplateFormat(ChatFormat):
    name, takes_pictures = "the model's template", True
    # Put inside a special token's spelling in a message, so that it is not taken for the template's.
    BREAK = "\ufdd0\ufdd1"

    def __init__(self, tokenizer: Tokenizer, source: str, variables: dict[str, str]) -> None:
        super().__init__(tokenizer)
        self._template, self._special = Template(source, variables), tokenizer.special_pattern
        self._special_start = re.compile(f"(?={self._special.pattern})(?P<first>.)", re.DOTALL)
        # Whatever the template puts after an answer ends a turn, whether or not the configs say so.
        answered = self._template.attempt([Message.of("user", "x"), Message.of("assistant", "probe")], open_reply=False)
        self.end_names = tuple(self._special.findall(answered.partition("probe")[2])[:1])
        # A template may only ask for thinking in its system prompt, or only cut it from earlier turns.
        self.thinking = next((each for each in THINKINGS if each.opening in source or each.closing in source), None)
        usual, on, off = (
            self._template.attempt([Message.of("user", "x")], variables=dict.fromkeys(names, value))
            for names, value in (((), None), (THINKING_SWITCHES, True), (THINKING_SWITCHES, False))
        )
        if self.thinking and (on != off or "reasoning_effort" in source):
            self.thinks_by_default = usual == on

    @cached_property
    def tool_support(self) -> ToolSupport:
        return ToolSupport.of(self._template)

    def encode(self, messages: Sequence[Message], extras: Extras = NO_EXTRAS) -> list[int]:
        prompt, _, begun, _ = self._written(messages, extras)
        if not (extras.pictures and (pictures := pictures_in(messages))):
            return self.tokenizer.encode_parts(self._parts(prompt + begun))
        spelled = extras.pictures.spelled(prompt, pictures)
        return extras.pictures.with_rows(self.tokenizer.encode_parts(self._parts(spelled + begun)), pictures)

    def opening(self, messages: Sequence[Message], extras: Extras) -> tuple[Thinking | None, list[int]]:
        if not (self.thinking or messages[-1].is_continued):
            return None, []  # with no second rendering
        _, opened, begun, thinking = self._written(messages, extras)
        return thinking, self.tokenizer.encode_within(self._parts(opened + begun))

    def _written(self, messages: Sequence[Message], extras: Extras) -> tuple[str, str, str, Thinking | None]:
        """The template's text; the end of it that opens the thinking; the reply so far; and how that may think."""
        framed = extras.pictures.framed if extras.pictures and pictures_in(messages) else ""
        messages = list(map(with_stand_ins, messages)) if framed else messages
        earlier, begun = split_begun([message.map_text(self._disarm) for message in messages])
        tools, variables = map_strings([extras.tools, extras.variables], self._disarm)
        prompt, thinking = self._render(earlier, tools, variables, framed), self.thinking
        if not thinking:
            return prompt, "", written_so_far(begun), None
        if not thinking.answer_head and prompt.rstrip().endswith(thinking.closing):
            return prompt, "", begun.text, None
        if any(m.tool_calls for m in earlier) and self.tool_support.shows_tools and not self.tool_support.shows_calls:
            # After a call with no thought before it, or with its real one, SmolLM3 seldom gets to an answer.
            empty = thinking.opening + 2 * thinking.padding + thinking.closing + thinking.padding
            prompt = self._render(earlier, tools, variables, framed, empty)
        is_open = prompt.rstrip().endswith(thinking.opening)
        opened = prompt[prompt.rindex(thinking.opening) :] if is_open else ""
        return prompt, opened, written_so_far(begun, thinking, is_open), thinking

    def _render(
        self, messages: Sequence[Message], tools: list[Json], variables: Json, framed: str, thought: str = ""
    ) -> str:
        if tools or any(message.tool_calls or message.role == "tool" for message in messages):
            messages = self.tool_support.arrange(messages, tools, thought)
        shown = {"tools": tools} if tools and self.tool_support.shows_tools else {}
        return self._template.render(messages, variables | shown, framed)

    def _parts(self, text: str) -> list[str | int]:
        return [p if isinstance(p, int) else p.replace(self.BREAK, "") for p in self.tokenizer.spelled_parts(text)]

    def _disarm(self, text: str) -> str:
        return self._special_start.sub(rf"\g<first>{self.BREAK}", text)
