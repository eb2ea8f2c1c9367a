"""OpenAI's request and response shapes."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from specgui.errors import InputError
from specgui.events import Alternative, Event, Finished, Progress, Text, Token
from specgui.settings import Settings
from specgui.text.stream import token_name

Json = dict[str, Any]

# Fields that say nothing about the reply.
ENVELOPE = {"model", "stream", "stream_options", "user", "metadata", "store", "service_tier", "parallel_tool_calls",
            "prompt_cache_key", "prompt_cache_retention", "safety_identifier", "token_details"}  # fmt: skip
# Features that we lack, and the values that leave them off.
LACKING: Json = {
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "function_call": ["none", "auto"],
    "echo": [False],
    "best_of": [1],
    "suffix": [""],
}


def read_settings(body: Json, is_chat: bool) -> Settings:
    skipped = ENVELOPE | {"messages" if is_chat else "prompt"}
    values = {name: value for name, value in body.items() if value is not None and name not in skipped}
    for name, harmless in LACKING.items():
        if name in values and values.pop(name) not in harmless:
            raise InputError(f"{name} is not supported. Leave it out.")
    if "max_completion_tokens" in values:
        values["max_tokens"] = values.pop("max_completion_tokens")
    if not is_chat and type(values.get("logprobs")) is int:
        values |= {"logprobs": True, "top_logprobs": values["logprobs"]}
    return Settings.parse(values)


def read_cache_key(body: Json) -> str:
    if not isinstance(key := body.get("prompt_cache_key") or "", str):
        raise InputError("prompt_cache_key must be text.")
    return key


def read_prompt(body: Json, is_chat: bool) -> Any:
    given = body.get("messages" if is_chat else "prompt")
    if is_chat:
        if not isinstance(given, list):
            raise InputError("messages must be a list of messages.")
        return given
    if isinstance(given, list) and len(given) == 1 and isinstance(given[0], (str, list)):
        given = given[0]
    if not (isinstance(given, str) or (isinstance(given, list) and all(type(token) is int for token in given))):
        raise InputError("prompt must be one string, or one list of token ids. Send several as separate requests.")
    return given


class Completion:
    """Builds one request's answer from its events: chunk by chunk, and whole."""

    def __init__(self, model: str, settings: Settings, is_chat: bool, with_details: bool = False) -> None:
        """`with_details` adds what the lens and the progress bar need."""
        self._with_details = with_details
        self._is_chat, self._logprobs = is_chat, settings.logprobs or settings.top_logprobs > 0
        prefix = "chatcmpl" if is_chat else "cmpl"
        self._head = {"id": f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._texts: list[list[Text]] = [[] for _ in range(settings.n)]
        self._finished: dict[int, Finished] = {}
        self._offsets = [0] * settings.n

    def add(self, event: Event) -> None:
        if isinstance(event, Text):
            self._texts[event.sample].append(event)
        elif isinstance(event, Finished):
            self._finished[event.sample] = event

    def opening_chunks(self) -> list[Json]:
        choices = ({"index": index, "delta": {"role": "assistant", "content": ""}} for index in range(len(self._texts)))
        return [self._chunk([choice | {"finish_reason": None}]) for choice in choices if self._is_chat]

    def chunk(self, event: Event) -> Json | None:
        """The last reply's last chunk also has the figures."""
        if isinstance(event, Text) and (event.text or self._logprobs or self._with_details):
            return self._chunk([self._choice(event.sample, "delta", event.text, event.tokens, None)])
        if isinstance(event, Finished) and event.reason != "cancelled":  # an error follows one that was
            figures = self._figures() if len(self._finished) == len(self._texts) else {}
            return self._chunk([self._choice(event.sample, "delta", "", (), event)]) | figures
        if isinstance(event, Progress) and self._with_details:
            return self._chunk([]) | {"progress": asdict(event)}
        return None

    def usage_chunk(self) -> Json:
        return self._chunk([]) | self._figures()

    def whole(self) -> Json:
        choices = []
        for index, texts in enumerate(self._texts):
            text, tokens = "".join(part.text for part in texts), [token for part in texts for token in part.tokens]
            choices.append(self._choice(index, "message", text, tokens, self._finished[index]))
        kind = "chat.completion" if self._is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices} | self._figures()

    def _chunk(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices}

    def _choice(self, index: int, key: str, text: str, tokens: Sequence[Token], end: Finished | None) -> Json:
        content: Json = {"text": text}
        if self._is_chat:
            whole = {"role": "assistant", "content": text, "refusal": None}
            content = {key: whole if key == "message" else {"content": text} if text else {}}
        logprobs = self._logprobs_of(index, tokens) if self._logprobs and tokens else None
        content |= {"tokens": [*map(_details, tokens)]} if self._with_details else {}
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": end and end.reason}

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
        """`usage` counts all samples; `stats` are the first one's."""
        first = self._finished[0]
        written = sum(end.stats.completion_tokens for end in self._finished.values())
        usage = {
            "prompt_tokens": first.stats.prompt_tokens,
            "completion_tokens": written,
            "total_tokens": first.stats.prompt_tokens + written,
            "prompt_tokens_details": {"cached_tokens": first.stats.cached_tokens},
        }
        return {"usage": usage, "stats": asdict(first.stats) | {"notices": first.notices}}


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
