"""From a frame to an answer: the resize, uint8 files, the budget, and the examples."""

import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import pytest
from helpers import TINY_TOML, cli, invoke, made_up_table, refused, tiny_space
from PIL import Image
from test_image_files import build_example

from densenas.core import load_model, load_space
from densenas.core.spaces.encoding import Encoding
from densenas.data.batches.augmentation import Augmentation
from densenas.data.batches.loader import Loader, preprocessing_for
from densenas.latency import Table, predict
from densenas.search import classify, load_data
from densenas.train.engine.distributed import Distributed

CLASSES = "red", 'b"lue */ é??\\'


def write_photos(mode="RGB", suffix="jpg"):
    """Noise, on which filters differ most. The class is a tint and a brightness."""
    rng = np.random.default_rng(0)
    for label, name in enumerate(CLASSES):
        (folder := Path("d", name.replace("/", ""))).mkdir(parents=True)
        for number in range(24):
            pixels = rng.integers(0, 150, (70, 90, 3)) + [(60, 30, 0), (0, 0, 90)][label]
            Image.fromarray(np.uint8(pixels)).convert(mode).save(folder / f"{number}.{suffix}")
    return sorted(map(str, Path("d").glob(f"*/1?.{suffix}")))


def trained(*flags, channels=3):
    network = tiny_space(channels=channels, input_size=(12, 16)).architecture(
        [(2, ["mbconv_k5_t2"])]
    )
    network.save("net.json")
    return cli(
        "search", "train", "net.json", "--data", "d", "--steps", 30, "--batch-size", 16, *flags
    )


def assert_as_predict(lines, photos, tolerance):
    for line, ours in zip(lines.splitlines(), classify("run", photos), strict=True):
        label, share = line.removesuffix(" unknown").rsplit(" ", 1)
        assert float(share) == pytest.approx(ours.probabilities[label], abs=tolerance)
        assert label == ours.label or float(share) < 0.5 + tolerance


@pytest.mark.parametrize("bgr", [False, True])
def test_the_metadatas_own_calls_and_a_uint8_file_give_the_answers_of_predict(bgr):
    photos = write_photos()
    slips = trained("--augment", "none")["top1_with_slips"]
    assert slips["none"] == 100 and slips["BGR"] < 60
    result = cli("export", "onnx", "--input", "uint8", *["--bgr"] * bgr)
    assert (
        result["path"] == f"run/model.uint8{'-bgr' * bgr}.onnx" and result["exported_top1"] == 100
    )
    assert result["frame_size"] == [70, 90] and result["frame_ms"] > 0 < result["decode_ms"]
    session = onnxruntime.InferenceSession(result["path"])
    recipe = session.get_modelmeta().custom_metadata_map["resize"].split(": ")[1].split(". O")[0]
    for photo, ours in zip(photos, classify("run", photos), strict=True):
        frame = cv2.imread(photo)[..., :: 1 if bgr else -1].copy()
        image = eval(recipe, {"cv2": cv2, "frame": frame, "height": 12, "width": 16})
        [shares], _ = session.run(None, {"images": image[None]})
        assert shares.max() == pytest.approx(ours.probabilities[ours.label], abs=1e-4)
    assert "With BGR in place of RGB" in Path(cli("report")["path"]).read_text()


@pytest.mark.parametrize(
    ("mode", "channels", "training", "exporting"),
    [
        ("RGB", 3, [], ["onnx"]),
        ("RGB", 3, ["--crop", 0.8], ["onnx", "--bgr", "--batch-size", 2]),
        ("L", 3, [], ["onnx", "--input", "uint8", "--precision", "int8"]),
        ("L", 3, [], ["litert"]),
        ("RGB", 1, [], ["litert", "--input", "uint8", "--dynamic-batch"]),
    ],
)
def test_the_examples_give_the_answers_of_predict(mode, channels, training, exporting):
    if "litert" in exporting:
        pytest.importorskip("ai_edge_litert")
    photos = write_photos(mode)
    trained("--augment", "none", *training, channels=channels)
    file = Path(cli("export", *exporting)["path"])
    folder, tolerance = file.with_name(f"{file.stem}-example"), 0.1 if "int8" in exporting else 1e-4
    [script] = folder.glob("*.py")
    assert_as_predict(
        subprocess.check_output([sys.executable, script, *photos], text=True), photos, tolerance
    )
    if "int8" in exporting:
        assert onnxruntime.InferenceSession(file).get_inputs()[0].shape == [1, 12, 16, 1]
    if "--bgr" in exporting or "int8" in exporting:  # test_image_files.py builds the others.
        if not (program := build_example(folder)):
            pytest.skip("the C++ example needs CMake, OpenCV's headers and `make cpp`")
        lines = subprocess.check_output([program, file, *photos], text=True)
        assert_as_predict(lines, photos, max(tolerance, 2e-3))


def test_an_example_that_was_changed_is_kept():
    write_photos()
    trained("--augment", "none")
    cli("export", "onnx")
    mine, other = (Path("run/model-example", name) for name in ("classify.py", "classify.cpp"))
    mine.write_text(mine.read_text() + "print('mine')\n")
    assert "has your changes" in invoke("export", "onnx", "--threads", 2).stderr
    assert "mine" in mine.read_text() and "NumThreads(2)" in other.read_text()


def test_training_varies_the_filter_and_evaluation_does_not():
    write_photos(suffix="png")
    images, ranks = load_data("d").train, Distributed.join("cpu", 0)
    how = preprocessing_for(images, tiny_space(channels=3).input_shape)

    def roughness(batch):
        return batch[0].diff().abs().mean((1, 2, 3))

    plain = roughness(next(Loader(images, how, ranks).once(64)))
    varied = roughness(next(Loader(images, how, ranks, Augmentation()).shuffled(64, 0)))
    assert plain.max() < 1.4 * plain.min() and 0.1 < (varied > plain.max()).float().mean() < 0.7


def test_a_released_model_keeps_pillow_when_it_is_trained_further():
    write_photos()
    trained("--augment", "none")
    old = load_model("run")
    vars(old)["preprocessing"] = old.preprocessing.replace(interpolation="bilinear")
    old.save("old.safetensors")
    cli("search", "train", "--init", "old.safetensors", "--data", "d", "--steps", 2, "--out", "new")
    assert load_model("new").preprocessing.interpolation == "bilinear"


def test_the_budget_covers_the_frame():
    write_photos()
    Path("tiny.toml").write_text(TINY_TOML)
    flags = ["run", "--data", "d", "--space", "tiny.toml", "--input-size", 16, "--max-seconds", 0.5]
    flags += ["--search-epochs", 1, "--epochs", 1, "--augment", "none"]
    result = cli(*flags, "--frame-size", "720x1280")
    export, table = result["export"], Table.load("run/lut.json")
    assert (export["path"], export["input_type"]) == ("run/model.onnx", "uint8")
    assert result["frame_ms"] == result["measured_ms"] and export["frame_size"] == [720, 1280]
    assert "from a frame to an answer" in result["budget_note"]
    prediction = predict(load_model("run").architecture, table)
    assert prediction.layers[-1].ms == table.resizing_ms["16x16"] > 0
    assert "--frame-size was 720x1280, now 9x9" in refused(*flags, "--frame-size", "9x9")
    other = cli("latency", "measure", "run/model.onnx", "--frame-size", "9x9")
    assert other["budget"] == "not confirmed" and "--frame-size was" in other["budget_note"]
    assert cli("export", "onnx", "--input", "float")["path"] == "run/model.float.onnx"


def test_the_search_pays_for_a_larger_input():
    from helpers import small_parent

    space = load_space(small_parent()).at_sizes([32, 64])
    plain = made_up_table(space)
    framed, encoding = plain.replace(resizing_ms={"32x32": 1.0, "64x64": 5.0}), Encoding(space)
    assert np.subtract(framed.range_ms(encoding), plain.range_ms(encoding)) == pytest.approx([1, 5])
    assert framed.total_ms(space.parent(64)) == pytest.approx(plain.total_ms(space.parent(64)) + 5)


def test_an_engine_takes_uint8(machine):
    from fake_gpu import TITAN

    machine(TITAN, "8.6.1")
    result = cli("export", "trt", "arch.json", "--input", "uint8", "--max-seconds", 0.01)
    assert result["path"] == "arch-untrained.uint8.engine" and result["parity_error"] < 1e-3
