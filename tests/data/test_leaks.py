"""Test images stay apart from training images, and changed data is noticed."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import array_data, cli, refused, tiny_space, write_folders
from PIL import Image
from torch.utils.data import TensorDataset

from densenas.core import DensenasError, load_model
from densenas.data.released_splits import _Release2
from densenas.search import TrainSettings, data_from_datasets, load_data, train

NETWORK = tiny_space().architecture([(2, ["mbconv_k5_t2"])])


def identities(images):
    return {images.store.identity(index) for index in images.indices}


@pytest.mark.parametrize("seed", range(5))
def test_an_image_keeps_its_side_when_others_come_and_go(seed):
    rng = np.random.default_rng(seed)
    pixels, labels = rng.integers(0, 256, (2000, 4, 4), np.uint8), rng.integers(0, 3, 2000)
    some = rng.permutation(2000)[:1200]
    whole, part = array_data(pixels, labels), array_data(pixels[some], labels[some])
    assert identities(part.test) < identities(whole.test)
    assert identities(part.train) < identities(whole.train)
    assert len(whole.test) == pytest.approx(300, abs=50)


def test_a_file_keeps_its_side_and_a_tiny_class_is_trained_on():
    before = load_data(write_folders(Path("pets"), each=100))
    shutil.copy("pets/cat/00.png", "pets/cat/0.png")
    for number in range(30):
        Path(f"pets/rare {number}").mkdir()
        shutil.copy("pets/dog/00.png", f"pets/rare {number}/only.png")
    after = load_data("pets")
    copied = {b"cat/0.png", b"cat/00.png", b"dog/00.png"}
    assert identities(after.test) - copied == identities(before.test) - copied
    assert len(set(after.train.labels)) == 32


def test_a_model_by_itself_knows_its_images_resaved_and_after_fine_tuning():
    scenes("d", 60, 0)
    scenes("mixed/test", 24, 1)
    data = load_data("d")
    assert train(NETWORK, data, TrainSettings(steps=2, validation_fraction=0)).left_out_images == 0
    for name in identities(data.train):
        image, path = Image.open(Path("d", name.decode())), Path("resaved", name.decode())
        path.parent.mkdir(parents=True, exist_ok=True)
        image.resize((80, 60)).save(path.with_suffix(".jpg"), quality=80)
    shutil.copytree("resaved", "mixed/test", dirs_exist_ok=True)
    scenes("mixed/train", 24, 2)
    cli("search", "train", "--init", "run", "--data", "mixed/train", "--steps", 2)
    for run in ("run", "fine-tuned"):
        shutil.copy(f"{run}/model.safetensors", "alone.safetensors")
        scores = cli("search", "eval", "alone.safetensors", "--data", "mixed")
        assert (scores["images"], scores["left_out_images"]) == (24, len(data.train))
        assert "Too few are left" in refused(
            "search", "eval", "alone.safetensors", "--data", "resaved"
        )


def write_unlike_shots(parts, sheet, shots):
    """A part's shots look nothing alike, so only its name can tell."""
    rows = [
        f"d/{'ab'[part % 2]}/{200 * shot + part}.png,{'ab'[part % 2]},p{part}"
        for part in parts
        for shot in shots
    ]
    Path(sheet).write_text("\n".join(["path,label,part", *rows]))
    return sheet


def test_a_model_remembers_its_groups_and_their_column():
    scenes("d", 600, 0)
    NETWORK.save("net.json")
    flags = ["--data", write_unlike_shots(range(40), "now.csv", [0]), "--group-column", "part"]
    first = cli("search", "train", "net.json", *flags, "--steps", 2)
    shutil.copy("run/model.safetensors", "alone.safetensors")
    later = write_unlike_shots(range(80), "later.csv", [1, 2])
    scores = cli("search", "eval", "alone.safetensors", "--data", later)
    assert scores["left_out_images"] == 2 * (40 - first["images"] - first["validation_images"])
    tuned = cli("search", "train", "--init", "run", "--data", later, "--steps", 2)
    new, earlier = tuned["by_set"]
    assert new["images"] == 2 * tuned["groups"]
    assert earlier["images"] + tuned["left_out_images"] == first["images"]
    assert cli("search", "eval", "fine-tuned")["confusion"] == tuned["confusion"]


def test_what_a_teacher_was_trained_on_is_not_scored(monkeypatch):
    monkeypatch.setattr(
        "densenas.train.teachers.distillation.vetted", lambda _, model, *rest: model
    )
    scenes("d/train", 30, 0)
    scenes("d/test", 30, 1)
    scenes("taught/train", 8, 1)
    scenes("taught/test", 8, 2)
    train(NETWORK, "taught", TrainSettings(steps=2), "teacher")
    model = load_model("teacher")
    taught = len(model.trained_on) // 6
    result = train(NETWORK, "d", TrainSettings(steps=2), teacher="teacher")
    assert (result.images, result.left_out_images) == (30 - taught, taught)


def test_other_pixels_under_the_same_names_are_other_data():
    write_folders(Path("pets"))
    NETWORK.save("net.json")
    command = ["search", "train", "net.json", "--data", "pets", "--steps", 2]
    cli(*command)
    shutil.copy("pets/dog/03.png", "pets/cat/03.png")
    assert "started with different images" in refused(*command)


def test_a_dataset_is_known_by_its_pixels_even_with_a_random_transform():
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return (image + torch.rand_like(image)) / 2, label

    def data(seed):
        images = torch.rand(40, 1, 12, 12, generator=torch.Generator().manual_seed(seed))
        labels = torch.arange(40) % 2
        return data_from_datasets(Noisy(images[:30], labels[:30]), Noisy(images[30:], labels[30:]))

    first = train(NETWORK, data(0), TrainSettings(steps=2))
    assert train(NETWORK, data(0), TrainSettings(steps=2)) == first
    with pytest.raises(DensenasError, match="different images"):
        train(NETWORK, data(1), TrainSettings(steps=2))


def scenes(folder, count, seed):
    """Smooth pictures, as photos are."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        (path := Path(folder, "ab"[number % 2], f"{number}.png")).parent.mkdir(
            parents=True, exist_ok=True
        )
        small = Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8))
        small.resize((120, 90), Image.Resampling.BICUBIC).save(path)


def test_copies_are_found_resized_or_not_and_the_report_says_so():
    scenes("d/train", 40, 0)
    scenes("d/test", 10, 1)
    shutil.copy("d/train/a/0.png", "d/test/a/same.png")
    Image.open("d/train/a/2.png").resize((53, 40)).save("d/test/a/small.jpg", quality=70)
    Image.open("d/train/a/4.png").save("d/train/b/resaved.jpg")
    found = {
        tuple(group["images"]): (group["exact"], group["across_splits"], group["labels"])
        for group in cli("data", "check", "d")["duplicates"]
    }
    assert found == {
        ("train/a/0.png", "test/a/same.png"): (True, True, ["a"]),
        ("train/a/2.png", "test/a/small.jpg"): (False, True, ["a"]),
        ("train/a/4.png", "train/b/resaved.jpg"): (False, False, ["a", "b"]),
    }
    assert train(NETWORK, "d", TrainSettings(steps=2)).images == 10
    assert "2 of the 12 test images are left out" in Path(cli("report")["path"]).read_text()


def test_a_crack_makes_another_image_and_no_copy():
    scenes("d", 40, 0)
    for number in range(0, 10, 2):
        pixels = np.array(Image.open(f"d/a/{number}.png").resize((480, 360), Image.BICUBIC))
        Image.fromarray(pixels).save(f"d/a/{number}.png")
        pixels[100:140, 200] //= 3
        Image.fromarray(pixels).save(f"d/b/cracked {number}.png")
    checked = cli("data", "check", "d")
    assert checked["duplicates"] == [] and "duplicate" not in " ".join(checked["warnings"])


@pytest.mark.parametrize("copies", [1, 4])
def test_copies_are_never_parted(copies):
    scenes("d", 80, copies)
    for path in list(Path("d").glob("*/*")):
        for number in range(copies):
            size = 120 - 16 * number, 90 - 12 * number
            Image.open(path).resize(size).save(path.with_name(f"{path.stem}-{number}.jpg"))
    data = load_data("d")
    assert 0.07 < len(data.test) / len(data.unsplit) < 0.3
    searched = [
        one.parted(one.for_search(0.2, 0)) for one in (data.train, data.train.split_like(_Release2))
    ]
    for sides in ((data.train, data.test), *searched):
        one, other = ({re.split(b"[-.]", name)[0] for name in identities(s)} for s in sides)
        assert not one & other


def test_frames_of_a_fixed_camera_are_no_copies():
    scenes("scene", 1, 0)
    rng, scene = np.random.default_rng(0), np.array(Image.open("scene/a/0.png"))
    for number in range(60):
        frame = (scene + rng.normal(0, 3, scene.shape)).clip(0, 255).astype(np.uint8)
        frame[number, 50:53] = 255 * (number % 2)
        Path(f"d/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(frame).save(f"d/{number % 2}/{number}.png")
    assert cli("data", "check", "d")["duplicates"] == []


def test_a_kept_survey_notices_a_changed_image(monkeypatch):
    monkeypatch.setattr("densenas.data.grouping.survey._WORTH_KEEPING_S", 0)
    scenes("d", 30, 0)
    first = cli("data", "check", "d")
    assert list(Path("cache/surveys").iterdir()) and cli("data", "check", "d") == first
    Image.open("d/a/0.png").resize((60, 45)).save("d/a/2.png")
    assert cli("data", "check", "d")["duplicate_groups"] == 1
