"""What a search inside a parent must achieve."""

import math
import signal
from dataclasses import replace
from pathlib import Path

import child
import forks
import numpy as np
import pytest
from helpers import (
    array_data,
    cli,
    commands_in_report,
    inside_a_parent,
    made_up_table,
    small_parent,
    write_folders,
)

from densenas.core import load_space
from densenas.search import SearchSettings, TrainSettings, compare, derive, load_data, search, train
from densenas.search.records import SearchPlan
from densenas.search.select.ranking import LossRanker
from densenas.train.engine import lengths
from densenas.train.engine.recipe import Recipe
from densenas.train.records import TrainPlan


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
    monkeypatch.setattr(lengths, "steps_that_fit", lambda *_: 9)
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
        (1, "densenas.search.prune.finalists:FinalistRanker", "best"),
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
