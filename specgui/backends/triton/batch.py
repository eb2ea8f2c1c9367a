"""All that a pass needs from the host, in one buffer: a step makes one upload, and a graph has fixed addresses.

The buffer has the fields of this pass, the same for a draft's next pass, and then a heap for whatever varies in size.
"""

from array import array
from collections.abc import Mapping, Sequence
from itertools import accumulate, chain
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch

from specgui.backends.base import Capacity, Segment, links_of, patches_of
from specgui.backends.triton.plan import BLOCK, ITEM_FIELDS, Plan, Span, chains_of
from specgui.cache.patches import EMBEDDING, OFFSETS, PATCH_FIELDS, REACH, Patches
from specgui.model.config import ModelConfig
from specgui.sampling.sampler import SamplingParams

SINGLE = (
    "row_count output_count draw_count item_count items_at level passes requests width least_value step_cost "
    "tree_count moves_at move_count"
)
FOR_ROWS = (
    "tokens positions slots members first_parts part_counts paths_at follows starts saves forks window_slots "
    "contexts_at context_lengths"
)
FOR_OUTPUTS = (
    "outputs streams draw_positions temperatures top_ks top_ps min_ps biases_at masks_at depths are_chains "
    "parents tree_starts"
)
TYPES = dict.fromkeys("least_value step_cost temperatures top_ps min_ps".split(), "float32") | {"streams": "uint64"}

Fields = SimpleNamespace  # each is a view of the buffer, on the host or on the device
Arguments = TypeVar("Arguments")


def pick(kind: type[Arguments], fields: Fields) -> Arguments:
    """A kernel's named tuple, from the fields of the same names."""
    return kind(*(getattr(fields, name) for name in kind._fields))  # type: ignore[attr-defined]


class Batch:
    def __init__(self, config: ModelConfig, capacity: Capacity, tile: int, device: torch.device) -> None:
        """`tile` is the most rows that attend together."""
        self._config, self._capacity, self._tile = config, capacity, tile
        self._has_indexers = bool(config.indexers)
        self._cells, self._places, size = config.cells(capacity.slots), {}, 0
        patched = capacity.rows * config.takes_pictures
        self.embeddings = torch.zeros((patched, config.hidden_size), device=device)  # too large for the buffer
        counts = 1, capacity.rows, capacity.decode_rows, patched * PATCH_FIELDS
        for names, count in zip((SINGLE, FOR_ROWS, FOR_OUTPUTS, "patches"), counts, strict=True):
            for name in names.split():
                words = count * np.dtype(TYPES.get(name, "int32")).itemsize // 4
                self._places[name] = slice(size, size + words)
                size += -(-words // 4) * 4  # each starts on 16 bytes
        items = ITEM_FIELDS * (capacity.context // BLOCK + 2)
        for_lane = capacity.context + capacity.rows + items + config.vocabulary * 33 // 32 + 1
        self._size = self._used = 2 * size
        self._host = np.zeros(2 * size + capacity.decode_rows * 2 * for_lane + capacity.rows * 24, np.int32)
        self._staged = torch.from_numpy(self._host)
        self.buffer = torch.zeros(len(self._host), dtype=torch.int32, device=device)
        on_host = ({name: view.data for name, view in self._views(self._host, at, np).items()} for at in (0, size))
        self.host_now, self.host_next = (Fields(**views) for views in on_host)
        self.now, self.next = (Fields(**self._views(self.buffer, start, torch)) for start in (0, size))
        self._now, self._next = self.buffer[:size], self.buffer[size : 2 * size]
        self._window_slots = np.arange(capacity.slots) % (config.window_slots or 1)  # for each slot
        self._moves: dict[int, int] = {}  # of those, the ones that the device has yet to hear of
        self._vectors: dict[int, tuple[object, int]] = {}

    def lay_out(self, segments: Sequence[Segment], draws: bool = True, searches: Sequence[int] = ()) -> list[int]:
        """Start on a new pass. Returns the outputs that have samplers; they are drawn for if it `draws`.

        `searches` has the depth of each search that blanks may name.
        """
        self._used, self._vectors = self._size, {}
        fields, spans, sampled = self.host_now, list[Span](), list[int]()
        tokens, positions, slots, outputs = list[int](), list[int](), list[int](), list[int]()
        for segment in segments:
            search = -1 - min(segment.tokens)
            chains, depths = chains_of(segment, len(positions), searches[search] if 0 <= search < len(searches) else 0)
            spans.append(Span(context := array("i", segment.context), chains, len(depths)))
            tokens += segment.tokens
            slots += segment.slots
            positions += [len(context) + depth for depth in depths]
            if segment.params and segment.outputs:
                ahead = [depth - depths[-segment.outputs] for depth in depths[-segment.outputs :]]
                self.set_samplers(fields, len(outputs), segment.params, ahead)
                sampled += range(len(outputs), len(outputs) + segment.outputs)
            else:
                write(fields.temperatures, [-1] * segment.outputs, len(outputs))
            outputs += range(len(positions) - segment.outputs, len(positions))
        # On a GPU, an index that is out of range would read or overwrite something else without a word.
        farthest = max(np.frombuffer(span.context + array("i", slots), np.uint32).max() for span in spans)
        fits = -len(searches) <= min(tokens) and max(tokens) < self._config.vocabulary
        if not fits or farthest >= self._capacity.slots or max(positions) >= self._capacity.context:
            raise ValueError("the batch names a token, slot or position out of range")
        self.set_rows(fields, spans, tokens, positions, slots, outputs)
        if self._config.window_slots:
            write(fields.window_slots, self._window_slots[slots].tolist())
            fields.move_count[0], fields.moves_at[0] = len(self._moves), self.put([*chain(*self._moves.items())])
            self._moves = {}
        if self._cells:
            self._link(fields, segments)
        if self._config.takes_pictures:
            self._patch(fields, patches_of(segments) or Patches.none(len(tokens)), positions)
        fields.draw_count[0] = len(outputs) if draws and sampled else 0
        if searches:
            write(fields.parents, [parent for segment in segments for parent in segment.parents])
            write(fields.tree_starts, [*accumulate((span.row_count for span in spans[:-1]), initial=0)])
            fields.tree_count[0] = len(spans)
        return sampled

    def move_windows(self, moves: Mapping[int, int]) -> None:
        self._window_slots[list(moves)] = list(moves.values())
        self._moves |= moves

    def set_rows(self, fields: Fields, spans: Sequence[Span], *lists: Sequence[int]) -> None:
        """`lists` are the tokens, the positions, the slots and the outputs."""
        plan = Plan(spans, self._tile, self._capacity.decode_rows, self.put)
        for field, values in zip((fields.tokens, fields.positions, fields.slots, fields.outputs), lists, strict=True):
            write(field, values)
        write(fields.members, plan.members)
        write(fields.paths_at, plan.paths_at)
        for first, count, context_at, length in plan.contexts if self._has_indexers else ():
            write(fields.contexts_at, [context_at] * count, first)
            write(fields.context_lengths, [length] * count, first)
        write(fields.part_counts, plan.part_counts)
        write(fields.first_parts, [*accumulate(plan.part_counts[:-1], initial=0)])
        fields.row_count[0], fields.output_count[0] = len(plan.members), len(lists[-1])
        fields.item_count[0], fields.items_at[0] = len(plan.items) // ITEM_FIELDS, self.put(plan.items)

    def set_samplers(self, fields: Fields, first: int, params: SamplingParams, ahead: Sequence[int]) -> None:
        """For outputs that are so many tokens `ahead` of the params' own position."""
        write(fields.draw_positions, [params.position + count for count in ahead], first)
        for field, value in (
            (fields.streams, params.stream),
            (fields.temperatures, params.temperature),
            (fields.top_ks, params.top_k),
            (fields.top_ps, params.top_p),
            (fields.min_ps, params.min_p),
            (fields.biases_at, self._put_once(params.bias)),
            (fields.masks_at, self._put_once(params.allowed)),
        ):
            field[first : first + len(ahead)] = array(field.format, (value,)) * len(ahead)

    def put(self, values: Any) -> int:
        start, self._used = self._used, self._used + len(values)
        write(self.host_now.heap, values, start)
        return start

    def upload(self) -> None:
        """From memory that is not pinned, CUDA has taken its copy by the time this returns."""
        self.buffer[: self._used].copy_(self._staged[: self._used], non_blocking=True)

    def take_next(self) -> None:
        """On the device."""
        self._now.copy_(self._next)

    def clear(self) -> None:
        """With no rows, every kernel ends at once."""
        self.buffer[: self._size].zero_()

    def _patch(self, fields: Fields, patches: Patches, positions: Sequence[int]) -> None:
        table, count = patches.table, sum(map(len, patches.embeddings))
        if (
            table[:, EMBEDDING].max() >= count
            or (table[:, REACH] + np.arange(len(table))).max() >= len(table)
            or table[:, OFFSETS].max() > 0
            or (table[:, OFFSETS].T + positions).min() < 0
        ):
            raise ValueError("the batch names an embedding, a row or a position out of range")
        write(fields.patches, table.ravel())
        if count:
            self.embeddings[:count].copy_(torch.from_numpy(np.concatenate(patches.embeddings)))

    def _link(self, fields: Fields, segments: Sequence[Segment]) -> None:
        """Only a tree's rows keep their states for children that come later, and they are all outputs."""
        links, forks, spare = links_of(segments), list[int](), iter(range(self._capacity.decode_rows))
        for segment in segments:
            rows = range(len(segment.tokens))
            is_tree = min(segment.tokens) < 0 or any(parent != row - 1 for row, parent in enumerate(segment.parents))
            forks += [next(spare, -1) if is_tree and row >= len(rows) - segment.outputs else -1 for row in rows]
        is_lost = any(0 <= parent < row - 1 and forks[parent] < 0 for row, parent in enumerate(links[:, 0].tolist()))
        if is_lost or links[:, 1:].max() >= self._cells:
            raise ValueError("the batch names a cell out of range, or forks at a row that is no output")
        for field, values in zip((fields.follows, fields.starts, fields.saves), links.T, strict=True):
            write(field, values.tolist())
        write(fields.forks, forks)

    def _put_once(self, vector: Any) -> int:
        """A bias or a mask, which may be for a vocabulary that is padded otherwise. 0 stands for none."""
        if vector is None:
            return 0
        if id(vector) not in self._vectors:
            size, is_mask = self._config.vocabulary, vector.dtype == bool
            whole = np.zeros(-(-size // 32) * 32 if is_mask else size, bool if is_mask else np.float32)
            whole[: min(size, len(vector))] = vector[:size]
            words = (np.packbits(whole, bitorder="little") if is_mask else whole).view(np.int32)
            self._vectors[id(vector)] = vector, self.put(words)  # kept, so that its id is not used again
        return self._vectors[id(vector)][1]

    def _views(self, buffer: Any, start: int, library: Any) -> dict[str, Any]:
        types = {name: getattr(library, TYPES.get(name, "int32")) for name in self._places}
        return {"heap": buffer} | {name: buffer[start:][at].view(types[name]) for name, at in self._places.items()}


def write(field: Any, values: Any, start: int = 0) -> None:
    """Into a memoryview, which for a few values is quicker than NumPy. It refuses more than the field holds."""
    field[start : start + len(values)] = values if isinstance(values, np.ndarray) else array(field.format, values)
