"""Draft trees: every drafter's guesses, merged and taken in order of promise."""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from specgui.backends.base import Placed
from specgui.events import Origin
from specgui.speculation.drafter import Guesses, Path
from specgui.speculation.odds import Evidence, Odds, weigh

ROOT = -1


@dataclass(slots=True)
class Node:
    parent: int
    token: int  # negative while it is a placeholder for a token on the device
    path: Path  # as it was guessed, with this token at its end. A blank has none
    origin: Origin
    evidence: Evidence
    drawn_with: Mapping[int, float] | None
    value: float = 0  # the chance that the whole path is accepted


@dataclass
class Tree:
    """Parents come before their children, blanks apart. `weighed` also has the guesses that got no row."""

    nodes: list[Node] = field(default_factory=list)
    weighed: dict[int, list[Node]] = field(default_factory=dict)

    def children(self, parents: Sequence[int]) -> list[int]:
        return [index for index, node in enumerate(self.nodes) if node.parent in parents]

    def path_to(self, index: int) -> list[int]:
        return [] if index == ROOT else [*self.path_to(self.nodes[index].parent), index]

    def reveal(self, held: Sequence[int]) -> None:
        for siblings in self.weighed.values():
            for node in siblings:
                if node.token < 0:
                    node.token = held[-1 - node.token]

    def fill(self, placed: Iterator[Placed], odds: Odds) -> None:
        """Take in what the device has put in the blanks."""
        values = []
        for index, node in enumerate(self.nodes):
            if not node.path:
                row, token, confidence = next(placed)
                path, value = (self.nodes[row - 1].path, self.nodes[row - 1].value) if row else ((), 1)
                evidence = weigh(node.origin, confidence)
                values.append(value := value * odds.of(evidence))
                self.nodes[index] = Node(row - 1, token, (*path, token), node.origin, evidence, None, value)
                self.weighed.setdefault(row - 1, []).append(self.nodes[index])
        if values:
            odds.learn_blanks(values)


class Grower:
    """Grows one tree best first, so that every prefix of its nodes is the best tree of that size."""

    def __init__(self, sources: Mapping[Origin, Guesses], odds: Odds, depth: int, blank: int | None) -> None:
        """`sources` go from the weakest drafter to the strongest. `blank` is the placeholder of a draft's search."""
        self.tree = Tree()
        self._sources, self._odds, self._depth = sources, odds, depth
        self._waiting: list[tuple[float, int, int]] = [(0, ROOT, 0)]  # which is never taken
        self._blank = Node(ROOT, blank or 0, (), "draft", weigh("draft", 0), None)
        self._blank_values = [0, *reversed(odds.of_blanks if blank else ())]
        self._weigh_children(ROOT, (), 1)
        self.next_value = max(-self._waiting[0][0], self._blank_values[-1])

    def grow(self) -> None:
        if self.next_value == self._blank_values[-1]:
            self._blank_values.pop()
            self.tree.nodes.append(self._blank)
        else:
            _, parent, place = heapq.heappop(self._waiting)
            self.tree.nodes.append(node := self.tree.weighed[parent][place])
            self._weigh_children(len(self.tree.nodes) - 1, node.path, node.value)
        self.next_value = max(-self._waiting[0][0], self._blank_values[-1])

    def _weigh_children(self, parent: int, path: Path, value: float) -> None:
        if len(path) >= self._depth:
            return
        children: dict[int, Node] = {}
        weaker: dict[int, float] = {}  # the confidence of the drafters so far, by token
        for origin, guesses_after in self._sources.items():
            guesses, rival = guesses_after(path), 0.0
            if weaker and guesses and guesses[0].token >= 0:  # a placeholder cannot be compared
                rival = max(weaker.values())
                for token, child in children.items():
                    child.evidence = weigh(child.origin, weaker[token], None)
            for token, confidence, drawn_with in guesses:
                evidence = weigh(origin, confidence, weaker.get(token, -rival))
                children[token] = Node(parent, token, (*path, token), origin, evidence, drawn_with)
                weaker[token] = confidence
        siblings = self.tree.weighed[parent] = list(children.values())
        chances = [self._odds.of(child.evidence) for child in siblings]
        share = value / max(1, sum(chances))
        for place, (child, chance) in enumerate(zip(siblings, chances, strict=True)):
            child.value = chance * share
            heapq.heappush(self._waiting, (-child.value, parent, place))
