"""The one term of a table that is no sum over layers."""

import numpy as np
import pytest
from helpers import all_choices, checkpoint, cli, made_up_table, tiny_space

from densenas.core import load_space
from densenas.core.spaces.distribution import Distribution, spread_networks
from densenas.core.spaces.encoding import Encoding
from densenas.latency import predict
from densenas.latency.tables.calibration import calibrate
from densenas.latency.tables.table import CacheTerm, TimedNetwork
from densenas.latency.tables.work import Work
from densenas.search.select.cost_model import CostModel
from densenas.search.select.viterbi import best_within


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("slope", [0, 1])
def test_it_is_fitted_only_where_it_is_real(slope, seed):
    table, rng = made_up_table(load_space("small")), np.random.default_rng(seed)
    encoding = Encoding(table.space)
    networks = spread_networks(encoding, encoding.costs(table.cost_ms), 44, rng)
    knee = np.median([network.params for network in networks])
    per_param_ms = slope * np.median([table.total_ms(network) for network in networks]) / knee
    timed = [
        TimedNetwork(
            architecture=network,
            ms=(table.total_ms(network) + per_param_ms * max(0, network.params - knee))
            * rng.normal(1, 0.005),
            held_out=index % 3 == 1,
        )
        for index, network in enumerate(networks)
    ]
    fitted = calibrate(table.replace(networks=timed))
    assert (fitted.cache_term is not None) == ("cache_term" in fitted.to_dict()) == bool(slope)
    assert fitted.error.mean_percent < 2
    assert predict(networks[-1], fitted).predicted_ms == pytest.approx(timed[-1].ms, rel=0.04)


def test_the_timed_networks_reach_the_slow_end_where_weights_and_gates_cost_time():
    def price(part):
        nodes = sum(len(layer.nodes) for layer in part.layers)
        return part.macs / 2e8 + part.params / 6e6 + nodes / 400

    table = made_up_table(load_space(checkpoint("mobilenetv3_large_100")), price)
    _, highest_ms = table.range_ms(Encoding(table.space))
    planned = Work(table.replace(entries={})).networks
    for held_out in (False, True):
        own = [network for network, (_, held) in planned.items() if held == held_out]
        assert max(map(table.total_ms, own)) > 0.88 * highest_ms


@pytest.mark.parametrize("quantile", [0.2, 0.5, 0.9])
def test_candidates_are_priced_exactly_on_both_sides_of_the_knee(quantile):
    encoding = Encoding(space := tiny_space())
    networks = [encoding.architecture(choice) for choice in all_choices(encoding)]
    knee = np.median([network.params for network in networks])
    table = made_up_table(space).replace(cache_term=CacheTerm(knee_params=knee, per_param_ms=5e-4))
    times_ms = {network: table.total_ms(network) for network in networks}
    cost_model, high = (
        CostModel(encoding, table),
        np.quantile([*times_ms.values()], quantile) + 1e-9,
    )
    assert (cost_model.lowest, cost_model.highest) == pytest.approx(
        (min(times_ms.values()), max(times_ms.values()))
    )
    costs = cost_model.near(high)
    found = best_within(
        Distribution(encoding), costs, 0, high, 1000, cost_model.beyond(costs, high)
    )
    expected = {
        n
        for n, c in zip(networks, all_choices(encoding), strict=True)
        if times_ms[n] <= high and costs.of(c) >= 0
    }
    assert {encoding.architecture(choice) for choice in found} == expected
    table.save("lut.json")
    result = cli("search", "run", "--target-ms", high, "--steps", 3)
    assert result["predicted_ms"] == pytest.approx(cli("latency", "predict", "run")["predicted_ms"])
    assert result["predicted_ms"] <= high
