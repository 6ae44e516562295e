import gzip
import hashlib
import http.server
import io
import json
import shutil
import tarfile
import threading
import unicodedata
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from helpers import brightness_data, cli, refused, tiny_space, write_folders
from PIL import Image

from densenas.core import DensenasError
from densenas.core.sources.model_header import Preprocessing
from densenas.data.batches.augmentation import Augmentation, augment_batch
from densenas.data.batches.loader import Loader
from densenas.data.readers import named
from densenas.data.released_splits import _Release1
from densenas.search import TrainSettings, data_from_datasets, load_data, train
from densenas.train.engine.distributed import Distributed


def tensors(images, size=(14, 12)):
    settings = Preprocessing(input_size=size, mean=(0,) * 3, std=(1 / 255,) * 3)
    pixels, labels = zip(*Loader(images, settings, Distributed.join("cpu")).once(1000), strict=True)
    return torch.cat(pixels), torch.cat(labels)


def assert_same(first, second, atol=0):
    assert first.class_names == second.class_names
    for one, other in ((first.train, second.train), (first.test, second.test)):
        torch.testing.assert_close(tensors(one), tensors(other), atol=atol, rtol=0)


def save_rotated(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.rotate(90, expand=True).save(path.with_suffix(".PNG"), exif=exif)


MESSY = [
    lambda image, path: image.convert("L").save(path.with_suffix(".PNG")),
    lambda image, path: image.quantize().save(path.with_suffix(".gif")),
    lambda image, path: image.convert("RGBA").save(path),
    lambda image, path: image.convert("CMYK").save(path.with_suffix(".TIF")),
    lambda image, path: image.convert("CMYK").save(path.with_suffix(".JPG"), quality=100),
    lambda image, path: Image.fromarray(np.asarray(image)[..., 0].astype(np.uint16) * 257).save(
        path
    ),
    lambda image, path: image.resize((48, 42), Image.Resampling.BICUBIC).save(path),
    save_rotated,
]


def test_a_messy_folder_and_its_clean_twin():
    rng, (y, x) = np.random.default_rng(0), np.mgrid[:14, :12]
    for name in ("crème brûlée", "plain"):
        clean, messy = Path("clean", name), Path("messy", unicodedata.normalize("NFD", name))
        clean.mkdir(parents=True)
        messy.mkdir(parents=True)
        for number in rng.permutation(16):
            pixels = rng.integers(0, 100) + rng.integers(2, 6) * x + rng.integers(2, 6) * y
            image = Image.fromarray(pixels.astype(np.uint8)).convert("RGB")
            image.save(clean / f"{number:02} é.png")
            MESSY[number % len(MESSY)](image, messy / f"{number:02} é.png")
        for litter in (".DS_Store", "._00 é.png", "Thumbs.db", "../.DS_Store", "../notes.txt"):
            (messy / litter).write_text("litter")
    Path("messy/__MACOSX/plain").mkdir(parents=True)
    assert_same(load_data("messy"), load_data("clean"), atol=3)


@pytest.mark.parametrize("size", [12, 72])
def test_an_unreadable_image_is_named_and_counted_and_training_goes_on(size, caplog):
    for split in ("train", "test"):
        root = write_folders(Path("d", split), seed=len(split))
        (root / "cat/03.png").write_bytes((root / "cat/03.png").read_bytes()[:80])
    checked = cli("data", "check", "d")
    assert (checked["counts"], checked["sizes"]) == (
        {"cat": [12, 12], "dog": [12, 12]},
        {"14x12": 46},
    )
    assert ["03.png" in problem for problem in checked["unreadable"]] == [True, True]
    network = tiny_space(input_size=size).architecture([(2, ["mbconv_k3_t1"])])
    result = train(network, "d", TrainSettings(steps=6, batch_size=8))
    assert (result.images, result.unreadable_images) == (23, 1)
    assert "train/cat/03.png" in caplog.text


def test_an_image_over_the_pixel_limit_is_refused_by_its_header():
    root = write_folders(Path("d"))
    (root / "cat/huge.pgm").write_bytes(b"P5 13000 13000 255 ")
    [problem] = cli("data", "check", "d")["unreadable"]
    assert "huge.pgm is over the limit of 160 megapixels" in problem


def test_which_folders_are_test_data():
    for split, each in (("train", 10), ("val", 3)):
        write_folders(Path("d", split), each=each)
    assert (len(load_data("d").train), len(load_data("d").test)) == (20, 6)
    write_folders(Path("d/test"), each=2)
    assert (len(load_data("d").train), len(load_data("d").test)) == (26, 4)
    write_folders(Path("d/test"), ("cow", "hen"), each=1)
    assert "['cow', 'hen']" in refused("data", "check", "d")


@pytest.mark.parametrize("seed", range(5))
def test_released_splits_are_stratified_disjoint_and_seeded(seed):
    images = brightness_data(400, seed=seed, shares=[0.8, 0.17, 0.03]).train
    released = images.split_like(_Release1)
    (rest, held), (_, again), (_, other) = (
        released.parted(released.for_search(0.2, n)) for n in (seed, seed, 9)
    )
    assert sorted([*rest.indices, *held.indices]) == sorted(images.indices)
    np.testing.assert_allclose(np.bincount(held.labels), 0.2 * np.bincount(images.labels), atol=0.8)
    assert again.fingerprint == held.fingerprint != other.fingerprint


@pytest.mark.parametrize(
    ("name", "head", "row", "encoding"),
    [
        ("l.csv", "path,label\n", "{0},{1}\n", "utf-8"),
        ("l.csv", "", "./{0}, {1}\n\n", "utf-8"),
        ("l.CSV", "Class;Note;File name\r\n", '{1};"a;b";"{2}"\r\n;;\r\n', "utf-8-sig"),
        ("l.csv", "sep=;\rpath;label\r", "{0};{1}\r", "utf-8"),
        ("l.tsv", "image\tlabel\tsplit\n", "{0}\t{1}\tTrain\n", "utf-8"),
        ("l.txt", "", "{0} {1}\r\n", "utf-8-sig"),
    ],
)
def test_lists_as_people_save_them_read_as_the_folder_does(name, head, row, encoding):
    root = write_folders(Path("d"), ("café", "dog"))
    (root / "dog/00.png").rename(root / "dog/00 a.png")
    files = [path.relative_to(root).as_posix() for path in sorted(root.glob("*/*"), reverse=True)]
    rows = [row.format(file, file.split("/")[0], file.replace("/", "\\")) for file in files]
    (root / name).write_bytes((head + "".join(rows)).encode(encoding))
    assert_same(load_data(root / name), load_data(root))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,label\ncat/00.png,café".encode("cp1252"), "UTF-8"),
        ("path,label\ncat/00.png,cat".encode("utf-16"), "UTF-8"),
        (b"", "empty"),
        (b"a,b\n1,2", "columns path, label"),
        (b"path,label\ncat/00.png,", "row 2"),
        (b"path,label\ncat/0,0.png,cat", "row 2"),
        (b'path,label\n"cat/00.png,cat\ndog/00.png,dog', "quotes"),
        (b"path,label,split\ncat/00.png,cat,spare", "'spare'"),
        (b"cat/00.png,cat\ncat/00.png,dog", "listed twice"),
        (b"cat/00.png,cat\ncat/01.png,cat", "two classes"),
        (b"x/1.png,a\nx/2.png,a\nx/3.png,b\nx/4.png,b", "No such file"),
    ],
)
def test_a_bad_list_names_its_fault(content, message):
    (write_folders(Path("d")) / "l.csv").write_bytes(content)
    assert message in refused("search", "train", "densenas-a", "--data", "d/l.csv")


def test_parquet_npz_and_datasets_read_as_the_folder_does():
    folder = {
        split: write_folders(Path("d", split), ("0", "1"), n)
        for split, n in (("train", 9), ("test", 3))
    }
    files = {split: sorted(root.glob("*/*")) for split, root in folder.items()}
    labels = {split: [int(file.parent.name) for file in files[split]] for split in files}
    pixels = {split: np.stack([Image.open(file) for file in files[split]]) for split in files}
    Path("p/data").mkdir(parents=True)
    info = json.dumps({"info": {"features": {"label": {"names": ["0", "1"]}}}})
    for split in files:
        images = [{"bytes": file.read_bytes(), "path": None} for file in files[split]]
        table = pyarrow.table(
            {"image": images, "label": labels[split]}, metadata={"huggingface": info}
        )
        pyarrow.parquet.write_table(table, f"p/data/{split}-00000-of-00001.parquet")
    arrays = {f"{split}_images": pixels[split] for split in files}
    np.savez("m.npz", **arrays, **{f"{split}_labels": np.c_[labels[split]] for split in files})
    as_tensors = [
        torch.utils.data.TensorDataset(
            torch.tensor(pixels[s]).permute(0, 3, 1, 2) / 255, torch.tensor(labels[s])
        )
        for s in files
    ]
    as_lists = [list(zip(map(Image.fromarray, pixels[s]), labels[s], strict=True)) for s in files]
    for data in (
        load_data("p"),
        load_data("m.npz"),
        data_from_datasets(*as_tensors),
        data_from_datasets(*as_lists),
    ):
        assert_same(data, load_data("d"))
    np.savez("m.npz", train_images=pixels["train"], train_labels=np.zeros((18, 14)))
    assert "one class for each" in refused("data", "check", "m.npz")
    for name in ("m.npz", "m.parquet"):
        Path(name).write_bytes(b"PK\x03\x04 cut short")
        assert "truncated" in refused("data", "check", name)
    with pytest.raises(DensenasError, match="normalising"):
        tensors(data_from_datasets([(torch.randn(3, 4, 4), n % 2) for n in range(8)]).train)


def test_the_sample_is_small_credited_and_part_of_fashion_mnist(
    whole_sample,
):
    folder = named.SAMPLE
    assert sum(file.stat().st_size for file in folder.iterdir()) <= 5_000_000
    assert "Zalando" in (folder / "LICENSE").read_text()
    if not named.DEBIAN_FASHION_MNIST.exists():
        pytest.skip("dataset-fashion-mnist is not installed")
    full, sample = load_data("fashion-mnist"), load_data("sample")
    assert (len(full.train), len(full.test), full.train.labels[:4].tolist()) == (
        60000,
        10000,
        [9, 0, 0, 3],
    )
    for part, whole in ((sample.train, full.train), (sample.test, full.test)):
        pairs = [{(s.store.identity(i), s.labels[i]) for i in s.indices} for s in (part, whole)]
        assert pairs[0] <= pairs[1]


def test_a_truncated_idx_file_and_missing_data():
    shutil.copytree(named.SAMPLE, "d")
    path = Path("d/train-labels-idx1-ubyte.gz")
    path.write_bytes(gzip.compress(gzip.decompress(path.read_bytes())[:-1]))
    assert "truncated" in refused("data", "check", "d")
    assert "No data at 'nowhere'" in refused("data", "check", "nowhere")


def test_cifar_is_downloaded_checked_and_read():
    row = bytes([1]) + bytes([10] * 1024 + [20] * 1024 + [30] * 1024)
    members = {f"data_batch_{n}.bin": row + bytes(3073) for n in range(1, 6)}
    members |= {"test_batch.bin": row, "batches.meta.txt": b"plane\ncar\n\n"}
    with tarfile.open("c.tar.gz", "w:gz") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(f"cifar/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=Path.cwd())
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, cached = f"http://127.0.0.1:{server.server_port}/c.tar.gz", Path("got/c.tar.gz")
        with pytest.raises(DensenasError, match="checksum"):
            named.download(url, "0" * 32, cached)
        assert not cached.exists()
        data = load_data(
            named.download(url, hashlib.md5(Path("c.tar.gz").read_bytes()).hexdigest(), cached)
        )
        server.shutdown()
    assert (data.class_names, len(data.train), data.test.labels.tolist()) == (
        ("plane", "car"),
        10,
        [1],
    )
    assert data.test.store.open(0).getpixel((5, 5)) == (10, 20, 30)


def test_light_augmentation_keeps_every_corner_and_the_papers_does_not():
    images = torch.zeros(200, 4, 32, 32)
    for channel, (y, x) in enumerate([(1, 1), (1, 29), (29, 1), (29, 29)]):
        images[:, channel, y : y + 2, x : x + 2] = 1
    light, paper = (
        augment_batch(images, Augmentation(k, "both"), np.random.default_rng(0), False)
        for k in ("light", "paper")
    )
    assert light.amax((2, 3)).min() > 0.5
    assert not torch.allclose(light, images, atol=0.1)
    assert paper.amax((2, 3)).min() == 0
