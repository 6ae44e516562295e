"""Whole searches on made-up tasks."""

import json
from itertools import chain, repeat
from pathlib import Path

import numpy as np
import pytest
from helpers import array_data, brightness_data, cli, made_up_table, refused, tiny_space

from densenas.core import DensenasError, load_architecture
from densenas.core.spaces.encoding import Encoding
from densenas.latency.measuring.measurement import predicted_only
from densenas.search import SearchSettings, TrainSettings, derive, search, train
from densenas.search.select import budget
from densenas.search.select import cost_model as cost_model
from densenas.search.supernet.baselines import mobilenet_for, stride_patterns


def ops_of(result):
    return [op for block in result.architecture.blocks for op in block.ops]


def distant_pairs(count=1500):
    """Two dots, 6 pixels apart across or down. No kernel under 7 sees both."""
    rng = np.random.default_rng(0)
    labels, pixels = rng.integers(0, 2, count), np.zeros((count, 16, 16), np.uint8)
    for image, label, (y, x) in zip(pixels, labels, rng.integers(3, 7, (count, 2)), strict=True):
        image[y, x] = image[y + 6 * label, x + 6 * (1 - label)] = 255
    return array_data(pixels, labels)


@pytest.mark.parametrize("seed", range(2))
def test_the_search_pays_for_the_only_kernel_that_solves_the_task(seed):
    space = tiny_space(
        input_size=16,
        ops=["mbconv_k1_t2", "mbconv_k3_t2", "mbconv_k7_t2"],
        fixed=[{"op": "conv_k1", "width": 4}],
        blocks=[{"width": 8, "reduction": 1, "stacking": 0}],
        max_jump=1,
    )
    settings = SearchSettings(steps=240, batch_size=32, cost_weight=0.1, augment="none", seed=seed)
    result = search(space, distant_pairs(), settings)
    assert ops_of(result) == ["mbconv_k7_t2"]
    assert result.supernet_top1 > 90
    # Where any kernel will do, the same cost weight takes the cheapest.
    assert ops_of(search(space, brightness_data(classes=2), settings, "easy")) == ["mbconv_k1_t2"]


@pytest.mark.parametrize("seed", range(2))
def test_the_default_search_spends_its_budget_on_the_op_that_the_data_needs(seed):
    """Three ops cost the same and fit the budget, so only the data can tell them apart."""
    space = tiny_space(
        input_size=16,
        ops=["mbconv_k1_t2", "mbconv_k1_t6", "mbconv_k3_t4", "mbconv_k7_t2"],
        fixed=[{"op": "conv_k1", "width": 4}],
        blocks=[{"width": 8, "reduction": 1, "stacking": 0}],
        max_jump=1,
    )
    table = made_up_table(
        space, lambda part: 0.1 + ("_k1_t2" not in part.key and "mbconv" in part.key)
    )
    settings = SearchSettings(steps=240, batch_size=32, target=1.41, augment="none", seed=seed)
    # With one candidate, α alone decides.
    result = search(table, distant_pairs(), settings.replace(candidates=1))
    assert ops_of(result) == ["mbconv_k7_t2"]
    assert result.history[-1]["alpha_decided"] > 0.1


def test_beta_learns_from_the_data_to_take_the_dearer_path():
    """Each block adds 2 pixels to the field of view, and only the longest path reaches 7."""
    blocks = [{"width": width, "reduction": 1, "stacking": 0} for width in (8, 10, 12)]
    fixed = [{"op": "conv_k1", "width": 4}]
    space = tiny_space(input_size=16, ops=["conv_k3"], fixed=fixed, blocks=blocks)
    settings = SearchSettings(steps=450, batch_size=32, cost_weight=0.005, augment="none")
    assert search(space, distant_pairs(), settings).blocks == (0, 1, 2, 3)


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_opposite_tables_give_opposite_networks(preset):
    space, data = tiny_space(), brightness_data()
    settings = SearchSettings.preset(preset, steps=60, batch_size=16, cost_weight=3, arch_lr=0.2)
    for dear, cheap in (("k5", "k3"), ("k3", "k5")):
        table = made_up_table(space, lambda p, dear=dear: 5 if f"mbconv_{dear}" in p.key else 0.1)
        result = search(table, data, settings, dear)
        assert ops_of(result)
        assert all(cheap in op for op in ops_of(result))


def test_a_supernet_near_chance_says_so_even_when_that_is_90_percent():
    rng = np.random.default_rng(0)
    noise = array_data(
        rng.integers(0, 255, (400, 12, 12), np.uint8), (rng.random(400) < 0.1).astype(int)
    )
    result = search(tiny_space(), noise, SearchSettings(steps=30))
    assert result.supernet_top1 > 70
    assert any("means nothing" in warning for warning in result.warnings)


def test_a_collapse_and_an_undecided_search_are_named():
    settings = SearchSettings(steps=120, batch_size=16, cost_weight=300, arch_every=1)
    warnings = " ".join(search(tiny_space(), brightness_data(), settings).warnings)
    assert "collapsed" in warnings
    assert "cost alone" in warnings
    settings = SearchSettings.preset("paper", steps=12, batch_size=16)
    assert "undecided" in " ".join(search(tiny_space(), brightness_data(), settings, "b").warnings)


def test_one_search_gives_a_network_for_any_budget():
    space = tiny_space(ops=["mbconv_k3_t1", "mbconv_k3_t3", "mbconv_k5_t2"])
    table, data = made_up_table(space), brightness_data()
    encoding = Encoding(space)
    low, high = encoding.cost_range(encoding.costs(table.cost_ms))
    found = search(
        table, data, SearchSettings(steps=40, batch_size=16, target=(2 * low, 0.9 * high))
    )
    assert found.measured_ms is None
    for target in np.linspace(2.5 * low, 0.9 * high, 5):
        result = derive("run", target, margin_percent=4, data=data)
        assert (
            0.95 * 0.96 * target <= table.total_ms(load_architecture(result.path)) <= 0.96 * target
        )
    free = derive("run", high / 2, data=data)
    assert derive("run", high / 2, max_params=free.params - 1, data=data).params < free.params
    other = made_up_table(space, lambda part: 1 + part.params / 300)
    assert 0.95 * 11 <= other.total_ms(derive("run", 11, other, data=data).architecture) <= 11
    lonely = derive("run", 1.08 * low, data=data)
    assert lonely.predicted_ms == pytest.approx(low)
    assert "slowest one below" in lonely.warnings[0]
    with pytest.raises(DensenasError, match=f"outside this space's range, {low:.4g} to {high:.4g}"):
        derive("run", 2 * high, data=data)
    with pytest.raises(DensenasError, match="not those"):
        derive("run", 0.6 * high, data=brightness_data(seed=1))


# A table that states no error leaves the least headroom.
AIM_MS = 0.97 * 0.45


def search_on_a_device_off_by(factors, monkeypatch, median_ratio=1):
    """Searches for 0.45 ms. Each timing is the prediction times the next factor."""
    table, factors = made_up_table(tiny_space()), iter(factors)

    def timed(table, load, ms, max_seconds):
        measured_ms = next(factors) * ms
        return predicted_only(table, ms).replace(
            measured_ms=measured_ms,
            uncorrected_ms=measured_ms,
            median_ms=median_ratio * measured_ms,
        )

    monkeypatch.setattr(cost_model, "at_hand", lambda table: True)
    monkeypatch.setattr(budget, "measure_under", timed)
    return search(table, brightness_data(), SearchSettings(steps=10, target=0.45))


def test_a_winner_that_measures_over_is_derived_again(monkeypatch):
    result = search_on_a_device_off_by(repeat(1.1), monkeypatch)
    assert 0.9 * AIM_MS <= result.measured_ms <= AIM_MS
    assert result.margin_percent > 9


def test_one_slow_winner_does_not_waste_the_budget(monkeypatch):
    result = search_on_a_device_off_by(chain([1.2], repeat(1.0)), monkeypatch)
    assert 0.9 * AIM_MS <= result.measured_ms <= AIM_MS


def test_narrowing_the_margin_never_ends_over_the_target(monkeypatch):
    result = search_on_a_device_off_by(chain([1.2, 1.0], repeat(1.5)), monkeypatch)
    assert result.measured_ms == pytest.approx(result.predicted_ms)
    assert result.measured_ms <= 0.45 / 1.2


def test_a_winner_that_stays_over_says_so(monkeypatch):
    result = search_on_a_device_off_by([1.1, 1.25, 1.4, 1.6], monkeypatch)
    assert result.measured_ms > 0.45
    assert any("over the target" in warning for warning in result.warnings)


def test_without_a_measurement_the_margin_is_the_tables_stated_error(finished):
    target = json.loads(Path("run/search.json").read_text())["target"]
    result = cli("search", "derive", "--target-ms", target, "--no-measure")
    assert result["measured_ms"] is None
    assert result["margin_percent"] == min(cli("latency", "show")["error"]["bound_percent"], 50)


def test_a_target_out_of_range_is_refused_before_any_work(finished):
    assert "outside this space's range" in refused(
        "search", "run", "--target-ms", 900, "--out", "b"
    )
    assert not Path("b").exists()


def test_test_images_steer_nothing():
    from dataclasses import replace

    data, settings = brightness_data(), SearchSettings(steps=20, batch_size=16)
    other = replace(data, test=brightness_data(seed=5).test)
    first, second = (
        search(tiny_space(), data, settings, "a"),
        search(tiny_space(), other, settings, "b"),
    )
    assert first.architecture == second.architecture
    assert (
        Path("a/supernet.safetensors").read_bytes() == Path("b/supernet.safetensors").read_bytes()
    )


def test_training_does_not_inherit_the_searchs_subset_of_classes():
    data = brightness_data(classes=4)
    search(tiny_space(), data, SearchSettings(steps=5, max_classes=2))
    assert len(train("run", data, TrainSettings(steps=5)).recall) == 4


def test_compare_trains_every_contender_alike(finished):
    result = cli("search", "compare", "--randoms", 2, "--seeds", 2, "--steps", 3, "--no-measure")
    found, *others = result["contenders"]
    assert found["architecture"] == load_architecture("run").model_dump(mode="json")
    assert {one["kind"] for one in others} == {"random", "mobilenet-v2"}
    assert all(len(one["top1"]) == 2 for one in result["contenders"])
    for one in others:
        assert one["kind"] != "random" or one["predicted_ms"] == pytest.approx(
            found["predicted_ms"], 0.03
        )


def test_mobilenets_strides_suit_the_input():
    assert stride_patterns((28, 28)) == [(1, 1, 2, 2, 2), (2, 1, 1, 2, 2), (2, 2, 2, 1, 1)]
    [strides] = stride_patterns((224, 224))
    assert mobilenet_for(load_architecture("densenas-a"), strides, 1) == load_architecture(
        "mobilenet-v2"
    )


def test_a_search_does_not_replace_the_users_table():
    made_up_table(tiny_space()).save("lut.json")
    before = Path("lut.json").read_bytes()
    assert "another table" in refused("search", "run", "--macs", "--space", "small", "--out", ".")
    assert Path("lut.json").read_bytes() == before


def test_a_winner_whose_median_is_over_is_derived_again(monkeypatch):
    result = search_on_a_device_off_by([1] * 9, monkeypatch, median_ratio=1.09)
    assert 0.4 < result.measurement.median_ms < 0.45
