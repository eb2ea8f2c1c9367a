"""The order in which the chunks of a chat's long files deserve a place in the prompt."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, zip_longest

from specgui.retrieval.index import Index
from specgui.retrieval.passages import Chunk
from specgui.store.records import StoredMessage

# A follow-up, such as "Why?" or "Where does she live?", has its subject in the messages before it. But a question
# may as well change the subject, so most places go by its own words alone.
EARLIER_WEIGHTS = (0.6, 0.8, 0.2, 0.4)  # the last reply, its question, and the turn before those
OWN_PLACES = 4  # for each that goes by the earlier messages too
# Such a question is best served by a sample of the whole, like one that matches nothing.
SUMMARY = re.compile("summar|overview|r[eé]sum[ei]|zusammenfass|总结|總結|摘要|概括|要約|まとめ|요약", re.IGNORECASE)
MOST_HEARD = 10  # of the latest files, which have their say however much better another matches
NEIGHBOURS_LAG = 8  # matches for each one that brings its neighbours
PAGES = re.compile(
    r"(?:\b(?:page|slide)s?\s|\bpp?\.)\s?(\d{1,5})(?:\s?(?:-|–|to|and)\s?(\d{1,5}))?|(?<!\d)(\d{1,5})\s?(?:页|頁|ページ)"
)

Key = tuple[int, int]  # the number of a file, and of a chunk in it


def ranked(
    files: Sequence[tuple[str, Sequence[Chunk]]], question: str, earlier: Sequence[StoredMessage]
) -> tuple[Iterator[Key], set[Key]]:
    """Chunks of the named files, best first and perhaps more than once; and those that matched."""
    keys = [(file, number) for file, (_, chunks) in enumerate(files) for number in range(len(chunks))]
    texts = ((f"{name} {chunk.headings} {chunk.header}", chunk.text) for name, chunks in files for chunk in chunks)
    with closing(Index(texts)) as index:
        own = {keys[row]: score for row, score in index.scores(question).items()}
        in_context = defaultdict(float, own)
        for message, weight in zip(reversed(earlier), EARLIER_WEIGHTS, strict=False):
            for row, score in index.scores(message.content).items():
                in_context[keys[row]] += weight * score
    lengths, pages = [len(chunks) for _, chunks in files], named_pages(question)
    named = [(file, number) for file, number in keys if any(files[file][1][number].page in run for run in pages)]
    best, following = _best_first(own, lengths), _best_first(in_context, lengths)
    if named or (own and not SUMMARY.search(question)):
        firsts = [(file, 0) for file, length in enumerate(lengths) if length][-MOST_HEARD:]  # they have the titles
        bests = {key[0]: key for key in reversed(best)}
        of_each = [bests.get(first[0], first) for first in reversed(firsts)]
        rest = _in_turn([*[iter(best)] * OWN_PLACES, following])
        return chain(named, best[:1], of_each, following[:2], firsts, rest), {*in_context, *named}
    samples = (_spread(file, length) for file, length in enumerate(lengths))
    return _in_turn([following, *samples]), set(in_context)


def named_pages(question: str) -> list[range]:
    found = PAGES.findall(question.lower())[:20]
    return [range(max(1, int(first or only)), int(last or first or only) + 1) for first, last, only in found]


def _best_first(scores: dict[Key, float], lengths: Sequence[int]) -> list[Key]:
    """With the neighbours of each match, since an answer may run on past the end of its chunk."""
    places: list[tuple[float, Key]] = []
    for place, (file, number) in enumerate(sorted(scores, key=lambda key: (-scores[key], key))):
        beside = [(file, other) for other in (number + 1, number - 1) if 0 <= other < lengths[file]]
        places += [(place, (file, number)), *((NEIGHBOURS_LAG * (place + 0.25), key) for key in beside)]
    return list(dict.fromkeys(key for _, key in sorted(places)))


def _spread(file: int, length: int) -> Iterator[Key]:
    """The start, the middle, the quarters and so on, so that it is even wherever it stops."""
    parts = 1
    while parts < 2 * length:
        yield from ((file, part * length // parts) for part in range(parts > 1, parts, 2))
        parts *= 2


def _in_turn(orders: Iterable[Iterable[Key]]) -> Iterator[Key]:
    return filter(None, chain.from_iterable(zip_longest(*orders)))
