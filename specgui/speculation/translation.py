"""Lets a draft with another vocabulary guess for the target. The two meet in the bytes of the text.

Here a *token* is the target's, and a *piece* is the draft's. Either may span several of the other.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from specgui.cache.slots import SlotPool
from specgui.sampling.filters import Floats
from specgui.speculation.draft_lane import Draft, DraftLane
from specgui.speculation.drafter import Guess, Guesses, Outcome, Path, Request

# A model seldom writes two tokens that its tokenizer would have joined. After ".", a line break is unlikely, because
# it would have written ".\n".
UNUSUAL_SPLIT = 0.05
LEAST_SHARE = 0.004  # a path that is less likely is not worth tokenizing
REREAD = 3  # pieces: an unfinished character may have that many
IN_THE_RUNNING = 8  # logits below the best


class Vocabulary(NamedTuple):
    texts: Sequence[bytes]  # for each of the model's ids; empty for a special token
    ids: Mapping[bytes, int]
    encode: Callable[[bytes], list[int]]  # exactly, as in the middle of a text
    ends: Sequence[int]  # the first is the one that closes a turn

    def decode(self, ids: Sequence[int]) -> bytes:
        return b"".join(self.texts[each] for each in ids)

    def opener(self, text: bytes) -> int:
        """The longest entry that the text starts with."""
        return next((self.ids[text[:end]] for end in range(len(text), 0, -1) if text[:end] in self.ids), 0)


class Translator:
    def __init__(self, target: Vocabulary, draft: Vocabulary) -> None:
        self.target, self.draft = target, draft
        self.first_tokens = np.array([target.opener(text) for text in draft.texts], np.int32)
        if target.ends:
            self.first_tokens[list(draft.ends)] = target.ends[0]
        self._first_places = self.first_tokens.astype(np.intp)  # or NumPy would convert them at each use
        self._spaced = [(piece, text) for piece, text in enumerate(draft.texts) if text[:1].isspace()]
        self._blank = [(piece, text) for piece, text in self._spaced if text.isspace()]

    def going_on_from(self, white_space: bytes) -> Floats:
        """A bias that leaves only the pieces that agree with this beginning."""
        bias, entries = np.full(len(self.draft.texts), -np.inf, np.float32), self._blank
        if white_space == b" ":  # most words start with that
            entries = self._spaced
        bias[[piece for piece, text in entries if text.startswith(white_space) or white_space.startswith(text)]] = 0
        return bias

    def logits_by_piece(self, logits: Floats) -> Floats:
        """A piece is as likely as the best token that starts with it."""
        by_piece, likely = logits.take(self._first_places), np.flatnonzero(logits > logits.max() - IN_THE_RUNNING)
        for token in likely[np.argsort(-logits[likely])[:32]].tolist():
            if text := self.target.texts[token]:
                piece = self.draft.opener(text)
                by_piece[piece] = max(by_piece[piece], logits[token])
        return by_piece


class Reading(NamedTuple):
    """What a path of pieces comes to."""

    tokens: Path
    plausibility: float = 1


class TranslatedLane(DraftLane):
    """The chat in the draft's own format, and the reply in its own pieces.

    White space at the end is held back, and the draft writes it again. Its pieces often join a line break to the
    indent that follows, so it could not guess that once it had read the break alone.
    """

    def __init__(self, pool: SlotPool, request: Request, translator: Translator, view: int) -> None:
        self._translator, self._target, self._draft = translator, translator.target, translator.draft
        history, start = request.sampler.history, len(request.sampler.history) - request.sampler.position
        prompt = request.draft_prompt or self._spell(history[:start], view)
        super().__init__(pool, request, [*prompt, *self._spell(history[start:-1], view)] or [0], view)
        self._held_back = b""
        self._readings: dict[Path, Reading] = {}
        self._append(history[-1:])

    def _spell(self, tokens: Sequence[int], view: int) -> list[int]:
        ends = [tokens] if len(tokens) < 4 * view else [tokens[: 2 * view], tokens[-2 * view :]]
        return [piece for end in ends for piece in self._draft.encode(self._target.decode(end))]

    def _append(self, written: Sequence[int]) -> None:
        """The last pieces are encoded again with what follows them, since they may be the start of a longer one."""
        start = len(self.tokens) - len(list(takewhile(self._draft.texts.__getitem__, self.tokens[: -1 - REREAD : -1])))
        pieces = self._draft.encode(
            self._draft.decode(self.tokens[start:]) + self._held_back + self._target.decode(written)
        )
        is_blank = start + len(pieces) > 1 and self._draft.decode(pieces[-1:]).isspace()
        self._held_back = self._draft.texts[pieces.pop()] if is_blank else b""
        unchanged = start + len(os.path.commonprefix([self.tokens[start:].tolist(), pieces]))
        del self.tokens[start:]
        self.tokens.extend(pieces)
        self.release(min(unchanged, len(self.tokens) - 1))

    def prepare(self, draft: Draft) -> None:
        self._readings, self._last_token = {(): Reading(())}, self._history[-1]
        draft.noise_ids, draft.advance = self._translator.first_tokens, lambda path: len(self._read(path).tokens)
        draft.bias = None if draft.bias is None else draft.bias[self._translator.first_tokens]
        draft.hints = draft.hints and partial(self._hints, draft.hints)
        if self._held_back:
            draft.opening_bias = self._translator.going_on_from(self._held_back)

    def guesses_for_target(self, draft: Draft) -> Guesses:
        """The chance of a path of tokens is that of all the paths of pieces whose text starts with those tokens."""
        shares, waiting = defaultdict[Path, float](float), list[tuple[Path, float]]([((), 1)])
        while waiting:
            path, share = waiting.pop()
            children = [((*path, guess.token), share * guess.confidence) for guess in draft.after(path)]
            waiting += (children := [child for child in children if child[1] > LEAST_SHARE])
            tokens, plausibility = self._read(path)
            for length in range(len(tokens) + 1):
                shares[tokens[:length]] += max(0, share - sum(part for _, part in children)) * plausibility
        guesses = defaultdict[Path, list[Guess]](list)
        for tokens, share in sorted(shares.items(), key=lambda item: -item[1]):
            if tokens and share:
                guesses[tokens[:-1]].append(Guess(tokens[-1], min(1, share / shares[tokens[:-1]])))
        return lambda tokens: guesses.get(tokens, ())

    def verdicts(self, outcome: Outcome, read: Container[Path]) -> Iterator[tuple[Path, Floats]]:
        rows = {tokens: row for row, tokens in enumerate(outcome.checked)}
        for path, (tokens, plausibility) in self._readings.items():
            if path in read and tokens in rows and plausibility == 1 and (tokens or not self._held_back):
                yield path, self._translator.logits_by_piece(outcome.logits(rows[tokens]))

    def _hints(self, hints: Guesses, path: Path) -> list[Guess]:
        """Only as far as each hinted token is one piece."""
        if self._held_back and not self._read(path).tokens:
            return []
        hinted = [
            (self._draft.ids.get(self._target.texts[each.token]), each) for each in hints(self._read(path).tokens)
        ]
        return [each._replace(token=piece) for piece, each in hinted if piece is not None]

    def _read(self, path: Path) -> Reading:
        if path not in self._readings:
            self._readings[path] = self._tokenize(path)
        return self._readings[path]

    def _tokenize(self, path: Path) -> Reading:
        for place, piece in enumerate(path):
            if not self._draft.texts[piece]:  # nothing follows a special token
                reading, end = self._read(path[:place]), self._target.ends[:1] if piece in self._draft.ends else ()
                return reading._replace(tokens=(*reading.tokens, *end))
        text = self._draft.decode(path)
        if not text.startswith(self._held_back):
            return Reading((), self._held_back.startswith(text))
        before, text = self._target.texts[self._last_token], text[len(self._held_back) :]
        tokens = self._target.encode(before + text)
        if not before or self._target.decode(tokens[:1]) == before:
            return Reading(tuple(tokens[bool(before) :]))
        return Reading(tuple(self._target.encode(text)), UNUSUAL_SPLIT)
