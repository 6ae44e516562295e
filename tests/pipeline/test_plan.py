"""What a run decides, on made-up devices. Nothing here trains."""

import math
import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from helpers import small_parent, write_folders
from PIL import Image

from densenas.core import DensenasError, load_space
from densenas.core.spaces.encoding import Encoding
from densenas.core.spaces.sizes import shaped_like
from densenas.core.storage.run_folder import RunFolder
from densenas.pipeline.plan import Limits, RunPlan, decide
from densenas.pipeline.planning import image_s
from densenas.search import SearchSettings, TrainSettings, fit_space, load_data
from densenas.search.outline import Brief
from densenas.train.engine.distributed import Distributed
from densenas.train.run import Run


def mmacs(network):
    return network.macs / 1e6


@pytest.fixture
def light():
    return load_space(small_parent())


@pytest.fixture
def heavy():
    return load_space(small_parent("efficientnet_lite0"))


@pytest.fixture
def photos():
    def made(size=(90, 90)):
        return load_data(write_folders(Path("x".join(map(str, size))), each=6, size=size))

    return cache(made)


def boxes(share, side_px=400):
    (folder := Path(f"boxes-{share}")).mkdir()
    for number in range(8):
        pixels = np.random.default_rng(number).integers(0, 255, (20, 20, 3), np.uint8)
        Image.fromarray(pixels).resize((side_px, side_px)).save(folder / f"{number}.jpg")
        (folder / f"{number}.txt").write_text(f"0 .5 .5 {share} {share}")
    return load_data(folder)


def planned(space, data, target, limits=None, step_s=lambda _: 1e-3, latency_ms=mmacs, **brief):
    """By default, the device takes a millisecond for a million MACs."""
    run = Run(RunFolder("run"), data, Distributed.join("cpu"))
    brief["searching"] = brief.get("searching", SearchSettings()).replace(target=target)
    found = Brief(run, latency_ms, step_s, **brief)
    return decide(fit_space(space, data), found, limits or Limits())


def test_a_parent_that_does_not_fit_is_pruned_at_sizes_around_the_one_that_does(light, photos):
    def sizes(side_px, frame=(90, 90)):
        whole = light.adapt(classes=2).parent(shaped_like(frame, side_px))
        plan = planned(light, photos(frame), 1.01 * mmacs(whole))
        assert plan.search and not plan.subnets
        return plan.space.input_sizes

    assert [height for height, _ in sizes(64)] == [64, 96, 128]
    assert [height for height, _ in sizes(144)] == [96, 144, 160, 192, 224]
    assert sizes(64, (90, 120)) == ((48, 64), (64, 80), (96, 128))


def test_where_overhead_fills_a_tight_budget_the_sizes_go_further(light, photos):
    # As measured for MobileNetV3-Small: 128 px takes about three times as long as 48 px.
    least = mmacs(light.adapt(classes=2).parent(48))
    plan = planned(light, photos(), 1.01 * least, latency_ms=lambda n: 0.3 * mmacs(n) + 0.7 * least)
    assert [height for height, _ in plan.space.input_sizes] == [48, 64, 96, 128]


def test_the_input_is_what_the_images_need_however_large_the_budget(light, photos):
    def size(data, **brief):
        plan = planned(light, data, 1e6, **brief)
        assert plan.search is None and plan.space.whole_layers and not plan.subnets.whole_layers
        return plan.space.input_size

    assert size(photos((400, 400))) == size(photos()) == size(photos(), inspects=True) == (224, 224)
    assert size(photos((400, 400)), inspects=True) == (384, 384)
    assert size(photos(), input_size=(50, 60)) == (50, 60)
    assert size(boxes(0.05, 700)) == (448, 448)  # They would be 24 px at 480.
    assert size(boxes(0.01, 700)) == (640, 640)
    assert size(boxes(0.5, 700)) == (320, 320)


def test_a_heavier_parent_never_costs_the_pixels_that_small_boxes_need(light, heavy):
    data, cost = boxes(0.03), {light.parent().trunk: 1, heavy.parent().trunk: 2.5}

    def chosen(target):
        def latency_ms(network):
            return cost[network.trunk] * math.prod(network.input_size) / 384**2

        plan = planned(light, data, target, latency_ms=latency_ms, others=[heavy.name])
        return plan.space.name, plan.space.input_size

    assert chosen(2) == (light.name, (384, 384))
    assert chosen(3) == (heavy.name, (384, 384))


@pytest.mark.parametrize(
    ("heavy_s", "minutes", "is_taken"),
    [(0.5, None, True), (5, None, False), (0.5, 1.5, False), (5, 30, True)],
)
def test_a_heavier_parent_must_train_in_reasonable_time(
    light, heavy, photos, heavy_s, minutes, is_taken
):
    def step_s(network):
        return heavy_s if network.trunk == heavy.parent().trunk else 0.01

    plan = planned(light, photos(), 1e6, Limits(minutes), step_s, others=[heavy.name])
    assert plan.space.name == (heavy if is_taken else light).name


@pytest.mark.parametrize(("wide_ms", "width"), [(8, 128), (11, 64)])
def test_time_that_the_input_leaves_goes_to_the_neck(light, wide_ms, width):
    plan = planned(light, boxes(0.02), 10, latency_ms=lambda n: wide_ms * n.tail_width / 128)
    assert plan.space.tail_width == width


def test_a_parent_whose_layers_change_for_int8_is_refitted_even_if_it_fits(light, photos):
    assert planned(light, photos(), 1e6, int8_form="unsigned-7-bit").search
    assert not planned(light, photos(), 1e6, int8_form="fused-7-bit").search


@pytest.mark.parametrize("target", [1, 1e6])
@pytest.mark.parametrize("minutes", [10, 60])
def test_a_time_limit_becomes_steps_that_fill_it(light, photos, target, minutes):
    plan = planned(light, photos(), target, Limits(minutes), lambda _: 0.1)
    assert plan.total_s == pytest.approx(60 * minutes, rel=0.01)
    plan.save("plan.json")
    assert RunPlan.load("plan.json") == plan
    assert f"in {plan.training.steps:,} steps" in "".join(plan.lines())


def test_epochs_are_an_upper_limit(light, photos):
    plan = planned(light, photos(), 1e6, Limits(600), training=TrainSettings(epochs=3))
    assert plan.training.steps == 3


def test_too_little_time_says_how_much_is_needed_with_the_engines_to_build(light, photos):
    def least_minutes(per_layer_s):
        with pytest.raises(DensenasError, match="too little time") as refusal:
            planned(light, photos(), 1, Limits(0.2, loading_s_per_layer=per_layer_s))
        minutes = int(re.search(r"(\d+) at the least", str(refusal.value))[1])
        assert planned(light, photos(), 1, Limits(minutes, loading_s_per_layer=per_layer_s))
        return minutes

    assert least_minutes(0.003) <= 2 and least_minutes(2) > 20


def test_a_cpu_shortens_a_long_run_unless_it_is_given_a_length_or_more_minutes(light, photos):
    def slow(**brief):
        return planned(light, photos(), 1e6, step_s=lambda _: 4, **brief)

    assert (plan := slow()).training.total_s == pytest.approx(15 * 60, rel=0.03)
    assert "of their usual steps" in "".join(plan.lines())
    assert slow(searching=SearchSettings(effort="normal")).share == 1
    assert [plan.gains_from(minutes) for minutes in (None, 10, 30)] == [False, False, True]
    limited = slow(limits=Limits(5))
    assert [limited.gains_from(minutes) for minutes in (None, 4, 5, 6)] == [
        True,
        False,
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("target_ms", "name"), [(20, "mobile"), (3, "mobile"), (0.1, "small"), (150, "mobile")]
)
def test_a_space_from_scratch_gets_the_budget_well_inside_its_range(photos, target_ms, name):
    brief = {"latency_ms": lambda network: network.macs / 2e7, "others": ["small"]}
    chosen = planned(load_space("mobile"), photos((300, 300)), target_ms, **brief).space
    encoding = Encoding(chosen)
    low, high = encoding.cost_range(encoding.costs(lambda part: part.macs / 2e7))
    assert chosen.name == name and 1.5 * low < target_ms < 0.9 * high


def test_a_larger_input_is_expected_to_train_for_longer(light):
    small, large = (image_s(light.parent(side), Distributed.join("cpu")) for side in (32, 256))
    assert 0 < small < large
