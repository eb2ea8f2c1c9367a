"""Scores texts against a question, by the BM25 of SQLite's full-text search. The index is only ever in memory."""

import re
import sqlite3
import unicodedata
from collections.abc import Iterable

HAN = "\u3400-\u9fff\U00020000-\U0003ffff"
# Scripts with no spaces between words, or in Korean none before endings: Thai and Lao, Burmese, Khmer, kana, Hangul.
UNSPACED = f"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30fa\u30fc\uac00-\ud7af{HAN}"
UNSPACED_RUN, HAN_CHARACTER = re.compile(f"[{UNSPACED}]+(?:\n[{UNSPACED}]+)*"), re.compile(f"[{HAN}]")
SENTENCE_END = re.compile(r"[.!?|]\n|[.!?] |[。।]|\n\n")
BROKEN_WORD = re.compile(r"\u00ad\n?|(?<=[^\W\d])-\n(?=[a-zß-ÿ])")
# Not \w, which leaves out the vowel signs of Indian scripts. No word has a quote, which would end it in a query.
WORD = re.compile(r"[^\x00-/:-@\[-`{-\xbf\u2000-\u206f\u3000-\u303f]+")
# BM25 weighs a word by its rarity, and a question's own words are rare in most documents.
ASKING_WORDS = frozenset(
    """a about all also am an and any anything are as at be been but by can could did do does else explain for from get
    give had has have he her him his how i if in into is it its know many me mention more much my of on or our please s
    said say says she should so some t tell than that the their them then there these they this those to us was we were
    what when where which who whom whose why will with would you your""".split()
)
# A question that has no others is about the whole of a file, and not about a part in which they stand.
OVERVIEW_WORDS = frozenset(
    """attached book brief briefly describe document documents file files gist ideas key main overview paper pdf points
    report short summarise summarize summary text topics whole write""".split()
)
LONGEST_QUESTION = 1000  # characters. A longer one is searched by its start and its end
STEM = 5  # letters. SQLite stems only English, so a longer word also matches those that start like it
WHOLE_WEIGHT = 0.3  # against that of the best sentence
LEAST_SCORE = 0.01  # SQLite gives next to nothing for a word that most texts have


class Index:
    """A text is scored as a whole and by its best sentence, since words that stand together are likelier to answer."""

    def __init__(self, texts: Iterable[tuple[str, str]]) -> None:
        """Each text comes after its title, which counts as a part of it."""
        self._db, self._owners = sqlite3.connect(":memory:"), list[int]()  # the text of each sentence
        tokenizer = "porter unicode61 remove_diacritics 2 categories 'L* N* Mc Mn'"
        for table in ("texts", "sentences"):
            self._db.execute(f"""CREATE VIRTUAL TABLE {table} USING fts5(text, content='', tokenize="{tokenizer}")""")
        for number, (title, text) in enumerate(texts):
            sentences = SENTENCE_END.split(spaced := _with_spaces(text))
            self._db.execute(
                "INSERT INTO texts (rowid, text) VALUES (?, ?)", [number, f"{_with_spaces(title)} {spaced}"]
            )
            rows = enumerate(sentences, len(self._owners))
            self._db.executemany("INSERT INTO sentences (rowid, text) VALUES (?, ?)", rows)
            self._owners += [number] * len(sentences)

    def scores(self, question: str) -> dict[int, float]:
        """For the number of each text that matches. The best has 1."""
        if not (query := _query(question)):
            return {}
        in_order = self._db.execute("SELECT rowid, -rank FROM sentences(?) ORDER BY rank DESC", [query])
        best_sentences = {self._owners[row]: score for row, score in in_order}
        found = self._db.execute("SELECT rowid, -rank FROM texts(?)", [query])
        scores = {number: WHOLE_WEIGHT * score + best_sentences.get(number, 0) for number, score in found}
        best = max(scores.values(), default=0)
        return {number: score / best for number, score in scores.items() if score > LEAST_SCORE}

    def close(self) -> None:
        self._db.close()


def _query(question: str) -> str:
    """Each word is quoted, so that none is taken for an operator."""
    if len(question) > LONGEST_QUESTION:
        question = f"{question[: LONGEST_QUESTION // 2]} {question[-LONGEST_QUESTION // 2 :]}"
    words = [word for word in dict.fromkeys(WORD.findall(_with_spaces(question))) if word not in ASKING_WORDS]
    if OVERVIEW_WORDS.issuperset(words):
        return ""
    stems = dict.fromkeys(word[:STEM] for word in words if len(word) >= STEM and word.isalpha())
    return " OR ".join([*(f'"{word}"' for word in words), *(f'"{stem}"*' for stem in stems)])


def _with_spaces(text: str) -> str:
    """Ligatures and wide letters become plain ones, and words that a line's end broke are joined."""
    return UNSPACED_RUN.sub(_as_pairs, BROKEN_WORD.sub("", unicodedata.normalize("NFKC", text).casefold()))


def _as_pairs(found: re.Match[str]) -> str:
    """Each two neighbouring characters count as a word, which needs no dictionary. So does each Han character."""
    run = found[0].replace("\n", "")
    return " ".join(["", *map(str.__add__, run, run[1:]), *HAN_CHARACTER.findall(run), ""])
