"""OpenAI's chat and text completions, as they are sent back."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import asdict

from specgui.api.transport import Answer
from specgui.events import Alternative, CallDelta, Event, Finished, Progress, Text, Token
from specgui.settings import Settings
from specgui.shapes import Json
from specgui.text.stream import token_name


class Completion(Answer):
    """Each sample of each prompt is a choice."""

    def __init__(
        self,
        model: str,
        settings: Settings,
        is_chat: bool,
        with_details: bool = False,
        with_usage: bool = False,
        echoes: Sequence[str] = ("",),
    ) -> None:
        """`echoes` has, for each prompt, the text to put before its replies."""
        self._with_details, self._with_usage, self._samples = with_details, with_usage, settings.n
        self._echoes = [echo for echo in echoes for _ in range(settings.n)]
        self._is_chat, self._logprobs = is_chat, settings.logprobs or settings.top_logprobs > 0
        prefix = "chatcmpl" if is_chat else "cmpl"
        self._head = {"id": f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._texts: list[list[Text]] = [[] for _ in self._echoes]
        self._finished: dict[int, Finished] = {}
        self._offsets = [0] * len(self._echoes)

    def add(self, event: Event) -> None:
        if isinstance(event, Text):
            self._texts[event.sample].append(event)
        elif isinstance(event, Finished):
            self._finished[event.sample] = event

    def opening_chunks(self) -> list[Json]:
        if self._is_chat:
            opened = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
            return [self._chunk([{"index": index} | opened]) for index in range(len(self._texts))]
        echoes = (Text(sample=index, text=echo, tokens=()) for index, echo in enumerate(self._echoes) if echo)
        return [self._chunk([self._choice(echo, "delta", None)]) for echo in echoes]

    def chunks(self, event: Event) -> list[Json]:
        """The last reply's last chunk also has the figures."""
        if isinstance(event, Text) and (event.all_text or self._logprobs or self._with_details):
            return [self._chunk([self._choice(event, "delta", None)])]
        if isinstance(event, Finished) and event.reason != "cancelled":  # an error follows one that was
            figures = self._figures() if len(self._finished) == len(self._texts) else {}
            return [self._chunk([self._choice(Text.joined((), event.sample), "delta", event)]) | figures]
        if isinstance(event, Progress) and self._with_details:
            return [self._chunk([]) | {"progress": asdict(event)}]
        return []

    def closing_chunks(self) -> list[Json]:
        return [self._chunk([]) | self._figures()] if self._with_usage else []

    def whole(self) -> Json:
        choices = [
            self._choice(
                Text.joined([Text(sample=index, text=echo, tokens=()), *texts]), "message", self._finished[index]
            )
            for index, (echo, texts) in enumerate(zip(self._echoes, self._texts, strict=True))
        ]
        kind = "chat.completion" if self._is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices} | self._figures()

    def _chunk(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices} | ({"usage": None} if self._with_usage else {})

    def _choice(self, part: Text, key: str, end: Finished | None) -> Json:
        content: Json = {key: _message(part, key == "message")} if self._is_chat else {"text": part.text}
        logprobs = self._logprobs_of(part.sample, part.tokens) if self._logprobs and part.tokens else None
        content |= {"tokens": [*map(_details, part.tokens)]} if self._with_details else {}
        content |= {"stop_reason": end.stop} if end and end.stop else {}  # vLLM's name for it
        return {"index": part.sample, **content, "logprobs": logprobs, "finish_reason": end and end.reason}

    def _logprobs_of(self, index: int, tokens: Sequence[Token]) -> Json:
        if self._is_chat:
            return {"content": [_entry(t) | {"top_logprobs": [_entry(a) for a in t.alternatives]} for t in tokens]}
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in token.piece)  # characters begun
        return {
            "tokens": [_name(token) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [_by_name(token.alternatives) for token in tokens],
            "text_offset": offsets,
        }

    def _figures(self) -> Json:
        """`usage` counts all prompts and samples; `stats` are the first one's."""
        first, every = self._finished[0], [end.stats for _, end in sorted(self._finished.items())]
        prompts, written = every[:: self._samples], sum(stats.completion_tokens for stats in every)
        read = sum(stats.prompt_tokens for stats in prompts)
        usage = {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(stats.cached_tokens for stats in prompts)},
            "completion_tokens_details": {"reasoning_tokens": sum(stats.reasoning_tokens for stats in every)},
        }
        return {"usage": usage, "stats": stats_of(first)}


def stats_of(end: Finished) -> Json:
    return asdict(end.stats) | {"notices": end.notices}


def _message(part: Text, is_whole: bool) -> Json:
    calls = [_call(call) | ({} if is_whole else {"index": call.index}) for call in part.calls]
    parts = {"content": part.text, "reasoning_content": part.reasoning, "tool_calls": calls}
    whole = {"role": "assistant", "content": None if calls else "", "refusal": None} if is_whole else {}
    return whole | {name: value for name, value in parts.items() if value}


def _call(call: CallDelta) -> Json:
    if not call.name:
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _name(token: Token | Alternative) -> str:
    return token_name(token.spelling) or f"token_id:{token.id}"  # a model may pad its vocabulary


def _by_name(alternatives: Sequence[Alternative]) -> Json:
    """SentencePiece has two tokens for each ASCII letter, and neither may hide the other."""
    named: Json = {}
    for other in alternatives:
        named[f"token_id:{other.id}" if _name(other) in named else _name(other)] = other.logprob
    return named


def _entry(token: Token | Alternative) -> Json:
    return {"token": _name(token), "logprob": token.logprob, "bytes": list(token.piece)}


def _details(token: Token) -> Json:
    def identity(one: Token | Alternative) -> Json:
        return {"id": one.id, "bytes": list(one.piece), "spelling": list(one.spelling), "logprob": one.logprob}

    return identity(token) | {
        "origin": token.origin,
        "rejected": None if token.rejected is None else list(token.rejected),
        "alternatives": [identity(other) for other in token.alternatives],
    }
