"""The parts of a message as HTML: its thinking, its text, its calls, and a tool's result."""

import json
from collections.abc import Mapping
from contextlib import suppress
from html import escape

from specgui.store.records import StoredMessage
from specgui.ui.markup import Markup

LONGEST_RESULT_SHOWN = 20_000


def render_parts(markup: Markup, reply: StoredMessage, is_live: bool, controls: Mapping[str, str]) -> str:
    """`controls` are HTML, by the id of the call that they go under."""
    message, recipe = reply.message.with_thought_apart(), reply.recipe
    is_json = recipe and recipe.settings.get("response_format") and message.text
    html = _json(markup, message.text) if is_json else markup.markdown(message.text)
    if message.reasoning:
        is_thinking = is_live and not (message.text or reply.tool_calls)
        html = _thought(markup, message.reasoning, is_thinking, recipe.thinking_seconds if recipe else 0) + html
    return f'<div class="text">{html}</div>{render_calls(markup, reply, controls)}'


def render_calls(markup: Markup, reply: StoredMessage, controls: Mapping[str, str]) -> str:
    return "".join(
        f'<section class="call"><header>Calls <b>{escape(call.name)}</b></header>'
        f"{_json(markup, call.arguments)}{controls.get(call.id, '')}</section>"
        for call in reply.tool_calls
    )


def render_result(result: StoredMessage, tool: str) -> str:
    rest = len(result.content) - LONGEST_RESULT_SHOWN
    text = result.content[:LONGEST_RESULT_SHOWN] + (f"\n… and {rest:,} more characters" if rest > 0 else "")
    title = f"Result of <b>{escape(tool)}</b>" if tool else "A tool's result"
    return f'<details class="result" open><summary>{title}</summary><pre>{escape(text)}</pre></details>'


def _thought(markup: Markup, reasoning: str, is_thinking: bool, seconds: float) -> str:
    minutes, rest = divmod(max(1, round(seconds)), 60)
    took = f"Thought for {f'{minutes} min ' if minutes else ''}{rest} s" if seconds else "Reasoning"
    head = (
        '<details class="thought thinking" open><summary>Thinking…'
        if is_thinking
        else f'<details class="thought"><summary>{took}'
    )
    return f"{head}</summary><div><div>{markup.markdown(reasoning)}</div></div></details>"


def _json(markup: Markup, text: str) -> str:
    """Indented, once it is whole. Control characters and the marks that reorder text are shown as escapes."""
    with suppress(ValueError, RecursionError):
        if len(indented := json.dumps(json.loads(text), indent=2, ensure_ascii=False)) < 10 * len(text) + 100:
            text = indented
    text = "".join(c if c.isprintable() or c == "\n" else json.dumps(c)[1:-1] for c in text)
    return markup.typed(f"```json\n{text}\n```")
