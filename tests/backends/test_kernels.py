"""Every kernel path that this machine runs, against plain NumPy, and against itself."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from random_backends import (
    CAPACITY,
    CONFIGS,
    EVERYTHING,
    HYBRID,
    IDS,
    ODD,
    WIDE_HEADS,
    RandomWeights,
    backend_on,
    units_in,
)
from support import logits_of, rows_of

from specgui.backends.base import Segment
from specgui.backends.cpu.backend import CpuBackend
from specgui.backends.cpu.layout import Precision
from specgui.backends.cpu.native import OWN_PACKINGS, PACKINGS, Kernels, allocate, packed_size
from specgui.backends.torch import network
from specgui.backends.torch.backend import TorchBackend
from specgui.model import transformer
from specgui.model.layers import Attention
from specgui.model.weights import SHIFTED, Packed, WeightSource, bits_of, weights_of


def quantized(kernels, weight, bits):
    """Packs a matrix, and reads its levels and scales back by the layout that types.h describes."""
    outputs, inputs = weight.shape
    packed = allocate(packed_size(outputs, inputs, OWN_PACKINGS[bits]))
    kernels.pack(weight, OWN_PACKINGS[bits], packed)
    panels, groups = packed.reshape(-(-outputs // 32), -1), 2 if bits == 4 else 1
    blocks = panels[:, 64:].reshape(len(panels), -(-inputs // (32 * groups)), -1)
    counts = blocks[..., : 64 * groups].copy().view(np.int16).reshape(*blocks.shape[:2], 32, groups).swapaxes(2, 3)
    scales = counts.reshape(len(panels), -1, 32) * units_in(panels)[:, None].astype(float)
    words = blocks[..., 64 * groups :].reshape(*blocks.shape[:2], groups, bits, 32, 2, 2).astype(int)
    if groups == 2 and kernels.path in ("avx2", "avx512bw"):
        words = words.swapaxes(2, 5)
    words = words.reshape(*scales.shape[:2], bits, 32, 2, 2)
    low, high = words % 2**bits, words >> bits
    if bits == 6:
        shorts = words[..., 0] + 256 * words[..., 1]
        fourth = shorts[:, :, 0::3] >> 6 ^ shorts[:, :, 1::3] >> 4 ^ shorts[:, :, 2::3] >> 2
        high = np.stack([fourth, fourth >> 8], -1) % 64
    order = [0, 1, 2, 6, 3, 4, 5, 7] if bits == 6 else list(range(8))
    return np.concatenate([low, high], 2)[:, :, order].reshape(*scales.shape[:2], 8, 32, 4) - 2 ** (bits - 1), scales


def dequantized(kernels, weight, bits):
    levels, scales = quantized(kernels, weight, bits)
    values = (levels * scales[:, :, None, :, None]).transpose(0, 3, 1, 2, 4)
    return values.reshape(32 * len(levels), -1)[: weight.shape[0], : weight.shape[1]]


def rounded_to_bytes(x, group, bits=4):
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % group)]).reshape(*x.shape[:-1], -1, group)
    peak = np.abs(padded).max(-1)
    if bits > 4:  # room for sums in 16 bits
        pairs = padded.reshape(*padded.shape[:-1], 8, 2, 2)
        halves = np.sqrt((pairs**2).sum((-3, -1))) / 158 if bits == 8 else np.abs(pairs).sum((-3, -1)) / 1014
        peak = np.maximum(peak, 127 * halves.max(-1))
        peak = np.maximum(peak, np.abs(pairs.sum(-1)).max((-2, -1)) * (bits == 8))
    scale = np.maximum(peak[..., None], 1e-30) / 127
    stretches = 1 + np.arange(6 if bits == 8 else 1) / 128
    trials = np.array([np.rint(padded / (scale * stretch)) * scale * stretch for stretch in stretches])
    best = ((trials - padded) ** 2).sum(-1, keepdims=True).argmin(0, keepdims=True)
    return np.take_along_axis(trials, best, 0).reshape(*x.shape[:-1], -1)[..., : x.shape[-1]]


def paired_product(x, levels, scales):
    """Two groups' activations share a scale, of which each has its own ratio. A group's sum is rounded after that."""
    groups = np.pad(x, [(0, 0), (0, -x.shape[1] % 64)]).reshape(len(x), -1, 32)
    peaks = np.abs(groups).max(2)
    whole = np.maximum(peaks.reshape(len(x), -1, 2).max(2).repeat(2, 1) * 32768 / 32766, 1e-15)
    ratios = (np.rint(peaks / whole * 32768) + 1) / 32768
    rounded = np.rint(groups * (127 / whole / ratios)[..., None]).reshape(*peaks.shape, 8, 4)
    sums = np.floor(np.einsum("rgsi,pgsoi->rpgo", rounded, levels) * ratios[:, None, :, None] + 0.5)
    return np.einsum("rpgo,pgo,rg->rpo", sums, scales, whole / 127).reshape(len(x), -1)


def rounded_to_shorts(x):
    scale = np.linalg.norm(x, axis=-1, keepdims=True) / 32760
    return np.rint(x / scale) * scale


class Reference:
    """The operations in float64, rounding where the kernels round."""

    def __init__(self, config, kernels, precision, ids):
        self.config, self.precision, self.ids, self.weights, self.stored = config, precision, ids, {}, {}
        for weight in weights_of(config):
            values = RandomWeights().read(weight).numpy()
            self.weights[weight.name] = dequantized(kernels, values, precision.weights) if weight.is_matrix else values
            self.stored[weight.name] = weight.is_matrix and quantized(kernels, values, precision.weights)

    def embed(self, weight, scale):
        return self.weights[weight][self.ids] * scale

    def norm(self, x, weight):
        return x / np.sqrt((x**2).mean(1, keepdims=True) + self.config.norm_epsilon) * self.weights[weight]

    def linear(self, x, weight):
        if self.precision.weights == 4:
            return paired_product(x, *self.stored[weight])[:, : len(self.weights[weight])]
        return rounded_to_bytes(x, 32, self.precision.weights) @ self.weights[weight].T

    def add(self, x, y):
        return x + y

    def rotate(self, qkv, shape, rope):
        size, turning = self.config.head_size, self.config.heads + self.config.kv_heads
        heads = qkv.reshape(len(qkv), -1, size).copy()
        angles = np.arange(len(qkv))[:, None, None] * 1e4 ** (-np.arange(0, size, 2) / size)
        turned = (heads[:, :turning, : size // 2] + 1j * heads[:, :turning, size // 2 :]) * np.exp(1j * angles)
        heads[:, :turning] = np.concatenate([turned.real, turned.imag], 2)
        return heads

    def store(self, heads, layer):
        pass

    def attend(self, heads, layer, mixer, sinks, chosen):
        config, window, causal = self.config, mixer.window, mixer.causal
        queries, keys, values = np.split(heads, [config.heads, config.heads + config.kv_heads], 1)
        if self.precision.cache == 16:
            stored = rounded_to_shorts(keys), values.astype(np.float16).astype(float)
        else:
            stored = rounded_to_bytes(keys, 256), rounded_to_bytes(values, 256)
        keys, values = (part.repeat(config.heads // config.kv_heads, 1) for part in stored)
        queries = rounded_to_shorts(queries)
        weights = np.exp(np.einsum("ihd,jhd->hij", queries, keys) / config.head_size**0.5)
        weights = np.tril(weights) if causal else weights
        weights = np.triu(weights, 1 - window) if window else weights
        return np.einsum("hij,jhd->ihd", weights / weights.sum(2, keepdims=True), values).reshape(len(heads), -1)

    def gate(self, gate_up, activation):
        gate, up = np.split(gate_up, 2, 1)
        return gate / (1 + np.exp(-gate)) * up

    def outputs(self, x):
        return x


@pytest.mark.parametrize("precision", [Precision(8, 8, 16), Precision(6, 6, 16), Precision(4, 4, 8)], ids=str)
@pytest.mark.parametrize("config", [replace(ODD, layers=ODD.layers[:1]), WIDE_HEADS], ids=["odd sizes", "wide heads"])
def test_a_pass_matches_the_reference(path, config, precision):
    backend = backend_on(path, config, precision=precision)
    expected = transformer.forward(Reference(config, backend.kernels, precision, IDS), config)
    errors = np.abs(logits_of(backend, IDS, 77) - expected).max(1)
    # Now and then float32 rounds an activation the other way, which moves that row a little.
    assert np.median(errors) < 1e-4 and errors.max() < 0.1


@pytest.mark.parametrize("layers", [(0, 1, 4), (2, 3)], ids=str)
def test_the_newer_operations_match_torchs_when_that_rounds_as_the_kernels_do(path, layers, monkeypatch):
    """torch's are compared with transformers."""

    class Rounded(RandomWeights):
        def read(self, weight):
            values = super().read(weight)
            return torch.from_numpy(dequantized(ours.kernels, values.numpy(), 8)) if weight.is_matrix else values

    class Rounding(network.Operations):
        def linear(self, x, weight):
            return super().linear(torch.from_numpy(rounded_to_bytes(x.numpy(), 32, 8)).float(), weight)

        def store(self, qkv, layer):
            heads = config.cached_heads[layer]
            keys, values = np.split(qkv.unflatten(1, (-1, heads.size))[:, heads.queries :].numpy(), 2, 1)
            keys[:], values[:] = rounded_to_shorts(keys), values.astype(np.float16)
            super().store(qkv, layer)

        def attend(self, qkv, layer, mixer, *others):
            heads = qkv.unflatten(1, (-1, config.heads_of(mixer).size)).numpy()
            return super().attend(torch.from_numpy(rounded_to_shorts(heads)).flatten(1), layer, mixer, *others)

    config, device = replace(HYBRID, layers=tuple(HYBRID.layers[index] for index in layers)), torch.device("cpu")
    ours = backend_on(path, config)
    monkeypatch.setattr(network, "Operations", Rounding)
    model = network.Network(config, Rounded(), device, torch.float32)
    cache = network.empty_cache(config, CAPACITY.slots, torch.float32, model.layer_devices)
    expected = logits_of(TorchBackend(config, model, CAPACITY, cache, 0, ""), IDS[:60])
    assert np.median(np.abs(logits_of(ours, IDS[:60], 25) - expected).max(1)) < 1e-4


@pytest.mark.parametrize("window", [0, 20])
def test_a_block_that_is_not_causal_matches_the_reference(path, window):
    """Two blocks share a pass and a context, and each sees all of itself and none of the other."""
    config = replace(ODD, layers=(replace(ODD.layers[0], mixer=Attention(window=window, causal=False)),))
    backend, blocks = backend_on(path, config), [IDS[40:56], IDS[60:76]]
    logits_of(backend, IDS[:40])
    segments = [
        Segment.chain(range(40), block, range(slot, slot + 16), 16)
        for block, slot in zip(blocks, (100, 200), strict=True)
    ]
    references = (Reference(config, backend.kernels, Precision(), IDS[:40] + block) for block in blocks)
    expected = np.concatenate([transformer.forward(reference, config)[40:] for reference in references])
    errors = np.abs(rows_of(backend, segments) - expected).max(1)
    assert np.median(errors) < 1e-4 and errors.max() < 0.1


@pytest.mark.parametrize(("bits", "most"), [(8, 0.007), (6, 0.025), (4, 0.085)])
@pytest.mark.parametrize("shape", [(1, 1), (33, 31), (64, 544), (5, 1000)])
def test_quantizing_keeps_the_weights(path, shape, bits, most):
    weight = np.random.default_rng(1).standard_normal(shape, np.float32)
    weight[1:2] = 0
    assert np.linalg.norm(dequantized(Kernels(2, path), weight, bits) - weight) / np.linalg.norm(weight) < most


@pytest.mark.parametrize("precision", [Precision(8, 8, 16), Precision(4, 6, 8)], ids=str)
@CONFIGS
def test_a_row_is_bit_identical_whatever_its_chunk_threads_and_slots(path, config, precision):
    expected = logits_of(backend_on(path, config, threads=1, precision=precision), IDS, 1)
    for threads, chunk in [(2, 2), (3, 7), (2, 49), (5, 200)]:
        slots = np.random.default_rng(chunk).permutation(CAPACITY.slots)[: len(IDS)].tolist()
        assert np.array_equal(
            logits_of(backend_on(path, config, threads=threads, precision=precision), IDS, chunk, slots), expected
        )


@pytest.mark.parametrize("seed", range(4))
def test_a_row_is_bit_identical_in_any_tree_among_other_lanes(path, seed):
    config = (EVERYTHING, ODD)[seed % 2]
    random, backend, alone = np.random.default_rng(seed), backend_on(path, config), backend_on(path, config, threads=1)
    logits_of(backend, IDS)
    spare, segments, expected = iter(random.permutation(np.arange(200, 700)).tolist()), [], []
    for length in (int(random.integers(200)), 150, 150, 0):
        tokens = random.integers(0, 77, random.integers(1, 14)).tolist()
        parents = [int(random.integers(-1, row)) for row in range(len(tokens))]
        segments.append(Segment(range(length), tokens, [next(spare) for _ in tokens], parents, len(tokens)))
        paths = {-1: IDS[:length]}
        for row, parent in enumerate(parents):
            paths[row] = [*paths[parent], tokens[row]]
            expected.append(logits_of(alone, paths[row], 192)[-1])
    assert np.array_equal(rows_of(backend, segments), expected)


@pytest.mark.parametrize(
    ("heads", "mixer", "cache"),
    [
        ((9, 3, 64), Attention(), 16),
        ((4, 1, 200), Attention(window=520, sinks=True), 8),
        ((2, 2, 18), Attention(score_cap=5), 16),
    ],
    ids=str,
)
def test_attention_in_pieces_for_many_threads_changes_no_bit(path, heads, mixer, cache):
    shape = dict(zip(("heads", "kv_heads", "head_size"), heads, strict=True))
    config = replace(
        ODD, layers=(replace(ODD.layers[0], mixer=mixer),), names=ODD.names | {"sinks": {"sinks": ""}}, **shape
    )
    ids, capacity = np.resize(IDS, 601).tolist(), replace(CAPACITY, context=640)
    trees = [Segment(range(length), ids[:5], range(610, 615), [-1, 0, 0, 2, 1], 5) for length in (601, 530)]
    passes = [Segment.chain(range(601), [1], [620], 1)], trees[:1], [trees[0], replace(trees[1], slots=range(630, 635))]

    def logits(threads):
        backend = CpuBackend(config, RandomWeights(), capacity, Kernels(threads, path), Precision(cache=cache))
        return np.concatenate([logits_of(backend, ids, 99), *(rows_of(backend, segments) for segments in passes)])

    expected = logits(1)
    assert all(np.array_equal(logits(threads), expected) for threads in (2, 16))


@CONFIGS
def test_every_path_gives_the_portable_paths_logits(path, config):
    assert np.array_equal(*(logits_of(backend_on(each, config), IDS[:60]) for each in (path, "portable")))


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("seed", range(3))
def test_the_largest_weights_and_activations_overflow_nothing(path, packing, seed):
    """The head's levels are all at their limits, with signs that line up with the activations' in some rows."""
    random, zero = np.random.default_rng(seed), 2 ** (bits_of(packing) - 1)
    config = replace(WIDE_HEADS, tied_head=False)
    signs = [np.ones(96), random.choice([-1, 1], 96), np.resize([1, 1, 0, 0], 96)][seed]
    levels = np.where(random.choice([-1, 1], (64, 1)) * signs > 0, zero - 1, -zero).astype(np.int8)
    scales = np.full((64, 3, 1 + (packing != bits_of(packing))), 2.0**-8 - 2.0**-19, np.float32)  # the most units

    class Extreme(WeightSource):
        def read(self, weight):
            values = {"embedding": signs + 1e-4, "norm": 1}.get(weight.kind, 0)
            return torch.from_numpy(np.broadcast_to(values, weight.shape).astype(np.float32))

        def packing(self, part):
            return packing if part == "lm_head.weight" else None

        def read_packed(self, part):
            yield Packed(levels, scales)

    backend = CpuBackend(config, Extreme(), CAPACITY, Kernels(2, path), Precision())
    expected = (levels.astype(float) + bool(packing & SHIFTED)) @ (signs / np.sqrt((signs**2).mean())) / 256
    assert np.allclose(logits_of(backend, [0] * 7), expected, rtol=0.04, atol=0.02)


def awkward_rows(random, rows):
    """Of one group each: flat, bell-shaped, sparse and spiky ones, with and without signs."""
    spreads = random.choice([0, 0.02, 0.3, 1, 3], (rows, 1))
    signs = random.choice([-1, 1], (rows, 32)) ** random.integers(0, 2, (rows, 1))
    kept = random.random((rows, 32)) < random.choice([0.2, 0.5, 1], (rows, 1))
    return (np.exp(spreads * random.standard_normal((rows, 32))) * signs * kept).astype(np.float32)


def test_quantized_levels_keep_within_their_bound_at_any_magnitude(path):
    random = np.random.default_rng(2)
    weight = awkward_rows(random, 20_000) * 10 ** random.uniform(-25, 25, (20_000, 1))
    levels, _ = quantized(Kernels(2, path), weight, 8)
    lengths = np.sqrt((levels.reshape(*levels.shape[:2], 8, 32, 2, 2) ** 2).sum((2, 5)))
    assert 200 < lengths.max() <= 204


@pytest.mark.parametrize("bits", [8, 6, 4])
def test_weights_that_point_the_same_way_as_the_activations_overflow_nothing(path, bits):
    """A tied head multiplies each token's embedding by itself, which is the largest product that there is."""
    config = replace(WIDE_HEADS, vocabulary=256, hidden_size=32, norm_epsilon=1e-12)
    embeddings = awkward_rows(np.random.default_rng(3), 256)

    class Aligned(WeightSource):
        def read(self, weight):
            values = {"embedding": embeddings, "norm": 1}.get(weight.kind, 0)
            return torch.from_numpy(np.broadcast_to(values, weight.shape).astype(np.float32))

    backend = CpuBackend(config, Aligned(), CAPACITY, Kernels(2, path), Precision(bits, bits))
    expected = np.linalg.norm(dequantized(backend.kernels, embeddings, bits), axis=1) * 32**0.5
    assert np.allclose(logits_of(backend, list(range(256)), 7).diagonal(), expected, rtol=0.03)


@pytest.mark.parametrize(
    "segment",
    [
        Segment([], [77], [0], [-1], 1),
        Segment([], [-1], [0], [-1], 1),
        Segment([], [0], [700], [-1], 1),
        Segment([-1], [0], [0], [-1], 1),
        Segment([], [0], [0], [0], 1),
        Segment([], [0], [0], [-1], 2),
        Segment(range(300), [0], [301], [-1], 1),
        Segment.chain([], [0] * 257, range(257), 1),
    ],
)
def test_an_index_out_of_range_never_reaches_a_kernel(path, segment):
    with pytest.raises(ValueError, match="out of range"):
        backend_on(path).forward([segment])
