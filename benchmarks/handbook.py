"""A harbour's handbook of any length, with facts planted in it, and questions that ask for them in other words.

All of it is model-written. The rest of the text is about the same things as the facts, so that naming a fact's
subject is not enough to find it.
"""

import random
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pypdf import PdfWriter
from pypdf.generic import ContentStream, DictionaryObject, NameObject


class Fact(NamedTuple):
    sentence: str
    question: str


PLACES = (
    "lighthouse,fuel depot,north channel,canteen,outer breakwater,control tower,warehouse,cold store,terminal,pier,"
    "archive,slipway,dry dock,customs shed,fish market,car park,lock gate,workshop,south quay,marina,laboratory,museum"
)
THINGS = (
    "crane,ferry,tug,radio,roof,lamp,berth,siren,anchor,key,yacht,pump,generator,forklift,gangway,buoy,lifeboat,"
    "ladder,fence,container,weighbridge,camera,boiler,barge,tank,hose"
)
PEOPLE = (
    "pilots,watchmen,apprentices,welders,divers,passengers,clerks,engineers,cleaners,drivers,inspectors,visitors,"
    "contractors,fishermen,guards,students"
)
MATTERS = (
    "insurance,wages,electricity,dredging,weather,temperature,invoices,training,safety,noise,waste,water,power,"
    "oil,meals,damage,charges,signals,loads,parking,repairs,fire,overtime,smoking,ice,paint"
)
TIMES = (
    "in spring,in winter,at night,each day,every month,early in the year,on Mondays,after a storm,late in the season"
)
PATTERNS = (
    "The {people} at the {place} reported on {matter} {time}, and the board asked for {number} further checks.",
    "Work on the {thing} beside the {place} took {number} days, which was longer than the {people} had planned.",
    "Questions about {matter} go to the office at the {place}, where {people} can find the forms that they need.",
    "A {thing} must be examined {time} before {people} are allowed to use it.",
    "The cost of {matter} at the {place} rose by {number} percent, and a second review will follow.",
    "No {thing} may be left inside the {place} without the written consent of the {people}.",
    "The committee found that {matter} had little effect on how long a {thing} stays in service.",
    "Records of {matter} are kept for {number} months, and are shared with the {people} on request.",
    "When the {place} is closed, {people} should stop work and make their way to the nearest {thing}.",
    "The harbour paid for a new {thing} {time}, since the old one was too small for the {place}.",
    "About {number} {people} came to a meeting on {matter}, but no decision was reached.",
    "Rules on {matter} apply to every {thing}, whoever owns it and wherever it comes from.",
)
SENTENCES_A_PAGE = 28  # about 450 words


def facts_of(group: str) -> list[Fact]:
    """The ranking was tuned on "tuning". "held out" was written afterwards: tune nothing on it."""
    rows = (line.split("\t") for line in Path(__file__).with_name("handbook_facts.tsv").read_text().splitlines())
    return [Fact(sentence, question) for its_group, sentence, question in rows if its_group == group]


def pages_with(facts: Sequence[Fact], count: int, seed: int = 0) -> list[str]:
    """Each fact is somewhere on a page of its own."""
    chance = random.Random(seed)
    lists = {"place": PLACES, "thing": THINGS, "people": PEOPLE, "matter": MATTERS, "time": TIMES}
    words = {slot: listed.split(",") for slot, listed in lists.items()}

    def sentence() -> str:
        slots = {slot: chance.choice(listed) for slot, listed in words.items()}
        return chance.choice(PATTERNS).format(number=chance.randint(2, 60), **slots)

    pages = [[sentence() for _ in range(SENTENCES_A_PAGE)] for _ in range(count)]
    for fact, page in zip(facts, chance.sample(pages, len(facts)), strict=True):
        page.insert(chance.randrange(len(page)), fact.sentence)
    return [" ".join(page) for page in pages]


def write_pdf(path: Path, pages: Sequence[str]) -> Path:
    """The text must be ASCII, with no brackets."""
    writer, font = PdfWriter(), {"/Type": "/Font", "/Subtype": "/Type1", "/BaseFont": "/Helvetica"}
    named = DictionaryObject({NameObject(key): NameObject(value) for key, value in font.items()})
    fonts = DictionaryObject({NameObject("/F"): named})
    for text in pages:
        page, drawing = writer.add_blank_page(595, 842), ContentStream(None, None)
        lines = " ".join(f"({line}) Tj T*" for line in textwrap.wrap(text, 95))
        drawing.set_data(f"BT /F 11 Tf 15 TL 50 790 Td {lines} ET".encode())
        page[NameObject("/Resources")] = DictionaryObject({NameObject("/Font"): fonts})
        page.replace_contents(drawing)
    writer.write(path)
    return path
