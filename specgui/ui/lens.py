"""The lens: where each token came from, and where the time went."""

import json
from collections.abc import Sequence
from html import escape

from specgui.store.records import Figures, Mark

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


def render_marks(begun: str, marks: Sequence[Mark]) -> str:
    spans = (f'<span class="{m.origin}" data-tip="{escape(_tip(m))}">{escape(m.text)}</span>' for m in marks)
    return f'<div class="tokens">{escape(begun)}{"".join(spans)}</div>'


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
    decoding = (figures.completion_tokens - 1) / figures.tokens_per_second if figures.tokens_per_second else 0
    times = {
        "Reading the prompt": figures.time_to_first_token,
        "Guessing": figures.draft_seconds,
        "Model passes": figures.target_seconds,
        "Sampling and other": max(0, decoding - figures.draft_seconds - figures.target_seconds),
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
        f'<button data-action="dismiss">Close</button></header><div class="tokens">{spans}</div></section>'
    )
