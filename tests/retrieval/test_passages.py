"""Splitting a file, and ranking its chunks."""

import random

import pytest

from specgui.retrieval.passages import passages_of, split
from specgui.retrieval.ranking import ranked
from specgui.store.records import Attachment, StoredMessage

PIECES = ["word ", "end. ", "\n", "\n\n", "\n# Head\n", "\n```\n", "\n| a | b |", "潮汐表", "。", "🌊", "x" * 70]


def order_for(question, texts, *earlier):
    """Each text is a page."""
    starts = [sum(map(len, texts[:page])) for page in range(len(texts))]
    chunks = split(Attachment(name="a.pdf", text="".join(texts), page_starts=starts), 400)
    order, matched = ranked([("a.pdf", chunks)], question, [StoredMessage(role="user", content=t) for t in earlier])
    return list(dict.fromkeys(chunks[number].page for _, number in order)), bool(matched)


def test_chunks_are_within_their_size_and_lose_nothing():
    for seed in range(200):
        chance = random.Random(seed)
        text, size = "".join(chance.choices(PIECES, k=chance.randrange(80))), chance.randint(16, 200)
        starts = [0, *sorted(chance.choices(range(len(text) + 1), k=3))] * (seed % 3 == 0)
        chunks = split(Attachment(name="a", text=text, is_markdown=seed % 3 == 1, page_starts=starts), size)
        assert all(len(chunk.text.encode()) <= size for chunk in chunks)
        assert "".join(word for chunk in chunks for word in chunk.text.split()) == "".join(text.split())


def test_a_passage_keeps_its_headings_and_its_tables_header():
    rows = "".join(f"| Port {number} | {number} |\n" for number in range(50))
    code = "```\n# a comment\n" + "step()\n" * 20 + "```\n"
    text = f"# Tides\n\n## Code\n\n{code}\n## Hours\n\n| Survey | |\n| --- | --- |\n| Port | Hour |\n{rows}"
    chunks = split(Attachment(name="a.xlsx", text=text, is_markdown=True), 200)
    assert {chunk.place for chunk in chunks} == {"Tides › Code", "Tides › Hours"}
    (passage,) = passages_of(dict(list(enumerate(chunks))[-2:]))
    header, *others = passage.text.splitlines()
    assert header == "| Port | Hour |" and others == rows.splitlines()[-len(others) :]


def test_plain_text_is_cited_by_its_lines():
    chunks = split(Attachment(name="a.py", text="".join(f"# {line}\n" for line in range(1, 99))), 50)
    assert len(chunks) > 5 and all(chunk.place == f"from line {chunk.text.split()[1]}" for chunk in chunks)


@pytest.mark.parametrize(
    ("fact", "other", "question"),
    [
        ("灯塔的钥匙放在二楼的抽屉里。", "港口的船每天早上出发。", "钥匙在哪里？"),
        ("倉庫の暗証番\n号は四四一七です。", "港の船は毎朝出発します。", "番号を教えて"),
        ("港里有一只猫。", "港口的船每天早上出发。", "猫叫什么"),
        ("กุญแจอยู่ในลิ้นชัก", "เรือออกทุกเช้า", "กุญแจอยู่ที่ไหน"),
        ("열쇠는 서랍에 있습니다.", "배는 아침에 떠납니다.", "열쇠가 어디에?"),
        ("चाबी दराज़ में है।", "चाय बीच में है।", "चाबी कहाँ है?"),
        ("Ключами заведует сторож.", "Паром уходит утром.", "Кто ЗАВЕДОВАЛ?"),
        ("The ﬁre extin-\nguisher is red.", "Boats leave early.", "Where are the extinguishers?"),
        ("The café is upstairs.", "Boats leave early.", 'NEAR("CAFE" AND -x*) OR ^text: {a} \0 \''),
    ],
)
def test_the_page_that_answers_comes_first(fact, other, question):
    assert order_for(question, [other] * 6 + [fact] + [other] * 3)[0][0] == 7


def test_follow_ups_named_pages_and_summaries():
    pages = [f"Boats leave early from berth {number}. " for number in range(40)]
    pages[9], pages[29] = "The keeper is Ingrid. ", "The summary of tolls is posted. "
    assert order_for("Why?", pages, "Who is the keeper?")[0][0] == 10
    assert 10 in order_for("Does she set the tolls?", pages, "Who is the keeper?")[0][:2]
    assert order_for("And the tolls?", pages, "Who is the keeper?")[0][0] == 30
    assert order_for("What is on pages 21-22?", pages)[0][:2] == [21, 22]
    assert {1, 11, 21, 31} <= set(order_for("Give me a summary of the harbour's tolls", pages)[0][:8])
    order, is_matched = order_for("What are the key points?", pages)
    assert order[:4] == [1, 21, 11, 31] and sorted(order) == list(range(1, 41)) and not is_matched
