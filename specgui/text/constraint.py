"""Holds a reply to its grammar and its thinking budget, through llguidance.

llguidance limits the work between one mask and the next. So a matcher that goes on for long must be asked for masks,
even where nothing reads them.
"""

import os
import time
from collections.abc import Callable, Sequence
from functools import wraps
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from specgui.errors import InputError, SpecguiError
from specgui.text.grammar import LIMITS
from specgui.text.parser import ReplyParser
from specgui.text.tokenizer import Tokenizer

SPECIAL_MARK = b"\xff"  # starts a special token in llguidance's text

Method = TypeVar("Method", bound=Callable[..., Any])


def token_trie(tokenizer: Tokenizer, vocabulary: int) -> LLTokenizer:
    """Its end token lies past the vocabulary, since each request has end tokens of its own."""
    pieces = [tokenizer.piece(token) for token in range(vocabulary)] + [b""]
    specials = [token for token, piece in enumerate(pieces) if not piece]
    for token in specials:
        pieces[token] = tokenizer.special_names.get(token, b"<unused %d>" % token)

    class Described(SimpleNamespace):
        __call__ = staticmethod(tokenizer.encode_bytes)

    described = Described(tokens=pieces, special_token_ids=specials, eos_token_id=vocabulary, bos_token_id=None)
    return LLTokenizer(TokenizerWrapper(described), slices=LLTokenizer.json_slices())


def start_matcher(trie: LLTokenizer, grammar: str, begun: Sequence[int]) -> LLMatcher:
    matcher = LLMatcher(trie, grammar, log_level=0, limits=LIMITS)
    if matcher.is_error():
        raise InputError(f"The format cannot be enforced with this model: {matcher.get_error()[:300]}. Simplify it.")
    for token in begun:
        matcher.compute_bitmask()
        if not matcher.try_consume_tokens([token]):
            raise InputError("The reply that is to be continued does not fit the format or the tools. Start a new one.")
    return matcher


def _timed(method: Method) -> Method:
    @wraps(method)
    def timed(self: "GrammarConstraint", *arguments: Any) -> Any:
        started, result = time.perf_counter(), method(self, *arguments)
        self.seconds += time.perf_counter() - started
        return result

    return timed  # type: ignore[return-value]


class GrammarConstraint:
    """The sampler's `Constraint`. `parser` is given each token after this is, and says when the model is thinking."""

    def __init__(
        self,
        matcher: LLMatcher,
        parser: ReplyParser,
        ends: frozenset[int],
        vocabulary: int,
        encode: Callable[[bytes], list[int]],
        budget: int | None,
        closing: Sequence[int],
    ) -> None:
        self.seconds, self._encode = 0.0, encode
        self._matcher, self._parser, self._ends, self._vocabulary = matcher, parser, ends, vocabulary
        self._budget, self._closing, self._owed = budget, list(closing), list[int]()
        # Guesses are tried on a copy, so that not even the limits on llguidance's work can depend on them.
        self._scout, self._scouted, self._unseen = matcher.deep_copy(), tuple[int, ...](), list[int]()

    @_timed
    def permits(self, token: int) -> bool:
        if owed := self._owed_token():
            return token == owed[0]
        bits = self._matcher.compute_bitmask()
        return self._matcher.is_accepting() if token in self._ends else bool(bits[token >> 3] >> (token & 7) & 1)

    @_timed
    def mask(self) -> NDArray[np.bool_]:
        if owed := self._owed_token():
            return np.arange(self._vocabulary) == owed[0]
        words = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(words, count=self._vocabulary, bitorder="little").view(bool)
        allowed[list(self._ends)] = self._matcher.is_accepting()
        if self._matcher.is_error() or not allowed.any():
            cause = self._matcher.get_error()[:200] or "no token of this model fits"
            raise SpecguiError(f"The format could not be enforced from here on ({cause}). Simplify it.")
        return allowed

    @_timed
    def commit(self, token: int) -> None:
        del self._owed[:1]
        if token not in self._ends:
            self._matcher.consume_token(token)
            self._unseen.append(token)

    @property
    def is_strict(self) -> bool:
        return self._parser.is_constrained

    @_timed
    def forced_after(self, path: tuple[int, ...]) -> Sequence[int]:
        if not self._go_to(path) or self._scout.is_stopped():
            return ()
        return self._scout.compute_ff_tokens()

    @_timed
    def likely_after(self, path: tuple[int, ...]) -> Sequence[int]:
        text = self._scout.compute_ff_bytes() if self._go_to(path) and not self._scout.is_stopped() else b""
        return self._encode(text)[:1] if text and SPECIAL_MARK not in text else ()

    @_timed
    def legal_after(self, path: tuple[int, ...], tokens: Sequence[int]) -> list[bool]:
        is_there = self._go_to(path)
        return [is_there and self._is_legal(token) for token in tokens]

    def _is_legal(self, token: int) -> bool:
        if token in self._ends:
            return self._scout.is_accepting()
        return token < self._vocabulary and self._scout.validate_tokens([token]) == 1

    def _go_to(self, path: tuple[int, ...]) -> bool:
        """Moves the scout, and says whether it got there."""
        if self._unseen:
            self._scout.rollback(len(self._scouted))
            if not self._scout.consume_tokens(self._unseen):
                self._scout = self._matcher.deep_copy()
            self._scout.compute_bitmask()
            self._scouted, self._unseen = (), []
        if path != self._scouted and self._ends.isdisjoint(path):
            shared = len(os.path.commonprefix([path, self._scouted]))
            self._scout.rollback(len(self._scouted) - shared)
            self._scouted = path[: shared + self._scout.try_consume_tokens(list(path[shared:]))]
        return path == self._scouted

    def _owed_token(self) -> list[int]:
        """Once the budget is spent, the tokens that close the thinking. They wait for the end of a character."""
        is_spent = self._budget is not None and self._parser.thought_tokens >= self._budget
        if (
            is_spent
            and self._parser.place == "thinking"
            and self._matcher.validate_tokens(self._closing) == len(self._closing)
        ):
            self._owed, self._budget = self._closing, None
        return self._owed[:1]
