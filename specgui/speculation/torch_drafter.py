"""A draft model on the torch back end. Its guesses stay on the device, so a tree's shape cannot wait on any of them."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from specgui.backends.base import Segment
from specgui.backends.torch import sampling
from specgui.backends.torch.backend import TorchBackend
from specgui.backends.torch.batch import HostBatch, upload
from specgui.sampling.filters import Floats
from specgui.speculation.budget import Budget
from specgui.speculation.draft_lane import Draft
from specgui.speculation.draft_model import FIRST_CHOICE, DraftModel
from specgui.speculation.drafter import Guess, Path

SECOND_CHOICE = 0.13  # about how often the runner-up is right
SHORTLIST = 32


class TorchDrafter(DraftModel):
    backend: TorchBackend

    @torch.no_grad()
    def grow(self, drafts: Sequence[Draft], budget: Budget) -> tuple[int, Tensor | None]:
        """A chain for each request, with the runner-up at each depth."""
        count, spare = len(drafts), iter(self.spare_slots)
        planned = self.chain_depth([draft.lane for draft in drafts], budget)
        depths = [min(d.depth, d.depth if d.is_chain else planned, 1 + len(self.spare_slots) // count) for d in drafts]
        held = torch.zeros((max(depths), count, 2), dtype=torch.int64, device=self.backend.device)
        places = np.arange(held.numel()).reshape(held.shape)
        placeholders, later_biases = (-1 - places).tolist(), self._biases([draft.bias for draft in drafts])
        biases = self._biases([d.bias if d.opening_bias is None else d.opening_bias for d in drafts])
        segments, shortlists = [draft.opening for draft in drafts], []
        for step in range(max(depths)):
            for index, before in enumerate(segments):
                if 0 < step < depths[index]:
                    context = array("i", before.context) + array("i", before.slots)
                    segments[index] = Segment.chain(context, placeholders[step - 1][index][:1], [next(spare)], 1)
            logits = self.backend.run(HostBatch(segments), held.view(-1))[:, : self.vocabulary]
            params = [replace(draft.params, position=draft.params.position + step) for draft in drafts]
            logits, biases = logits if biases is None else logits + biases, later_biases
            held[step], *shortlist = sampling.guess(logits, params, SHORTLIST, self._noise_ids)
            shortlists.append(shortlist)
        named = held.tolist() if self.translator else placeholders  # translating does wait for the device
        for index, draft in enumerate(drafts):
            path: Path = ()
            for step, (tokens, odds) in enumerate(shortlists[: depths[index]]):
                if draft.is_chain:  # rejection sampling is decided on the host, so this does wait for the device
                    drawn_with = dict(zip(tokens[index].tolist(), odds[index].tolist(), strict=True))
                    draft.guesses[path] = [Guess(int(held[step, index, 0]), FIRST_CHOICE, drawn_with)]
                else:
                    draft.guesses[path] = list(map(Guess, named[step][index], (FIRST_CHOICE, SECOND_CHOICE)))
                path = (*path, draft.guesses[path][0].token)
        return max(depths), None if self.translator else held.view(-1)

    @cached_property
    def _noise_ids(self) -> Tensor | None:
        return upload(self.translator.first_tokens.astype(np.int64), self.backend.device) if self.translator else None

    def _biases(self, biases: Sequence[Floats | None]) -> Tensor | None:
        if all(bias is None for bias in biases):
            return None
        rows = [np.zeros(self.vocabulary) if bias is None else bias[: self.vocabulary] for bias in biases]
        return upload(np.array(rows, np.float32), self.backend.device)
