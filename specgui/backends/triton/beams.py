"""Runs a draft model's beam search (kernels/drafting.py): one upload, and a graph for each level."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from specgui.backends.base import Segment
from specgui.backends.triton.backend import SCANNING_WARPS, Searches, TritonBackend, scanned_tokens
from specgui.backends.triton.batch import pick
from specgui.backends.triton.kernels import drafting
from specgui.backends.triton.kernels.drafting import Log
from specgui.backends.triton.kernels.sampling import Samplers
from specgui.backends.triton.plan import Chain, Span
from specgui.backends.triton.program import Launch, Program, Step
from specgui.sampling.sampler import SamplingParams
from specgui.system.progress import report_nothing

SHORTLIST, WIDEST_BEAM = drafting.SHORTLIST.value, drafting.WIDEST_BEAM.value


class Root(NamedTuple):
    opening: Segment  # has one output, and its params
    params: SamplingParams  # for the later levels, but with the first one's position
    depth: int
    is_chain: bool


class BeamSearch:
    def __init__(
        self, backend: TritonBackend, target: TritonBackend, vocabulary: int, noise_ids: NDArray[np.int32] | None
    ) -> None:
        """`noise_ids` has, for each of a draft's own tokens, the target's whose noise it is drawn with."""
        network, rows = backend.network, backend.capacity.decode_rows
        self._backend, batch, device = backend, network.batch, network.device
        # The roots, a node for each spare slot, and a last level that is chosen but never read.
        self._log = torch.zeros((3 * SHORTLIST + 2) * 3 * rows, dtype=torch.int32, device=device)
        self._noise_ids = None if noise_ids is None else torch.from_numpy(noise_ids).to(device)
        self.log = self._parts(self._log, torch)
        beams, samplers = pick(drafting.Beams, batch.next), pick(Samplers, batch.now)
        listing = batch.now.output_count, backend.logits, samplers, beams, self.log, vocabulary, self._noise_ids
        self.steps: list[Step] = [
            lambda _: Launch(drafting.shortlist, (rows,), (*listing, scanned_tokens(vocabulary)), SCANNING_WARPS),
            lambda _: Launch(drafting.advance, (1,), (beams, self.log, pick(drafting.Level, batch.next), rows)),
        ]
        placing = beams, self.log, pick(drafting.Trees, target.network.batch.now), target.placements, rows
        self.placing_step: Step = lambda _: Launch(drafting.place, (rows,), placing)
        batch.clear()
        target.network.batch.clear()
        batch.next.width.fill_(1)  # which the kernels divide by
        self.program = Program(self.steps, [rows], device, report_nothing)
        self.placing = Program([self.placing_step], [rows], device, report_nothing)

    def start(
        self, roots: Sequence[Root], width: int, spare: Sequence[int], least_value: float, step_cost: float
    ) -> Searches:
        """Each root gets `width` rows at each level after its own. A `step_cost` below 0 never stops it early."""
        backend, batch = self._backend, self._backend.network.batch
        batch.lay_out([root.opening for root in roots], draws=False)
        self._lay_out_levels(roots, width, spare)
        batch.host_next.least_value[0], batch.host_next.step_cost[0] = least_value, step_cost
        batch.upload()
        backend.program.run(sum(len(root.opening.tokens) for root in roots))
        self.program.run(1)
        for _ in range(1, max(root.depth for root in roots)):
            batch.take_next()
            backend.program.run(len(roots) * width)
            self.program.run(1)
        return Searches([root.depth for root in roots], self.placing)

    def read(self) -> Log:
        """Waits for the device."""
        return self._parts(self._log.cpu().numpy(), np)

    def _lay_out_levels(self, roots: Sequence[Root], width: int, spare: Sequence[int]) -> None:
        """One batch serves them all. The device moves its positions on, and fills in its tokens and paths."""
        batch, free, rows = self._backend.network.batch, iter(spare), len(roots) * width
        fields, spans, positions = batch.host_next, list[Span](), list[int]()
        for index, (opening, params, depth, is_chain) in enumerate(roots):
            context = array("i", opening.context) + array("i", opening.slots)
            own = range(index * width, (index + 1) * width)
            spans.append(
                Span(context, [Chain([row], [next(free) for _ in range(max(1, depth - 1))]) for row in own], width)
            )
            positions += [len(context)] * width
            batch.set_samplers(fields, own.start, params, [1] * width)
            fields.depths[index], fields.are_chains[index] = depth, is_chain
        slots = [chain.path[0] for span in spans for chain in span.chains]
        batch.set_rows(fields, spans, [0] * rows, positions, slots, range(rows))
        fields.level[0], fields.passes[0], fields.requests[0], fields.width[0] = 0, 1, len(roots), width

    @staticmethod
    def _parts(words: torch.Tensor | NDArray[np.int32], library: object) -> Log:
        floats, entries = library.float32, len(words) // (3 * SHORTLIST + 2)  # type: ignore[attr-defined]
        tokens, confidences, probabilities = words[: 3 * SHORTLIST * entries].reshape(3, entries, SHORTLIST)
        worths, origins = words[3 * SHORTLIST * entries :].reshape(2, entries)
        return Log(tokens, confidences.view(floats), probabilities.view(floats), worths.view(floats), origins)
