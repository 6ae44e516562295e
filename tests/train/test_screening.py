"""The statistics behind unknown images, operating points and rare classes."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import tiny_space
from PIL import Image
from scipy.ndimage import gaussian_filter1d
from scipy.stats import binom

from densenas.core.networks.model import Model
from densenas.data.files.stores import ArrayStore
from densenas.data.sets.boxes import BoxedImages
from densenas.search import TrainSettings, classify, data_from_datasets, train
from densenas.train.evaluation.novelty import _whitening, fitted_to, folds_of
from densenas.train.evaluation.operating_point import (
    highest_threshold,
    needed_defects,
    with_operating_point,
)
from densenas.train.evaluation.screening import Defects, Screening, rates_at
from densenas.train.records import Goal
from densenas.train.tasks.classification.calibration import lifted_by, rare_class_lift
from densenas.train.tasks.detection.matching import Detections
from densenas.train.tasks.detection.task import Detection


def test_the_score_is_a_mahalanobis_distance():
    rng = np.random.default_rng(0)
    own = rng.normal(size=(4000, 6)) @ (np.eye(6) + 0.2 * rng.normal(size=(6, 6))) + 3
    weight, bias = _whitening(own, own + 1, rows=7)
    apart = 2 * rng.normal(size=(20, 6))
    expected = np.einsum("ij,jk,ik->i", apart, np.linalg.inv(np.cov(own.T)), apart)
    found = np.square((own.mean(0) + apart) @ weight[:-1].T + bias[:-1]).sum(1)
    assert 6 * found == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("rows", [41, 16])
def test_about_two_in_a_hundred_images_of_new_groups_are_unknown(rows):
    """With 40 channels, a fit knows its own 80 groups far better than any others."""
    shares = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        own, new = (
            rng.normal(size=(count, 40)).repeat(4, 0) + 0.2 * rng.normal(size=(4 * count, 40))
            for count in (80, 500)
        )
        novelty = fitted_to(own, np.arange(320) // 4 % 5, own + 2, own[:0], 0 * own, rows)
        shares.append(float((novelty(torch.tensor(new).float()) > 1).float().mean()))
        assert (novelty(torch.tensor(new + 2).float()) > 1).all()
    assert 0.003 < np.mean(shares) < 0.03


def test_later_frames_of_a_slowly_changing_scene_are_known():
    """Each frame is like its neighbours, and they come shuffled."""
    shares = []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        frames = gaussian_filter1d(rng.normal(size=(1300, 40)), 4, axis=0)
        own = frames[order := rng.permutation(300)]
        folds = folds_of(order, np.arange(300), np.zeros(300, int))
        novelty = fitted_to(own, folds, own + 2, own[:0], 0 * own, 41)
        shares.append(float((novelty(torch.tensor(frames[300:]).float()) > 1).float().mean()))
    assert np.mean(shares) < 0.05


def test_every_fold_has_whole_groups_of_every_class():
    order = np.random.default_rng(0).permutation(40)
    folds = folds_of(order, order // 2 * 7 % 20, order // 20)[np.argsort(order)]
    assert folds.tolist() == np.repeat([0, 1, 2, 3, 4, 1, 2, 3, 4, 0], 4).tolist()


def test_the_defects_that_a_promise_needs_follow_the_rule_of_three():
    assert [*map(needed_defects, (10, 5, 1))] == [29, 59, 299]


@pytest.mark.parametrize(("defects", "shots"), [(29, 1), (100, 1), (60, 4)])
def test_a_promise_is_broken_at_most_once_in_twenty(defects, shots):
    """Scores are uniform, so a threshold is the share of the defects that it misses."""
    rng, groups = np.random.default_rng(0), np.arange(defects).repeat(shots)
    missed = [highest_threshold(rng.random(defects)[groups], groups, 10) for _ in range(1000)]
    assert 0.01 < np.mean(np.array(missed) > 0.1) < 0.065


def test_the_threshold_passes_as_many_defects_as_the_binomial_allows():
    allowed = max(k for k in range(200) if binom.cdf(k, 200, 0.1) <= 0.05)
    assert highest_threshold(np.arange(200) / 200, np.arange(200), 10) == allowed / 200


def test_misses_and_false_alarms_by_hand():
    scores, defective = np.array([0.1, 0.5, np.inf, 0.2, 0.3, 0.6, np.inf]), np.arange(7) < 3
    groups = np.arange(7)
    rates = rates_at(0.5, Defects(scores[:3], groups[:3], scores, defective, groups), False)
    assert (rates.missed_percent, rates.false_alarm_percent) == pytest.approx((100 / 3, 50))
    none = Defects(scores[:0], groups[:0], scores, scores < 0, groups)
    assert rates_at(0.5, none, False).missed_percent is None


def boards(count, seed, never_found=0.0):
    """Each has six defects, which score from 0 to 1 and lie side by side."""
    rng = np.random.default_rng(seed)
    truth = np.float32([[0, n / 6, 0, (n + 1) / 6, 1] for n in range(6)])
    scores = rng.random((count, 6)) * (rng.random((count, 6)) >= never_found)
    rows = [np.float32(np.c_[truth[:, 1:], own, 0 * own])[np.argsort(-own)] for own in scores]
    images = BoxedImages.with_boxes(ArrayStore(np.zeros((count, 1, 1, 1))), [truth] * count)
    vars(images)["groups"] = np.arange(count)
    found = Detections(np.arange(count), rows, [truth] * count, [truth[:0]] * count, 0.3, 0)
    return found, images, scores


def decided(monkeypatch, model, percent, found, images, scores):
    monkeypatch.setattr(
        "densenas.train.evaluation.operating_point.screen",
        lambda task, network, loader, model: Screening(
            found, images, None, scores.max(1), model.operating_point
        ),
    )
    goal, loader = Goal(max_missed_percent=percent), SimpleNamespace(images=images)
    return with_operating_point(Detection(), model, goal, loader, print)


DETECTOR = Model(None, ("hole",), None, None, threshold=0.3)


def test_a_detectors_promise_holds_for_each_defect_and_not_for_the_surest_of_six(monkeypatch):
    """A threshold is the share that it misses. By images, it would be about 0.65."""
    points = [decided(monkeypatch, DETECTOR, 10, *boards(80, n)).operating_point for n in range(20)]
    assert all(one.is_promised and 0.01 < one.reject_from < 0.1 for one in points)


def test_defects_that_are_never_found_end_the_promise(monkeypatch):
    found, images, scores = boards(80, 0, never_found=0.3)
    point = decided(monkeypatch, DETECTOR, 10, found, images, scores).operating_point
    assert point.out_of_reach and not point.is_promised
    assert 0.001 < point.reject_from <= scores.max(1).min()


def test_an_earlier_limit_on_misses_leaves_no_trace(monkeypatch):
    some = boards(20, 0)
    lax = decided(monkeypatch, DETECTOR, 70, *some)
    after, alone = (decided(monkeypatch, model, 5, *some) for model in (lax, DETECTOR))
    assert after.operating_point == alone.operating_point
    assert lax.threshold > after.threshold == alone.threshold


def test_rare_classes_are_lifted_only_where_that_pays():
    rng, counts = np.random.default_rng(0), np.array([900, 100])
    labels = np.repeat([0, 1], counts)
    evidence = 1.5 * rng.normal(1.5 * labels - 0.75)
    true = np.c_[0 * evidence, evidence - np.log(9)]  # The exact posterior.
    assert rare_class_lift(true, labels, counts) in (0.5, 0.75)
    assert rare_class_lift(true + lifted_by(1, counts), labels, counts) == 0
    assert rare_class_lift(true, labels, np.array([600, 400])) is None


def test_a_still_scene_stays_known_when_its_light_drifts_and_another_scene_does_not():
    rng = np.random.default_rng(0)
    scene, other = (np.kron(rng.uniform(60, 180, (6, 6, 3)), np.ones((4, 4, 1))) for _ in range(2))
    frames = (scene + rng.normal(0, 1, (120, *scene.shape))).astype(np.uint8)
    frames[1::2, 10:12, 10:12] += 30
    data = data_from_datasets([(x, n % 2) for n, x in enumerate(frames)], class_names=["a", "b"])
    network = tiny_space(channels=3, input_size=24).architecture([(2, ["mbconv_k3_t1"])])
    train(network, data, TrainSettings(steps=20, augment="none"))
    for name, pixels in {
        "later": scene.mean() + 1.05 * (scene - scene.mean()),
        "other": other,
    }.items():
        Image.fromarray(pixels.astype(np.uint8)).save(f"{name}.png")
    assert [each.unknown for each in classify("run", ["later.png", "other.png"])] == [False, True]
