import numpy as np
import pytest
import torch

from densenas.core.networks.picking import pick_boxes
from densenas.data.batches.decoder import UNREADABLE
from densenas.data.sets.boxes import ANY_CLASS, CROWD
from densenas.train.tasks.detection.losses import box_loss, map_divergence, resized_maps
from densenas.train.tasks.detection.matching import Detections
from densenas.train.tasks.detection.scores import score_boxes


def detections(found, truth, threshold=0.5, crowds=None):
    found, truth, crowds = (
        [np.float32(own).reshape(-1, n) for own in each]
        for each, n in ((found, 6), (truth, 5), (crowds or [[]] * len(truth), 5))
    )
    return Detections(np.arange(len(truth)), found, truth, crowds, threshold, 0)


def noisy(images, seed, hard=None):
    """A detector that finds most boxes roughly, and some that are not there."""
    rng, found, truth = np.random.default_rng(seed), [], []
    for number in range(images):
        corners = rng.uniform(0, 0.7, (count := rng.integers(5), 2))
        truth.append(np.c_[rng.integers(3, size=count), corners, corners + 0.25])
        rows = np.tile(truth[-1], (2, 1))
        noise = 0.04 if hard is None else hard[number]
        moved = rows[:, 1:] + rng.normal(0, noise, (len(rows), 1))
        found.append(np.c_[moved, np.sort(rng.random(len(rows)))[::-1], rows[:, 0]])
    return detections(found, truth)


def test_scores_by_hand():
    truth = [[[0, 0, 0, 0.4, 0.4], [0, 0.5, 0.5, 0.9, 0.9]], []]
    # The second is the first again, and the last overlaps its box by 0.625.
    rows = [[0, 0, 0.4, 0.4, 0.9, 0], [0, 0, 0.4, 0.4, 0.8, 0], [0.5, 0.5, 0.9, 0.75, 0.4, 0]]
    scores = score_boxes(
        detections([rows, [[0, 0, 1, 1, 0.6, 1]]], truth), ("a", "b"), np.arange(2)
    )
    both, first_alone = 100 * (51 + 50 * 2 / 3) / 101, 100 * 51 / 101
    assert scores.map50 == pytest.approx(both)
    assert scores.map == pytest.approx(0.3 * both + 0.7 * first_alone)
    assert (scores.precision, scores.recall) == ({"a": 50, "b": 0}, {"a": 50, "b": None})
    assert scores.ap50["b"] is None


@pytest.mark.parametrize("seed", range(3))
def test_the_ap_that_intervals_are_drawn_from_is_the_librarys(seed):
    found = noisy(30, seed)
    scores = score_boxes(found, ("a", "b", "c"), np.arange(30))
    assert found.weighted_map50(np.ones((1, 30)), 3)[0] == pytest.approx(scores.map50)
    assert scores.interval[0] < scores.map50 < scores.interval[1]


@pytest.mark.parametrize(("crowd", "ap50"), [(0, 100), (ANY_CLASS, 100), (1, 100 / 3)])
def test_finds_in_a_crowd_of_their_class_are_neither_right_nor_false(crowd, ap50):
    rows = [[0.5, 0.5, 0.6, 0.6, 0.9, 0], [0.7, 0.7, 0.8, 0.8, 0.8, 0], [0, 0, 0.2, 0.2, 0.7, 0]]
    found = detections([rows], [[[0, 0, 0, 0.2, 0.2]]], crowds=[[[crowd, 0.4, 0.4, 1, 1]]])
    scores = score_boxes(found, ("a", "b"), np.arange(1))
    assert (scores.map50, scores.precision["a"]) == pytest.approx((ap50, ap50))
    assert found.weighted_map50(np.ones((1, 1)), 2)[0] == pytest.approx(ap50)


def test_training_learns_nothing_inside_a_crowd():
    labels = torch.tensor([[[0, 0.1, 0.1, 0.3, 0.3, 1], [CROWD, 0.5, 0.0, 1.0, 1.0, 1]]])
    maps = torch.zeros(1, 5, 8, 8, requires_grad=True)
    box_loss(maps, labels).backward()
    assert maps.grad[0, 0, :, :4].all() and not maps.grad[0, :, :, 4:].any()


def test_an_interval_is_wider_where_whole_groups_are_hard():
    groups = np.arange(120) // 20
    found = noisy(120, 0, hard=np.where(groups % 2, 0.15, 0.01))
    assert np.ptp(found.interval(groups, 3)) > 2 * np.ptp(found.interval(np.arange(120), 3))


def test_the_threshold_parts_right_boxes_from_false_ones():
    rows = [[0, 0, 0.5, 0.5, 0.7, 0], [0.5, 0.5, 1, 1, 0.4, 0]]
    assert 0.5 < detections([rows], [[[0, 0, 0, 0.5, 0.5]]]).best_threshold(1) < 0.6


def test_the_maps_that_minimise_the_loss_give_the_labels_at_any_size():
    """One box is smaller than a cell, and one shares its centre with another class."""
    boxes = [[0, 0.1, 0.2, 0.6, 0.9], [1, 0.81, 0.11, 0.84, 0.15], [1, 0.1, 0.21, 0.6, 0.9]]
    labels = torch.tensor([[*([*box, 1] for box in boxes), [-1, 0, 0, 0, 0, 0]]])
    maps = torch.zeros(1, 6, 9, 12, requires_grad=True)
    optimizer = torch.optim.Adam([maps], 0.2)
    for step in range(200):
        optimizer.param_groups[0]["lr"] = 0.2 * (1 - step / 200)
        optimizer.zero_grad(), box_loss(maps, labels).backward(), optimizer.step()
    rows = pick_boxes(maps.detach())[0]
    assert (rows[:, 4] > 0.5).sum() == 3
    assert sorted(rows[:3, [5, 0, 1, 2, 3]].tolist()) == [
        pytest.approx(box, abs=0.015) for box in sorted(boxes)
    ]
    larger = pick_boxes(resized_maps(maps.detach(), 27, 36))[0]
    assert larger[larger[:, 5] == 0][0, :4].tolist() == pytest.approx(boxes[0][1:], abs=0.015)
    assert map_divergence(maps, maps).item() == pytest.approx(0, abs=1e-4)
    assert map_divergence(maps, maps.flip(3)) > 1


def test_a_label_that_is_in_doubt_is_learnt_with_its_score():
    labels = torch.tensor([[[0, 0.1, 0.1, 0.4, 0.4, 0.9], [0, 0.6, 0.6, 0.9, 0.9, 0.45]]])
    maps = torch.zeros(1, 5, 9, 9, requires_grad=True)
    optimizer = torch.optim.Adam([maps], 0.2)
    for _ in range(200):
        optimizer.zero_grad(), box_loss(maps, labels).backward(), optimizer.step()
    assert pick_boxes(maps.detach())[0, :2, 4].tolist() == pytest.approx([0.9, 0.45], abs=0.03)


def test_a_coarser_student_is_taught_the_teachers_peak_and_hardly_its_background():
    teachers = torch.zeros(1, 5, 64, 64)
    teachers[0, 0], teachers[0, 0, 20, 21] = -3, 6
    students = resized_maps(teachers, 32, 32)
    assert students[0, 0, 10, 10] == 6
    blind, restless = students.clone(), students.clone()
    blind[0, 0, 10, 10] = -3
    restless[0, 0] += 2 * (students[0, 0] < 0)
    assert map_divergence(blind, teachers) > 100 * map_divergence(restless, teachers) > 0


def test_an_unreadable_image_is_not_learnt_as_background():
    maps = torch.randn(2, 5, 4, 4, requires_grad=True)
    box_loss(
        maps, torch.tensor([[[UNREADABLE, 0, 0, 0, 0, 0.0]], [[-1, 0, 0, 0, 0, 0]]])
    ).backward()
    assert (maps.grad[0].any(), maps.grad[1].any()) == (False, True)
