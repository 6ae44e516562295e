"""A network sees the whole frame, and is trained on nothing that destroys the labels."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import array_data, cli, invoke, small_parent, tiny_space, write_folders
from PIL import Image, ImageDraw, ImageOps

from densenas.core import load_model, load_space
from densenas.core.sources.model_header import Preprocessing
from densenas.core.spaces.sizes import rising_sizes, shaped_like
from densenas.data.batches.augmentation import Augmentation
from densenas.data.batches.loader import Loader
from densenas.data.files.stores import ArrayStore
from densenas.data.sets.images import Images
from densenas.search import TrainSettings, fit_space, load_data, train
from densenas.train.engine.distributed import Distributed
from densenas.train.trial.evidence import Evidence


def write_drawn(classes, draw, each=60):
    rng = np.random.default_rng(0)
    for name in classes:
        Path("d", name).mkdir(parents=True)
        for number in range(each):
            draw(name, rng).save(f"d/{name}/{number}.png")


def backdrop(rng, width, height):
    return Image.fromarray(rng.integers(90, 130, (height, width, 3), np.uint8))


def mark_at_an_end(colour, rng):
    image, x, y = backdrop(rng, 160, 40), rng.choice([0, 148]), rng.integers(28)
    ImageDraw.Draw(image).rectangle((x, y, x + 11, y + 11), colour)
    return image


def wedge(side, rng):
    image, (x, y) = backdrop(rng, 24, 24), rng.integers(10, 14, 2)
    ImageDraw.Draw(image).polygon([(x - 8, y), (x + 8, y - 7), (x + 8, y + 7)], "white")
    return ImageOps.mirror(image) if side == "right" else image


def stored_settings(run="run"):
    return json.loads(Path(run, "train-settings.json").read_text())["settings"]


@pytest.mark.parametrize(
    ("frame", "side", "size"),
    [
        ((720, 1280), 128, (96, 160)),
        ((480, 640), 128, (96, 128)),
        ((128, 512), 128, (64, 256)),
        ((512, 128), 64, (128, 32)),
        ((500, 500), 112, (112, 112)),
        ((10, 5000), 64, (16, 256)),
    ],
)
def test_an_input_has_the_frames_proportions_in_round_sizes(frame, side, size):
    assert shaped_like(frame, side) == size


@pytest.mark.parametrize("seed", range(20))
def test_a_spaces_sizes_rise_and_keep_their_area(seed):
    frame, sides = tuple(np.random.default_rng(seed).integers(50, 2000, 2)), range(32, 641, 16)
    assert (np.diff(rising_sizes(frame, sides), axis=0) >= 0).all()
    for side in sides:
        assert 0.55 < np.prod(shaped_like(frame, side)) / side**2 < 1.6


def test_spaces_take_the_images_proportions():
    wide = load_data(write_folders(Path("wide"), each=6, size=(300, 1200)))
    assert fit_space(load_space("mobile"), wide).input_size == (128, 512)
    assert fit_space(load_space(small_parent()), wide).input_sizes[0] == (32, 128)


@pytest.mark.parametrize(("size", "crop"), [((72, 128), None), ((72, 72), None), ((36, 96), 0.875)])
def test_a_circle_has_the_same_shape_in_training_as_in_evaluation(size, crop):
    image = Image.new("L", (320, 180))
    ImageDraw.Draw(image).ellipse((135, 65, 184, 114), 255)
    images = Images.of(ArrayStore(np.repeat(np.array(image)[None, ..., None], 2, 0)), [0, 1])
    how = Preprocessing(input_size=size, mean=(0,), std=(1,), crop_fraction=crop)

    def stretch(augment):
        loader = Loader(images, how, Distributed.join("cpu", 0), augment)
        disc = next(loader.shuffled(300, 0))[0][:, 0]
        return torch.median(disc.amax(1).sum(1) / disc.amax(2).sum(1)).item()

    assert stretch(Augmentation("photo")) == pytest.approx(stretch(None), rel=0.2)


def test_marks_at_the_ends_of_a_strip_are_seen_and_not_cropped_away():
    write_drawn(("red", "blue"), mark_at_an_end)
    flags = ["search", "train", small_parent(), "--data", "d", "--batch-size", 16]
    said = invoke(*flags, "--steps", 2).stderr
    assert "Training sees the whole frame" in said and "% on crops" in said
    assert "Training sees the whole frame" in Path(cli("report")["path"]).read_text()
    how = load_model("run").preprocessing
    assert (how.crop_fraction, how.input_size) == (None, (128, 512))
    flags += ["--input-size", 32, "--steps", 2]
    assert "trial" not in invoke(*flags, "--augment", "photo", "--out", "photo").stderr
    assert stored_settings("photo")["augment"] == "photo"
    assert load_model("photo").preprocessing.crop_fraction is None
    cli(*flags, "--crop", 0.8, "--out", "cropped")
    assert load_model("cropped").preprocessing.crop_fraction == 0.8


def test_crops_and_mirroring_are_used_where_they_keep_the_label():
    write_folders(Path("d"), each=40, size=(70, 80))
    cli("search", "train", small_parent(), "--data", "d", "--steps", 2, "--input-size", 32)
    assert (stored_settings()["augment"], stored_settings()["mirror"]) == ("photo", "left-right")


def test_a_direction_is_not_mirrored_away_unless_that_is_asked_for():
    write_drawn(("left", "right"), wedge, each=150)
    tiny_space(input_size=24).architecture([(2, ["mbconv_k5_t2"])]).save("net.json")
    flags = ["search", "train", "net.json", "--data", "d", "--steps", 60, "--batch-size", 32]
    assert cli(*flags)["top1"] == 100
    assert stored_settings()["mirror"] == "none"
    assert cli(*flags, "--augment", "light", "--out", "mirrored")["top1"] < 80


def scores_of(labels, lead, rng):
    return lead * np.eye(5)[labels] + rng.normal(0, 0.3, (len(labels), 5))


@pytest.mark.parametrize(("shots", "lead", "crops"), [(1, 1, True), (6, 0.25, False)])
def test_a_trial_that_hardly_sees_the_classes_does_not_approve_crops(shots, lead, crops):
    """Crops lose nothing in either, but 10 parts in a class could not show a loss."""
    order = np.arange(300)
    scores = scores_of(order // 60, lead, np.random.default_rng(0))
    assert Evidence(order // 60, order // shots, scores).allows_crops(scores) == crops


def test_mirroring_must_be_shown_to_be_harmless_for_a_rare_class_too():
    labels, rng = np.repeat(np.arange(5), [200, 200, 200, 10, 10]), np.random.default_rng(0)
    plain = scores_of(labels, 1, rng)
    alike = plain.copy()
    alike[600:, 3:] = plain[600:, 3:].mean(1, keepdims=True) + rng.normal(0, 0.01, (20, 2))
    evidence = Evidence(labels, np.arange(620), plain)
    assert evidence.allows_mirroring(plain) and not evidence.allows_mirroring(alike)
    plain[610:] = plain[:10]
    assert Evidence(labels, np.arange(620), plain).unrecognised == [4]


@pytest.mark.parametrize("seed", [0, 1])
def test_a_meters_digits_are_not_mirrored(seed):
    ends = ["0010", "1011", "1112", "0212", "0102", "0001", "0111"]
    bars = {name: [*map(int, four)] for name, four in zip("abcdefg", ends, strict=True)}
    digits = [
        "abcdef",
        "bc",
        "abged",
        "abgcd",
        "fgbc",
        "afgcd",
        "afgedc",
        "abc",
        "abcdefg",
        "abcdfg",
    ]
    rng, labels, images = np.random.default_rng(seed), np.arange(400) % 10, []
    for label in labels:
        draw = ImageDraw.Draw(image := Image.new("L", (24, 24), 150))
        corner = np.tile(rng.uniform((6, 2), (10, 6)), 2)
        for bar in digits[label]:
            draw.line((corner + 8 * np.array(bars[bar])).tolist(), 60, 2)
        images.append((image + rng.normal(0, 25, (24, 24))).clip(0, 255).astype(np.uint8))
    network = tiny_space(input_size=24).architecture([(2, ["mbconv_k5_t2"])])
    train(network, array_data(np.array(images), labels), TrainSettings(steps=2))
    assert stored_settings()["mirror"] == "none"
