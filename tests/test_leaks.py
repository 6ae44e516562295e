"""Test images stay apart from training images, and changed data is noticed."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import array_data, cli, invoke, refused, tiny_space, write_folders
from torch.utils.data import TensorDataset

from densenas.core import DensenasError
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
    assert identities(after.test) - {b"cat/0.png"} == identities(before.test)
    assert len(set(after.train.labels)) == 32


def test_eval_counts_the_images_that_the_model_was_trained_on():
    data = load_data(write_folders(Path("pets"), each=30))
    assert train(NETWORK, data, TrainSettings(steps=2)).seen_images == 0
    shutil.copytree("pets", "mixed/train")
    shutil.copytree("pets", "mixed/test")
    shutil.copy("run/model.safetensors", "alone.safetensors")
    assert cli("search", "eval", "alone.safetensors", "--data", "mixed")["seen_images"] == len(
        data.train
    )
    warning = f"was trained on {len(data.train)} of these 60 test images"
    assert warning in invoke("search", "eval", "run", "--data", "mixed").stderr
    write_folders(Path("others"), size=(9, 9))
    cli("search", "train", "--init", "run", "--data", "others", "--steps", 2)
    assert warning in invoke("search", "eval", "fine-tuned", "--data", "mixed").stderr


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
