"""Finds the maths in Markdown. The browser draws it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

LONGEST_FORMULA = 4000
# In the parser's `env`: the first line of a paragraph with a formula that more text might still close.
UNDECIDED = "undecided"

ENVIRONMENTS = (
    r"(?:align(?:ed)?(?:at)?|gather(?:ed)?|equation|eqnarray|multline|split|array|[dr]?cases|(?:[pbBvV]|small)?matrix)"
)
OPENER = re.compile(rf"\$+|\\\[|\\\(|\\begin\{{{ENVIRONMENTS}\*?\}}")
CLOSERS = {"$": "$", "$$": "$$", r"\[": r"\]", r"\(": r"\)"}
CODE = r"(?<!`)(?P<ticks>`+)(?!`).+?(?<!`)(?P=ticks)(?!`)"
LANDMARK = re.compile(rf"(?P<code>{CODE})|(?P<opener>{OPENER.pattern})|\\.")
UNDERLINE = re.compile(r"=+|-+")


class Span(NamedTuple):
    """A stretch of a line that Markdown's marks mean nothing in."""

    start: int
    end: int
    is_code: bool = False
    unclosed: str = ""  # the opener of a formula that goes on past the line


def inline_rule(state: StateInline, silent: bool) -> bool:
    if not (found := OPENER.match(state.src, state.pos, state.posMax)):
        return False
    opener, end = found[0], _formula_end(state.src, found, state.posMax)
    if end is None and opener[0] != "$":
        return False
    if not silent:
        if end is None:
            state.pending += opener  # all of it, or its last dollar would open a formula
        else:
            token = state.push("inline_math" if opener in ("$", r"\(") else "display_math", "span", 0)
            token.content = _latex(state.src[state.pos : end], opener)
    state.pos = end or found.end()
    return True


def paragraph_rule(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A paragraph with a formula of several lines, which must not be taken for headings, lists or quotes."""
    line, has_formula = start, False
    while True:
        last = _last_line_of_formulas(state, line, end, paragraph=start)
        has_formula |= last > line
        line = last + 1
        if line >= end or _ends_paragraph(state, line, end):
            break
    if has_formula:
        state.push("paragraph_open", "p", 1).map = [start, line]
        inline = state.push("inline", "", 0)
        inline.content, inline.children = state.getLines(start, line, state.blkIndent, False).strip(), []
        state.push("paragraph_close", "p", -1)
        state.line = line
    return has_formula


def spans(line: str, position: int = 0) -> Iterator[Span]:
    """The code and the formulas in a line."""
    while found := LANDMARK.search(line, position):
        position = found.end()
        if found["code"]:
            yield Span(*found.span(), is_code=True)
        elif found["opener"]:
            if end := _formula_end(line, found, len(line)):
                position = end
                yield Span(found.start(), end)
            elif found[0] != "$" and not found[0].startswith("$$$"):
                yield Span(*found.span(), unclosed=found[0])


def line_text(state: StateBlock, line: int) -> str:
    return state.src[state.bMarks[line] + state.tShift[line] : state.eMarks[line]].rstrip()


def _latex(formula: str, opener: str) -> str:
    return formula[len(opener) : -len(opener)].strip() if opener in CLOSERS else formula


def _formula_end(text: str, opening: re.Match[str], limit: int) -> int | None:
    opener = opening[0]
    if opener.startswith("$$$"):
        return None
    end, _ = _find_closer(text, opener, opening.end(), limit)
    if end is None or not _latex(text[opening.start() : end], opener):
        return None
    inside = text[opening.end() : end - 1]
    before, after = text[max(0, opening.start() - 2) : opening.start()], text[end : end + 1]
    return None if "`" in inside or (opener == "$" and not _is_maths(before, inside, after)) else end


def _find_closer(text: str, opener: str, start: int, limit: int, depth: int = 1) -> tuple[int | None, int]:
    """Where the formula ends, if it does, and how many openers are still to be closed: a matrix may hold another."""
    closer = CLOSERS.get(opener) or opener.replace("begin", "end", 1)
    for found in re.compile(rf"{re.escape(closer)}|{re.escape(opener)}|\\.").finditer(text, start, limit):
        if found[0] == closer:
            depth -= 1
            if depth == 0:
                return found.end(), 0
        elif found[0] == opener:
            depth += 1
    return None, depth


def _is_maths(before: str, inside: str, after: str) -> bool:
    """Whether two single dollars hold a formula. They also mark prices, and variables in shells, PHP and Perl."""
    has_command = re.search(r"\\[A-Za-z]", inside) is not None
    if before[-1:].isdigit() or (after.isdigit() and not inside.startswith("\\")):
        return False
    if inside != inside.strip():  # "$ x + 1 $", but neither "5 $ or 6 $" nor two shell prompts
        is_padded = inside[0] == inside[-1] == " " and "\n" not in inside and not before[:1].isdigit()
        return is_padded and (has_command or not re.search(r"[A-Za-z]{3}|[^\x00-\x7f]|^\W*$", inside))
    if has_command:
        return True
    is_prose_between_prices = re.match(r"\d.* [A-Za-z]{2,} ", inside, re.DOTALL)
    # The second dollar begins a name in "$dir/$file" and "$USER$HOST", but not in "$n$th".
    is_variable = re.match(r"[A-Za-z_{(]", after) and re.search(r"^(\w{3}|\{|\(\w{2})|[^\w)}|]$", inside, re.ASCII)
    return not (is_prose_between_prices or is_variable)


def _last_line_of_formulas(state: StateBlock, line: int, end: int, paragraph: int) -> int:
    """The line itself, unless it leaves a formula open that a later line closes."""
    position = 0
    while True:
        unclosed = (span for span in spans(line_text(state, line), position) if span.unclosed)
        if not (span := next(unclosed, None)):
            return line
        line, position = _closing(state, line, span, end, paragraph) or (line, span.end)


def _closing(state: StateBlock, first: int, span: Span, end: int, paragraph: int) -> tuple[int, int] | None:
    """The line and the position at which a formula ends. An opener that is never closed must swallow nothing."""
    opener, opening_line = span.unclosed, line_text(state, first)
    least_indent = min(state.blkIndent, state.sCount[first])
    stands_alone, has_gap, depth = opening_line == opener, False, 1
    for line in range(first + 1, end + 1):
        if state.eMarks[line] >= len(state.src):
            state.env.setdefault(UNDECIDED, paragraph)
        if line == end or state.bMarks[line] - state.eMarks[first] > LONGEST_FORMULA:
            break
        if not (text := line_text(state, line)):
            has_gap = True
            if stands_alone:
                continue
            break
        if state.sCount[line] < least_indent or "`" in text or text.startswith("~~~"):
            break
        position, depth = _find_closer(text, opener, 0, len(text), depth)
        if position is not None:
            # Dollars look the same at both ends, so these might open another formula, or be a price range.
            is_doubtful = text != "$$" if has_gap else span.start > 0 and not text.startswith("$$")
            return None if opener == "$$" and is_doubtful else (line, position)
    return None


def _ends_paragraph(state: StateBlock, line: int, end: int) -> bool:
    if state.isEmpty(line):
        return True
    if state.is_code_block(line) or state.sCount[line] < 0:  # the latter continues a quote without its mark
        return False
    parent, state.parentType = state.parentType, "paragraph"
    begins_block = any(rule(state, line, end, True) for rule in state.md.block.ruler.getRules("paragraph"))
    state.parentType = parent
    return begins_block or UNDERLINE.fullmatch(line_text(state, line)) is not None
