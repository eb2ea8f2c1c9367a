"""Decides whose tokens go into the next pass."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from specgui.backends.base import DECODE_ROWS
from specgui.engine.cache import SlotPool
from specgui.engine.reply import Reply
from specgui.engine.tree import Tree

SHARED_CHUNK = 36  # prompt tokens in a pass that other replies are waiting on


@dataclass
class Work:
    """One reply's part in a pass."""

    reply: Reply
    counts: list[int]  # pending tokens to compute, for each lane
    decides: bool  # whether every lane reaches its end, so that a token can be drawn
    tree: Tree = field(default_factory=Tree)
    slots: list[list[int]] = field(default_factory=list)  # taken for each lane's rows, until they are committed

    def __post_init__(self) -> None:
        self.is_decoding = self.decides and self.reply.written > 0 and max(self.counts) == 1


def plan(replies: Sequence[Reply], pool: SlotPool, chunk: int) -> list[Work]:
    """Replies are in order of arrival, and the oldest always moves."""
    if any(reply.written and all(lane.pending == 1 for lane in reply.lanes) for reply in replies):
        chunk = min(chunk, SHARED_CHUNK)
    planned: list[Work] = []
    underway: set[Hashable] = set()
    lanes = promised = 0
    for index, reply in enumerate(replies):
        lanes += len(reply.lanes)
        if lanes > DECODE_ROWS:
            break
        for lane in reply.lanes:
            lane.take_up_cached()
        if any(lane.pending > 1 and lane.frontier in underway for lane in reply.lanes):
            continue  # an earlier reply is computing the same prompt
        needed = sum(lane.pending for lane in reply.lanes)
        for younger in reversed(replies[index + 1 :]):
            if promised + needed <= pool.available:
                break
            younger.release()
        if promised + needed > pool.available:
            reply.release()
            break
        promised += needed
        underway.update(lane.frontier for lane in reply.lanes if lane.pending > 1)
        work = _share_of_chunk(reply, chunk)
        if any(work.counts):
            planned.append(work)
            chunk -= sum(work.counts) - work.decides * len(reply.lanes)
    return planned


def _share_of_chunk(reply: Reply, chunk: int) -> Work:
    backlogs = [lane.pending - 1 for lane in reply.lanes]
    if sum(backlogs) < max(1, chunk):
        return Work(reply, [lane.pending for lane in reply.lanes], decides=True)
    counts: list[int] = []
    for backlog in backlogs:
        counts.append(min(backlog, chunk - sum(counts)))
    return Work(reply, counts, decides=False)
