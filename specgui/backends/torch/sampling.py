"""The common samplers on the device, with the noise of sampling/noise.py. Nothing here reads a value."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from specgui.backends.torch.batch import upload
from specgui.sampling import noise
from specgui.sampling.sampler import SamplingParams


def _signed(value: int) -> int:
    return value - 2**64 if value >= 2**63 else value


def _shifted(x: Tensor, bits: int) -> Tensor:
    """A logical shift: torch's own copies the sign."""
    return (x >> bits) & (2 ** (64 - bits) - 1)


def gumbel(params: Sequence[SamplingParams], tokens: Tensor) -> Tensor:
    keys = np.array([[noise.scramble(each.stream, each.position)] for each in params], np.uint64)
    x = upload(keys.view(np.int64), tokens.device) + (tokens + 1) * _signed(noise.STEP)
    x = (x ^ _shifted(x, 30)) * _signed(noise.FIRST_MIX)
    x = (x ^ _shifted(x, 27)) * _signed(noise.SECOND_MIX)
    uniform = (_shifted(x ^ _shifted(x, 31), 64 - noise.UNIFORM_BITS).float() + 0.5) / 2**noise.UNIFORM_BITS
    return -torch.log(-torch.log(uniform))


def narrow(logits: Tensor, params: Sequence[SamplingParams]) -> Tensor:
    """Apply temperature, top-k, top-p and min-p to logits that are sorted from the highest."""
    count = logits.shape[1]
    rows = [(r.temperature, r.top_k or count, r.top_p, r.min_p) if r.temperature else (1, 1, 1, 0) for r in params]
    temperature, top_k, top_p, min_p = upload(np.array(rows, np.float32), logits.device).split(1, 1)
    rank = torch.arange(count, device=logits.device)
    scaled = ((logits - logits[:, :1]) / temperature).masked_fill(rank >= top_k, -torch.inf)
    probabilities = scaled.softmax(1)
    past_mass = (probabilities.cumsum(1) - probabilities >= top_p) & (top_p < 1)
    return scaled.masked_fill((past_mass | (scaled.exp() < min_p)) & (rank > 0), -torch.inf)


def draw(logits: Tensor, params: Sequence[SamplingParams]) -> Tensor:
    """A token for each row, or -1 where the logits are not finite."""
    if any(each.temperature for each in params):
        ordered, tokens = logits.sort(dim=1, descending=True, stable=True)
        chosen = tokens.gather(1, (narrow(ordered, params) + gumbel(params, tokens)).argmax(1, keepdim=True))[:, 0]
    else:
        chosen = logits.argmax(1)
    return torch.where(logits.isfinite().all(1), chosen, -1)


def guess(
    logits: Tensor, params: Sequence[SamplingParams], shortlist: int, noise_ids: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """A draft's two best guesses for each row, the first a true draw; its shortlist; and the odds in that.

    `noise_ids` has, for each of a draft's own tokens, the target's whose noise it is drawn with.
    """
    ordered, tokens = logits.nan_to_num().topk(min(shortlist, logits.shape[1]))
    scores = narrow(ordered, params)
    ids = tokens if noise_ids is None else noise_ids[tokens]
    noisy = scores + gumbel(params, ids) if any(each.temperature for each in params) else scores
    # Tokens that were cut come after all others, in their own order.
    ranked = torch.where(scores.isfinite(), noisy, -1e4 - torch.arange(tokens.shape[1], device=logits.device))
    return tokens.gather(1, ranked.topk(2).indices), tokens, scores.softmax(1)
