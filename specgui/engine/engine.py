"""The loop. A step is: plan, draft, forward, verify, commit, emit."""

import time
from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from specgui.backends.base import Backend, Result, Segment
from specgui.cache.patches import patches_for
from specgui.cache.slots import NO_CELL, SlotPool
from specgui.cache.states import StatePool
from specgui.cache.windows import WindowPool
from specgui.engine import scheduler
from specgui.engine.reply import Decision, Reply
from specgui.engine.scheduler import Work
from specgui.errors import SpecguiError
from specgui.events import FinishReason
from specgui.sampling import acceptance
from specgui.sampling.filters import Floats
from specgui.sampling.sampler import guide
from specgui.speculation.speculator import Round, Speculator
from specgui.speculation.tree import ROOT


class Engine:
    """Not thread-safe: one thread adds replies and calls `step` while `replies` is not empty."""

    def __init__(self, target: Backend, speculator: Speculator) -> None:
        self.target, self.speculator = target, speculator
        self.pool = self._empty_pool()
        self.replies: list[Reply] = []

    def add(self, reply: Reply) -> None:
        reply.open(self.pool, self.target.capacity.context)
        self.replies.append(reply)

    def step(self) -> None:
        for reply in [reply for reply in self.replies if reply.cancelled]:
            self._finish(reply, "cancelled")
        queue = scheduler.in_turn(self.replies, self.pool.size)
        works = scheduler.plan(queue, self.pool, self.target.capacity)
        self._tell_places(queue, works)
        for reply in queue:
            if not reply.lanes[0].slots:  # it may just have been preempted
                self.speculator.release(reply)
        if not works:
            return
        # A pass that reads a prompt has no cheap rows, and gets no guesses.
        started, is_decoding = time.perf_counter(), all(work.is_decoding for work in works)
        round_ = self.speculator.guess([work.reply for work in works], self.pool.room) if is_decoding else Round()
        for work in works:
            work.tree = round_.trees.get(work.reply, work.tree)
        segments = self._segments(works)
        if isinstance(self.pool, WindowPool):
            self.target.move_windows(self.pool.take_moves())
        result = self.target.forward(segments, round_.held)
        self.speculator.reveal(round_, result)
        pass_seconds, first_output = time.perf_counter() - started - round_.draft_seconds, 0
        kept_guesses: list[Segment] = []
        for work in works:
            self._count(work, round_, pass_seconds)
            kept_guesses += self._settle(work, result, first_output, round_)
            first_output += work.outputs * len(work.counts)
        if kept_guesses:
            started = time.perf_counter()
            self.target.advance(kept_guesses)
            pass_seconds += time.perf_counter() - started
        if is_decoding:
            self.speculator.settle(round_, pass_seconds)

    def abort(self, reason: FinishReason | Exception) -> None:
        """End every reply. A step that failed may have left slots half written, so all are forgotten."""
        replies, self.replies = self.replies, []
        self.pool = self._empty_pool()
        for reply in replies:
            self.speculator.release(reply)
            reply.listener.on_end(reason)

    def _empty_pool(self) -> SlotPool:
        capacity, config = self.target.capacity, self.target.config
        if config.window_slots:
            return WindowPool(capacity.slots, config.window_slots, config.window, capacity.prompt_rows)
        return StatePool(capacity.slots, self.target.cells) if self.target.cells else SlotPool(capacity.slots)

    def _tell_places(self, queue: Sequence[Reply], works: Sequence[Work]) -> None:
        moving = {work.reply for work in works}
        waiting = (reply for reply in queue if reply not in moving and not reply.written)
        for place, reply in enumerate(waiting, 1):
            # Samples that wait for a twin to read their prompt are not in a queue.
            if place != reply.place and not any(reply.prompt is other.prompt for other in moving):
                reply.place = place
                reply.listener.on_prompt(len(reply.lanes[0].slots), len(reply.prompt), place)

    def _segments(self, works: Sequence[Work]) -> list[Segment]:
        """Each lane's pending tokens, then the tree, hung from the last of them."""
        segments, promised_cells = [], sum(lane.cells_needed for work in works for lane in work.reply.lanes)
        for work in works:
            sampler, nodes = work.reply.sampler, work.tree.nodes
            may_draw = sampler.is_common and sampler.settings.acceptance == "match" and len(work.counts) == 1
            params = sampler.params() if work.decides and may_draw else None
            for lane, count in zip(work.reply.lanes, work.counts, strict=True):
                work.slots.append(slots := self.pool.take(count + len(nodes)))
                if not count:
                    continue
                tokens = [*lane.tokens[len(lane.slots) : len(lane.slots) + count], *(node.token for node in nodes)]
                parents = [*range(-1, count - 1), *(count + node.parent for node in nodes)]
                saves = lane.plan_saves(count, self.pool.available_cells - promised_cells)
                promised_cells -= lane.cells_needed
                rows = range(len(lane.slots), len(lane.slots) + count)
                patches = patches_for([*lane.stretches.values()], rows, len(nodes))
                segments.append(
                    Segment(lane.slots, tokens, slots, parents, work.outputs, params, lane.cell, saves, patches)
                )
        return segments

    def _settle(self, work: Work, result: Result, first_output: int, round_: Round) -> list[Segment]:
        """Verify, and keep the slots of what was accepted. Gives what recurrent states have yet to go along."""
        reply, tree, kept_guesses = work.reply, work.tree, []
        path, tokens, ending = self._walk(work, result, first_output) if work.decides else ([], [], None)
        for number, (lane, count, slots) in enumerate(zip(reply.lanes, work.counts, work.slots, strict=True)):
            if count:
                lane.commit(slots[:count] + [slots[count + index] for index in path])
            self.pool.release([slot for index, slot in enumerate(slots[count:]) if index not in path])
            if path and lane.cell != NO_CELL:
                first_guess = first_output + number * work.outputs + 1
                kept_guesses.append(Segment.replay(lane.cell, [first_guess + index for index in path]))
        self.speculator.observe(round_, reply, path, tokens, lambda row: result.logits(first_output + row))
        if work.is_decoding:
            reply.tally.drafted += len(tree.nodes)
            reply.tally.accepted += len(path)
            reply.tally.accepted_lengths[len(path)] += 1
            if round_.rows and reply.written > len(tokens):
                reply.tally.plain_seconds += len(tokens) * self.speculator.plain_seconds(round_)
        if ending:
            self._finish(reply, ending)
        elif not reply.written:
            reply.listener.on_prompt(len(reply.lanes[0].slots), len(reply.prompt))
        else:
            reply.roll_if_full()
        return kept_guesses

    def _walk(
        self, work: Work, result: Result, first_output: int
    ) -> tuple[list[int], list[int], FinishReason | Exception | None]:
        """Decide one token at a time, and go down the tree for as long as it has guessed them.

        `here` has several nodes only when guesses that were still on the device turn out to be twins.
        """
        reply, tree, sampler = work.reply, work.tree, work.reply.sampler
        here, tokens = [ROOT], list[int]()
        while True:
            output, children = first_output + 1 + here[0], tree.children(here)
            logits = cache(partial(self._logits, work, result, output))
            try:
                token, drawn_from = result.draws.get(output), None
                if token is None or token < 0 or not sampler.permits(token):
                    guesses = {tree.nodes[child].token: tree.nodes[child].drawn_with for child in children}
                    token, drawn_from = acceptance.decide(sampler, logits(), guesses)
            except SpecguiError as error:
                return tree.path_to(here[0]), tokens, error
            sampler.commit(token, drawn_from)
            reply.append(token)
            tokens.append(token)
            right = [child for child in children if tree.nodes[child].token == token]
            rejected = tree.nodes[children[0]].token if children and not right else None
            decision = Decision(token, tree.nodes[right[0]].origin if right else "target", rejected, logits)
            ending: FinishReason | None = None
            if reply.listener.on_token(decision) or token in reply.end_tokens:
                ending = "stop"
            elif reply.written >= reply.max_tokens:
                ending = "length"
            if ending or not right:
                return tree.path_to((right or here)[0]), tokens, ending
            here = right

    def _logits(self, work: Work, result: Result, output: int) -> Floats:
        rows: Sequence[Floats] = [result.logits(output + lane * work.outputs) for lane in range(len(work.counts))]
        if not all(np.isfinite(row).all() for row in rows):
            raise SpecguiError(
                "The model gave a value that is not a number. Its weights may be damaged; "
                "with --dtype float16, try bfloat16 or float32."
            )
        return rows[0] if len(rows) == 1 else guide(rows[0], rows[1], work.reply.sampler.settings.cfg_scale)

    def _count(self, work: Work, round_: Round, pass_seconds: float) -> None:
        reply, tally = work.reply, work.reply.tally
        tally.passes += 1
        if reply in round_.unaided:
            tally.draft_rests += 1
        tally.peak_slots = max(tally.peak_slots, self.pool.size - self.pool.available)
        if reply.written:
            tally.draft_seconds += round_.draft_seconds
            tally.target_seconds += pass_seconds
            tally.bytes_read += self.target.weight_bytes + self.target.slot_bytes * len(reply.lanes[0].tokens)
        else:
            tally.prompt_seconds += pass_seconds
            tally.cached_tokens = max(0, tally.cached_tokens - work.counts[0])

    def _finish(self, reply: Reply, reason: FinishReason | Exception) -> None:
        self.replies.remove(reply)
        reply.release()
        self.speculator.release(reply)
        reply.listener.on_end(reason)
