"""Choosing a parent and its sizes, and what a search inside it must achieve."""

import math
import signal
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import child
import forks
import numpy as np
import pytest
import safetensors.numpy
from helpers import (
    array_data,
    cli,
    commands_in_report,
    inside_a_parent,
    made_up_table,
    small_parent,
    write_folders,
)
from scipy.special import ndtri

from densenas.core import load_space
from densenas.core.spaces.sizes import shaped_like
from densenas.core.storage.run_folder import RunFolder
from densenas.latency import BackendSettings
from densenas.latency.timer import Timer
from densenas.search import SearchSettings, TrainSettings, compare, derive, load_data, search, train
from densenas.search.forecast import Recipes, step_s_per_image
from densenas.search.method import Sizing
from densenas.search.prune import forecast, parent_choice
from densenas.search.prune.features import Probed, probe_features
from densenas.search.prune.parent_choice import choose_parent
from densenas.search.records import SearchPlan
from densenas.search.select.ranking import LossRanker
from densenas.train.engine import loop as schedule
from densenas.train.engine.distributed import Distributed
from densenas.train.engine.recipe import Recipe
from densenas.train.records import TrainPlan
from densenas.train.run import Run


def probed(percent, seed=0, images=400):
    """Margins for two classes, about that share of which are right."""
    margins = np.random.default_rng(seed).normal(ndtri(percent / 100), 1, images)
    return Probed(np.arange(images) % 2, np.arange(images), margins)


@pytest.fixture
def choose(monkeypatch):
    """On a device that takes a millisecond for a million MACs."""
    monkeypatch.setattr(Timer, "time_ms", lambda timer, network, *_, **__: network.macs / 1e6)
    monkeypatch.setattr(forecast, "step_s_per_image", lambda network, _: network.macs / 1e10)

    def choose(first, side_px, others=(), frame=(90, 90), deadline_s=None):
        """For a budget that the whole of `first` just meets at that side."""
        data = load_data(write_folders(Path(tempfile.mkdtemp(dir=".")), each=6, size=frame))
        target = 1.01 * first.parent(shaped_like(frame, side_px)).macs / 1e6
        run = Run(RunFolder("run"), data, Distributed.join("cpu"), deadline_s=deadline_s)
        recipes = Recipes(SearchSettings(target=target))
        sizing = Sizing(others, (target, target), None, BackendSettings(), recipes)
        return choose_parent(run, first, sizing)

    return choose


def test_sizes_run_from_under_the_whole_parents_to_twice_that_as_far_as_the_images_allow(choose):
    parent = load_space(small_parent())
    assert [h for h, _ in choose(parent, 64).input_sizes] == [64, 96, 128]
    assert [h for h, _ in choose(parent, 144).input_sizes] == [96, 144, 160, 192, 224]
    assert choose(parent, 64, frame=(90, 120)).input_sizes == ((48, 64), (64, 80), (96, 128))
    assert choose(parent, 640).input_sizes == ((160, 160), (224, 224))
    assert choose(parent, 640, frame=(300, 1200)).input_sizes[-1] == (256, 1024)


def test_where_overhead_fills_a_tight_budget_the_sizes_go_further(choose, monkeypatch):
    parent = load_space(small_parent())
    overhead = 0.7 * parent.parent(48).macs
    # As measured for MobileNetV3-Small: 128 px takes about three times as long as 48 px.
    monkeypatch.setattr(
        Timer, "time_ms", lambda timer, n, *_, **__: (0.3 * n.macs + overhead) / 1e6
    )
    assert [h for h, _ in choose(parent, 48).input_sizes] == [48, 64, 96, 128]


def test_another_parent_is_taken_if_there_is_room_and_its_features_are_better(choose, monkeypatch):
    first, other = load_space(small_parent()), load_space(small_parent("efficientnet_lite0"))
    for better in (first, other):
        monkeypatch.setattr(
            parent_choice,
            "probe_features",
            lambda s, *_, b=better: probed(99 if s.name == b.name else 50),
        )
        assert choose(first, 192 if better is first else 224, [other.name]).name == better.name
    assert choose(first, 96, [other.name]).name == first.name


def test_a_slower_parent_must_be_better_beyond_noise_and_fit_the_time(choose, monkeypatch):
    first, other = load_space(small_parent()), load_space(small_parent("efficientnet_lite0"))
    seconds, top1 = {True: 0.01, False: 0.05}, {first.name: 69, other.name: 71}

    def step_s(network, _):
        return seconds[network.trunk == first.parent().trunk]

    monkeypatch.setattr(forecast, "step_s_per_image", step_s)
    monkeypatch.setattr(
        parent_choice, "probe_features", lambda s, *_: probed(top1[s.name], top1[s.name])
    )
    assert choose(first, 224, [other.name]).name == first.name
    top1[other.name] = 99
    assert choose(first, 224, [other.name]).name == other.name
    assert choose(first, 224, [other.name], deadline_s=time.monotonic() + 200).name == first.name
    seconds[False] = 0.3
    assert choose(first, 224, [other.name]).name == first.name
    assert choose(first, 224, [other.name], deadline_s=time.monotonic() + 3000).name == other.name


def test_features_that_are_as_good_seldom_seem_better_and_better_ones_mostly_do():
    pairs = [(2 * n, 2 * n + 1) for n in range(200)]
    assert np.mean([probed(80, a).beats(probed(80, b)) for a, b in pairs]) < 0.05
    assert np.mean([probed(90, a).beats(probed(80, b)) for a, b in pairs]) > 0.95


def test_a_lead_in_one_large_group_is_noise():
    labels, margins = np.arange(400) % 2, np.random.default_rng(0).normal(0, 1, 400)
    better = margins + 2 * (np.arange(400) < 100)
    for groups, is_clear in ((np.arange(400), True), (np.arange(400) // 100, False)):
        assert Probed(labels, groups, better).beats(Probed(labels, groups, margins)) == is_clear


def test_a_larger_input_is_expected_to_train_for_longer():
    space, ranks = load_space(small_parent()), Distributed.join("cpu")
    small, large = (step_s_per_image(space.parent(side), ranks) for side in (32, 256))
    assert 0 < small < large


def test_a_heavier_parent_is_tried_at_the_size_that_a_search_inside_it_can_afford(
    choose, monkeypatch
):
    first, other = load_space(small_parent()), load_space(small_parent("efficientnet_lite0"))
    sizes = {}
    monkeypatch.setattr(
        parent_choice,
        "probe_features",
        lambda s, px, *_: sizes.setdefault(s.name, px) and probed(50),
    )
    choose(first, 144, [other.name])
    budget_macs = 1.01 * first.parent(144).macs
    for space in (first, other):
        assert budget_macs < space.parent(sizes[space.name]).macs <= 2 * budget_macs


def test_only_what_can_win_and_can_be_loaded_in_time_is_measured(choose, monkeypatch):
    parent = load_space(small_parent())
    monkeypatch.setattr("densenas.latency.tables.work._NEW_NETWORKS", (28, 16))
    monkeypatch.setattr(
        "densenas.latency.tables.work._REFERENCE_SHARES", (0.03, 0.2, 0.4, 0.6, 0.82)
    )
    monkeypatch.setattr(Timer, "loading_s_per_layer", 0.3)
    assert choose(parent, 640).whole_layers
    counts = []
    for minutes in (5, 25, 120):
        space = choose(parent, 64, deadline_s=time.monotonic() + 60 * minutes)
        counts.append(len(space.segments()))
    assert counts[0] <= 16 < counts[1] < counts[2]


def test_the_probe_tells_features_that_show_the_classes_from_dead_ones():
    data, ranks = load_data(write_folders(Path("d"), each=30)), Distributed.join("cpu")
    space = load_space(name := small_parent())
    assert probe_features(space, 32, data, ranks).top1 > 90
    tensors = safetensors.numpy.load_file(path := f"{name}/model.safetensors")
    safetensors.numpy.save_file(
        tensors | {"conv_stem.weight": 0 * tensors["conv_stem.weight"]}, path
    )
    assert probe_features(space, 32, data, ranks).top1 < 60


def test_pruning_trains_only_the_parent():
    write_folders(Path("pets"), each=20)
    table, settings = inside_a_parent()
    assert search(table, "pets", settings).history == ()
    assert TrainPlan.load("run/teacher/train-settings.json").total_steps == settings.steps
    assert not Path("run/search-checkpoint.pt").exists()


def test_lambda_ranks_a_few_budgets_with_a_penalty(monkeypatch):
    write_folders(Path("pets"), each=20)
    table, best, penalties = inside_a_parent()[0], LossRanker.best, {}

    def watched(ranker, candidates):
        penalties.update({ranker.problem.cost_model.of(c): ranker.penalty(c) for c in candidates})
        return best(ranker, candidates)

    monkeypatch.setattr(LossRanker, "best", watched)
    flags = ["--data", "pets", "--lut", "table.json", "--steps", 2, "--augment", "none"]
    found = cli("search", "run", *flags, "--lambda", 1000)
    assert len(penalties) > 3
    assert penalties == pytest.approx({ms: 1000 * math.log(ms, 15) for ms in penalties})
    assert max(penalties) == pytest.approx(table.total_ms(table.space.parent()))
    assert found["target"] is None and found["predicted_ms"] == pytest.approx(min(penalties))


def test_spare_time_goes_to_the_teacher(monkeypatch):
    write_folders(Path("pets"), each=20)
    target = inside_a_parent()[1].target[0]
    monkeypatch.setattr(schedule, "steps_that_fit", lambda *_: 9)
    monkeypatch.setattr(Recipe, "total_steps", lambda *_: 2)
    flags = ["--data", "pets", "--lut", "table.json", "--target-ms", target, "--augment", "none"]
    cli("search", "run", *flags, "--batch-size", 8, "--max-minutes", 30)
    assert SearchPlan.load("run/search-settings.json").total_steps == 2
    assert TrainPlan.load("run/teacher/train-settings.json").total_steps == 9
    [command] = commands_in_report()
    assert "search run" in command and "--steps" not in command  # It would cut the teacher's.


def test_a_search_killed_in_each_stage_ends_as_one_left_alone():
    write_folders(Path("pets"), each=20)
    stages = [
        (4, "densenas.train.trainer:Trainer", "observe"),
        (1, "densenas.train.trainer:Trainer", "finish"),
        (1, "densenas.search.prune.method", "sensitivities"),
        (1, "densenas.search.prune.ladder:LadderRanker", "best"),
        (4, "densenas.train.trainer:Trainer", "observe"),
    ]
    for stage in stages:
        assert forks.exit_code(forks.start(child.prune_and_train_until, *stage)) == -signal.SIGKILL
    assert Path("run/train-checkpoint.pt").exists()
    table, settings = inside_a_parent()
    for out in ("run", "alone"):
        search(table, "pets", settings, out)
        train(out, settings=TrainSettings(steps=6, batch_size=8))
    assert len({Path(f, "model.safetensors").read_bytes() for f in ("run", "alone")}) == 1


def test_test_images_steer_nothing():
    data, (table, settings) = load_data(write_folders(Path("pets"), each=20)), inside_a_parent()
    other = replace(data, test=load_data(write_folders(Path("other"), size=(9, 9))).train)
    for out, images in (("a", data), ("b", other)):
        search(table, images, settings.replace(augment="auto"), out)
    for name in ("teacher/model", "supernet", "initial"):
        assert len({Path(out, f"{name}.safetensors").read_bytes() for out in "ab"}) == 1


def test_the_search_finds_the_only_size_that_shows_the_classes_and_beats_random_parts():
    """Stripes of one pixel run across or down. At the smaller sizes, both are plain grey."""
    edge = np.minimum(3 * np.hanning(64), 1)
    fading = np.outer(edge, edge)  # Or a resize would show where they end.
    rng, stripes = np.random.default_rng(0), 90 + np.tile([-90, 90], (64, 32)) * fading
    labels = rng.integers(0, 2, 200)
    pixels = np.stack([stripes.T if label else stripes for label in labels])
    data = array_data((pixels + rng.integers(0, 60, pixels.shape)).astype(np.uint8), labels)
    space = load_space(small_parent()).at_sizes([8, 16, 32, 64]).adapt(classes=2)
    table = made_up_table(space, lambda part: 0.01 + part.macs / 1e8)
    # The teacher sees the largest size, and the budget admits parts at each.
    target = 0.7 * table.total_ms(space.parent(8))
    how = SearchSettings(target=target, steps=30, batch_size=16, candidates=6, augment="none")
    assert search(table, data, how).input_size == (64, 64)
    found, *others = compare("run", data, TrainSettings(steps=20, batch_size=16)).contenders
    randoms = [one.top1[0] for one in others if one.kind == "random"]
    assert found.top1[0] == 100 and np.mean(randoms) < 90


@pytest.mark.parametrize(("share", "is_taught"), [(1.3, False), (0.7, True)])
def test_the_whole_parent_is_not_taught_by_itself(share, is_taught):
    write_folders(Path("pets"), each=20)
    table, settings = inside_a_parent()
    search(table, "pets", settings.replace(target=share * table.total_ms(table.space.parent())))
    assert (train("run", settings=TrainSettings(steps=2)).teacher_top1 is not None) == is_taught
    used = TrainPlan.load("run/train-settings.json").settings
    assert used.lr_at(10, 100) == pytest.approx(used.lr * (1 if is_taught else 1 / 3))
    if not is_taught:  # A part of it has much to mend, and needs the full rate.
        part = derive("run", 0.7 * table.total_ms(table.space.parent())).path
        train(part, settings=TrainSettings(steps=2), out="part")
        assert TrainPlan.load("part/train-settings.json").settings.lr_share == 1
