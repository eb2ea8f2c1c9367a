"""How fast a reply was, and how full the context is."""

from collections.abc import Sequence
from html import escape

from specgui.store.records import Figures

LEAST_GAIN = 1.1  # the estimate is not good enough to claim less


def render_line(figures: Figures, details: Sequence[str] = (), attributes: str = "") -> str:
    """What a user cares about, which opens to the rest."""
    head = f"<b>{figures.tokens_per_second:.1f} tokens/s</b>"
    facts = [f"First token {figures.time_to_first_token:.2f} s", f"{figures.completion_tokens:,} tokens"]
    if figures.drafted:
        in_a_pass = 1 + figures.accepted / max(1, sum(figures.accepted_lengths.values()))
        facts += [f"{figures.accepted / figures.drafted:.0%} of drafts accepted", f"{in_a_pass:.1f} tokens a pass"]
        if (plain := figures.extra("plain_seconds")) and figures.decoding_seconds:
            gain = plain / figures.decoding_seconds
            sooner = f'<b class="gain">{gain:.1f}× sooner</b>' if gain >= LEAST_GAIN else "no sooner"
            head += f" · {sooner} than plain (estimate)"
            facts.append(f"{figures.decoding_seconds:.1f} s, where plain decoding would take about {plain:.1f} s")
    lines = "".join(f"<p>{escape(line)}</p>" for line in (" · ".join(facts), *details))
    return f'<details class="figures"{attributes}><summary>{head}</summary>{lines}</details>'


def render_context(figures: Figures | None) -> list[str]:
    if not (figures and figures.context > 0):  # a remote server need not say
        return []
    used = min(figures.context, figures.prompt_tokens + figures.completion_tokens)
    return [
        f'<span class="context" title="Tokens of the context that this chat uses"><span>Context {used:,} of '
        f'{figures.context:,}</span><span class="bar"><i style="width:{used / figures.context:.1%}"></i></span></span>'
    ]
