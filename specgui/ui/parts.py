"""The body of a message: its thinking, its text and its calls, or its tokens under the lens."""

import json
from collections.abc import Sequence
from contextlib import suppress
from html import escape

from specgui.store.records import Attachment, StoredMessage
from specgui.store.scans import name_pages
from specgui.ui import lens, pictures
from specgui.ui.elements import Parts, holder
from specgui.ui.markup import Block, Growing, Markup

LONGEST_SHOWN = 20_000  # of a file or a tool's result


class Body:
    """Of one reply, as it grows. Its outer part is named by the reply's id."""

    def __init__(self, markup: Markup, is_live: bool) -> None:
        self._markup, self._is_live, self._tokens = markup, is_live, list[str]()
        self._text, self._thought = (Growing(markup) if is_live else markup for _ in range(2))

    def draw(self, reply: StoredMessage, with_lens: bool) -> Parts:
        key, message, recipe = reply.id, reply.message.with_thought_apart(), reply.recipe
        if with_lens and reply.marks:
            self._tokens = lens.render_tokens(reply, self._tokens)
            outer = [holder(f"{key}/tokens", "tokens"), lens.render_legend(reply.marks)]
            outer += [lens.render_charts(recipe.figures)] if recipe and recipe.figures else []
            return {key: [*outer, *self._calls(reply)], f"{key}/tokens": self._tokens}
        parts: Parts = {key: [holder(f"{key}/text", "text"), *self._calls(reply)]}
        if recipe and recipe.settings.get("response_format") and message.text:
            parts[f"{key}/text"] = [self._json(message.text)]
        else:
            parts |= _as_parts(f"{key}/text", self._text.blocks(message.text))
        if message.reasoning:
            is_thinking = self._is_live and not (message.text or reply.tool_calls)
            parts[key].insert(0, _fold(f"{key}/thought", is_thinking, recipe.thinking_seconds if recipe else 0))
            parts |= _as_parts(f"{key}/thought", self._thought.blocks(message.reasoning))
        return parts

    def _calls(self, reply: StoredMessage) -> list[str]:
        return [
            f'<section class="call"><header>Calls <b>{escape(call.name)}</b></header>'
            f"{self._json(call.arguments)}{holder(f'{reply.id}/call/{call.id}')}</section>"
            for call in reply.tool_calls
        ]

    def _json(self, text: str) -> str:
        """Indented, once it is whole. Control characters and the marks that reorder text are shown as escapes."""
        with suppress(ValueError, RecursionError):
            if len(indented := json.dumps(json.loads(text), indent=2, ensure_ascii=False)) < 10 * len(text) + 100:
                text = indented
        text = "".join(c if c.isprintable() or c == "\n" else json.dumps(c)[1:-1] for c in text)
        fenced = f"```json\n{text}\n```"
        return f"<div>{self._markup.typed(fenced)}</div>"


def render_question(markup: Markup, question: StoredMessage) -> str:
    own = [(each, file.name) for file in question.attachments if file.is_picture for each in file.pictures]
    files = pictures.gallery(own) + "".join(_document(file) for file in question.attachments if not file.is_picture)
    return f'<div class="bubble">{files}<div class="text">{markup.typed(question.content)}</div></div>'


def _document(file: Attachment) -> str:
    """Each reply says which scans it was shown."""
    label = f"{file.name} (scanned: {name_pages(file.scanned_pages)})" if file.pictures else file.label
    content = pictures.gallery([(each, file.name) for each in file.pictures]) + (file.text and _excerpt(file.text))
    return f'<details class="file"><summary>{escape(label)}</summary>{content}</details>'


def render_result(result: StoredMessage, tool: str) -> str:
    title = f"Result of <b>{escape(tool)}</b>" if tool else "A tool's result"
    return f'<details class="result" open><summary>{title}</summary>{_excerpt(result.content)}</details>'


def _excerpt(text: str) -> str:
    rest = f"\n… and {len(text) - LONGEST_SHOWN:,} more characters" if len(text) > LONGEST_SHOWN else ""
    return f'<pre tabindex="0">{escape(text[:LONGEST_SHOWN])}{rest}</pre>'


def _as_parts(name: str, blocks: Sequence[Block]) -> Parts:
    parts: Parts = {name: []}
    for index, (shell, pieces) in enumerate(blocks):
        parts[name].append(shell.replace(" data-pieces>", f' data-part="{name}/{index}">'))
        if pieces:
            parts[f"{name}/{index}"] = list(pieces)
    return parts


def _fold(part: str, is_thinking: bool, seconds: float) -> str:
    minutes, rest = divmod(max(1, round(seconds)), 60)
    took = f"Thought for {f'{minutes} min ' if minutes else ''}{rest} s" if seconds else "Reasoning"
    head = 'class="thought thinking" open><summary>Thinking…' if is_thinking else f'class="thought"><summary>{took}'
    return f'<details {head}</summary><div tabindex="0">{holder(part, "prose")}</div></details>'
