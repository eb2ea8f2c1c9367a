"""The actions that move about in a conversation's tree, or prune it."""

from itertools import takewhile

from specgui.errors import InputError
from specgui.ui import composer
from specgui.ui.visit import Answer, Visit


def switch(visit: Visit, target: str) -> None:
    """To a message, or the root, and on down the branch that last showed there."""
    visit.require_idle()
    current = visit.store.last_shown_under(visit.begun().id, visit.message(target).id if target else None)
    visit.store.update(visit.chat, current=current, candidates=[])
    visit.prepared.write({"race": None})


def take_question_back(visit: Visit) -> None:
    """Step back before the last question, which returns to the box if that is empty. The branch is kept."""
    visit.require_idle()
    if not (asked := [message for message in visit.path(visit.begun().current) if message.role == "user"]):
        raise InputError("There is nothing to undo.")
    visit.store.update(visit.chat, current=asked[-1].parent, candidates=[])
    if not ((visit.prepared.get("message") or "").strip() or visit.prepared.under("chip")):
        composer.put_back(visit, asked[-1].content, asked[-1].attachments)


def delete_message(visit: Visit, target: str) -> Answer:
    """One of several versions goes with all that follows it. Any other goes alone, with its calls' results."""
    visit.require_idle()
    message, current, outline = visit.message(target), visit.begun().current, visit.store.outline(visit.chat)
    is_version, path = len(outline.siblings(target)) > 1, visit.path(current)
    if is_version:
        gone = outline.subtree(target)
    else:
        after = path[len(outline.path_to(target)) :] if target in outline.path_to(current) else []
        gone = [target, *(result.id for result in takewhile(lambda m: m.role == "tool", after))]
    restore = visit.store.delete_messages(visit.chat, gone, message.parent if current in gone else current)
    if is_version and current in gone:
        switch(visit, message.parent or "")
    said = "This version was deleted, with what followed it." if is_version and gone[1:] else "The message was deleted."
    return Answer(note=said, undo=visit.site.undoing.offer(visit.caller.visitor, restore))
