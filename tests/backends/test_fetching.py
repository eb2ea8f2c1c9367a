"""The ways of fetching weights give the same results, and the fastest is found."""

from itertools import permutations, product
from types import SimpleNamespace

import numpy as np
import pytest
from random_backends import CONFIGS, IDS, ODD, backend_on
from support import logits_of, measure_afresh

from specgui.backends.base import Segment
from specgui.backends.cpu.batch import FlatBatch
from specgui.backends.cpu.layout import Precision
from specgui.backends.cpu.structs import FetchWay
from specgui.backends.cpu.tuning import FORMATIONS, TUNING_ROWS, Fetching, fastest_fetching

FETCHINGS = [
    *map(Fetching, FetchWay),
    # Panels that are left over go singly, in the way of the rest.
    *(Fetching(way, *formation) for way, formation in product(FetchWay, FORMATIONS)),
]


@CONFIGS
@pytest.mark.parametrize("bits", [8, *(pytest.param(bits, marks=pytest.mark.slow) for bits in (6, 4))])
@pytest.mark.slow
def test_the_way_of_fetching_changes_no_bit(path, config, bits):
    # Enough panels for two threads to take the most.
    assert 2 * ODD.layers[0].mlp.intermediate_size // 32 >= 2 * 2 * max(FORMATIONS)[0]
    backend = backend_on(path, config, precision=Precision(bits, bits, 16))
    expected = logits_of(backend, IDS[:40])
    odd = [Fetching(FetchWay.INTO_L2, *formation) for formation in ((-1, 0), (99, 99))]
    for fetching, chunk in product(FETCHINGS + odd, (*range(1, 14), 40)):
        backend.fetchings = dict.fromkeys(TUNING_ROWS, fetching)
        assert np.array_equal(logits_of(backend, IDS[:40], chunk), expected)


@pytest.mark.parametrize("best", FETCHINGS)
@pytest.mark.parametrize("seed", range(3))
def test_the_fastest_way_of_fetching_is_found_despite_stalls_and_a_changing_pace(monkeypatch, best, seed):
    random, spent = np.random.default_rng(seed), []
    blocks = [SimpleNamespace(size=random.choice([1, 3, 6]), fetch_way=0, panels_abreast=0) for _ in range(49)]
    paces = np.repeat(random.uniform(1, 1.3, 50), 25)

    def run(block):
        way = 1 if block.fetch_way == best.fetch_way else 1.06
        if block.panels_abreast:
            suits = (block.panels_abreast, block.lead_abreast) == best[1:]
            way = 0.94 if suits and best.panels_abreast else 1.06
        spent.append(block.size * way * paces[len(spent)] * (50 if random.random() < 0.02 else 1))

    monkeypatch.setattr("specgui.backends.cpu.tuning.time", SimpleNamespace(perf_counter=lambda: sum(spent)))
    assert fastest_fetching(blocks, run, rows=1) == best


@pytest.mark.parametrize(("best", "slow"), list(permutations(FetchWay, 2)))
def test_no_way_wins_by_following_a_slow_one(monkeypatch, best, slow):
    ways, spent = [best], []

    def run(block):
        usual = 1.05 if block.panels_abreast else {best: 1, slow: 1.3}.get(block.fetch_way, 1.05)
        spent.append(usual * (0.9 if ways[-1] == slow else 1))
        ways.append(block.fetch_way)

    monkeypatch.setattr("specgui.backends.cpu.tuning.time", SimpleNamespace(perf_counter=lambda: sum(spent)))
    assert fastest_fetching([SimpleNamespace() for _ in range(49)], run, rows=1).fetch_way == best


def test_a_busy_machine_seldom_hides_the_fastest_way(monkeypatch):
    """As when a browser opens the page while the model is being measured."""
    random, clock = np.random.default_rng(0), SimpleNamespace(now=0, perf_counter=lambda: clock.now)

    def run(block):
        usual = 1.3 if block.panels_abreast else {FetchWay.INTO_L1: 1, FetchWay.INTO_L2: 1.1}.get(block.fetch_way, 1.3)
        clock.now += usual * random.lognormal(0, 0.3)

    monkeypatch.setattr("specgui.backends.cpu.tuning.time", clock)
    picks = [fastest_fetching([SimpleNamespace() for _ in range(49)], run, rows=4) for _ in range(300)]
    assert picks.count(Fetching(FetchWay.INTO_L1)) >= 0.97 * len(picks)


def test_each_size_of_pass_gets_its_own_way(monkeypatch, path):
    measure_afresh(monkeypatch)
    backend, ran, spent = backend_on(path, ODD), [], []
    suits = dict(zip(TUNING_ROWS, [*reversed(FetchWay), FetchWay.INTO_L1], strict=True))

    def run(batch, kernels, program):
        ran.append((batch.struct.row_count, program.fetch_way, program.panels_abreast))
        spent.append(1 if ran[-1][1:] == (suits.get(ran[-1][0]), 0) else 2)

    monkeypatch.setattr(FlatBatch, "run", run)
    monkeypatch.setattr("specgui.backends.cpu.tuning.time", SimpleNamespace(perf_counter=lambda: sum(spent)))
    backend.tune()
    assert {rows for rows, way, _ in ran if way == FetchWay.INSISTENTLY} == {1}
    for rows, like in ((1, 1), (2, 1), (3, 3), (4, 3), (5, 5), (6, 5), (7, 8), (40, 8)):
        backend.forward([Segment.chain([], IDS[:rows], range(rows), 1)])
        assert ran[-1] == (rows, suits[like], 0)


@CONFIGS
def test_the_blocks_that_are_timed_make_up_a_pass(monkeypatch, config):
    measure_afresh(monkeypatch)
    backend = backend_on("portable", config)
    # A recurrent state would otherwise move on with each pass.
    monkeypatch.setattr(
        "specgui.backends.cpu.backend.trial_segment", lambda _, rows: Segment.chain([], IDS[:rows], range(rows), rows)
    )
    expected = logits_of(backend, IDS[:4])
    logits_of(backend, IDS[4:8])
    backend.tune()
    assert np.array_equal(backend._recording.results[0][:4], expected)
