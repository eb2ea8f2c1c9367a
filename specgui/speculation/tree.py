"""Draft trees: the draft model's guesses and lookup's, merged and taken in order of promise."""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from specgui.backends.base import Guess
from specgui.events import Origin
from specgui.speculation.lookup import Lookup, Match
from specgui.speculation.odds import Evidence, Odds, weigh

ROOT = -1
LOOKUP_BRANCHES = 2


@dataclass
class Node:
    parent: int
    token: int  # negative while it is a placeholder for a token on the device
    origin: Origin
    evidence: Evidence
    value: float  # the chance that the whole path to here is accepted
    depth: int
    guess: int | None  # its place among the draft model's guesses
    drawn_with: Mapping[int, float] | None = None
    draft_slot: int | None = None


@dataclass
class Tree:
    """Parents come before their children. `weighed` also has the guesses that got no row."""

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


class Grower:
    """Grows one tree best first, so that every prefix of its nodes is the best tree of that size."""

    def __init__(self, guesses: Sequence[Guess], lookup: Lookup | None, odds: Odds, depth: int) -> None:
        self.tree = Tree()
        self._lookup, self._odds, self._depth = lookup, odds, depth
        self._guesses: defaultdict[int | None, list[tuple[int, Guess]]] = defaultdict(list)
        for index, guess in enumerate(guesses):
            self._guesses[guess.parent].append((index, guess))
        self._matches = {ROOT: lookup.ending() if lookup else Match(0, 0)}
        self._waiting: list[tuple[float, int, int]] = []
        self._weigh_children(ROOT, ROOT, 1, 0)

    @property
    def next_value(self) -> float:
        return -self._waiting[0][0] if self._waiting else 0

    def grow(self) -> None:
        _, parent, place = heapq.heappop(self._waiting)
        node, index = self.tree.weighed[parent][place], len(self.tree.nodes)
        self.tree.nodes.append(node)
        self._matches[index] = self._lookup.after(self._matches[parent], node.token) if self._lookup else Match(0, 0)
        self._weigh_children(index, node.guess, node.value, node.depth)

    def _weigh_children(self, parent: int, parent_guess: int | None, value: float, depth: int) -> None:
        if depth >= self._depth:
            return
        match, guesses = self._matches[parent], self._guesses[parent_guess]
        followers = self._lookup.followers(match, LOOKUP_BRANCHES) if self._lookup else []
        ranks = {token: rank for rank, token in enumerate(followers)}
        children = []
        for index, guess in guesses:
            evidence = weigh(guess.confidence, match.length, ranks.pop(guess.token, None), len(followers))
            node = Node(parent, guess.token, "draft", evidence, 0, depth + 1, index, guess.drawn_with, guess.slot)
            children.append(node)
        asked = bool(guesses) and guesses[0][1].token >= 0
        for token, rank in ranks.items():
            evidence = weigh(0 if asked else None, match.length, rank, len(followers))
            children.append(Node(parent, token, "lookup", evidence, 0, depth + 1, None))
        chances = [self._odds.of(child.evidence) for child in children]
        share = value / max(1, sum(chances))
        for place, (child, chance) in enumerate(zip(children, chances, strict=True)):
            child.value = chance * share
            heapq.heappush(self._waiting, (-child.value, parent, place))
        self.tree.weighed[parent] = children
