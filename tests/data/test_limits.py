"""Files that hold far more than their size suggests, damaged images, and other platforms."""

import gzip
import io
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from helpers import ROOT, cli, refused, write_folders
from PIL import Image

from densenas.latency.timing.machine import cpu_name
from densenas.search import load_data

HUGE = (3 * 2**20, 32, 32)


def test_a_small_file_that_claims_gigabytes_is_refused_by_its_header():
    Path("idx").mkdir()
    header = bytes([0, 0, 8, 3]) + b"".join(n.to_bytes(4) for n in HUGE)
    for kind in ("images-idx3", "labels-idx1"):
        Path(f"idx/train-{kind}-ubyte.gz").write_bytes(gzip.compress(header))
    with zipfile.ZipFile("a.npz", "w") as archive:
        for name in ("train_images", "train_labels"):
            with archive.open(f"{name}.npy", "w") as stream:
                values = {"shape": HUGE, "fortran_order": False, "descr": "|u1"}
                np.lib.format.write_array_header_1_0(stream, values)
    for name in ("idx", "a.npz"):
        assert "would unpack to 3,072 MB" in refused("data", "check", name)
    (member := tarfile.TarInfo("train.bin")).size = 3 * 2**30
    Path("a.tar.gz").write_bytes(gzip.compress(member.tobuf()))
    assert "holds over 256 MB" in refused("data", "check", "a.tar.gz")


@pytest.mark.parametrize("order", ["C", "F"])
def test_large_arrays_are_unpacked_to_a_nameless_file(monkeypatch, order):
    monkeypatch.setattr("densenas.data.readers.compressed.IN_MEMORY_BYTES", 100)
    pixels = np.random.default_rng(0).integers(0, 256, (30, 5, 6), np.uint8)
    parts = {"train": pixels[:20], "val": pixels[20:26], "test": pixels[26:]}
    images = {f"{k}_images": np.array(v, order=order) for k, v in parts.items()}
    labels = {f"{k}_labels": np.resize(["ä", "b"], len(v)) for k, v in parts.items()}
    np.savez_compressed("a.npz", **images, **labels)
    data = load_data("a.npz")
    assert isinstance(data.train.store.pixels, np.memmap) and data.class_names == ("b", "ä")
    np.testing.assert_array_equal(data.train.store.pixels[..., 0], pixels[:26])
    assert not list(Path("cache").iterdir())


def test_parquets_scratch_copy_has_no_name_to_be_left_behind():
    paths = sorted(write_folders(Path("d")).glob("*/*"))
    columns = {"image": [p.read_bytes() for p in paths], "label": [p.parent.name for p in paths]}
    pyarrow.parquet.write_table(pyarrow.table(columns), "d.parquet")
    data = load_data("d.parquet")
    assert data.train.store.open(0).size == (12, 14) and not list(Path("cache").iterdir())


@pytest.mark.parametrize("kind", ["avif", "heic", "webp", "tiff", "gif"])
def test_no_damage_to_an_image_ends_the_check(kind):
    folder, rng = write_folders(Path("d")) / "cat", np.random.default_rng(0)
    if kind == "heic":
        whole = (ROOT / "tests/stored/red.heic").read_bytes()
    else:
        Image.open(folder / "00.png").save(buffer := io.BytesIO(), kind)
        whole = buffer.getvalue()
    for number in range(30):
        content = np.frombuffer(whole, np.uint8).copy()
        content[rng.integers(len(content), size=4)] = rng.integers(256, size=4)
        (folder / f"{number}x.{kind}").write_bytes(content[: None if number % 2 else -40])
    assert cli("data", "check", "d")["unreadable"]


UNGUARDED = """
import multiprocessing, torch
from densenas.search import TrainSettings, data_from_datasets, train
multiprocessing.set_start_method("spawn", force=True)
print("started")
images = torch.utils.data.TensorDataset(torch.rand(30, 3, 72, 72), torch.arange(30) % 2)
settings = TrainSettings(steps=4, batch_size=4, augment="none")
train("mobilenet-v2-0.1", data_from_datasets(images), settings, input_size=72)
"""


def test_a_script_is_not_started_again_where_processes_are_spawned():
    Path("script.py").write_text(UNGUARDED)
    assert subprocess.check_output([sys.executable, "script.py"], text=True) == "started\n"


def test_an_apple_processor_has_its_own_name(monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr(subprocess, "check_output", lambda *_, **__: "Apple M2 Pro\n")
    assert cpu_name() == "Apple M2 Pro"
