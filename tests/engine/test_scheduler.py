"""The scheduler keeps to the back end's limits, and has none of its own."""

import pytest

from specgui import Settings
from specgui.backends.base import Capacity
from specgui.cache.slots import SlotPool
from specgui.engine import scheduler
from specgui.engine.reply import Reply, Tally
from specgui.sampling.sampler import Sampler, TokenSets


def reply_in(pool, prompt, is_writing=False):
    reply = Reply(prompt, Sampler(Settings(), 1, 0, prompt, 320, TokenSets()), None, Tally(), namespace=object())
    reply.open(pool, 4096)
    if is_writing:
        reply.lanes[0].commit(pool.take(len(prompt)))
        reply.sampler.commit(5, None)
        reply.append(5)
    return reply


@pytest.mark.parametrize("shared_chunk", [7, 36, 512])
def test_a_prompt_is_read_in_the_back_ends_chunks(shared_chunk):
    pool, capacity = SlotPool(4096), Capacity(4096, 4096, 600, shared_chunk, 64)
    reading, writing = reply_in(pool, [7] * 2000), reply_in(pool, [5, 6], is_writing=True)
    assert [work.counts for work in scheduler.plan([reading], pool, capacity)] == [[600]]
    assert [work.counts for work in scheduler.plan([writing, reading], pool, capacity)] == [[1], [shared_chunk]]


@pytest.mark.parametrize("decode_rows", [3, 64, 100])
def test_as_many_replies_run_as_the_back_end_has_rows(decode_rows):
    pool = SlotPool(4096)
    replies = [reply_in(pool, [5, 6], is_writing=True) for _ in range(120)]
    assert len(scheduler.plan(replies, pool, Capacity(4096, 4096, 600, 36, decode_rows))) == decode_rows
