"""Every kernel path that this machine runs, against plain NumPy, and against itself."""

import zlib
from dataclasses import replace
from itertools import permutations, product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import logits_of, rows_of

from specgui.backends.base import Capacity, DraftRequest, Effort, Segment
from specgui.backends.cpu import build
from specgui.backends.cpu.backend import CpuBackend
from specgui.backends.cpu.native import OWN_PACKINGS, PACKINGS, Kernels, allocate, packed_size
from specgui.backends.cpu.structs import MAX_ROWS, FetchWay
from specgui.backends.cpu.tuning import FORMATIONS, TUNING_ROWS, Fetching, fastest_fetching
from specgui.backends.cpu.weights import Precision
from specgui.model import transformer
from specgui.model.config import ModelConfig
from specgui.model.rope import Rope
from specgui.model.weights import SHIFTED, Packed, WeightSource, bits_of, weights_of
from specgui.sampling import noise
from specgui.sampling.sampler import Rule

ODD = ModelConfig(77, 70, 555, layers=2, heads=6, kv_heads=2, head_size=22, trained_context=512)
WIDE_HEADS = ModelConfig(64, 96, 64, layers=1, heads=2, kv_heads=2, head_size=144, trained_context=512, tied_head=True)
EVERYTHING = replace(
    ODD,
    window=37,
    windowed=frozenset({0}),
    window_rope=Rope(100),
    unrotated=6,
    biased=frozenset({"qkv", "down"}),
    head_norms=True,
    sandwich_norms=True,
    gelu=True,
    score_cap=3,
    logit_cap=4,
    experts=5,
    experts_per_token=2,
    mlp_width=45,
)
CONFIGS = pytest.mark.parametrize("config", [ODD, EVERYTHING], ids=["llama", "every trait"])
CAPACITY = Capacity(context=300, slots=700, chunk=192)
IDS = np.random.default_rng(0).integers(0, 64, 200).tolist()


class RandomWeights(WeightSource):
    def read(self, weight):
        values = np.random.default_rng(zlib.crc32(weight.name.encode())).standard_normal(weight.shape, np.float32)
        return torch.from_numpy(values * weight.shape[1] ** -0.5 if weight.is_matrix else 1 + 0.2 * values)


@pytest.fixture(scope="module", params=build.PATHS)
def path(request):
    if request.param not in build.runnable_paths():
        pytest.skip(f"this CPU cannot run the {request.param} kernels")
    return request.param


def backend_on(path, config=ODD, threads=2, precision=None):
    return CpuBackend(config, RandomWeights(), CAPACITY, Kernels(threads, path), precision or Precision())


def quantized(kernels, weight, bits):
    """Packs a matrix, and reads its levels and scales back by the layout that types.h describes."""
    outputs, inputs = weight.shape
    packed = allocate(packed_size(outputs, inputs, OWN_PACKINGS[bits]))
    kernels.pack(weight, OWN_PACKINGS[bits], packed)
    blocks = packed.reshape(-(-outputs // 32), -(-inputs // 32), -1)
    scales = blocks[..., :64].copy().view(np.float16).astype(float)
    words = blocks[..., 64:].reshape(*blocks.shape[:2], bits, 32, 4).astype(int)
    low, high = words % 2**bits, words >> bits
    if bits == 6:
        high = high[:, :, 0::3] + 4 * high[:, :, 1::3] + 16 * high[:, :, 2::3]
    order = [0, 1, 2, 6, 3, 4, 5, 7] if bits == 6 else list(range(8))
    return np.concatenate([low, high], 2)[:, :, order] - 2 ** (bits - 1), scales


def dequantized(kernels, weight, bits):
    levels, scales = quantized(kernels, weight, bits)
    values = (levels * scales[:, :, None, :, None]).transpose(0, 3, 1, 2, 4)
    return values.reshape(32 * len(levels), -1)[: weight.shape[0], : weight.shape[1]]


def rounded_to_bytes(x, group, bits=4):
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % group)]).reshape(*x.shape[:-1], -1, group)
    peak = np.abs(padded).max(-1)
    if bits > 4:  # room for sums in 16 bits
        pairs = padded.reshape(*padded.shape[:-1], 8, 2, 2)
        quarters = np.sqrt((pairs.reshape(*pairs.shape[:-3], 2, 4, 2, 2) ** 2).sum((-3, -1))).max(-1) / 158
        peak = np.maximum(peak, 127 * (quarters if bits == 8 else np.abs(pairs).sum((-3, -1)) / 1014).max(-1))
        peak = np.maximum(peak, np.abs(pairs.sum(-1)).max((-2, -1)) * (bits == 8))
    scale = np.maximum(peak[..., None], 1e-30) / 127
    return (np.rint(padded / scale) * scale).reshape(*x.shape[:-1], -1)[..., : x.shape[-1]]


def rounded_to_shorts(x):
    scale = np.linalg.norm(x, axis=-1, keepdims=True) / 32760
    return np.rint(x / scale) * scale


class Reference:
    """The operations in float64, rounding where the kernels round."""

    def __init__(self, config, kernels, precision, ids):
        self.config, self.precision, self.ids, self.weights = config, precision, ids, {}
        for weight in weights_of(config):
            values = RandomWeights().read(weight).numpy()
            self.weights[weight.name] = dequantized(kernels, values, precision.weights) if weight.is_matrix else values

    def embed(self, weight, scale):
        return self.weights[weight][self.ids] * scale

    def norm(self, x, weight):
        return x / np.sqrt((x**2).mean(1, keepdims=True) + self.config.norm_epsilon) * self.weights[weight]

    def linear(self, x, weight):
        return rounded_to_bytes(x, 32, self.precision.weights) @ self.weights[weight].T

    def add(self, x, y):
        return x + y

    def rotate(self, qkv, rope):
        size, turning = self.config.head_size, self.config.heads + self.config.kv_heads
        heads = qkv.reshape(len(qkv), -1, size).copy()
        angles = np.arange(len(qkv))[:, None, None] * 1e4 ** (-np.arange(0, size, 2) / size)
        turned = (heads[:, :turning, : size // 2] + 1j * heads[:, :turning, size // 2 :]) * np.exp(1j * angles)
        heads[:, :turning] = np.concatenate([turned.real, turned.imag], 2)
        return heads

    def attend(self, heads, layer, window):
        config = self.config
        queries, keys, values = np.split(heads, [config.heads, config.heads + config.kv_heads], 1)
        if self.precision.cache == 16:
            stored = rounded_to_shorts(keys), values.astype(np.float16).astype(float)
        else:
            stored = rounded_to_bytes(keys, 256), rounded_to_bytes(values, 256)
        keys, values = (part.repeat(config.heads // config.kv_heads, 1) for part in stored)
        queries = rounded_to_shorts(queries)
        weights = np.tril(np.exp(np.einsum("ihd,jhd->hij", queries, keys) / config.head_size**0.5))
        return np.einsum("hij,jhd->ihd", weights / weights.sum(2, keepdims=True), values).reshape(len(heads), -1)

    def gate(self, gate_up):
        gate, up = np.split(gate_up, 2, 1)
        return gate / (1 + np.exp(-gate)) * up

    def outputs(self, x):
        return x


@pytest.mark.parametrize("precision", [Precision(8, 8, 16), Precision(6, 6, 16), Precision(4, 4, 8)], ids=str)
@pytest.mark.parametrize("config", [replace(ODD, layers=1), WIDE_HEADS], ids=["odd sizes", "wide heads"])
def test_a_pass_matches_the_reference(path, config, precision):
    backend = backend_on(path, config, precision=precision)
    expected = transformer.forward(Reference(config, backend.kernels, precision, IDS), config)
    errors = np.abs(logits_of(backend, IDS, 77) - expected).max(1)
    # Now and then float32 rounds an activation the other way, which moves that row a little.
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


FETCHINGS = [
    *map(Fetching, FetchWay),
    *(Fetching(way, MAX_ROWS, formation) for way, formation in product(FetchWay, FORMATIONS)),
]


@CONFIGS
@pytest.mark.parametrize("bits", [8, 6, 4])
def test_the_way_of_fetching_changes_no_bit(path, config, bits):
    assert 2 * ODD.mlp_width // 32 >= 2 * 2 * max(FORMATIONS)[0]  # enough panels for two threads to take the most
    backend = backend_on(path, config, precision=Precision(bits, bits, 16))
    expected = logits_of(backend, IDS[:40])
    # Panels that are left over go singly, in the way of the rest.
    abreast = [Fetching(way, 99, formation) for way, formation in product(FetchWay, FORMATIONS)]
    odd = [Fetching(rows_abreast=99, formation=formation) for formation in ((0, 0), (99, 99))]
    for fetching, chunk in product([*map(Fetching, FetchWay), *abreast, *odd], (*range(1, 14), 40)):
        backend.fetchings = dict.fromkeys(TUNING_ROWS, fetching)
        assert np.array_equal(logits_of(backend, IDS[:40], chunk), expected)


@pytest.mark.parametrize("best", FETCHINGS)
@pytest.mark.parametrize("seed", range(3))
def test_the_fastest_way_of_fetching_is_found_despite_stalls_and_a_changing_pace(monkeypatch, best, seed):
    random, spent = np.random.default_rng(seed), []
    blocks = [SimpleNamespace(size=random.choice([1, 3, 6]), fetch_way=0, rows_abreast=0) for _ in range(49)]
    paces = np.repeat(random.uniform(1, 1.3, 40), 25)

    def run(block):
        way = 1 if block.fetch_way == best.way else 1.06
        if block.rows_abreast:
            suits = (block.panels_abreast, block.lead_abreast) == best.formation
            way = 0.94 if suits and best.rows_abreast else 1.06
        spent.append(block.size * way * paces[len(spent)] * (50 if random.random() < 0.02 else 1))

    monkeypatch.setattr("specgui.backends.cpu.tuning.time", SimpleNamespace(perf_counter=lambda: sum(spent)))
    assert fastest_fetching(blocks, run, can_go_abreast=True) == best


@pytest.mark.parametrize(("best", "slow"), list(permutations(FetchWay, 2)))
def test_no_way_wins_by_following_a_slow_one(monkeypatch, best, slow):
    ways, spent = [best], []

    def run(block):
        spent.append({best: 1, slow: 1.3}.get(block.fetch_way, 1.05) * (0.9 if ways[-1] == slow else 1))
        ways.append(block.fetch_way)

    monkeypatch.setattr("specgui.backends.cpu.tuning.time", SimpleNamespace(perf_counter=lambda: sum(spent)))
    assert fastest_fetching([SimpleNamespace() for _ in range(49)], run, can_go_abreast=False).way == best


def test_each_size_of_pass_gets_its_own_way_and_none_that_the_kernels_lack(monkeypatch, path):
    backend, ran, spent = backend_on(path, ODD), [], []
    suits = dict(zip(TUNING_ROWS, FetchWay, strict=True))

    def run(batch, program):
        ran.append((batch.struct.row_count, program.fetch_way, program.rows_abreast))
        spent.append(1 if ran[-1][1:] == (suits.get(ran[-1][0]), 0) else 2)

    monkeypatch.setattr(backend, "_run", run)
    monkeypatch.setattr("specgui.backends.cpu.tuning.time", SimpleNamespace(perf_counter=lambda: sum(spent)))
    backend.tune()
    most_abreast = backend.kernels.library.sg_most_rows_abreast(OWN_PACKINGS[8])
    assert {rows for rows, _, abreast in ran if abreast} == {rows for rows in TUNING_ROWS if rows <= most_abreast}
    for rows, like in ((1, 1), (2, 1), (3, 4), (6, 4), (7, 9), (40, 9)):
        backend.forward([Segment.chain([], IDS[:rows], range(rows), 1)])
        assert ran[-1] == (rows, suits[like], 0)


@CONFIGS
def test_the_blocks_that_are_timed_make_up_a_pass(config):
    backend = backend_on("portable", config)
    expected = logits_of(backend, [0] * 4)
    logits_of(backend, IDS[:4])
    backend.tune()
    assert np.array_equal(backend._recording.logits[:4], expected)


@CONFIGS
def test_every_path_gives_the_portable_paths_logits(path, config):
    assert np.array_equal(*(logits_of(backend_on(each, config), IDS[:60]) for each in (path, "portable")))


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("seed", range(3))
def test_the_largest_weights_and_activations_overflow_nothing(path, packing, seed):
    """The head's levels are all at their limits, with signs that line up with the activations' in some rows."""
    random, zero = np.random.default_rng(seed), 2 ** (bits_of(packing) - 1)
    config = replace(WIDE_HEADS, layers=1, tied_head=False)
    signs = [np.ones(96), random.choice([-1, 1], 96), np.resize([1, 1, 0, 0], 96)][seed]
    levels = np.where(random.choice([-1, 1], (64, 1)) * signs > 0, zero - 1, -zero).astype(np.int8)
    scales = np.full((64, 3, 1 + (packing != bits_of(packing))), 2.0**-8, np.float32)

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
    lengths = np.sqrt((levels.reshape(*levels.shape[:2], 2, 4, 32, 2, 2) ** 2).sum((3, 6)))
    assert 200 < lengths.max() <= 204


@pytest.mark.parametrize("bits", [8, 6, 4])
def test_weights_that_point_the_same_way_as_the_activations_overflow_nothing(path, bits):
    """A tied head multiplies each token's embedding by itself, which is the largest product that there is."""
    config = replace(WIDE_HEADS, vocabulary=256, width=32, norm_epsilon=1e-12)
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


def test_each_guess_is_what_the_draft_would_say_after_its_parent(path):
    backend, alone = backend_on(path), backend_on(path)
    prompts, rule = [IDS[:9], IDS[20:25]], Rule(stream=5, position=3, temperature=0.5)
    requests = [
        DraftRequest(Segment.chain([], prompt, range(20 * i, 20 * i + len(prompt)), 1), rule, 4, False, None, prompt)
        for i, prompt in enumerate(prompts)
    ]
    proposal = backend.draft(requests, range(100, 164), Effort([0] * 40, 0, 0.06, 4), 77)
    assert proposal.steps > 2
    for prompt, guesses in zip(prompts, proposal.guesses, strict=True):
        paths, firsts = {-1: prompt}, {}
        for index, guess in enumerate(guesses):
            paths[index] = [*paths[guess.parent], guess.token]
            firsts.setdefault(guess.parent, guess.token)
        assert len(firsts) > 2
        for parent, token in firsts.items():
            gumbel = noise.gumbel(5, 3 + len(paths[parent]) - len(prompt), np.arange(77))
            logits = logits_of(alone, paths[parent])[-1]
            shortlist = np.argsort(-logits)[:32]
            assert token == shortlist[(logits / 0.5 + gumbel)[shortlist].argmax()]


class Confident(RandomWeights):
    def read(self, weight):
        return super().read(weight) * (20 if weight.kind == "head" else 1)


def first_choices(backend, prompt, conversation, effort):
    """The draft's best branch, and the steps that it took."""
    request = DraftRequest(
        Segment.chain([], prompt, range(20), 1), Rule(stream=5, position=0), 6, False, None, conversation
    )
    proposal = backend.draft([request], range(100, 164), effort, 77)
    tokens, parent = [], -1
    for index, guess in enumerate(proposal.guesses[0]):
        if guess.parent == parent:
            tokens, parent = [*tokens, guess.token], index
    return tokens, proposal.steps


def test_a_draft_goes_as_deep_in_fewer_steps_where_the_conversation_has_said_it_before(path):
    backend, prompt, said = CpuBackend(ODD, Confident(), CAPACITY, Kernels(2, path), Precision()), IDS[:20], []
    for _ in range(6):
        said.append(int(logits_of(backend, prompt + said)[-1].argmax()))
    wrong = [(token + 1) % 77 for token in said]
    (unaided, steps), (helped, fewer), (misled, _) = (
        first_choices(backend, prompt, conversation, Effort([0] * 40, 0, 0.06, 6))
        for conversation in ([], prompt + said + prompt, prompt + wrong + prompt)
    )
    assert unaided == helped == misled == said and fewer < steps
    # Where a row costs the draft as much as a step, a hunch saves nothing.
    assert first_choices(backend, prompt, prompt + said + prompt, Effort([0] * 40, 0, 1, 6)) == (said, steps)


@pytest.mark.parametrize("free_rows", [1, 2, 3])
def test_a_draft_stops_where_the_rows_of_the_target_become_dear(path, free_rows):
    backend = CpuBackend(ODD, Confident(), CAPACITY, Kernels(2, path), Precision())
    prices = [max(0, count - free_rows) for count in range(1, 41)]
    (tokens, steps), (all_tokens, _) = (
        first_choices(backend, IDS[:20], [], Effort(each, 0, 0.06, 6)) for each in (prices, [0] * 40)
    )
    assert steps <= free_rows < len(all_tokens) and tokens == all_tokens[:steps]


def test_c_has_the_same_noise(path):
    library, stream = Kernels(1, path).library, 2**64 - 12345
    in_c = [library.sg_gumbel(stream, 9, token) for token in range(500)]
    assert np.array_equal(in_c, noise.gumbel(stream, 9, np.arange(500)).astype(np.float32))
