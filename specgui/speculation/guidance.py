"""Uses a reply's grammar to guess: text that it forces is a sure guess, and guesses that it forbids are dropped."""

from collections.abc import Sequence

from specgui.sampling.constraint import Constraint
from specgui.speculation.drafter import Guess, Guesses, Path

FORCED = 0.99
LIKELY = 0.85
LEAST_LEGAL = 0.2  # where a drafter gave the legal guesses less than this, its order among them says little


class Guide:
    """For one step."""

    def __init__(self, constraint: Constraint) -> None:
        self._constraint = constraint
        self._forced: dict[Path, Sequence[int]] = {}

    def forced_tokens(self, path: Path) -> Sequence[int]:
        if path not in self._forced:
            # A placeholder's token is not known yet.
            tokens = self._forced[path] = () if min(path, default=0) < 0 else self._constraint.forced_after(path)
            for count in range(1, len(tokens) + 1):
                self._forced[(*path, *tokens[:count])] = tokens[count:]
        return self._forced[path]

    def forced(self, path: Path) -> list[Guess]:
        if tokens := self.forced_tokens(path):
            return [Guess(tokens[0], FORCED)]
        return (
            [Guess(token, LIKELY) for token in self._constraint.likely_after(path)] if min(path, default=0) >= 0 else []
        )

    def legal(self, path: Path, guesses: Sequence[Guess]) -> Sequence[Guess]:
        """The legal ones inherit the confidence of the others."""
        if not guesses or min((guesses[0].token, *path)) < 0:
            return guesses
        verdicts = self._constraint.legal_after(path, [guess.token for guess in guesses])
        kept = [guess for guess, is_legal in zip(guesses, verdicts, strict=True) if is_legal]
        lost = sum(guess.confidence for guess in guesses) - sum(guess.confidence for guess in kept)
        return [guess._replace(confidence=guess.confidence / max(LEAST_LEGAL, 1 - lost)) for guess in kept]

    def pruning(self, guesses: Guesses) -> Guesses:
        """With none where the text is forced."""

        def pruned(path: Path) -> Sequence[Guess]:
            found = guesses(path)
            is_known = bool(found) and found[0].token >= 0
            return () if is_known and self.forced_tokens(path) else self.legal(path, found)

        return pruned

    def leading(self, guesses: Guesses) -> Guesses:
        """With the forced token where there is one."""
        return lambda path: self.forced(path) or guesses(path)
