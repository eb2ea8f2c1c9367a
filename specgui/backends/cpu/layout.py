"""Where each weight lies in one block of memory, and in which packing."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from specgui.backends.cpu.native import OWN_PACKINGS, packed_size
from specgui.backends.cpu.structs import GROUP, PANEL, round_up
from specgui.model.weights import STEERING_KINDS, Weight, WeightSource, stack_of_part


@dataclass(frozen=True)
class Precision:
    weights: int = 8
    head: int = 8  # also the embedding; it suffers most from rounding
    cache: int = 16
    as_stored: bool = True  # whether weights that come quantized keep their own packing
    is_calibrated: bool = False  # whether matrices are fitted to their inputs, and the sensitive ones get 6 bits


@dataclass(frozen=True)
class Placed:
    """Rows of a weight that share a packing. A GGUF file may give q, k and v different ones."""

    weight: Weight
    first_row: int
    packing: int
    is_copied: bool
    is_repacked: bool  # copied in C, about as quickly as a cached copy could be read
    start: int
    size: int
    factors: int = 0  # if it is balanced: from its start to a float for each input, which follow the panels


Layout = dict[str, list[Placed]]


def lay_out(weights: Sequence[Weight], precision: Precision, source: WeightSource | None = None) -> Layout:
    """Without the source, it is taken to hold floats. What is repacked comes last, so that the rest is one stretch."""
    layout: Layout = {weight.name: [] for weight in weights}
    ends, sensitive = [0, 0], _sensitive_parts(weights) if precision.is_calibrated else ()
    rounded = _rounded_parts(weights, source) if source and precision.as_stored else ()
    for weight in weights:
        first_row = 0
        for run, packing, is_copied in _runs(weight, precision, source, sensitive, rounded):
            size = packed_size(run.shape[0], run.shape[1], packing) if run.is_matrix else 4 * round_up(run.size, GROUP)
            is_repacked = bool(is_copied and source and all(map(source.has_blocks, run.parts)))
            is_fitted = precision.is_calibrated or any(part in rounded for part in run.parts)
            is_balanced = is_fitted and run.is_matrix and run.kind not in ("embedding", *STEERING_KINDS)
            factors, size = (size, size + 4 * round_up(run.shape[1], GROUP)) if is_balanced else (0, size)
            placed = Placed(run, first_row, packing, is_copied, is_repacked, ends[is_repacked], size, factors)
            layout[weight.name].append(placed)
            first_row, ends[is_repacked] = first_row + run.shape[0], ends[is_repacked] + size
    return {
        name: [replace(run, start=ends[0] + run.start) if run.is_repacked else run for run in runs]
        for name, runs in layout.items()
    }


def _rounded_parts(weights: Sequence[Weight], source: WeightSource) -> set[str]:
    """Those whose levels are rounded a second time. Fitting that to the inputs halves the KL of an FP8 model.

    A layer's experts share their inputs' factors, so one that was left in floats goes with the rest.
    """
    parts = [part for weight in weights for part in weight.parts]
    stacks = {stack_of_part(part) for part in parts if source.is_rounded(part)}
    return {part for part in parts if stack_of_part(part) in stacks}


def _sensitive_parts(weights: Sequence[Weight]) -> set[str]:
    """Those of the values, and the MLP's last matrix in the first sixth of the layers and the last."""
    downs = [(int(weight.name.split("_")[1]), weight) for weight in weights if weight.kind == "down"]
    layers = 1 + max((layer for layer, _ in downs), default=0)
    middle = range(layers // 6, layers - layers // 6)
    outer = {part for layer, weight in downs if layer not in middle for part in weight.parts}
    return outer | {part for weight in weights if weight.kind == "qkv" for part in list(weight.parts)[2:]}


def _runs(
    weight: Weight,
    precision: Precision,
    source: WeightSource | None,
    sensitive: Container[str],
    rounded: Container[str],
) -> Iterator[tuple[Weight, int, bool]]:
    """Each with its packing, and whether that is the one that it is stored in."""
    if not weight.is_matrix:
        yield weight, 0, False
        return
    stored = {part: source and precision.as_stored and source.packing(part) for part in weight.parts}
    bits = precision.head if weight.kind in ("embedding", "head") else precision.weights
    bits = 8 if any(stored.values()) or weight.kind in STEERING_KINDS else bits

    def choice(part: str) -> tuple[int, bool]:
        if part in rounded:
            return OWN_PACKINGS[8], False
        return stored[part] or OWN_PACKINGS[6 if part in sensitive else bits], bool(stored[part])

    if any(shape[0] % PANEL for shape in list(weight.parts.values())[:-1]):
        yield weight, OWN_PACKINGS[bits], False  # a panel cannot hold rows of two parts
        return
    for chosen, parts in groupby(weight.parts, choice):
        yield replace(weight, parts={part: weight.parts[part] for part in parts}), *chosen


def places(layout: Layout) -> list[Placed]:
    return [placed for runs in layout.values() for placed in runs]


def total_size(layout: Layout) -> int:
    return sum(placed.size for placed in places(layout))
