"""What a tab is sent."""

import json
import random
import time

import anyio
from ui.visits import offline_visit

from specgui.ui import feed
from specgui.ui.tab import Tab


def test_changes_bring_a_tab_level_and_hold_no_item_that_it_has_at_the_start():
    chance, shown = random.Random("feed"), {}
    for _ in range(300):
        new = {name: chance.choices("ab", k=chance.randint(0, 4)) for name in "xyz"}
        for name, (kept, *rest) in feed.difference(shown, new).items():
            old = shown.get(name, [])
            assert not rest or old[kept : kept + 1] != rest[:1]
            shown[name] = old[:kept] + rest
        assert shown == new and not feed.difference(shown, new)


def test_an_open_tab_keeps_its_users_jobs_alive_in_any_chat(tmp_path):
    def work(cancel):
        yield None
        cancel.wait(30)

    async def first_event():
        events = feed.follow(visit, Tab(), "build")
        event = await anext(events)
        await events.aclose()
        return json.loads(event.removeprefix("data: "))

    visit, started = offline_visit(tmp_path), time.monotonic()
    visit.service.jobs.start(visit.caller, "another chat", work, print)
    (job := visit.service.jobs.at("another chat")).watched = 0
    assert anyio.run(first_event)["parts"]["=busy"] == [0] and job.watched >= started
    visit.service.jobs.close()
