"""Splits a reply, as it streams, into its reasoning, its answer and its tool calls.

It reads like a parser of whole text: each method is a generator, which yields when it needs another token.
"""

import json
import re
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple, TypeVar

from specgui.events import CallDelta
from specgui.shapes import TOOL_NAME
from specgui.text.messages import new_call_id
from specgui.text.stream import HIDDEN, TextStream, settled_length
from specgui.text.syntax import BLANK, CALL_ID, Bare, CallForm, Syntax, Tagged, Thinking, branches_of, values_of

Found = TypeVar("Found")
Reading = Generator[None, None, Found]
Sink = Callable[[str], object]

JSON_MARK = re.compile(r'[][{}"\\]')
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as templates write these values


class Parts(NamedTuple):
    reasoning: str
    text: str
    calls: tuple[CallDelta, ...]


class ReplyParser:
    place: Literal["start", "thinking", "answer", "calls"]

    def __init__(self, syntax: Syntax, stream: TextStream) -> None:
        self.place, self.call_count, self.thought_tokens = "start", 0, 0
        self._syntax, self._stream, self._streamed = syntax, stream, stream.stops.streamed
        self._unread, self._reasoning, self._text, self._calls = "", "", "", list[CallDelta]()
        self._sink: Sink = self._answer  # of what is unread, should the reply end here
        self._repeated = 0  # characters of the answer that are unread, though the prompt has them
        self._reading = self._reply()

    @property
    def is_constrained(self) -> bool:
        """Whether the next token is more than free text."""
        return self.place == "calls" or (self._syntax.is_exact and self.place != "thinking")

    def skip(self, tokens: Iterable[tuple[bytes, int]]) -> None:
        """The start of the reply that the prompt has already. It counts for no stop string and no budget."""
        stream, self._stream = self._stream, TextStream()
        self._stream.stops.stand_ins = stream.stops.stand_ins
        for piece, token in tokens:
            self.push(piece, token)
        self._stream, self.thought_tokens = stream, 0
        self._repeated = len(self._unread) if self.place in ("start", "answer") else 0

    def push(self, piece: bytes, token: int = -1) -> Parts:
        self.thought_tokens += self.place == "thinking"
        self._unread += self._stream.decode(piece, token)
        next(self._reading)
        return self._taken()

    def finish(self) -> Parts:
        self._sink(self._unread.rstrip() if self.place == "thinking" else self._unread)
        self._unread, self._text = "", self._text + self._stream.finish()
        return self._taken()

    def _reply(self) -> Reading[None]:
        syntax, thinking = self._syntax, self._syntax.thinking
        starts = {form.trigger + form.head: form for form in syntax.forms}
        if thinking:
            # A model may also close a thought that it never opened.
            first = yield from self._start_among([thinking.opening, *[thinking.closing] * (not syntax.is_exact)])
            yield from self._thought(thinking) if first == thinking.opening else self._pass_over("\n" * bool(first))
        head = [thinking.answer_head] if thinking and thinking.answer_head else []
        start = yield from self._start_among([*starts, *head] if syntax.calls_come_first else head)
        if start not in starts:
            self.place = "answer"
            start = yield from self._until(() if syntax.calls_come_first else starts, self._answer, trims=True)
        self.place, self._text = "calls", self._text + self._stream.finish()
        yield from self._call_list(starts[start])

    def _thought(self, thinking: Thinking) -> Reading[None]:
        self.place, self._sink = "thinking", self._reason
        yield from self._pass_over("\n")
        yield from self._until([thinking.closing], self._reason, trims=True)
        self.place, self._sink = "start", _ignore
        if self._syntax.is_exact:  # more white space would be the answer's own
            yield from self._until([thinking.gap], _ignore)
        else:
            yield from self._pass_over("\n")
        self._sink = self._answer

    def _call_list(self, form: CallForm) -> Reading[None]:
        while True:
            self._sink = _ignore
            while not (name := TOOL_NAME.match(self._unread)) or name.end() == len(self._unread):
                yield
            self._unread, self.call_count = self._unread[name.end() :], self.call_count + 1
            self._calls.append(CallDelta(index=self.call_count - 1, id=new_call_id(), name=name[0]))
            yield from self._until([form.middle.rpartition(CALL_ID)[2]], _ignore)
            if isinstance(form.notation, Tagged):
                yield from self._tagged(form.notation, form.tail, self._syntax.functions[name[0]]["parameters"])
            else:
                yield from self._bare(form.notation) if form.notation else self._json()
            yield from self._until([form.between], _ignore)

    def _json(self) -> Reading[None]:
        depth, is_quoted, escaped = 0, False, -1  # the last is the place of a character that follows a backslash
        while True:
            for mark in JSON_MARK.finditer(self._unread):
                if mark.start() == escaped:
                    continue
                if is_quoted or mark[0] == '"':
                    is_quoted, escaped = is_quoted != (mark[0] == '"'), mark.end() if mark[0] == "\\" else -1
                elif not (depth := depth + (1 if mark[0] in "[{" else -1)):
                    self._argue(self._unread[: mark.end()])
                    self._unread = self._unread[mark.end() :]
                    return
            self._argue(self._unread)
            self._unread, escaped = "", escaped - len(self._unread)
            yield

    def _tagged(self, notation: Tagged, tail: str, schema: Mapping[str, Any]) -> Reading[None]:
        lead, own_line = "{", "\n" + notation.after_value
        while (yield from self._until([notation.before_key, tail], _ignore)) != tail:
            key, _ = yield from self._gather([notation.after_key])
            self._argue(f"{lead}{_dumped(key)}: ")
            lead, branches = ", ", branches_of(schema.get("properties", {}).get(key), schema)
            if all(branch.get("type") == "string" for branch in branches):
                yield from self._string([own_line, notation.after_value])
            else:
                is_free = any(b.get("type", "string") == "string" and values_of(b) is None for b in branches)
                text, _ = yield from self._gather([own_line, *[notation.after_value] * is_free])
                self._argue(_as_json(text, branches))
        self._argue("{}" if lead == "{" else "}")

    def _bare(self, notation: Bare) -> Reading[None]:
        depth = 0
        while True:
            word, mark = yield from self._gather([notation.quote, *"{}[],:"])
            self._argue(_dumped(word) if word and mark == ":" else PYTHON_WORDS.get(word, word))
            if mark == notation.quote:
                yield from self._string([mark])
                continue
            self._argue(f"{mark} " if mark in ",:" else mark)
            if not (depth := depth + (mark in "{[") - (mark in "}]")):
                return

    def _string(self, ends: list[str]) -> Reading[None]:
        self._argue('"')
        yield from self._until(ends, lambda text: self._argue(_dumped(text)[1:-1]))
        self._argue('"')

    def _gather(self, markers: list[str]) -> Reading[tuple[str, str]]:
        parts: list[str] = []
        marker = yield from self._until(markers, parts.append)
        return "".join(parts), marker

    def _until(self, markers: Iterable[str], sink: Sink, trims: bool = False) -> Reading[str]:
        """Returns the marker that came first. If it `trims`, white space before a marker is dropped."""
        self._sink, by_text = sink, {self._streamed(marker): marker for marker in markers}
        trims = trims and bool(by_text)
        while not (found := [(at, text) for text in by_text if (at := self._unread.find(text)) >= 0]):
            settled = self._unread[: settled_length(self._unread, by_text)]
            sink(settled := settled.rstrip(BLANK) if trims else settled)
            self._unread = self._unread[len(settled) :]
            yield
        at, text = min(found)
        sink(self._unread[:at].rstrip(BLANK) if trims else self._unread[:at])
        self._unread = self._unread[at + len(text) :]
        return by_text[text]

    def _start_among(self, markers: list[str]) -> Reading[str]:
        """The marker that comes next, white space aside; or nothing, and then nothing has been read."""
        by_text = {self._streamed(marker): marker for marker in markers}
        while True:
            rest = self._unread.lstrip(BLANK)
            if text := next(filter(rest.startswith, by_text), None):
                self._unread, self._repeated = rest[len(text) :], 0
                return by_text[text]
            if not any(text.startswith(rest) for text in by_text):
                return ""
            yield

    def _pass_over(self, characters: str) -> Reading[None]:
        while not (rest := self._unread.lstrip(characters)):
            self._unread = ""
            yield
        self._unread = rest

    def _reason(self, text: str) -> None:
        self._reasoning += text.translate(HIDDEN)

    def _answer(self, text: str) -> None:
        self._text += self._stream.show(text[self._repeated :])
        self._repeated = max(0, self._repeated - len(text))

    def _argue(self, text: str) -> None:
        if text:
            self._calls.append(CallDelta(index=self.call_count - 1, arguments=text.translate(HIDDEN)))

    def _taken(self) -> Parts:
        parts = Parts(self._reasoning, self._text, tuple(self._calls))
        self._reasoning, self._text, self._calls = "", "", []
        return parts


def _ignore(text: str) -> None:
    pass


def _dumped(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _as_json(text: str, branches: list[Mapping[str, Any]]) -> str:
    """A tagged value that may or may not be a string. It is one unless it reads as something else that is allowed."""
    spelled = PYTHON_WORDS.get(text, text)
    with suppress(ValueError, RecursionError):
        json.dumps(value := json.loads(spelled), allow_nan=False)
        kinds = {type(None): ["null"], bool: ["boolean"], int: ["integer", "number"], float: ["number"]}
        kinds |= {list: ["array"], dict: ["object"], str: []}
        for branch in branches:
            listed, kind = values_of(branch), branch.get("type")
            is_allowed = kind is None or kind in kinds[type(value)] if listed is None else value in listed
            if is_allowed and not isinstance(value, str):
                return spelled
    could_be_text = any(branch.get("type", "string") == "string" for branch in branches)
    return _dumped(text) if could_be_text else spelled
