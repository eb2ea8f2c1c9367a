"""The lens: where each token came from, and where the time went."""

import json
from collections.abc import Sequence
from html import escape
from itertools import accumulate

from specgui.store.records import Figures, Mark, StoredMessage
from specgui.text.messages import Message
from specgui.ui.elements import button

ORIGINS = {
    "draft": "From the draft model",
    "lookup": "From lookup",
    "grammar": "Forced by the format",
    "target": "Written by the model",
}
LONGEST_BAR = 8  # longer runs share the histogram's last bar


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else "(end of turn)"


def _tip(mark: Mark) -> str:
    lines = [ORIGINS[mark.origin] + ("" if mark.probability is None else f", probability {mark.probability:.1%}")]
    lines += [f"{probability:>6.1%}  {_quoted(text)}" for text, probability in mark.alternatives]
    if mark.rejected is not None:
        lines.append(f"Rejected guess: {_quoted(mark.rejected)}")
    return "\n".join(lines)


def marks_up_to(marks: Sequence[Mark], begun: Message) -> list[Mark]:
    """Those that spell what a reply goes on from, without its end token. Empty if they do not spell it."""
    spelled, last = "".join(mark.text for mark in marks), begun.text or begun.reasoning
    if (start := spelled.rfind(last)) < 0:
        return []
    starts, end = accumulate((len(mark.text) for mark in marks), initial=0), start + len(last)
    kept = ((mark, end - at) for mark, at in zip(marks, starts, strict=False) if at < end)
    return [mark.model_copy(update={"text": mark.text[:room]}) for mark, room in kept]


def carried_marks(reply: StoredMessage) -> list[Mark]:
    """Those that a finished reply took over from the one that it went on from."""
    figures = reply.recipe and reply.recipe.figures
    return reply.marks[: max(0, len(reply.marks) - figures.completion_tokens)] if figures else []


def render_tokens(reply: StoredMessage, known: Sequence[str] = ()) -> list[str]:
    """`known` are an earlier result for this reply, which has grown since."""
    if not known and (recipe := reply.recipe):
        spelled = "".join(mark.text for mark in reply.marks)
        is_spelled = carried_marks(reply) if recipe.figures else recipe.begun in spelled
        begun = "" if is_spelled else recipe.begun_reasoning + recipe.begun
        known = [f'<span class="given" data-tip="Given to the model, which went on from it">{escape(begun)}</span>']
    new = reply.marks[max(0, len(known) - 1) :]
    return [*known, *(f'<span class="{m.origin}" data-tip="{escape(_tip(m))}">{escape(m.text)}</span>' for m in new)]


def render_legend(marks: Sequence[Mark]) -> str:
    keys = (
        f'<span class="{origin}">{label}: {sum(mark.origin == origin for mark in marks)}</span>'
        for origin, label in ORIGINS.items()
        if origin != "grammar" or any(mark.origin == origin for mark in marks)
    )
    return f'<div class="legend">{"".join(keys)}</div>'


def render_charts(figures: Figures) -> str:
    counts = [0] * (LONGEST_BAR + 1)
    for length, passes in figures.accepted_lengths.items():
        counts[max(0, min(length, LONGEST_BAR))] += passes
    bars = "".join(
        f'<div><small>{count or ""}</small><i style="height:{44 * count / max(1, *counts):.0f}px"></i>'
        f"<small>{length}{'+' if length == LONGEST_BAR else ''}</small></div>"
        for length, count in enumerate(counts)
    )
    times = {
        "Reading the prompt": figures.time_to_first_token,
        "Guessing": figures.draft_seconds,
        "Model passes": figures.target_seconds,
        "Sampling and other": max(0, figures.decoding_seconds - figures.draft_seconds - figures.target_seconds),
    }
    rows = "".join(
        f'<span>{label}</span><i style="width:{100 * seconds / max(1e-9, *times.values()):.0f}%"></i>'
        f"<span>{seconds:.2f} s</span>"
        for label, seconds in times.items()
    )
    return (
        f'<div class="charts"><figure><figcaption>Guesses accepted in a pass</figcaption>'
        f'<div class="histogram">{bars}</div></figure>'
        f'<figure><figcaption>Where the time went</figcaption><div class="times">{rows}</div></figure></div>'
    )


def render_prompt(tokens: Sequence[tuple[int, str]]) -> str:
    spans = "".join(f'<span data-tip="Token {token}">{escape(text)}</span>' for token, text in tokens)
    return (
        f'<section class="card prompt"><header><b>The exact prompt, {len(tokens):,} tokens</b>'
        f"{button('Close', '@prompt', as_icon='close')}</header>"
        f'<div class="tokens" tabindex="0">{spans}</div></section>'
    )
