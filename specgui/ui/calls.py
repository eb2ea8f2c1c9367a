"""Where a conversation's tool calls stand. Nothing waits on a thread for Allow: it is all read from the messages."""

from collections.abc import Sequence
from itertools import takewhile

from specgui.serving.toolbox import Toolbox
from specgui.store.records import Call, StoredMessage
from specgui.ui.elements import Parts, button

MOST_ROUNDS = 8  # of calls for one question. Then the model must answer
DENIED = "The user did not allow this call."
UNFINISHED = "This call was begun, and no result came."
LAST_ROUND = f"The model has had {MOST_ROUNDS} rounds of calls for this question, so it was given no tools this time."


def unanswered(path: Sequence[StoredMessage]) -> dict[str, Call]:
    """Those at the end of the path, each under a key that a button can send."""
    results = [*takewhile(lambda message: message.role == "tool", reversed(path))]
    answered = {result.tool_call_id for result in results}
    return {
        f"{reply.id}:{index}": call
        for reply in path[: len(path) - len(results)][-1:]
        for index, call in enumerate(reply.whole_calls)
        if call.id not in answered
    }


def rounds(path: Sequence[StoredMessage]) -> int:
    return sum(bool(message.tool_calls) for message in takewhile(lambda m: m.role != "user", reversed(path)))


def render_approvals(path: Sequence[StoredMessage], toolbox: Toolbox | None) -> Parts:
    parts = {}
    for key, call in unanswered(path).items():
        can_run = toolbox and toolbox.has(call.name)
        offer = button("Allow", "allow", key) if can_run else "<span>Nothing here runs this tool.</span>"
        parts[f"{key.partition(':')[0]}/call/{call.id}"] = [
            f'<p class="approval">{offer}{button("Deny", "deny", key)}</p>'
        ]
    return parts


def shortened(result: str, context: int) -> str:
    """To about a third of the context, or the chat could not go on."""
    most = context or 32_768
    return result if len(result) <= most else f"{result[:most]}\n[{len(result) - most:,} more characters were cut.]"
