"""Anthropic's Messages, translated to and from a chat."""

import uuid
from collections.abc import Iterator

from specgui.api.blocks import Block, BlockAnswer, content_in, object_in, objects_in, one_reply, text_in
from specgui.api.transport import as_anthropic_error
from specgui.api.wire import stats_of
from specgui.errors import InputError, SpecguiError
from specgui.shapes import Json
from specgui.text.messages import ToolCall

TRANSLATED = set("messages system stop_sequences tools tool_choice thinking output_config output_format".split())
HINTS = {"cache_control", "context_management"}  # for Anthropic's own servers
CHOICES = {"auto": "auto", "none": "none", "any": "required"}
REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
SIGNATURE = "specgui"  # clients drop thinking that has none


def as_chat(body: Json) -> Json:
    choice, thinking, output = (object_in(body, name) for name in ("tool_choice", "thinking", "output_config"))
    messages = [part for message in objects_in(body.get("messages"), "messages") for part in _messages(message)]
    thinks = thinking.get("type", "disabled") != "disabled"  # as there, it is off unless it is asked for
    translated = {
        "messages": [{"role": "system", "content": text_in(body.get("system"), "system")}, *messages],
        "stop": body.get("stop_sequences"),
        "tools": [_tool(tool) for tool in objects_in(body.get("tools") or [], "tools")],
        "tool_choice": CHOICES.get(str(choice.get("type", "auto")), {"type": "function", "name": choice.get("name")}),
        "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
        "reasoning_effort": (output.get("effort") or "medium") if thinks else body.get("reasoning_effort", "none"),
        "reasoning_budget": thinking.get("budget_tokens"),
        "response_format": output.get("format") or body.get("output_format"),
    }
    fields = {name: value for name, value in body.items() if name not in TRANSLATED | HINTS}
    return one_reply(fields | {name: value for name, value in translated.items() if value is not None})


def _tool(tool: Json) -> Json:
    kind = "function" if tool.get("type") in (None, "custom") else tool["type"]
    return tool | {"type": kind, "parameters": tool.get("input_schema")}


def _messages(message: Json) -> Iterator[Json]:
    """Each result is a message of its own here."""
    content, role = message.get("content"), message.get("role")
    blocks = [{"text": content}] if isinstance(content, str) else objects_in(content, "A message's content")
    texts, thoughts, calls = [], [], []
    for block in blocks:
        match block.get("type"):
            case "tool_result":
                result = content_in(block.get("content"), "A tool's result")
                if block.get("is_error"):
                    result = f"Error: {result}" if isinstance(result, str) else [{"text": "Error:"}, *result]
                yield {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": result}
            case "tool_use":
                calls.append({"id": block.get("id"), "name": block.get("name"), "arguments": block.get("input")})
            case "thinking":
                thoughts.append({"text": block.get("thinking")})
            case "redacted_thinking":
                pass  # only Anthropic's models can read it
            case _:
                texts.append(block)
    if not blocks:
        raise InputError("A message has no content. Give it some, or leave it out.")
    if texts or thoughts or calls:
        text, reasoning = content_in(texts, "A message"), text_in(thoughts, "Thinking")
        yield {"role": role, "content": text, "reasoning_content": reasoning, "tool_calls": calls}


class MessageAnswer(BlockAnswer):
    def __init__(self, model: str) -> None:
        super().__init__()
        self._head: Json = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}

    def whole(self) -> Json:
        content = [_block(block, is_whole=True) for block in self.blocks]
        return self._head | {"content": content, **self._outcome(), **self._figures()}

    def opening_chunks(self) -> list[Json]:
        usage = {"input_tokens": 0, "output_tokens": 0}  # the last delta has the counts
        message: Json = self._head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": message}]

    def opened(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _block(block, is_whole=False)}]

    def grown(self, block: Block, piece: str) -> list[Json]:
        return [_delta(block, *DELTAS[block.kind], piece)]

    def closed(self, block: Block) -> list[Json]:
        signed = [_delta(block, "signature_delta", "signature", SIGNATURE)] if block.kind == "reasoning" else []
        return [*signed, {"type": "content_block_stop", "index": block.index}]

    def closing_chunks(self) -> list[Json]:
        return [{"type": "message_delta", "delta": self._outcome(), **self._figures()}, {"type": "message_stop"}]

    def failure_chunks(self, error: SpecguiError) -> list[Json]:
        return [as_anthropic_error(error)]

    def _outcome(self) -> Json:
        reason = "stop_sequence" if self.end.stop else REASONS[self.end.reason]
        return {"stop_reason": reason, "stop_sequence": self.end.stop}

    def _figures(self) -> Json:
        stats = self.end.stats
        usage = {
            "input_tokens": stats.prompt_tokens - stats.cached_tokens,
            "cache_read_input_tokens": stats.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": stats.completion_tokens,
        }
        return {"usage": usage, "stats": stats_of(self.end)}


def _block(block: Block, is_whole: bool) -> Json:
    if block.kind == "call":
        arguments = ToolCall(block.call_id, block.name, block.text).parsed()
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments or {}}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": SIGNATURE if is_whole else ""}
    return {"type": "text", "text": block.text}


def _delta(block: Block, kind: str, key: str, piece: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: piece}}
