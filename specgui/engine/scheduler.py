"""Decides whose tokens go into the next pass."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from specgui.backends.base import Capacity
from specgui.cache.slots import SlotPool
from specgui.engine.reply import Reply
from specgui.speculation.tree import Tree

PATIENCE = 1024  # steps for which a large reply gives way to small ones, which could otherwise keep it out for ever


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

    @property
    def outputs(self) -> int:
        """Rows of each lane that need logits."""
        return 1 + len(self.tree.nodes) if self.decides else 0


def in_turn(replies: Sequence[Reply], slots: int) -> list[Reply]:
    """Each tenant's oldest reply, then each one's second, and so on. `replies` are in order of arrival.

    In each round, a reply that takes its tenant past an even share of the slots goes last. The order seldom changes
    as replies grow, so two that cannot both fit do not keep evicting each other.
    """
    share = slots / max(1, len({reply.tenant for reply in replies}))
    rounds, sizes, keys = Counter[str](), Counter[str](), {}
    for reply in replies:
        rounds[reply.tenant] += 1
        sizes[reply.tenant] += sum(len(lane.tokens) for lane in reply.lanes)
        keys[reply] = rounds[reply.tenant], sizes[reply.tenant] > share and reply.waited < PATIENCE
    return sorted(replies, key=keys.__getitem__)


def plan(queue: Sequence[Reply], pool: SlotPool, capacity: Capacity) -> list[Work]:
    """The first in the queue always has room. Later ones give up their slots to earlier ones."""
    are_others_waiting = any(reply.written and all(lane.pending == 1 for lane in reply.lanes) for reply in queue)
    chunk = capacity.shared_chunk if are_others_waiting else capacity.chunk
    admitted = _admit(queue, pool, capacity.decode_rows)
    budgets, planned = _split_chunk(admitted, chunk), []
    # Rows that see each other may be more than a chunk, so in their pass no other prompt is read.
    looking = next((reply for reply in admitted if _whole_rows_due(reply)), None)
    for reply in admitted:
        work = _share_of_chunk(reply, _whole_rows_due(reply) * (reply is looking) if looking else budgets[reply.tenant])
        if any(work.counts):
            planned.append(work)
            budgets[reply.tenant] -= sum(work.counts) - work.decides * len(reply.lanes)
    return planned


def _admit(queue: Sequence[Reply], pool: SlotPool, most_lanes: int) -> list[Reply]:
    """Those for whose pending tokens there are slots, and whatever cells they need."""
    admitted: list[Reply] = []
    underway: set[Hashable] = set()
    lanes = promised = promised_cells = 0
    for index, reply in enumerate(queue):
        lanes += len(reply.lanes)
        if lanes > most_lanes:
            break
        for lane in reply.lanes:
            lane.take_up_cached()
        if any(lane.pending > 1 and lane.frontier in underway for lane in reply.lanes):
            if promised_cells > pool.available_cells:  # it has just taken up cells that were counted on
                reply.release()
            continue  # an earlier reply is computing the same prompt
        slots = promised + sum(lane.pending for lane in reply.lanes)
        cells = promised_cells + sum(lane.cells_needed for lane in reply.lanes)
        for later in reversed(queue[index + 1 :]):
            if slots <= pool.available and cells <= pool.available_cells:
                break
            later.release()
        if slots > pool.available or cells > pool.available_cells:
            reply.release()
            reply.waited += 1
            break
        promised, promised_cells = slots, cells
        underway.update(lane.frontier for lane in reply.lanes if lane.pending > 1)
        admitted.append(reply)
    return admitted


def _split_chunk(replies: Sequence[Reply], chunk: int) -> dict[str, int]:
    """Each tenant's prompt tokens in this pass: an even part, and a part of what the others have no use for."""
    backlogs, budgets = Counter[str](), {}
    for reply in replies:
        backlogs[reply.tenant] += sum(lane.pending - 1 for lane in reply.lanes)
    for place, (tenant, backlog) in enumerate(sorted(backlogs.items(), key=lambda item: item[1])):
        budgets[tenant] = -(-chunk // (len(backlogs) - place))
        chunk -= min(backlog, budgets[tenant])
    return budgets


def _whole_rows_due(reply: Reply) -> int:
    lane = reply.lanes[0]
    return stretch.stop - len(lane.slots) if (stretch := lane.whole_stretch_at(len(lane.slots))) else 0


def _share_of_chunk(reply: Reply, chunk: int) -> Work:
    backlogs = [lane.pending - 1 for lane in reply.lanes]
    if sum(backlogs) < max(1, chunk):
        return Work(reply, [lane.pending for lane in reply.lanes], decides=True)
    counts: list[int] = []
    for backlog in backlogs:
        counts.append(min(backlog, chunk - sum(counts)))
    done = len(reply.lanes[0].slots)
    if counts[0] and (cut := reply.lanes[0].whole_stretch_at(done + counts[0])):
        counts[0] = cut.start - done
    return Work(reply, counts, decides=False)
