"""OpenAI's Responses, translated to and from a chat. Nothing is kept between requests."""

import itertools
import time
import uuid

from specgui.api.blocks import Block, BlockAnswer, content_in, object_in, objects_in, one_reply, text_in
from specgui.api.transport import describe_error
from specgui.api.wire import stats_of
from specgui.errors import InputError, SpecguiError
from specgui.settings import Settings
from specgui.shapes import Json

TRANSLATED = {"input", "instructions", "max_output_tokens", "text", "reasoning", "include", "max_tool_calls"}
STATEFUL = ("previous_response_id", "conversation", "prompt", "background")
STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


def as_chat(body: Json) -> Json:
    if stateful := [name for name in STATEFUL if body.get(name)]:
        raise InputError(f"{stateful[0]} is not supported, since no response is stored. Send all items in input.")
    fields = {name: value for name, value in body.items() if name not in TRANSLATED and name not in STATEFUL}
    translated = {
        "messages": [
            {"role": "system", "content": text_in(body.get("instructions"), "instructions")},
            *_messages(body),
        ],
        "max_tokens": body.get("max_output_tokens"),
        "response_format": object_in(body, "text").get("format"),
        "reasoning_effort": object_in(body, "reasoning").get("effort"),
    }
    return one_reply(fields | {name: value for name, value in translated.items() if value is not None})


def _messages(body: Json) -> list[Json]:
    given, messages = body.get("input"), list[Json]()
    for item in [{"role": "user", "content": given}] if isinstance(given, str) else objects_in(given, "input"):
        kind = item.get("type") or "message"
        if kind == "function_call_output":
            output = content_in(item.get("output"), "A call's output")
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": output})
        elif kind == "message" and item.get("role") != "assistant":
            messages.append({"role": item.get("role"), "content": content_in(item.get("content"), "A message")})
        elif kind in ("message", "reasoning", "function_call"):  # these are the parts of one turn
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": [], "tool_calls": []})
            _add_part(messages[-1], kind, item)
        else:
            raise InputError(f"An input item of the type {str(kind)[:40]} is not supported. Leave it out.")
    return messages


def _add_part(turn: Json, kind: str, item: Json) -> None:
    if kind == "function_call":
        turn["tool_calls"].append({"id": item.get("call_id"), "function": item})
    elif kind == "reasoning":
        turn["reasoning_content"] = text_in(item.get("content") or item.get("summary"), "Reasoning")
    else:
        turn["content"].append({"text": text_in(item.get("content"), "A message")})


class ResponseAnswer(BlockAnswer):
    def __init__(self, model: str, settings: Settings) -> None:
        super().__init__()
        self._numbers, choice = itertools.count(), settings.tool_choice
        self._head = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "store": False,
            "parallel_tool_calls": settings.parallel_tool_calls,
            "tool_choice": {"type": "function", "name": choice} if choice in settings.functions else choice,
            "tools": [{"type": "function", "strict": False, **tool["function"]} for tool in settings.tools],
        }

    def whole(self) -> Json:
        stats, is_cut = self.end.stats, self.end.reason == "length"
        usage = {
            "input_tokens": stats.prompt_tokens,
            "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": stats.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": stats.reasoning_tokens},
            "total_tokens": stats.prompt_tokens + stats.completion_tokens,
        }
        return self._head | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._finished_item(block) for block in self.blocks],
            "usage": usage,
            "stats": stats_of(self.end),
        }

    def opening_chunks(self) -> list[Json]:
        return [self._event(step, response=self._head) for step in ("created", "in_progress")]

    def opened(self, block: Block) -> list[Json]:
        events = [self._event("output_item.added", output_index=block.index, item=_item(block, "in_progress"))]
        return (
            events if block.kind == "call" else [*events, self._within(block, "content_part.added", part=_part(block))]
        )

    def grown(self, block: Block, piece: str) -> list[Json]:
        return [self._within(block, f"{STREAMS[block.kind]}.delta", delta=piece)]

    def closed(self, block: Block) -> list[Json]:
        whole = {"arguments": block.text, "name": block.name} if block.kind == "call" else {"text": block.text}
        events = [self._within(block, f"{STREAMS[block.kind]}.done", **whole)]
        events += [] if block.kind == "call" else [self._within(block, "content_part.done", part=_part(block))]
        return [*events, self._event("output_item.done", output_index=block.index, item=self._finished_item(block))]

    def closing_chunks(self) -> list[Json]:
        return [self._event((response := self.whole())["status"], response=response)]

    def failure_chunks(self, error: SpecguiError) -> list[Json]:
        fault = {"code": "server_error", "message": str(error)}
        return [
            self._event("", **fault, **describe_error(error)[1]) | {"type": "error"},
            self._event("failed", response=self._head | {"status": "failed", "error": fault}),
        ]

    def _finished_item(self, block: Block) -> Json:
        return _item(block, "incomplete" if self.is_cut(block) else "completed")

    def _event(self, step: str, **fields: object) -> Json:
        return {"type": f"response.{step}", "sequence_number": next(self._numbers), **fields}

    def _within(self, block: Block, step: str, **fields: object) -> Json:
        place = {"item_id": _item_id(block), "output_index": block.index}
        place |= {} if block.kind == "call" else {"content_index": 0}
        return self._event(step, **place, **fields, **{"logprobs": []} if step.startswith("output_text") else {})


def _item_id(block: Block) -> str:
    return {"reasoning": "rs_", "text": "msg_", "call": "fc_"}[block.kind] + block.id


def _item(block: Block, status: str) -> Json:
    head, content = {"id": _item_id(block), "status": status}, [] if status == "in_progress" else [_part(block)]
    if block.kind == "call":
        return head | {"type": "function_call", "call_id": block.call_id, "name": block.name, "arguments": block.text}
    own: Json = (
        {"type": "message", "role": "assistant"} if block.kind == "text" else {"type": "reasoning", "summary": []}
    )
    return head | own | {"content": content}


def _part(block: Block) -> Json:
    return {"type": STREAMS[block.kind], "text": block.text, **({"annotations": []} if block.kind == "text" else {})}
