"""Markdown tables as models write them. GitHub's rule cuts a cell at a pipe in maths, and drops surplus cells."""

import re
from itertools import pairwise

from markdown_it.rules_block import StateBlock

from specgui.ui.formulas import line_text, spans

DIVIDER = re.compile(r"(?!- )\|?[ \t]*:?-+:?[ \t]*(\|[ \t]*:?-+:?[ \t]*)*\|?")
ALIGNMENTS = {(True, False): "left", (True, True): "center", (False, True): "right"}
PIPE = re.compile(r"(?<!\\)\|")


def table_rule(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    if start + 1 >= end or "|" not in (header := line_text(state, start)) or not _is_inside(state, start + 1):
        return False
    if not DIVIDER.fullmatch(divider := line_text(state, start + 1)):
        return False
    alignments = [ALIGNMENTS.get((dashes[0] == ":", dashes[-1] == ":")) for dashes in re.findall("[-:]+", divider)]
    if len(titles := _cells(header, len(alignments))) != len(alignments):
        return False
    if silent:
        return True

    parent, state.parentType = state.parentType, "table"
    table = state.push("table_open", "table", 1)
    table.attrs = {"tabindex": "0"}  # so that a keyboard can scroll it
    state.push("thead_open", "thead", 1)
    _push_row(state, start, "th", titles, alignments)
    state.push("thead_close", "thead", -1)
    state.push("tbody_open", "tbody", 1)
    line = start + 2
    while line < end and _is_row(state, line, end):
        _push_row(state, line, "td", _cells(line_text(state, line), len(alignments)), alignments)
        line += 1
    state.push("tbody_close", "tbody", -1)
    state.push("table_close", "table", -1)
    table.map, state.line, state.parentType = [start, line], line, parent
    return True


def _is_inside(state: StateBlock, line: int) -> bool:
    return state.sCount[line] >= state.blkIndent and not state.is_code_block(line)


def _is_row(state: StateBlock, line: int, end: int) -> bool:
    if state.isEmpty(line) or not _is_inside(state, line):
        return False
    return not any(rule(state, line, end, True) for rule in state.md.block.ruler.getRules("blockquote"))


def _cells(row: str, columns: int) -> list[str]:
    pipes = [found.start() for found in PIPE.finditer(row)]
    sheltered = {position for span in spans(row) for position in range(span.start, span.end)}
    cells = _split(row, [position for position in pipes if position not in sheltered])
    # Dollars or backticks in different cells can look like a pair.
    if len(cells) < columns and len(at_every_pipe := _split(row, pipes)) == columns:
        cells = at_every_pipe
    return [_unescaped(cell.strip()) for cell in cells]


def _split(row: str, pipes: list[int]) -> list[str]:
    cells = [row[before + 1 : after] for before, after in pairwise([-1, *pipes, len(row)])]
    return cells[0 if cells[0] else 1 : None if cells[-1] else -1]


def _unescaped(cell: str) -> str:
    """In code, \\| stands for a pipe. In maths it is a norm's bars, and in text the usual escapes see to it."""
    if r"\|" not in cell:
        return cell
    for span in reversed([span for span in spans(cell) if span.is_code]):
        cell = cell[: span.start] + cell[span.start : span.end].replace(r"\|", "|") + cell[span.end :]
    return cell


def _push_row(state: StateBlock, line: int, tag: str, cells: list[str], alignments: list[str | None]) -> None:
    last = len(alignments) - 1
    cells = [*cells[:last], *[""] * (last - len(cells)), " | ".join(cells[last:])]
    state.push("tr_open", "tr", 1).map = [line, line + 1]
    for cell, alignment in zip(cells, alignments, strict=True):
        opening = state.push(f"{tag}_open", tag, 1)
        if alignment:
            opening.attrs["style"] = f"text-align:{alignment}"
        inline = state.push("inline", "", 0)
        inline.content, inline.children = cell, []
        state.push(f"{tag}_close", tag, -1)
    state.push("tr_close", "tr", -1)
