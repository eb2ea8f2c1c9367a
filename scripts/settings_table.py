#!/usr/bin/env python3
"""Rewrites the tables in docs/settings.md from the schema."""

import json
from pathlib import Path

from specgui.settings import ModelOptions, Schema, ServerOptions, Settings

PAGE = Path(__file__).resolve().parent.parent / "docs/settings.md"
MARK = "<!-- The rest is written by scripts/settings_table.py. -->\n"


def table(title: str, schema: type[Schema]) -> str:
    rows = [f"\n## {title}\n", "| Name | Default | Allowed | Meaning |", "|---|---|---|---|"]
    for name, field in schema.describe().items():
        default = "" if field.default is None else f"`{json.dumps(field.default)}`"
        rows.append(f"| `{name}` | {default} | {field.allowed} | {field.help} |")
    return "\n".join(rows) + "\n"


def main() -> None:
    tables = table("Generation", Settings) + table("Model", ModelOptions) + table("Server", ServerOptions)
    PAGE.write_text(PAGE.read_text("utf-8").partition(MARK)[0] + MARK + tables, "utf-8")


if __name__ == "__main__":
    main()
