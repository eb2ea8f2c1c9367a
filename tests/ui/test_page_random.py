"""Random actions in Chromium. After each, the screen shows what the database holds, and nothing typed is lost."""

import itertools
import os
import random
import re
import signal
import threading

import pytest
from browsing import ENTRIES, MESSAGE, SYSTEM_PROMPT, press, reload, stored, upload, wait_for_quiet
from narrator import narrated
from playwright.sync_api import expect

from specgui.store.conversations import Conversations

pytestmark = pytest.mark.slow

SEED, STEPS = os.environ.get("FUZZ_SEED", ""), int(os.environ.get("FUZZ_ROUNDS", 60))
SHOWN = """() => [...document.querySelectorAll("#chat :is(article, .editor)")].map((shown) =>
    [shown.dataset.key, shown.querySelector(".text")?.innerText.split(/\\s+/).filter(Boolean)])"""
EVERYTHING = """SELECT content || attachments FROM messages WHERE role = 'user'
    UNION ALL SELECT system_prompt FROM conversations UNION ALL SELECT value FROM prepared"""


class User:
    def __init__(self, page, server, chance):
        self.page, self.server, self.chance, self.numbers = page, server, chance, itertools.count()
        self.words, self.unsent = [], {}  # all that was typed or attached; and by chat, what its box should hold

    @property
    def chat(self):
        return self.page.url.partition("?chat=")[2]

    def word(self):
        self.words.append(f"t{next(self.numbers)}x")
        return self.words[-1]

    def type_in(self, selector):
        self.page.locator(selector).first.press("Control+End")
        self.page.keyboard.type(text := f"{self.word()} ")
        return text

    def type(self):
        self.unsent[self.chat] = self.unsent.get(self.chat, "") + self.type_in(MESSAGE)

    def send(self):
        self.type()
        if self.chance.random() < 0.6:  # a reply that is still being written during the next few actions
            self.server.narrator.ending.clear()
            threading.Timer(self.chance.uniform(0.3, 2), self.server.narrator.ending.set).start()
        del self.unsent[before := self.chat]
        self.page.keyboard.press("Enter")
        if not before:
            self.page.wait_for_url(re.compile("chat="))

    def instruct(self):
        self.page.wait_for_selector("body[data-settled]")
        self.type_in(SYSTEM_PROMPT)

    def attach(self):
        (path := self.server.folder / f"{next(self.numbers)}.txt").write_text(self.word())
        upload(self.page, "#attach", path)

    def edit(self):
        self.page.wait_for_selector("body[data-settled]")
        if (questions := self.page.locator("#chat article.user")).count():
            press(questions.nth(self.chance.randrange(questions.count())), "Edit")
            expect(self.page.locator(".editor textarea:focus")).to_be_visible()
            self.page.keyboard.type(f" {self.word()}")
            if self.chance.random() < 0.7:
                self.page.keyboard.press("Enter")
                self.page.wait_for_selector("body[data-settled]")

    def switch(self):
        links = self.page.locator(f"{ENTRIES} a")
        index = self.chance.randint(-1, links.count() - 1)
        (self.page.locator("#new-chat") if index < 0 else links.nth(index)).click()

    def reload(self):
        expect(self.page.locator(".reading")).to_have_count(0)  # a browser drops an upload as it leaves
        reload(self.page)

    def restart(self):
        expect(self.page.locator(".reading")).to_have_count(0)
        wait_for_quiet(self.page)
        self.server.process.send_signal(self.chance.choice([signal.SIGTERM, signal.SIGKILL]))
        self.server.process.wait(30)
        self.type()
        self.server.start()
        self.page.wait_for_selector("body[data-settled] #status .ready")

    def check(self, store):
        self.page.wait_for_selector("body[data-settled]:not([data-busy])")
        expect(self.page.locator(MESSAGE)).to_have_value(self.unsent.get(self.chat, ""))
        conversation = store.get(self.chat)
        held = store.messages(store.outline(self.chat).path_to(conversation.current)) if conversation else []
        shown = self.page.evaluate(SHOWN)
        assert [key for key, _ in shown] == [message.id for message in held[-len(shown) :]]
        assert all(words in (None, m.content.split()) for (_, words), m in zip(shown[::-1], held[::-1], strict=False))
        kept = " ".join(stored(self.server, EVERYTHING))
        assert not [word for word in self.words if word not in kept]


def test_random_actions_lose_nothing(visit, tmp_path):
    weights = {"send": 8, "type": 3, "switch": 6, "reload": 1.5, "edit": 3, "attach": 2, "instruct": 1}
    chance = random.Random(f"page{SEED}")
    actions = chance.choices(list(weights), list(weights.values()), k=STEPS)
    actions[STEPS // 3 :: STEPS // 3 + 1] = ["restart"] * len(actions[STEPS // 3 :: STEPS // 3 + 1])
    with narrated(tmp_path) as server:
        user, store = User(visit(server, strict=False), server, chance), Conversations(tmp_path / "data")
        for step, action in enumerate(actions):
            print(step, action)
            getattr(user, action)()
            if chance.random() < 0.4:  # the others follow with no pause
                user.check(store)
        user.check(store)
        assert set(actions) == {*weights, "restart"} or SEED
