"""The transformer's operations, recorded as launches.

An operation only notes what is wanted. The one that needs the values then launches as much of that as one kernel can
do, so a layer is eight launches: a norm with the residual, qkv with RoPE and the cache write, attention, its merge, a
product, a norm with the residual, a product with the gate, and a product.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from specgui.backends.torch.network import index_keys_in
from specgui.backends.torch.recurrent import split_memory
from specgui.backends.triton.batch import pick
from specgui.backends.triton.kernels import attention, indexer, pointwise, products, recurrent, rope, rows
from specgui.backends.triton.kernels.common import Table
from specgui.backends.triton.network import Network
from specgui.backends.triton.pending import Normed, Product, Qkv, Sum, Value
from specgui.backends.triton.program import Launch, Step
from specgui.backends.triton.scratch import Buffer, Scratch
from specgui.backends.triton.tiles import BUCKETS, PROMPT_ROWS, splits_of
from specgui.backends.triton.weights import Weights
from specgui.model.layers import Activation, Attention, DeltaNet, Heads
from specgui.model.operations import Squashing

NO_WINDOW = 1 << 30
COPIED_COLUMNS, MERGED_HEADS = 2048, 4  # by one program
POINTWISE_COLUMNS, STATE_STRIP = 512, 32
SCORING_PROGRAMS = 32  # for each row


class Recorder:
    def __init__(self, network: Network, most_rows: int) -> None:
        self.steps: list[Step] = []
        self.scratch, self.most_rows = Scratch(network.device), most_rows
        self._network, self._config, self._batch = network, network.config, network.batch.now
        self._routes: rows.Routes | None = None  # while an expert is being recorded
        if self._config.window_slots:
            moves = self._batch.move_count, self._batch.heap, self._batch.moves_at
            self._launch(Launch(attention.move_windows, (1,), (*moves, network.window_slots, POINTWISE_COLUMNS)))

    def embed(self, weight: str, scale: float) -> Value:
        (matrix,), x = self._network.weights.matrices[weight], self.input(self._network.weights.inputs[weight])
        self.for_rows(
            products.embed, x.count, (matrix.steps,), self._batch.tokens, matrix, float(scale), x.table, warps=1
        )
        return x

    def patch(self, x: Value) -> Value:
        x, embeddings = self.computed(x), _table_of(self._network.batch.embeddings)
        self._for_columns(pointwise.patch, x, self._batch.patches, embeddings, x.table)
        return x

    def norm(self, x: Value, weight: str, stretch: int = 0) -> Value:
        weights = self._network.weights.vectors[weight]
        if (size := stretch or weights.shape[1]) == self._width(x):
            return Normed(x, weights)
        x = self.computed(x)
        out, epsilon = self.buffer(x.count, x.table.width, torch.float32), self._config.norm_epsilon
        arguments = x.table, weights, weights.shape[1], size, epsilon, out.table, next_power_of_2(size)
        self.for_rows(pointwise.norm_stretches, x.count, (x.table.width // size,), *arguments, warps=1)
        return out

    def norm_heads(self, qkv: Value, heads: Heads, weight: str, values_too: bool) -> Value:
        return Qkv(qkv, heads, self._network.weights.vectors[weight], values_too)

    def linear(self, x: Value, weight: str) -> Value:
        return Product(self.computed(x, self._network.dtype), weight, self._routes)

    def bias(self, x: Value, weight: str) -> Value:
        return replace(_product(x), bias=self._network.weights.vectors[weight])

    def add(self, x: Value, y: Value) -> Value:
        if isinstance(y, Product) and y.weight not in self._network.weights.matrices:
            return replace(_product(x), lora=y)
        residual, (y, post_norm) = self.computed(x), (y.x, y.weight) if isinstance(y, Normed) else (y, None)
        terms = y if isinstance(y, Sum) and not (y.residual or y.result) else Sum(self._terms(y))
        return replace(terms, post_norm=post_norm, residual=residual)

    def multiply(self, x: Value, y: Value, squashing: Squashing) -> Value:
        return self._multiplied(self.computed(x), self.computed(y), None, 1, squashing)

    def scale(self, x: Value, factor: float | str) -> Value:
        if isinstance(factor, str):
            return self._multiplied(self.computed(x), None, self._network.weights.vectors[factor], 1)
        return self._multiplied(self.computed(x), None, None, factor)

    def columns(self, x: Value, stretches: Sequence[range]) -> Value:
        terms, chosen = self._terms(x), torch.tensor([*chain(*stretches)], dtype=torch.int32)
        out, table = self.buffer(terms.count, len(chosen), torch.float32), chosen.to(self._network.device)
        self._for_columns(pointwise.pick_columns, out, terms.table, table, out.table)
        return out

    def concatenate(self, parts: Sequence[Value]) -> Value:
        buffers, start = [self._terms(part) for part in parts], 0
        whole = self.buffer(buffers[0].count, sum(buffer.table.width for buffer in buffers), self._network.dtype)
        for buffer in buffers:
            self._add_up(Sum(buffer), whole.table._replace(data=whole.table.data[:, start:]))
            start += buffer.table.width
        return whole

    def keep(self, x: Value, table: int) -> None:
        states = self._network.cache[table - len(self._config.kept_states)]
        self._add_up(Sum(self.computed(x)), _table_of(states), targets=self._batch.slots)

    def rotate(self, qkv: Value, heads: Heads, rope: int) -> Value:
        return replace(qkv if isinstance(qkv, Qkv) else Qkv(qkv, heads), angles=self._network.angles[rope])

    def store(self, qkv: Value, layer: int) -> None:
        pending = qkv if isinstance(qkv, Qkv) else Qkv(qkv, self._config.cached_heads[layer])
        assert not isinstance(qkv, Buffer)
        qkv.result = self._queries(pending, layer)

    def attend(self, qkv: Value, layer: int, mixer: Attention, sinks: str | None, chosen: Value | None) -> Value:
        network, heads = self._network, self._config.heads_of(mixer)
        queries = self._queries(qkv, layer) if isinstance(qkv, Qkv) and not qkv.result else self.computed(qkv)
        choice = (self.computed(chosen).table, mixer.indexer.block) if chosen and mixer.indexer else (None, None)
        work, tile = pick(attention.Work, self._batch), network.attention_tile
        sizes = heads.size, max(16, next_power_of_2(heads.size))
        scoring = mixer.window or NO_WINDOW, float(mixer.scale or 1), float(mixer.score_cap) or None, mixer.causal
        window_slots = network.window_slots if self._config.has_window_slots(layer) else None
        patches = self._batch.patches if mixer.sees_whole_pictures else None
        arguments = work, queries.table, network.cache[layer], window_slots, patches, *choice, network.parts, *scoring
        shape = heads.queries // heads.kv, *sizes, tile.queries, tile.keys
        grid = max(1, 2 * network.processors // heads.kv), heads.kv
        self._launch(Launch(attention.attend, grid, (*arguments, *shape), tile.warps, stages=3))
        mixed = self.buffer(queries.count, queries.table.width, network.dtype)
        merging = work, network.parts, network.weights.vectors[sinks] if sinks else None, mixed.table, *sizes
        self.for_rows(attention.merge_parts, mixed.count, (cdiv(heads.queries, MERGED_HEADS),), *merging, MERGED_HEADS)
        return mixed

    def pool(self, keys: Value, layer: int) -> Value:
        own, stored, block = self.computed(keys), self._index_keys(layer), self._config.indexers[layer].block
        paths, columns = pick(indexer.Paths, self._batch), next_power_of_2(stored.width)
        means = self.input(stored.width)
        self.for_rows(indexer.store_keys, own.count, (), own.table, paths, stored, 1, columns, warps=1)
        self.for_rows(indexer.pool_keys, own.count, (), paths, stored, block, means.table, columns, warps=1)
        return means

    def choose(self, queries: Value, keys: Value, layer: int) -> Value:
        assert isinstance(queries, Qkv) and isinstance(keys, Qkv)
        asking, pooled = self._queries(queries, layer), self._queries(keys, layer)
        paths, stored, own = pick(indexer.Paths, self._batch), self._index_keys(layer), self._config.indexers[layer]
        count, columns, width = asking.count, next_power_of_2(own.size), cdiv(self._network.capacity.context, own.block)
        scores, chosen = (self.buffer(count, width, torch.int32) for _ in range(2))
        self.for_rows(indexer.store_keys, count, (), pooled.table, paths, stored, own.block, columns, warps=1)
        ranking, shape = (own.block, own.budget, scores.table), (max(16, next_power_of_2(own.heads)), columns)
        programs = min(SCORING_PROGRAMS, self._network.processors)
        self.for_rows(indexer.score_blocks, count, (programs,), asking.table, paths, stored, *ranking, *shape)
        self.for_rows(indexer.choose_blocks, count, (), paths.positions, *ranking, chosen.table)
        return chosen

    def convolve(self, inputs: Value, layer: int, weight: str) -> Value:
        mixer, x, links = self._config.recurrences[layer], self.computed(inputs), pick(recurrent.Links, self._batch)
        cells = recurrent.Cells(self._network.cache[layer], mixer.state_size)
        out = self.buffer(x.count, mixer.channels, torch.float32)
        weights, activation = self._network.weights.vectors[weight], "silu" if isinstance(mixer, DeltaNet) else "none"
        self._for_columns(recurrent.convolve, out, x.table, weights, links, cells, out.table, mixer.taps, activation)
        saving = x.count, x.table, links, cells, mixer.channels, mixer.taps, POINTWISE_COLUMNS
        self._launch(Launch(recurrent.save_histories, (cdiv(mixer.channels, POINTWISE_COLUMNS),), saving))
        return out

    def delta_rule(self, qkv: Value, inputs: Value, layer: int, decay: str) -> Value:
        assert isinstance(mixer := self._config.recurrences[layer], DeltaNet)
        network, x = self._network, self.computed(qkv)
        out = self.buffer(x.count, mixer.value_heads * mixer.value_size, torch.float32)
        given = x.count, x.table, self.computed(inputs).table, network.weights.vectors[decay]
        cells = recurrent.Cells(network.cache[layer][mixer.history :], mixer.state_size)
        states = pick(recurrent.Links, self._batch), cells, recurrent.Cells(network.forks, network.forks.shape[1])
        shape = mixer.key_heads, mixer.key_size, mixer.is_tiled, next_power_of_2(mixer.key_size), STATE_STRIP
        grid = mixer.value_heads, mixer.value_size // STATE_STRIP
        self._launch(Launch(recurrent.delta_rule, grid, (*given, *states, out.table, *shape)))
        return out

    def remember(self, inputs: Value, layer: int) -> None:
        pending, batch = Sum(self.computed(inputs)), self._batch
        self._add_up(pending, self._remembered(layer), count=batch.output_count, sources=batch.outputs)

    def recall(self, layer: int) -> Value:
        kept, x = (
            Buffer(self._remembered(layer), self._batch.row_count),
            self.input(self._config.recurrences[layer].inputs),
        )
        self._add_up(Sum(kept), x.table, sources=self._batch.tokens)
        return x

    def gate(self, gate_up: Value, activation: Activation) -> Value:
        product = _product(gate_up)
        layers = len(product.routes.shares) if product.routes else 1
        gated = self.buffer(product.x.count, self._outputs(product) // 2, self._network.dtype, layers)
        self._multiply(product, gated.table, gate=activation)
        return gated

    def mix(self, x: Value, scores: Value, experts: Sequence[Callable[[Value], Value]], per_token: int) -> Value:
        """The first expert's weights are the stack of them all."""
        x = self.computed(x, self._network.dtype)  # before there are routes, which would be taken for its own
        terms, routes, size = self._terms(scores), self._all_routes, next_power_of_2(len(experts))
        self._routes = routes._replace(counts=routes.counts[: len(experts)], shares=routes.shares[:per_token])
        self._launch(Launch(rows.route, (len(experts),), (terms.count, terms.table, self._routes, per_token, 16, size)))
        mixed, self._routes = Sum(self._terms(experts[0](x)), self._routes), None
        return mixed

    def sum_ranks(self, x: Value) -> Value:
        raise NotImplementedError("tensor parallelism runs on the torch back end")

    def outputs(self, x: Value) -> Value:
        pending = x if isinstance(x, Sum) and not x.result else Sum(self.computed(x))
        kept = self.buffer(self._batch.output_count, pending.terms.table.width, torch.float32)
        self._add_up(pending, kept.table, count=kept.count, sources=self._batch.outputs)
        return kept

    def cap(self, x: Value, limit: float) -> Value:
        return replace(_product(x), cap=float(limit))

    def input(self, width: int) -> Buffer:
        return self.buffer(self._batch.row_count, width, torch.float32)

    def buffer(self, count: Tensor, width: int, dtype: torch.dtype, layers: int = 1) -> Buffer:
        return self.scratch.buffer(count, self._height(count), width, dtype, layers)

    def computed(self, value: Value, dtype: torch.dtype | None = None) -> Buffer:
        """Launch whatever it still waits for."""
        if isinstance(value, Normed) and not value.result:
            value.result = self._normed(value)
        elif isinstance(value, Sum) and not value.result:
            value.result = self._total(value, torch.float32)
        buffer = value if isinstance(value, Buffer) else value.result or self._terms(value, dtype)
        is_split = buffer.table.layers > 1 and not self._routes
        if is_split or dtype not in (None, buffer.table.data.dtype):
            return self._total(Sum(buffer), dtype or torch.float32)
        return buffer

    def for_rows(self, kernel: Any, count: Tensor, across: tuple[int, ...], *arguments: Any, warps: int = 4) -> None:
        """A kernel whose first program index is the row."""
        height = self._height(count)
        self.steps.append(lambda bucket: Launch(kernel, (min(bucket, height), *across), (count, *arguments), warps))

    def _launch(self, launch: Launch) -> None:
        """One that is the same for every size of pass."""
        self.steps.append(lambda bucket: launch)

    def _for_columns(self, kernel: Any, out: Buffer, *arguments: Any) -> None:
        self.for_rows(kernel, out.count, (cdiv(out.table.width, POINTWISE_COLUMNS),), *arguments, POINTWISE_COLUMNS)

    def _multiplied(
        self, x: Buffer, y: Buffer | None, weight: Tensor | None, factor: float, squashing: Squashing = "none"
    ) -> Buffer:
        out = self.buffer(x.count, x.table.width, torch.float32)
        self._for_columns(pointwise.multiply, out, x.table, y and y.table, weight, float(factor), out.table, squashing)
        return out

    def _queries(self, qkv: Qkv, layer: int) -> Buffer:
        """Any keys and values go into the layer's cache."""
        heads, batch = qkv.heads, self._batch
        queries = self.buffer(batch.row_count, heads.queries * heads.size, self._network.dtype)
        slots = batch.window_slots if self._config.has_window_slots(layer) else batch.slots
        axes = self._network.rope_axes
        offsets = None if axes is None else batch.patches
        places = qkv.angles, batch.positions, axes, offsets, slots, queries.table, self._network.cache[layer]
        for_queries = 0 if qkv.angles is None else qkv.angles.shape[1] - heads.rotated
        sizes = map(tl.constexpr, (heads.size, heads.rotated, for_queries))
        rotation = rope.Rotation(*places, heads.queries, heads.kv, *sizes)
        if qkv.head_norm is None:
            self._multiply(_product(qkv.x), None, rotation=rotation)
        else:
            given = self._terms(qkv.x).table, qkv.head_norm, self._config.norm_epsilon, rotation
            grid, pairs = (heads.queries + 2 * heads.kv,), next_power_of_2(heads.size // 2)
            self.for_rows(rope.norm_heads_and_store, queries.count, grid, *given, pairs, qkv.norms_values, warps=1)
        return queries

    def _index_keys(self, layer: int) -> Table:
        return _table_of(index_keys_in(self._network.cache, self._config, layer))

    def _remembered(self, layer: int) -> Table:
        _, kept = split_memory(self._network.cache[layer], self._config.recurrences[layer])
        return _table_of(kept)

    def _width(self, value: Value) -> int:
        if isinstance(value, Product):
            return self._outputs(value)
        if isinstance(value, Buffer | Sum):
            return (value.terms if isinstance(value, Sum) else value).table.width
        return self._width(value.x)

    def _height(self, count: Tensor) -> int:
        return self.most_rows if count is self._batch.row_count else self._network.capacity.decode_rows

    @cached_property
    def _all_routes(self) -> rows.Routes:
        """One layer's are used up before the next one's are made."""
        experts, height, zeros = self._config.experts, self.most_rows, self.scratch.zeros
        lists = zeros((experts,), torch.int32), zeros((experts, height), torch.int32)
        return rows.Routes(*lists, zeros((experts, height), torch.float32), height)

    def _terms(self, value: Value, dtype: torch.dtype | None = None) -> Buffer:
        """Layers that add up to the value. Only a product that is not split can be given a `dtype`."""
        if not isinstance(value, Product):
            return self.computed(value)
        if not value.result:
            outputs = self._outputs(value)
            splits = 1 if value.routes or value.cap else splits_of(outputs, value.x.table.width)
            layers = len(value.routes.shares) if value.routes else splits
            value.result = self.buffer(
                value.x.count, outputs, dtype if dtype and splits == 1 else torch.float32, layers
            )
            self._multiply(value, value.result.table)
        return value.result

    def _normed(self, value: Normed) -> Buffer:
        pending = value.x if isinstance(value.x, Sum) and not value.x.result else Sum(self._terms(value.x))
        count, width = pending.terms.count, pending.terms.table.width
        normed = self.buffer(count, width, self._network.dtype)
        if pending is value.x:
            pending.result = self.buffer(count, width, torch.float32)
        self._add_up(pending, pending.result.table if pending.result else None, value.weight, normed.table)
        return normed

    def _total(self, pending: Sum, dtype: torch.dtype) -> Buffer:
        total = self.buffer(pending.terms.count, pending.terms.table.width, dtype)
        self._add_up(pending, total.table)
        return total

    def _add_up(
        self,
        pending: Sum,
        total: Table | None,
        norm: Tensor | None = None,
        normed: Table | None = None,
        count: Tensor | None = None,
        sources: Tensor | None = None,
        targets: Tensor | None = None,
    ) -> None:
        terms, residual = pending.terms.table, pending.residual.table if pending.residual else None
        columns = next_power_of_2(terms.width)
        if norm is None and pending.post_norm is None:
            columns = min(columns, COPIED_COLUMNS)
        arguments = terms, pending.routes, pending.post_norm, residual, total, norm, normed, self._config.norm_epsilon
        count, across = pending.terms.count if count is None else count, (cdiv(terms.width, columns),)
        warps = min(16, max(1, columns // 256))
        self.for_rows(rows.add_and_norm, count, across, *arguments, sources, targets, columns, warps=warps)

    def _multiply(
        self, product: Product, out: Table | None, gate: str | None = None, rotation: rope.Rotation | None = None
    ) -> None:
        terms = tuple(self._term(each) for each in (product, product.lora) if each)
        arguments = product.x.count, product.routes, terms, product.bias, product.cap, rotation, out, gate
        outputs, height, tiles = self._outputs(product), self._height(product.x.count), self._network.tiles
        depth = len(product.routes.counts) if product.routes else out.layers if out else 1

        def step(bucket: int) -> Launch:
            most, is_packed = min(bucket, height), any(matrix.scales is not None for matrix in terms[0].matrices)
            tile_rows = most if most in BUCKETS else PROMPT_ROWS[is_packed]
            tile = tiles[is_packed, tile_rows]
            grid = cdiv(most, tile_rows), cdiv(outputs, tile.outputs), depth
            return Launch(
                products.product,
                grid,
                (*arguments, len(terms), len(terms[0].matrices), tile_rows, tile.outputs),
                tile.warps,
                tile.stages,
                is_lean=True,
            )

        self.steps.append(step)

    def _term(self, product: Product) -> products.Term:
        return products.Term(product.x.table, self._owner(product).matrices[product.weight])

    def _outputs(self, product: Product) -> int:
        return sum(matrix.outputs for matrix in self._owner(product).matrices[product.weight])

    def _owner(self, product: Product) -> Weights:
        weights, adapters = self._network.weights, self._network.adapters
        return adapters if adapters and product.weight in adapters.matrices else weights


def _table_of(rows: Tensor) -> Table:
    return Table(rows, rows.shape[1], rows.shape[1], len(rows), 1)


def _product(value: Value) -> Product:
    assert isinstance(value, Product) and not value.result, "this is done only as the end of a product"
    return value
