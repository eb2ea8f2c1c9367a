"""What a `Selection` makes of a chat for the model, and how it is told to the user."""

from collections.abc import Sequence

from specgui.retrieval.showing import as_shown
from specgui.runtime.output import describe_dropped
from specgui.store.records import Excerpt, Passage, Selection, StoredMessage, turn_starts

MOST_HEADINGS = 8  # in the line that lists them


def as_given(path: Sequence[StoredMessage], selection: Selection | None) -> Sequence[StoredMessage]:
    """Passages go with the latest question, so that what comes before it stays in the cache.

    Whole documents outlast their turns: they move to the start of the first that is kept, which is where they stood.
    A picture goes with its turn.
    """
    if not (selection and path):
        return path
    path = as_shown(path, selection.shown)
    starts, excerpts = turn_starts(path), {excerpt.digest: excerpt for excerpt in selection.excerpts}
    first = starts[min(selection.dropped_turns, len(starts) - 1)]
    present, given = {file.digest for message in path for file in message.attachments}, []
    for index, message in enumerate(path[first:], first):
        moved = [file for m in path[: first * (index == first)] for file in m.attachments if not file.is_picture]
        if index == starts[-1]:
            opening = "".join(quoted(one) for one in selection.excerpts if one.passages and one.digest in present)
        else:
            opening = "".join(f"File: {file.name}\n\n" for file in message.attachments if file.digest in excerpts)
        whole = [
            file.model_copy(update={"text": ""}) if file.digest in excerpts else file
            for file in (*moved, *message.attachments)
            if file.pictures or file.digest not in excerpts  # of one that gives passages, its scans stay
        ]
        given.append(message.model_copy(update={"attachments": whole, "content": opening + message.content}))
    return given


def labelled(passage: Passage) -> str:
    return f"[{passage.place}]\n{passage.text}\n\n"


def describe_excerpt(excerpt: Excerpt) -> str:
    count, share = len(excerpt.passages), f"{excerpt.share:.0%}" if excerpt.share >= 0.01 else "under 1%"
    if not count:
        return f"The model read nothing of {excerpt.name}: there was no room for it."
    how = "chosen to match the question" if excerpt.is_matched else "taken from across it"
    return (
        f"{excerpt.name} does not fit the context. The model was given {count} passage{'s' * (count > 1)} "
        f"({share} of it), {how}, and did not read the rest."
    )


def describe_turns(selection: Selection) -> list[str]:
    return [f"{describe_dropped(selection.dropped_turns)} The documents were kept."] if selection.dropped_turns else []


def places_of(excerpt: Excerpt) -> str:
    places = list(dict.fromkeys(passage.place for passage in excerpt.passages))
    for unit in ("page", "slide", "from line"):
        if len(places) > 1 and all(place.startswith(f"{unit} ") for place in places):
            return f"{unit}s " + ", ".join(place.removeprefix(f"{unit} ") for place in places)
    headings = [place.rpartition(" › ")[2] for place in places[:MOST_HEADINGS]]
    return "; ".join(headings) + f"; and {len(places) - MOST_HEADINGS} more" * (len(places) > MOST_HEADINGS)


def quoted(excerpt: Excerpt) -> str:
    passages = "".join(map(labelled, excerpt.passages)).rstrip()
    return f"File: {excerpt.name} (only these passages; the rest is not shown)\n```\n{passages}\n```\n\n"
