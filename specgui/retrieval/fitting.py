"""Decides what a reply is given of a chat with files: which go whole, which as passages, and which turns stay."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

from specgui.retrieval.counting import count_message, count_picture, count_prompt, count_text
from specgui.retrieval.passages import Chunk, passages_of, split
from specgui.retrieval.ranking import ranked
from specgui.retrieval.selection import as_given, labelled, quoted
from specgui.retrieval.showing import as_shown, choose_pictures, require_sight
from specgui.runtime.generator import Generator
from specgui.settings import Settings
from specgui.store.records import Attachment, Excerpt, Selection, Shown, StoredMessage, turn_starts
from specgui.text import prompts
from specgui.text.messages import Message

CHUNK_BYTES, SMALLEST_CHUNK_BYTES = 400, 24  # a few sentences, and a few words
MOST_SEARCHED = 12_000_000  # characters, which are indexed anew for each question
MOST_PASSAGE_TOKENS = 8192  # they are read anew for each question
LEAST_PASSAGE_SHARE = 1 / 8  # of the context, which whole files must leave if another file needs passages
FRAME_TOKENS = 128  # roughly, what the chat format and a file's label add to scanned pages

ForModel = Callable[[Sequence[StoredMessage]], Sequence[Message]]  # adds the system prompt, and any reply begun


def fit_files(
    path: Sequence[StoredMessage], for_model: ForModel, generator: Generator, settings: Settings, longest: int = 0
) -> Selection | None:
    """None if the chat goes to the generator as it is. `longest` is the longest context that could be loaded."""
    files = [file for message in path for file in message.attachments]
    shown = _fit_pictures(path, for_model, generator, settings) if any(file.pictures for file in files) else []
    selection = None
    if generator.context and not all(file.is_picture for file in files):
        selection = Fitting(as_shown(path, shown), for_model, generator, settings, longest).select()
    return (selection or Selection()).model_copy(update={"shown": shown}) if shown else selection


def _fit_pictures(
    path: Sequence[StoredMessage], for_model: ForModel, generator: Generator, settings: Settings
) -> list[Shown]:
    latest = path[turn_starts(path)[-1] :]
    require_sight(latest[0].attachments, generator)
    taken = sum(count_message(generator, message) for message in for_model([*map(_without_documents, latest)]))
    return choose_pictures(path, generator, _prompt_limit(generator, settings) or math.inf, taken + FRAME_TOKENS)


def _prompt_limit(generator: Generator, settings: Settings) -> int:
    """0 if the context is not known."""
    context = prompts.context_for(settings, generator.context)
    return context - prompts.room_for_reply(settings, context)


def _without_documents(message: StoredMessage) -> StoredMessage:
    return message.model_copy(update={"attachments": [file for file in message.attachments if file.is_picture]})


class Fitting:
    """Room goes first to the latest turn and its reply, then to whole files, to passages, and to earlier turns."""

    def __init__(
        self,
        path: Sequence[StoredMessage],
        for_model: ForModel,
        generator: Generator,
        settings: Settings,
        longest: int,
    ) -> None:
        self._path, self._for_model, self._generator, self._settings = path, for_model, generator, settings
        self._context = prompts.context_for(settings, generator.context)
        self._limit = _prompt_limit(generator, settings)
        self._longest, self._starts = max(longest, generator.context), turn_starts(path)
        self._droppable = len(self._starts) - 1 if settings.truncation == "auto" else 0
        self._files = {file.digest: file for message in path for file in message.attachments if file.text}
        scans = (scan for m in path for file in m.attachments if not file.is_picture for scan in file.pictures)
        self._scans_size = sum(count_picture(generator, scan.picture) for scan in scans)
        self._sizes = Counter[str]()  # the latest files come first, and of one message's the smallest
        for message in reversed(path):
            counts = ((count_text(generator, f.quoted, self._longest), f.digest) for f in message.attachments if f.text)
            for count, digest in sorted(counts):
                self._sizes[digest] += count
        bare = [_without_documents(message).message for message in path]
        self._turn_sizes = [
            sum(count_message(generator, message, self._longest) for message in bare[start:end])
            for start, end in pairwise([*self._starts, len(path)])
        ]

    def select(self) -> Selection | None:
        if sum(self._turn_sizes[self._droppable :]) >= self._context:
            return None  # the generator refuses it, and says why
        selection, room = Selection(dropped_turns=self._droppable), self._limit - self._sizes.total()
        # If it is the latest turn that takes the reply's room, cutting small files would not win it back.
        most = self._context - 1 if self._sizes.total() <= self._context * LEAST_PASSAGE_SHARE else self._limit
        if self._files and (self._sizes.total() > most or self._size(selection) > most):
            selection, room = self._with_excerpts()
        selection.dropped_turns = self._turns_to_drop(selection, room - self._scans_size)
        return selection if selection.excerpts or selection.dropped_turns else None

    def _with_excerpts(self) -> tuple[Selection, int]:
        """And the tokens that are left for turns."""
        none_whole = [Excerpt(name=file.label, digest=digest) for digest, file in self._files.items()]
        frame = self._size(Selection(excerpts=none_whole, dropped_turns=self._droppable))
        free, whole = self._limit - frame, set()
        for digest, size in self._sizes.items():
            if size <= free - LEAST_PASSAGE_SHARE * self._context:
                free -= size
                whole.add(digest)
        budget = min(2 * free // 3, self._context // 2, MOST_PASSAGE_TOKENS)  # a follow-up needs its earlier turns
        excerpts = self._excerpts([file for digest, file in self._files.items() if digest not in whole], budget)
        selection = Selection(excerpts=excerpts, context_needed=self._context_needed(frame))
        return selection, self._limit - sum(self._sizes[digest] for digest in whole) - budget

    def _context_needed(self, frame: int) -> int:
        earlier_turns, reply = sum(self._turn_sizes[: self._droppable]), self._settings.generate_window
        needed = (frame + self._sizes.total() + earlier_turns + reply) * (self._generator.context // self._context)
        return needed if needed <= self._longest else 0

    def _excerpts(self, files: Sequence[Attachment], budget: int) -> list[Excerpt]:
        excerpts = [Excerpt(name=file.label, digest=file.digest) for file in files]
        chunks = _chunks_of(files, budget)
        # What was said before the latest file came is not about it.
        since = max(index for index, message in enumerate(self._path) if any(f.text for f in message.attachments))
        earlier = [m for m in self._path[since : self._starts[-1]] if m.role != "tool" and not m.tool_calls]
        named = [(file.name, own) for file, own in zip(files, chunks, strict=True)]
        order, matched = ranked(named, self._path[self._starts[-1]].content, earlier)
        chosen: list[dict[int, Chunk]] = [{} for _ in files]
        for index, number in order:
            if number in chosen[index]:
                continue
            (alone,) = passages_of({number: chunks[index][number]})
            frame = "" if chosen[index] else quoted(excerpts[index])
            if (budget := budget - count_text(self._generator, frame + labelled(alone))) < 0:
                break
            chosen[index][number] = chunks[index][number]
            excerpts[index].is_matched |= (index, number) in matched
        for excerpt, file, own in zip(excerpts, files, chosen, strict=True):
            excerpt.passages = passages_of(own)
            excerpt.share = sum(len(chunk.text) for chunk in own.values()) / max(1, len(file.text))
        return excerpts

    def _turns_to_drop(self, selection: Selection, room: int) -> int:
        """`room` does not depend on which passages matched, so the cut stays put from one question to the next."""
        for dropped in prompts.steady_cuts(self._turn_sizes, max(1, room)) if self._droppable else ():
            if self._size(selection.model_copy(update={"dropped_turns": dropped})) <= self._limit:
                return dropped
        return self._droppable

    def _size(self, selection: Selection) -> int:
        # A question may be only a file, and without that it would be refused as empty.
        given = [
            message.model_copy(update={"content": "?"}) if _is_blank_question(message) else message
            for message in as_given(self._path, selection)
        ]
        return count_prompt(self._generator, self._for_model(given), self._settings)


def _is_blank_question(message: StoredMessage) -> bool:
    return message.role == "user" and not (message.attachments or message.content.strip())


def _chunks_of(files: Sequence[Attachment], budget: int) -> list[list[Chunk]]:
    """In a small context they shrink, so that several files can each have one. The latest files are searched first."""
    size = max(SMALLEST_CHUNK_BYTES, min(CHUNK_BYTES, budget // (2 * min(len(files), 4) + 1)))
    totals = reversed(list(accumulate(len(file.text) for file in reversed(files))))
    return [split(file, size) if total <= MOST_SEARCHED else [] for file, total in zip(files, totals, strict=True)]
