"""What holds a reply to a grammar. It knows the text behind the ids, so it is made above the engine."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Constraint(Protocol):
    """Its state moves only in `commit`."""

    def permits(self, token: int) -> bool: ...

    def mask(self) -> NDArray[np.bool_]:
        """Never empty: it raises instead."""

    def commit(self, token: int) -> None: ...

    # These are for guessing, and have no bearing on the reply.

    @property
    def is_strict(self) -> bool:
        """Whether it rules out enough just now to be worth asking."""

    def forced_after(self, path: tuple[int, ...]) -> Sequence[int]:
        """The usual tokens for the text that must follow these guesses."""

    def likely_after(self, path: tuple[int, ...]) -> Sequence[int]:
        """Where text is forced but no token is, since a longer one could start with it: the token for that text."""

    def legal_after(self, path: tuple[int, ...], tokens: Sequence[int]) -> list[bool]: ...
