"""Messages as HTML. Buttons name an action for the server, or a `data-local` one for page.js."""

from collections.abc import Mapping, Sequence
from html import escape

from specgui.events import Progress
from specgui.store.records import Figures, Outline, StoredMessage
from specgui.ui import lens
from specgui.ui.markup import Markup
from specgui.ui.parts import render_calls, render_parts, render_result

EXAMPLES = (
    "Explain how a heat pump can be more than 100% efficient.",
    "Write a Python function that checks whether a year is a leap year.",
    "Plan a picnic for six people, with a shopping list.",
    "Tell a short story about a robot who keeps bees.",
)
OUTCOMES = {"cancelled": "Stopped", "length": "Reached max_tokens", "unfinished": "Unfinished"}


def button(label: str, action: str, target: str | None = None, title: str = "", enabled: bool = True) -> str:
    described = f' title="{title}" aria-label="{title}"' if title else ""
    state = "" if enabled else " disabled"
    return f'<button data-action="{action}" data-id="{escape(target or "")}"{described}{state}>{label}</button>'


def render_alert(text: str) -> str:
    return f'<p class="alert" role="alert">{escape(text)}</p>' if text else ""


def render_welcome() -> str:
    examples = "".join(
        f'<button data-action="example" data-text="{escape(text)}">{escape(text)}</button>' for text in EXAMPLES
    )
    return (
        '<div class="welcome"><h2>What shall we talk about?</h2>'
        "<p>A small model guesses ahead, and the large one checks: the same reply, sooner.</p>"
        f'<div class="examples">{examples}</div></div>'
    )


def describe_figures(figures: Figures) -> str:
    parts = [f"First token {figures.time_to_first_token:.2f} s", f"{figures.tokens_per_second:.1f} tokens/s"]
    if figures.drafted:
        gain = 1 + figures.accepted / max(1, sum(figures.accepted_lengths.values()))
        parts += [f"{figures.accepted / figures.drafted:.0%} of drafts accepted", f"{gain:.1f} tokens a pass"]
    return " · ".join(parts)


def render_stats(figures: Figures | None) -> str:
    if not figures:
        return ""
    if not figures.context:  # a remote server need not say
        return f'<p class="summary"><span class="latest">{describe_figures(figures)}</span></p>'
    used = min(figures.context, figures.prompt_tokens + figures.completion_tokens)
    return (
        f'<p class="summary"><span class="latest">{describe_figures(figures)}</span>'
        f"<label>Context {used:,} of {figures.context:,} "
        f'<meter value="{used}" max="{figures.context}"></meter></label></p>'
    )


def render_reply(
    markup: Markup,
    reply: StoredMessage,
    with_lens: bool,
    is_live: bool = False,
    controls: Mapping[str, str] | None = None,
) -> str:
    """What the model wrote, alone. It is all that is drawn while a reply streams."""
    if with_lens and reply.marks and reply.recipe:
        tokens = lens.render_marks(reply.recipe.begun_reasoning + reply.recipe.begun, reply.marks)
        return tokens + lens.render_legend(reply.marks) + render_calls(markup, reply, controls or {})
    return render_parts(markup, reply, is_live, controls or {})


def render_live(markup: Markup, replies: Sequence[StoredMessage], with_lens: bool, reading: Progress | None) -> str:
    if not any(reply.content or reply.reasoning or reply.tool_calls or reply.marks for reply in replies):
        if reading and reading.place:
            return f'<p class="waiting" role="status">Waiting: you are number {reading.place} in the queue</p>'
        done = reading and reading.computed / reading.total
        bar = "" if done is None else f'<progress value="{done:.2f}"></progress> {done:.0%}'
        return f'<p class="waiting" role="status">Reading the prompt {bar}</p>'
    texts = (render_reply(markup, reply, with_lens, is_live=True) for reply in replies)
    articles = "".join(f'<article class="assistant">{text}</article>' for text in texts)
    return f'<div class="candidates">{articles}</div>' if len(replies) > 1 else articles


def render_messages(
    markup: Markup, messages: Sequence[StoredMessage], outline: Outline, with_lens: bool, controls: Mapping[str, str]
) -> list[str]:
    """`controls` are for the calls of the last reply."""
    last, tools, drawn = next((m for m in reversed(messages) if m.role == "assistant"), None), dict[str, str](), []
    for message in messages:
        tools |= {call.id: call.name for call in message.tool_calls}
        if message.role == "tool":
            result = render_result(message, tools.get(message.tool_call_id, ""))
            drawn.append(f'<article class="tool">{result}{_branches(message.id, outline)}</article>')
        else:
            drawn.append(_render_message(markup, message, outline, with_lens, controls if message is last else {}))
    return drawn


def _render_message(
    markup: Markup, message: StoredMessage, outline: Outline, with_lens: bool, controls: Mapping[str, str]
) -> str:
    actions = [
        _branches(message.id, outline),
        '<button data-local="copy">Copy</button><button data-local="edit">Edit</button>',
    ]
    if message.role == "user":
        files = "".join(
            f'<details class="file"><summary>{escape(file.name)}</summary>'
            f"<pre>{escape(file.text[:20_000])}</pre></details>"
            for file in message.attachments
        )
        body = f'<div class="bubble">{files}<div class="text">{markup.typed(message.content)}</div></div>'
    else:
        body = render_reply(markup, message, with_lens, controls=controls) + _footnotes(message, with_lens)
        actions.append(button("Regenerate", "regenerate", message.id))
        actions += [] if message.tool_calls else [button("Continue", "continue", message.id)]
        if message.recipe:
            actions.append(button("Replay", "replay", message.id, "Replay with the same settings and seed"))
            actions.append(button("Prompt", "prompt", message.id, "Show the exact prompt"))
    return (
        f'<article class="{message.role}" data-id="{escape(message.id)}" data-raw="{escape(message.content)}">'
        f'{body}<nav class="actions">{"".join(actions)}</nav></article>'
    )


def render_candidates(markup: Markup, replies: Sequence[StoredMessage], with_lens: bool) -> str:
    articles = (
        f'<article class="assistant">{render_reply(markup, reply, with_lens)}{_footnotes(reply, False)}'
        f"{button('Go on with this one', 'switch', reply.id)}</article>"
        for reply in replies
    )
    return f'<div class="candidates">{"".join(articles)}</div>'


def _branches(message: str, outline: Outline) -> str:
    siblings = outline.siblings(message)
    if len(siblings) == 1:
        return ""
    place = siblings.index(message)
    before = button("‹", "switch", siblings[place - 1], "Previous version", place > 0)
    after = button("›", "switch", siblings[(place + 1) % len(siblings)], "Next version", place + 1 < len(siblings))
    return f'<span class="branches">{before}{place + 1} / {len(siblings)}{after}</span>'


def _footnotes(reply: StoredMessage, with_lens: bool) -> str:
    if not (recipe := reply.recipe):
        return ""
    outcome = OUTCOMES.get(recipe.outcome)
    if recipe.outcome == "length" and not recipe.settings.get("max_tokens"):
        outcome = "Reached the length limit"
    parts = [outcome, describe_figures(recipe.figures) if recipe.figures else None]
    made = f"{recipe.model}\nDraft: {recipe.draft or 'none'}\n{recipe.backend}\nSeed {recipe.settings.get('seed')}"
    return (
        (lens.render_charts(recipe.figures) if with_lens and recipe.figures else "")
        + "".join(f'<p class="note">{escape(notice)}</p>' for notice in recipe.notices)
        + f'<p class="figures" data-tip="{escape(made)}">{" · ".join(filter(None, parts))}</p>'
    )
