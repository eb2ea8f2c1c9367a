"""From a stored matrix to our own packings, whose groups are 32 neighbouring inputs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specgui.model.formats.quantized.base import Matrix
from specgui.model.weights import SHIFTED, Packed, bits_of, stack_of_part

GROUP, CHUNK_VALUES = 32, 1 << 21
HELD = (4, 4 | SHIFTED, 6, 6 | SHIFTED, 8, 8 | SHIFTED)  # by every back end's kernels, narrowest first
ROUNDED = 8  # the packing of a matrix whose levels none of those can hold

Order = NDArray[np.integer] | None  # the inputs, as they are to be laid out


def packing_for(bits: float, is_shifted: bool) -> int | None:
    """The narrowest that holds such levels."""
    return next((each for each in HELD if bits_of(each) >= bits and bool(each & SHIFTED) == is_shifted), None)


def exact_packing(matrix: Matrix, order: Order) -> int | None:
    if matrix.is_fp8 or matrix.shape[1] % GROUP:
        return None
    if isinstance(matrix.groups, int) and order is None:
        is_aligned = matrix.groups % GROUP == 0 or matrix.groups >= matrix.shape[1]
    else:
        groups = _in_order(matrix.group_of_input, order).reshape(-1, GROUP)
        is_aligned = bool((groups == groups[:, :1]).all())
    return packing_for(matrix.bits, matrix.is_shifted) if is_aligned else None


def exact_packings(
    parts: Iterable[str], matrices: Mapping[str, Matrix], orders: Mapping[str, Order]
) -> dict[str, int | None]:
    """For each matrix. A layer's experts run as one product, so they share the narrowest that holds them all."""
    stacks = defaultdict[str, list[int]](list)
    for part in parts:
        own = exact_packing(matrices[part], orders.get(part)) if part in matrices else None
        stacks[stack_of_part(part)].append(own or 0)
    shared = {
        stack: packing_for(max(map(bits_of, packings)), any(each & SHIFTED for each in packings))
        for stack, packings in stacks.items()
        if all(packings)
    }
    return {part: shared.get(stack_of_part(part)) for part in matrices}


def shared_order(matrices: Sequence[Matrix]) -> Order:
    """For matrices that are stacked: one order that keeps the levels of them all, if they need one and there is one."""
    if all(isinstance(matrix.groups, int) for matrix in matrices):
        return None
    order = np.lexsort([matrix.group_of_input for matrix in matrices]).astype(np.int32)
    is_needed = not np.array_equal(order, np.arange(len(order)))
    return order if is_needed and all(exact_packing(matrix, order) for matrix in matrices) else None


def notices(matrices: Mapping[str, Matrix], exact: Mapping[str, int | None]) -> list[str]:
    """For those that are not kept as they are stored. Each goes on from the model's name."""
    fates = Counter(_fate(matrix, exact[name]) for name, matrix in matrices.items())
    return [f"has {count} of its {len(matrices)} quantized matrices {fate}" for fate, count in fates.items() if fate]


def _fate(matrix: Matrix, packing: int | None) -> str:
    if packing:
        is_widened = matrix.is_mixed or matrix.bits < bits_of(packing)
        return "widened to 4, 6 or 8 bits. Their levels are kept, in more memory than in the file." * is_widened
    if exact_packing(matrix, None):
        cause = "need one format for a layer's experts"
    else:
        cause = "have no FP8" if matrix.is_fp8 else "cannot follow their groups"
    cost = "Widened so, they take more memory than in the file. " * (matrix.bits < 8)
    return (
        f"put on an 8-bit grid with a scale for each {GROUP} weights, since the kernels {cause}. "
        f"{cost}That rounds them slightly; --quantize none does not."
    )


def values_of(matrix: Matrix, order: Order = None, count: int = 0) -> Iterator[NDArray[np.float32]]:
    """So many rows at a time."""
    for levels, scales, shifts in _stretches(matrix, order, count):
        with np.errstate(all="ignore"):
            values = levels * scales if shifts is None else levels * scales + shifts
        yield values


def packed_from(matrix: Matrix, order: Order, exact: int | None) -> Iterator[Packed]:
    """In a packing that holds its levels, or else rounded."""
    if not exact:
        yield from map(_rounded, values_of(matrix, order))
        return
    for levels, scales, shifts in _stretches(matrix, order, step=GROUP):
        numbers = [scales, np.zeros_like(scales) if shifts is None else shifts] if exact & SHIFTED else [scales]
        yield Packed(levels, np.stack(numbers, 2))


def _stretches(
    matrix: Matrix, order: Order, count: int = 0, step: int = 1
) -> Iterator[tuple[NDArray[Any], NDArray[np.float32], NDArray[np.float32] | None]]:
    """The levels of some rows, with the scale and shift of each `step` of their inputs."""
    (outputs, inputs), groups = matrix.shape, _in_order(matrix.group_of_input, order)[::step]
    with np.errstate(all="ignore"):
        scales, shifts = matrix.numbers()
    count = count or GROUP * max(1, CHUNK_VALUES // GROUP // inputs)
    for first in range(0, outputs, count):
        start, rows = first - first % GROUP, slice(first, min(first + count, outputs))
        levels = _in_order(matrix.levels(slice(start, rows.stop))[first - start :], order)
        yield levels, scales[rows].take(groups, 1), None if shifts is None else shifts[rows].take(groups, 1)


def _in_order(values: NDArray[Any], order: Order) -> NDArray[Any]:
    return values if order is None else values.take(order, -1)


@np.errstate(all="ignore")
def _rounded(values: NDArray[np.float32]) -> Packed:
    groups = np.pad(values, [(0, 0), (0, -values.shape[1] % GROUP)]).reshape(len(values), -1, GROUP)
    steps = (np.abs(groups).max(2, keepdims=True) / 127).astype(np.float16).astype(np.float32)  # as the kernels keep it
    levels = np.rint(np.nan_to_num(groups / steps, posinf=0, neginf=0)).clip(-127, 127).astype(np.int8)
    return Packed(levels.reshape(len(groups), -1), steps)
