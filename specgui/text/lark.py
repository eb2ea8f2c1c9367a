"""Writes a grammar in llguidance's Lark, a rule at a time. Each method returns what stands for its rule in others."""

import json
import re
from collections.abc import Mapping
from typing import Any

from specgui.text.syntax import BLANK, CALL_ID

_BLANK = f"[{json.dumps(BLANK)[1:-1]}]"
TERMINALS = f"""TEXT: /(?s:.*)/
SPACE: /{_BLANK}{{1,2}}/
SPACES: /{_BLANK}+/
CALL_ID: /[A-Za-z0-9]{{9}}/
KEY: /[A-Za-z0-9_.$-]{{1,128}}/
"""


class Lark:
    def __init__(self, specials: Mapping[str, int]) -> None:
        self._references = {name: f"<[{token}]>" for name, token in specials.items()} | {CALL_ID: "CALL_ID"}
        self._pattern = re.compile(f"({'|'.join(map(re.escape, sorted(self._references, key=len, reverse=True)))})")
        self._lines: list[str] = []
        self._names: dict[tuple[str, str, str], str] = {}

    def text(self, start: str) -> str:
        return f"start: {start}\n{TERMINALS}" + "\n".join(self._lines)

    def rule(self, body: str) -> str:
        return self._define("rule", "", body)

    def terminal(self, body: str) -> str:
        return self._define("WORD", "", body)

    def reserve(self) -> str:
        """A name for a rule that may refer to itself. `fill` gives it its body."""
        self._lines.append("")
        return f"rule{len(self._lines)}"

    def fill(self, name: str, body: str) -> str:
        self._lines[int(name.removeprefix("rule")) - 1] = f"{name}: {body}"
        return name

    def json(self, schema: Mapping[str, Any]) -> str:
        return self.rule(f"%json {json.dumps(schema)}")

    def literal(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""

    def spelled(self, marker: str) -> str:
        parts = enumerate(self._pattern.split(marker))
        return " ".join(self._references[part] if index % 2 else self.literal(part) for index, part in parts)

    def until(self, marker: str) -> str:
        """Any text, up to and with the marker's first occurrence."""
        return self._after("TEXT", marker)

    def at_start(self, marker: str, is_exact: bool) -> str:
        """It wins over any other reading of the same text."""
        return self._after("SPACE?" if is_exact else "SPACES?", marker)

    def _after(self, before: str, marker: str) -> str:
        text = self._pattern.split(marker)[0]
        first = self._define("rule", "[lazy]", f"{before} {self.literal(text)}") if text else before
        return f"{first} {self.spelled(marker[len(text) :])}"

    def _define(self, kind: str, options: str, body: str) -> str:
        if (kind, options, body) not in self._names:
            name = self._names[kind, options, body] = f"{kind}{len(self._lines) + 1}"
            self._lines.append(f"{name}{options}: {body}")
        return self._names[kind, options, body]
