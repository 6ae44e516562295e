"""From a few labels and many images without any to a classifier."""

import csv
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from box_sets import scenes, write_yolo
from helpers import (
    ROOT,
    cli,
    invoke,
    made_up_table,
    refused,
    small_feature_model,
    small_parent,
    tiny_space,
)
from PIL import Image

from densenas.core import load_model
from densenas.core.errors import UnavailableError
from densenas.core.sources.pretrained.hub import EXAMPLE
from densenas.label import features, label, spreading, with_unlabelled
from densenas.label.few_labels import shortfall
from densenas.search import ReadingSettings, TrainSettings, data_from_datasets, load_data, train

TINTS = {"red": (110, 0, 0), "green": (0, 110, 0), "=blue": (0, 0, 110)}


def picture(number, tint):
    texture = np.random.default_rng(number).uniform(70, 130, (8, 8, 1))
    return Image.fromarray((np.kron(texture, np.ones((4, 4, 3))) + tint).astype(np.uint8))


def write_photos(root, numbers, sort=False, tints=TINTS):
    for number in numbers:
        name = [*tints][number % len(tints)]
        (folder := Path(root, name * sort)).mkdir(parents=True, exist_ok=True)
        picture(number, tints[name]).save(folder / f"shot{number:03}.png")
    return Path(root)


def class_of(path):
    return [*TINTS][int(Path(path).stem[-3:]) % 3]


def sheet(folder):
    with Path(folder, "labels.csv").open(encoding="utf-8-sig") as file:
        return {Path(row["path"]).name: row["label"].lstrip("'") for row in csv.DictReader(file)}


@pytest.fixture
def models():
    small_feature_model()
    Path("timm").mkdir()
    Path(small_parent()).rename(EXAMPLE)


@pytest.fixture
def few(models):
    """The first 12 photos are sorted for training, and the next 24 for testing."""
    write_photos("photos", range(90))
    write_photos("few/train", range(12), sort=True)
    write_photos("few/test", range(12, 36), sort=True)


def test_picks_show_every_class_and_share_nothing_with_the_random_test_images(models):
    write_photos("photos", range(90))
    for number in range(90):
        picture(number, TINTS[class_of(f"{number:03}")]).save(f"photos/copy{number:03}.jpg")
    Path("photos/broken.png").write_text("no image")
    result = cli("label", "photos", "--pick", 3, "--out", "photos/to-sort")
    picks, test = ([*Path("photos/to-sort", split).iterdir()] for split in ("train", "test"))
    assert (result["images"], result["test_images"], len(test)) == (23, 20, 20)
    assert sorted(map(class_of, picks)) == sorted(TINTS)
    assert not {p.stem[-3:] for p in picks} & {p.stem[-3:] for p in test}
    # What a person has sorted since stays as it is.
    picks[0].rename("sorted.png")
    assert cli("label", "photos", "--pick", 3, "--out", "photos/to-sort") == result
    assert not picks[0].exists()
    assert "a lower --pick" in refused("label", "photos", "--pick", 80, "--out", "many")


def test_a_second_round_picks_what_lies_between_the_classes(few):
    write_photos("photos", range(100, 120), tints={"between": (55, 55, 0), "also": (0, 55, 55)})
    label("photos", out="more", data="few", pick=2)
    numbers = [int(path.stem[-3:]) for path in Path("more").glob("*.png")]
    assert len(numbers) == 2 and min(numbers) >= 100


def test_labels_spread_to_all_but_own_images_and_whatever_leaks(few):
    picture(12, TINTS["red"]).resize((40, 40)).save("photos/test-again.jpg", quality=90)
    picture(0, TINTS["red"]).save("photos/own-again.jpg", quality=95)
    result = cli("label", "photos", "--data", "few")
    assert sheet("labels") == {f"shot{n:03}.png": class_of(f"{n:03}") for n in range(36, 90)}
    assert "13 images have your own labels already. 25 are left out" in result["notices"][0]


def test_other_shots_of_a_test_part_are_not_trained_on(few):
    Path("photos/shot040.png").rename("photos/shot013-later.png")
    data = load_data("few", ReadingSettings(group_pattern=r"shot(\d+)"))
    assert len(with_unlabelled(data, "photos").train) == 12 + 53
    assert "shot013-later.png" not in sheet("labels")


def test_labels_that_the_features_cannot_tell_apart_are_not_spread(models, caplog):
    alike = dict.fromkeys("abc", 0)
    write_photos("photos", range(100, 140), tints=alike)
    data = with_unlabelled(own := load_data(write_photos("few", range(60), True, alike)), "photos")
    assert data.record() == own.record() and "does not help" in data.warnings[0] in caplog.text


def test_a_labeller_must_beat_guessing_the_largest_class():
    labels, order = np.repeat([0, 1], [80, 20]), np.arange(100)
    # Both find every defect, and take 20 or 5 of the good parts for one.
    assert "accuracy is 80%, where 90% is needed" in shortfall(labels, order >= 20, labels == 0)
    assert shortfall(labels, order >= 5, labels == 0) is None
    assert "balanced accuracy is 50%, where 75%" in shortfall(labels, labels == 0, labels == 0)


def test_a_run_trains_on_both_and_is_scored_on_a_persons_labels_wherever_it_moves(few):
    made_up_table(tiny_space(channels=3).adapt(classes=3)).save("lut.json")
    flags = ["--data", "few", "--unlabelled", "photos", "--lut", "lut.json", "--augment", "none"]
    flags += ["--search-epochs", 1, "--epochs", 1]
    result = cli("run", *flags)
    assert result["train"]["counts"] == {name: [22, 8] for name in TINTS}
    assert (result["scored_against"], result["train"]["images"]) == ("labels", 24)
    assert "labelled by facebook/dinov2-small" in Path("run/report.html").read_text()
    assert cli("run", *flags)["top1"] == result["top1"]
    assert "different images" in refused("run", *flags[:2], *flags[4:])
    Path("run").rename("moved")
    scored = invoke("search", "eval", "moved", "--json")
    assert "the run's 24 test images" in scored.stderr
    assert json.loads(scored.stdout)["top1"] == result["top1"]
    assert cli("search", "derive", "moved", "--no-measure", "--points", 2)["points"]


def test_a_training_keeps_the_test_images_that_were_held_out_before(models):
    write_photos("photos", range(120))
    own = load_data(write_photos("few", range(60), sort=True))
    tiny_space(channels=3).architecture([]).save("arch.json")
    flags = ["--data", "few", "--unlabelled", "photos", "--steps", 2, "--out", "out"]
    assert cli("search", "train", "arch.json", *flags)["images"] == len(own.test)
    assert len(sheet("out/labels")) == 60
    assert not own.test.among(load_model("out").trained_on).any()
    assert cli("search", "eval", "out")["images"] == len(own.test)


def test_files_join_a_dataset(models):
    items = [(picture(n, [*TINTS.values()][n % 3]), n % 3) for n in range(200, 260)]
    own = data_from_datasets(items, class_names=[*TINTS])
    both = with_unlabelled(own, write_photos("photos", range(30)))
    result = train(tiny_space(channels=3).architecture([]), both, TrainSettings(steps=2))
    assert sum(count for count, _ in result.counts.values()) == len(own.train) + 30


def test_features_are_kept_by_content(few, monkeypatch):
    label("photos", data="few")
    shutil.copytree("photos", "renamed")
    monkeypatch.setattr(features.FeatureModel, "_run", None)
    label("renamed", out="again", data="few")
    assert sheet("again") == sheet("labels")
    picture(500, TINTS["red"]).save("renamed/shot050.png")
    with pytest.raises(TypeError):
        label("renamed", out="changed", data="few")


def test_mistakes_are_named(monkeypatch):
    write_photos("photos", range(30))
    write_yolo("boxes", scenes(30))
    assert "--pick 50" in refused("label", "photos")
    assert "with --teacher" in refused("run", "--data", "boxes", "--unlabelled", "photos")
    assert "from 1 to 2,000" in refused("label", "photos", "--pick", 0)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install transformers" in refused("label", "photos", "--pick", 5)


@pytest.mark.parametrize("seed", range(3))
def test_one_label_reaches_a_whole_cluster_whatever_the_size_of_the_parts(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    labels = np.r_[np.arange(4), rng.integers(0, 4, 300)]
    rows = (rng.normal(0, 1, (4, 32))[labels] + rng.normal(0, 0.4, (304, 32))).astype(np.float32)
    shares = spreading.spread(rows[:4], labels[:4], rows[4:])
    assert (shares.argmax(1) == labels[4:]).all() and np.allclose(shares.sum(1), 1)
    assert {*labels[spreading.typical(spreading.centred(rows), 12)]} == {0, 1, 2, 3}
    # Junk has features of its own, and only a fifth of a known image's.
    known, junk = np.pad(rows, [(0, 0), (0, 32)]), np.hstack([0.2 * rows, rows])
    assert not spreading.far_from(known[:20], known[20:]).any()
    assert spreading.far_from(known[:20], junk).all()
    monkeypatch.setattr(spreading, "_PAIRS_AT_ONCE", 1000)
    assert np.allclose(spreading.spread(rows[:4], labels[:4], rows[4:]), shares, atol=1e-4)


def test_the_real_model_labels_flowers_from_two_of_each_and_leaves_out_other_things():
    pytest.importorskip("transformers")
    if not (shared := ROOT.parent / "shared" / "data").exists():
        pytest.skip("the photo sets are absent")
    Path("photos").mkdir()
    for name in ("daisy", "sunflowers"):
        files = sorted((shared / "flowers" / "train" / name).iterdir())
        for split, some in (("train", files[:2]), ("test", files[2:3])):
            Path("few", split, name).mkdir(parents=True)
            for file in some:
                shutil.copy(file, Path("few", split, name))
        for number, file in enumerate(files[50::50][:8]):
            shutil.copy(file, f"photos/{name}-{number}.jpg")
    shutil.copy(min((shared / "tiles").rglob("*.jpg")), "photos/tile-0.jpg")
    try:
        label("photos", data="few")
    except UnavailableError as error:
        pytest.skip(str(error))
    found = sheet("labels")
    assert "tile-0.jpg" not in found
    assert sum(name.startswith(answer) for name, answer in found.items()) >= 13
