"""The transformer's operations, recorded as launches.

An operation only notes what is wanted. The one that needs the values then launches as much of that as one kernel can
do, so a layer is eight launches: a norm with the residual, qkv with RoPE and the cache write, attention, its merge, a
product, a norm with the residual, a product with the gate, and a product.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from specgui.backends.triton.batch import pick
from specgui.backends.triton.kernels import attention, products, rope, rows
from specgui.backends.triton.kernels.common import Table
from specgui.backends.triton.network import Network
from specgui.backends.triton.program import Launch, Step
from specgui.backends.triton.scratch import Buffer, Scratch
from specgui.backends.triton.tiles import BUCKETS, PROMPT_ROWS, splits_of
from specgui.backends.triton.weights import Weights

NO_WINDOW = 1 << 30
COPIED_COLUMNS, MERGED_HEADS = 2048, 4  # by one program


@dataclass(eq=False)
class Product:
    x: Buffer
    weight: str
    routes: rows.Routes | None
    lora: "Product | None" = None
    bias: Tensor | None = None
    head_norm: Tensor | None = None
    angles: Tensor | None = None
    cap: float | None = None
    result: Buffer | None = None  # its terms; or the queries, once keys and values are stored


@dataclass(eq=False)
class Sum:
    terms: Buffer
    routes: rows.Routes | None = None
    post_norm: Tensor | None = None
    residual: Buffer | None = None
    result: Buffer | None = None


@dataclass(eq=False)
class Normed:
    x: "Value"
    weight: Tensor
    result: Buffer | None = None


Value: TypeAlias = Buffer | Product | Sum | Normed


class Recorder:
    def __init__(self, network: Network, most_rows: int) -> None:
        self.steps: list[Step] = []
        self.scratch, self.most_rows = Scratch(network.device), most_rows
        self._network, self._config, self._batch = network, network.config, network.batch.now
        self._routes: rows.Routes | None = None  # while an expert is being recorded

    def embed(self, weight: str, scale: float) -> Value:
        (matrix,), x = self._network.weights.matrices[weight], self.input(self._network.weights.inputs[weight])
        self.for_rows(
            products.embed, x.count, (matrix.steps,), self._batch.tokens, matrix, float(scale), x.table, warps=1
        )
        return x

    def norm(self, x: Value, weight: str) -> Value:
        return Normed(x, self._network.weights.vectors[weight])

    def norm_heads(self, qkv: Value, weight: str) -> Value:
        return replace(_product(qkv), head_norm=self._network.weights.vectors[weight])

    def linear(self, x: Value, weight: str) -> Value:
        return Product(self.computed(x, self._network.dtype), weight, self._routes)

    def bias(self, x: Value, weight: str) -> Value:
        return replace(_product(x), bias=self._network.weights.vectors[weight])

    def add(self, x: Value, y: Value) -> Value:
        if isinstance(y, Product) and y.weight not in self._network.weights.matrices:
            return replace(_product(x), lora=y)
        residual, (y, post_norm) = self.computed(x), (y.x, y.weight) if isinstance(y, Normed) else (y, None)
        return Sum(self._terms(y), y.routes if isinstance(y, Product) else None, post_norm, residual)

    def concatenate(self, parts: Sequence[Value]) -> Value:
        buffers, start = [self._terms(part) for part in parts], 0
        whole = self.buffer(buffers[0].count, sum(buffer.table.width for buffer in buffers), self._network.dtype)
        for buffer in buffers:
            self._add_up(Sum(buffer), whole.table._replace(data=whole.table.data[:, start:]))
            start += buffer.table.width
        return whole

    def keep(self, x: Value, table: int) -> None:
        states, size = self._network.cache[self._config.layer_count + table], self._config.hidden_size
        self._add_up(Sum(self.computed(x)), Table(states, size, size, len(states), 1), targets=self._batch.slots)

    def rotate(self, qkv: Value, rope: int) -> Value:
        return replace(_product(qkv), angles=self._network.angles[rope])

    def store(self, qkv: Value, layer: int) -> None:
        config, batch, qkv = self._config, self._batch, _product(qkv)
        queries = self.buffer(qkv.x.count, config.heads * config.head_size, self._network.dtype)
        places = qkv.angles, batch.positions, batch.slots, queries.table, self._network.cache[layer]
        sizes = config.heads, config.kv_heads, tl.constexpr(config.head_size), tl.constexpr(config.rotated)
        rotation = rope.Rotation(*places, *sizes)
        if qkv.head_norm is None:
            self._multiply(qkv, None, rotation=rotation)
        else:
            terms, grid = self._terms(qkv), (config.heads + 2 * config.kv_heads,)
            arguments = (
                terms.table,
                qkv.head_norm,
                config.norm_epsilon,
                rotation,
                next_power_of_2(config.head_size // 2),
            )
            self.for_rows(rope.norm_heads_and_store, terms.count, grid, *arguments, warps=1)
        qkv.result = queries

    def attend(self, qkv: Value, layer: int, window: int, scale: float, cap: float, causal: bool) -> Value:
        network, config, queries = self._network, self._config, self.computed(qkv)
        work, tile = pick(attention.Work, self._batch), network.attention_tile
        sizes = config.head_size, max(16, next_power_of_2(config.head_size))
        arguments = work, queries.table, network.cache[layer], network.parts, window or NO_WINDOW, float(scale)
        arguments += (float(cap) or None, causal, network.group, *sizes, tile.queries, tile.keys)  # type: ignore[assignment]
        grid = max(1, 2 * network.processors // config.kv_heads), config.kv_heads
        launch = Launch(attention.attend, grid, arguments, tile.warps, stages=3)
        self.steps.append(lambda bucket: launch)
        mixed, across = self.buffer(queries.count, queries.table.width, network.dtype), cdiv(config.heads, MERGED_HEADS)
        self.for_rows(
            attention.merge_parts, mixed.count, (across,), work, network.parts, mixed.table, *sizes, MERGED_HEADS
        )
        return mixed

    def gate(self, gate_up: Value, gelu: bool) -> Value:
        product = _product(gate_up)
        layers = len(product.routes.shares) if product.routes else 1
        gated = self.buffer(product.x.count, self._outputs(product) // 2, self._network.dtype, layers)
        self._multiply(product, gated.table, gate="gelu" if gelu else "silu")
        return gated

    def mix(self, x: Value, scores: Value, experts: Sequence[Callable[[Value], Value]], per_token: int) -> Value:
        """The first expert's weights are the stack of them all."""
        terms, routes, size = self._terms(scores), self._all_routes, next_power_of_2(len(experts))
        self._routes = routes._replace(counts=routes.counts[: len(experts)], shares=routes.shares[:per_token])
        launch = Launch(rows.route, (len(experts),), (terms.count, terms.table, self._routes, per_token, 16, size))
        self.steps.append(lambda bucket: launch)
        mixed, self._routes = experts[0](x), None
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


def _product(value: Value) -> Product:
    assert isinstance(value, Product) and not value.result, "this is done only as the end of a product"
    return value
