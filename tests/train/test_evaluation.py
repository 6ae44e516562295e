"""What the report and `search eval` say about whether a model can be shipped."""

import csv
import html
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import cli, refused, tiny_space, write_folders
from PIL import Image

from densenas.core.sources.model_header import Preprocessing
from densenas.data.batches.loader import Loader
from densenas.data.files.stores import ArrayStore
from densenas.data.sets.images import Images
from densenas.search import classify
from densenas.train.engine.distributed import Distributed
from densenas.train.tasks.classification.calibration import fit_temperature, logits_of
from densenas.train.tasks.intervals import interval_percent


def trained(*flags, channels=3):
    tiny_space(channels=channels).architecture([(2, ["mbconv_k5_t2"])]).save("net.json")
    return cli("search", "train", "net.json", "--data", "d", "--batch-size", 16, *flags)


@pytest.mark.parametrize(
    ("hits", "images", "published"),
    [(81, 263, (25.53, 36.62)), (15, 148, (6.24, 16.05)), (0, 20, (0, 16.11))],
)
def test_the_interval_is_wilsons(hits, images, published):
    """From Newcombe (1998), table I."""
    assert interval_percent(np.arange(images) < hits, np.arange(images)) == pytest.approx(
        published, abs=0.01
    )


@pytest.mark.parametrize("temperature", [0.5, 3])
def test_a_planted_temperature_is_found(temperature):
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 256, (4000, 1, 4, 1), np.uint8)
    labels = (pixels.reshape(-1, 4) / 50 + rng.gumbel(size=(4000, 4))).argmax(1)
    as_logits = Preprocessing(input_size=(1, 4), mean=(0,), std=(50 / 255 / temperature,))
    loader = Loader(Images.of(ArrayStore(pixels), labels), as_logits, Distributed.join("cpu"))
    assert fit_temperature(*logits_of(torch.nn.Flatten(), loader)) == pytest.approx(
        temperature, rel=0.06
    )


def test_the_sheet_the_thresholds_and_the_mistakes_agree_with_predict(monkeypatch):
    monkeypatch.setattr("densenas.train.tasks.classification.task.TELLING_GROUPS", 1)
    for split, each in (("train", 40), ("test", 6)):
        write_folders(Path("d", split), ("=1+1", "dog"), each, size=(14, 12 + each))
    Path("d/test/=1+1/00.png").rename("d/test/dog/a;=b <i>.png")
    result = trained("--steps", 40)
    assert result["validation_images"] and result["temperature"] < 1
    cli("search", "eval", "--csv", "p.csv")
    rows = list(csv.DictReader(Path("p.csv").read_text("utf-8-sig").splitlines()))
    answers = classify("run", [Path("d", row["image"]) for row in rows])
    assert [row["predicted"] for row in rows] == [a.label.replace("=", "'=") for a in answers]
    confidence = np.array([max(a.probabilities.values()) for a in answers])
    assert [float(row["confidence"]) for row in rows] == pytest.approx(confidence, abs=1e-3)
    for row in result["thresholds"]:
        assert row["answered"] == pytest.approx(100 * np.mean(confidence >= row["confidence"]))
    Path("p.csv").write_text("mine")
    assert "--force" in refused("search", "eval", "--csv", "p.csv")

    shutil.rmtree("d")
    page = Path(cli("report")["path"]).read_text()
    top = page[: page.index("<h2>")]
    assert "<b>91.7%</b> of 12 test images" in top and "64.6% to 98.5%" in top
    assert "too few" in top and "cut short" in top
    assert page.count("data:image/jpeg") == 2 * page.count("test/dog/a;=b &lt;i&gt;.png") == 4


@pytest.mark.parametrize(("channels", "augment", "batch"), [(3, "photo", 1), (1, "light", 4)])
def test_the_reports_lines_answer_as_predict_does(channels, augment, batch):
    write_folders(Path("d"), each=40, size=(30, 44))
    if channels == 1:
        for path in Path("d").glob("*/*"):
            Image.fromarray(np.uint16(Image.open(path).convert("L")) * 16).save(path)
    trained("--steps", 6, "--augment", augment, channels=channels)
    cli("export", "onnx", "--batch-size", batch, "--out", "model.onnx")
    photo, exif = Image.open("d/dog/00.png"), Image.Exif()
    exif[0x0112] = 6
    photo.save("photo.jpg", "JPEG" if channels == 3 else "PNG", exif=exif)
    page = Path(cli("report")["path"]).read_text()
    lines = html.unescape(re.search(r'<pre class="python">(.*?)</pre>', page, re.S)[1])
    assert not re.search("densenas|torch", lines)
    label, confidence = subprocess.check_output([sys.executable, "-c", lines], text=True).split()
    [ours] = classify("run", ["photo.jpg"])
    assert label == ours.label
    assert math.isclose(float(confidence), ours.probabilities[label], abs_tol=1e-4)


def test_the_report_of_a_thousand_classes_stays_small():
    rng = np.random.default_rng(0)
    arrays = {
        f"{s}_images": rng.integers(0, 256, (2000, 12, 12), np.uint8) for s in ("train", "test")
    }
    np.savez("d.npz", **arrays, train_labels=np.arange(2000) // 2, test_labels=np.arange(2000) // 2)
    trained("--steps", 2, "--data", "d.npz", "--augment", "none")
    page = Path(cli("report")["path"]).read_text()
    assert len(page) < 1e6 and "and 996 more. Add more." in page


def test_an_export_goes_on_without_its_images_unless_it_is_int8():
    write_folders(Path("d"))
    trained("--steps", 2)
    assert cli("export", "onnx", "--data", "sample")["exported_top1"] is None
    assert cli("export", "onnx")["exported_top1"] == cli("search", "eval")["top1"]
    shutil.rmtree("d")
    assert cli("export", "onnx", "--out", "b.onnx")["exported_top1"] is None
    assert "calibrated on" in refused("export", "onnx", "--precision", "int8", "--out", "c.onnx")
