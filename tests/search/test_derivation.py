"""Viterbi, costs and sampling against enumeration of every architecture."""

import numpy as np
import pytest
import torch
from helpers import all_choices, probability, random_distribution, tiny_space

from densenas.core import load_space
from densenas.core.spaces.encoding import Costs, Encoding
from densenas.search.select.viterbi import best_within, dearest_below, viterbi
from densenas.search.supernet.arch_params import ArchParams
from densenas.search.supernet.latency_loss import chained_cost, local_cost, log_probabilities

ENCODING = Encoding(tiny_space())
CHOICES = list(all_choices(ENCODING))
NETWORKS = [ENCODING.architecture(choice) for choice in CHOICES]


def random_costs(rng):
    prices = {part: rng.uniform(0.1, 2) for part in ENCODING.space.segments()}
    return ENCODING.costs(prices.__getitem__)


def score(distribution, choice):
    relative = [distribution.w[index] / distribution.w[index[0]].max() for index in choice.ops]
    return np.log(distribution.p[list(choice.edges)]).sum() + np.log(relative).sum()


@pytest.mark.parametrize("seed", range(3))
def test_viterbi_finds_the_likeliest_of_all_15456_paths(seed):
    encoding = Encoding(load_space("mobile"))
    distribution = random_distribution(encoding, np.random.default_rng(seed))
    paths = [[((), 1.0)]] + [[] for _ in range(encoding.tail)]
    for edge, (source, target) in enumerate(encoding.edges):
        paths[target] += [((*path, edge), p * distribution.p[edge]) for path, p in paths[source]]
    assert len(paths[-1]) == 15456
    found = viterbi(distribution)
    assert found.edges == max(paths[-1], key=lambda item: item[1])[0]
    assert all(distribution.w[layer].argmax() == op for layer, op in found.ops)


@pytest.mark.parametrize("seed", range(40))
def test_budgeted_derivation_equals_brute_force(seed):
    rng = np.random.default_rng(seed)
    distribution, costs = random_distribution(ENCODING, rng), random_costs(rng)
    high, count = rng.uniform(*ENCODING.cost_range(costs)), int(rng.integers(1, 30))
    low = rng.choice([0.95, 0.7]) * high
    macs = ENCODING.costs(lambda part: part.macs)
    most_macs = rng.uniform(*ENCODING.cost_range(macs)) if seed % 2 else np.inf
    limits = [(macs, most_macs)] if seed % 2 else []
    best, below = {}, []
    for choice, network in zip(CHOICES, NETWORKS, strict=True):
        if costs.of(choice) <= high and macs.of(choice) <= most_macs:
            below.append(costs.of(choice))
            if below[-1] >= low:
                best[network] = max(best.get(network, -np.inf), score(distribution, choice))
    found = best_within(distribution, costs, low, high, count, limits)
    assert [ENCODING.architecture(c) for c in found] == sorted(best, key=best.get, reverse=True)[
        :count
    ]
    assert dearest_below(ENCODING, costs, high, limits) == (
        pytest.approx(max(below)) if below else None
    )


def test_without_a_budget_it_is_plain_viterbi():
    rng = np.random.default_rng(0)
    distribution = random_distribution(ENCODING, rng)
    assert best_within(distribution, random_costs(rng), 0, 1e9, 1) == [viterbi(distribution)]


@pytest.mark.parametrize("seed", range(5))
def test_chained_cost_and_tilting_are_exact(seed):
    rng = np.random.default_rng(seed)
    distribution, costs = random_distribution(ENCODING, rng), random_costs(rng)
    shares = np.array([probability(distribution, choice) for choice in CHOICES])
    amounts = np.array([costs.of(choice) for choice in CHOICES])
    assert shares.sum() == pytest.approx(1)
    logits = (
        torch.tensor(np.nan_to_num(distribution.log_w, neginf=0)),
        torch.tensor(distribution.log_p + 3),
    )
    w, p = (values.exp() for values in log_probabilities(ENCODING, *logits))
    assert float(chained_cost(ENCODING, costs, w, p)) == pytest.approx(shares @ amounts)
    assert distribution.mean(costs) == pytest.approx(shares @ amounts)
    expected = shares * np.exp(-0.7 * amounts)
    tilted = distribution.tilt(costs, 0.7)
    np.testing.assert_allclose([probability(tilted, c) for c in CHOICES], expected / expected.sum())


def test_local_cost_by_hand():
    blocks = [{"width": 8, "reduction": 2, "stacking": 1}]
    encoding = Encoding(tiny_space(blocks=blocks, ops=["conv_k3"]))  # Edges: 0→1, 0→tail, 1→tail.
    costs = Costs(1.0, np.array([[10.0, 0], [100, 0]]), np.array([0, 1000.0, 2000]))
    w, p = torch.tensor([[1, 0], [0.5, 0.5]]).double(), torch.tensor([0.25, 0.75, 1]).double()
    assert local_cost(encoding, costs, w, p) == 1 + 2.5 + 50 + 750 + 2000
    assert chained_cost(encoding, costs, w, p) == 1 + 0.25 * (10 + 50 + 2000) + 750


def test_samples_follow_the_distribution():
    rng = np.random.default_rng(0)
    distribution, costs = random_distribution(ENCODING, rng), random_costs(rng)
    drawn = [costs.of(distribution.sample(rng)) for _ in range(4000)]
    assert np.mean(drawn) == pytest.approx(distribution.mean(costs), abs=4 * np.std(drawn) / 63)


@pytest.mark.parametrize("share", [0.02, 0.3, 0.7, 0.98])
def test_steering_brings_the_expected_cost_to_the_target(share):
    costs, logits = random_costs(np.random.default_rng(0)), ArchParams(ENCODING, 0.1, 0)
    low, high = ENCODING.cost_range(costs)
    logits.steer(costs, low + share * (high - low))
    assert logits.distribution().mean(costs) == pytest.approx(low + share * (high - low), 0.003)
