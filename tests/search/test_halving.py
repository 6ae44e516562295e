"""Choosing among networks by training them briefly."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from box_sets import scenes, write_yolo
from helpers import brightness_data, small_parent, tiny_space
from PIL import Image

from densenas.core import load_space
from densenas.core.storage.run_folder import RunFolder
from densenas.data.batches.loader import Loader, preprocessing_for
from densenas.search import SearchSettings, TrainSettings, fit_space, load_data, scouting
from densenas.search.outline import Brief
from densenas.search.registry import method_for
from densenas.search.select.halving import Entrant, by_scores, halving_work, successive_halving
from densenas.train.engine.distributed import Distributed
from densenas.train.run import Run
from densenas.train.tasks import task_for


def entrant(lr=0.1, steps=1):
    data, ranks = brightness_data(120), Distributed.join("cpu", 0)
    network = tiny_space(classes=3).architecture([(2, ["mbconv_k3_t1"])])
    how = preprocessing_for(data.train, network.input_shape)
    judge = by_scores(task := task_for(data), Loader(data.test, how, ranks), data.class_names)
    recipe = TrainSettings(lr=lr, batch_size=8)
    return task, Entrant(network, Loader(data.train, how, ranks), recipe, steps, judge)


def test_the_network_that_learns_wins():
    tasks, entrants = zip(*(entrant(lr, 20) for lr in (1e-9, 0.1, 1e-9)), strict=True)
    assert successive_halving(tasks[0], entrants) == 1


@pytest.mark.parametrize(("count", "turns"), [(1, [0]), (3, [1] * 3), (5, [1, 1, 1, 2, 2])])
def test_the_better_half_goes_on_and_the_work_is_as_planned(count, turns):
    (task, one), judged = entrant(), [0] * count

    def judge(number):
        judged[number] += 1
        return number

    entrants = [replace(one, judge=lambda _, n=n: judge(n)) for n in range(count)]
    assert successive_halving(task, entrants) == count - 1
    assert judged == turns
    assert halving_work(count) == sum(2**rounds - 1 for rounds in turns)


def brief_for(data, target_ms, image_s=lambda network: 1e-5):
    """The device takes a millisecond for 100 million MACs."""
    run = Run(RunFolder("run"), data, Distributed.join("cpu", 0))
    return Brief(run, lambda n: n.macs / 1e8, image_s, SearchSettings(target=target_ms))


def frames_with_boxes(share):
    for number in range(12):
        pixels = np.random.default_rng(number).integers(0, 255, (12, 16, 3), np.uint8)
        Image.fromarray(pixels).resize((640, 480)).save(f"{number}.jpg")
        Path(f"{number}.txt").write_text(f"0 .5 .5 {share} {share}")
    return load_data(".")


@pytest.mark.parametrize("share", [0.04, 0.2])
@pytest.mark.parametrize("target_ms", [0.5, 3])
def test_every_scout_uses_the_budget_and_has_cells_that_suit_the_boxes(share, target_ms):
    data = frames_with_boxes(share)
    space = fit_space(load_space("boxes"), data)
    scouts = method_for(space).scouts(brief_for(data, target_ms))
    assert scouts
    for scout in scouts:
        assert 0.5 < scout.network.macs / 1e8 / target_ms < 1.05
        box_px = share * math.sqrt(math.prod(scout.network.input_size))
        assert 1 < box_px / scout.network.finest_stride < 6.5
        assert {*scout.network.segments} <= {*scout.space.segments()}


def test_a_parent_is_taken_where_scratch_would_train_for_too_long_or_learns_nothing(monkeypatch):
    data = load_data(write_yolo("set", scenes(24)))
    spaces = [fit_space(load_space(name), data) for name in ("boxes", small_parent())]

    def image_s(network):
        return 1.0 if "k3" in network.tail_op else 1e-5

    assert scouting.scouted(spaces, brief_for(data, 1, image_s), 600) == (spaces[1], 0)
    for merit, parent in ((5, spaces[1].name), (15, None)):
        monkeypatch.setattr("densenas.search.supernet.scouts._MOST_SCOUTS", 1)
        merits = iter((merit, 0))
        monkeypatch.setattr(scouting, "by_scores", lambda *_, own=merits: lambda _: next(own))
        assert scouting.scouted(spaces, brief_for(data, 1), 600)[0].parent_name == parent
