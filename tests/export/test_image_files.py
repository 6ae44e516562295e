"""Predict, eval, the exported file and both examples read every kind of image in one way."""

import csv
import io
import re
import runpy
import shutil
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from helpers import ROOT, build_example, cli, invoke, refused, tiny_space
from image_kinds import COLOUR, GREY, deep_png, tiff, write_kinds
from PIL import Image, ImageFile

from densenas.core.errors import DensenasError
from densenas.core.networks.model import Model
from densenas.core.networks.probes import random_network
from densenas.core.sources.model_header import Preprocessing
from densenas.data.batches.loader import Loader
from densenas.data.files.image_files import STORED_SIZE, decode
from densenas.data.files.stores import ArrayStore
from densenas.data.sets.images import Images
from densenas.export import export
from densenas.search import classify
from densenas.train.engine.distributed import Distributed

HOW = Preprocessing(
    input_size=(12, 16),
    mean=(0.4, 0.5, 0.6),
    std=(0.2, 0.25, 0.3),
    interpolation="opencv-linear-area",
)
MODELS = {
    "colour": (("a", "b"), {}),
    "grey": (("a", 'é "猫"\\🐈', "c"), {"grey_frames": True, "pixel_range": (0, 4095)}),
    "cropped": (("b", "a"), {"crop_fraction": 0.8, "input_size": (14, 14), "mean": (0.5,) * 3}),
}
# What OpenCV misreads, and the formats that some of its builds lack.
MAY_BE_REFUSED = (
    *("alpha.tif", "multiplied.tif", "spare-band.tif", "planes.tif", "packed.tif"),
    *("grey-hole.png", "text-turn.png", "few-levels.pgm", ".avif", ".gif", ".heic"),
)


def save_model(name, names, changes):
    how = HOW.replace(**changes)
    space = tiny_space(channels=3, input_size=how.input_size)
    network = space.architecture([(2, ["mbconv_k5_t2"])]).replace(classes=len(names))
    Model(network, names, how, random_network(network), temperature=len(names) / 4).save(name)
    return name


@pytest.fixture(scope="module")
def built_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shipped")
    source = save_model(folder / "model.safetensors", ("x", "y", "z", "w"), {"std": (1,) * 3})
    file = Path(export("onnx", source, measure=False).path)
    program = build_example(folder / "model-example")
    commands = [[sys.executable, folder / "model-example/classify.py"], [program, file]]
    return [command for command in commands if command[0]], file, file.read_bytes()


@pytest.fixture
def examples(built_once):
    """The commands of one model's examples, and the file that a newer model replaces."""
    commands, file, content = built_once
    file.write_bytes(content)
    return commands, file


def answers(command, paths):
    """Each path's label and probability, or the cause for which it is refused."""
    done = subprocess.run([*command, *paths], capture_output=True, text=True)
    lines, found = iter(done.stdout.splitlines()), {}
    for path in paths:
        if cause := done.stderr.partition(f"Cannot classify {path}. ")[2]:
            found[path] = cause.splitlines()[0]
        else:
            label, share = next(lines, done.stderr).rsplit(" ", 1)
            found[path] = label, float(share)
    assert done.returncode == ("Cannot classify" in done.stderr)
    return found


def disagreements(command, ours):
    wrong = {}
    for path, answer in answers(command, list(ours)).items():
        if isinstance(answer, str):
            right = path.endswith(MAY_BE_REFUSED) and "OpenCV" in answer
        else:  # The two libraries round the inks of a JPEG differently.
            right = abs(ours[path].get(answer[0], 9) - answer[1]) < (
                5e-3 if "cmyk" in path else 1e-3
            )
        if not right:
            wrong[path] = answer, ours[path]
    return wrong


@pytest.mark.parametrize("top", [4095, 65535])
def test_every_kind_of_file_is_decoded_to_the_picture_that_it_shows(top):
    for path, shown in write_kinds("d", top).items():
        image = decode(Path(path), path, None, None if top == 65535 else (0, top))
        assert image.size == image.info[STORED_SIZE] == (44, 30), path
        lossy = path.endswith(("jpg", "webp", "avif"))
        errors = np.abs(np.atleast_3d(image) - np.float64(shown))
        assert errors.mean() < 2.5 if lossy else errors.max() <= 1, path


@pytest.mark.parametrize("kind", MODELS)
def test_predict_eval_the_file_and_both_examples_agree_on_every_kind(kind, examples):
    names, changes = MODELS[kind]
    model = save_model("m.safetensors", names, changes)
    paths = [*write_kinds("d/test/a", changes.get("pixel_range", (0, 65535))[1])]
    paths.append(shutil.copy(ROOT / "tests/stored/red.heic", "d/test/a"))
    for name in ("a", "other"):
        Path("d/train", name).mkdir(parents=True)
        Image.new("L", (9, 9), len(name)).save(f"d/train/{name}/0.png")
    predicted = cli("search", "predict", model, *paths)["predictions"]
    ours = {one["image"]: one["probabilities"] for one in predicted}
    # The model must tell a picture from a turned one, or agreeing would prove nothing.
    upright, turned = classify(model, [COLOUR, COLOUR[::-1]])
    assert abs(upright.probabilities["a"] - turned.probabilities["a"]) > 0.02
    commands, shipped = examples
    for file in (model, *(cli("export", "onnx", model, *f)["path"] for f in ([], ["--bgr"]))):
        cli("search", "eval", file, "--data", "d", "--csv", "p.csv", "--force")
        rows = list(csv.DictReader(io.StringIO(Path("p.csv").read_text("utf-8-sig"))))
        assert len(rows) == len(paths)
        for row in rows:
            expected = ours[f"d/{row['image']}"][row["predicted"]]
            assert float(row["confidence"]) == pytest.approx(expected, abs=2e-4), row
    shutil.copy("m.onnx", shipped)
    for command in commands:
        assert not disagreements(command, ours)


def test_a_grey_model_takes_a_colour_frame_or_array_as_its_grey_twin():
    model = Model.load(save_model("m.safetensors", *MODELS["grey"]))
    export("onnx", "m.safetensors", measure=False)
    [grey] = classify(model, Image.fromarray(COLOUR).convert("L"))
    example = runpy.run_path("m-example/classify.py")["probabilities"]
    for frame in (COLOUR[..., ::-1], cv2.cvtColor(COLOUR, cv2.COLOR_RGB2BGRA)):
        assert example(frame).max() == pytest.approx(grey.probabilities[grey.label], abs=1e-3)
    how = model.preprocessing.replace(mean=(0,) * 3, std=(1,) * 3)
    images = Images.of(ArrayStore(COLOUR[None, :12, :16]), [0])
    [(batch, _)] = Loader(images, how, Distributed.join("cpu")).once(1)
    assert torch.equal(batch[:, 0], batch[:, 2])


def test_the_examples_of_a_model_with_pillows_filter_agree_too():
    changes = {"interpolation": "bicubic", "crop_fraction": 0.9}
    export("onnx", model := save_model("m.safetensors", ("a", "b"), changes), measure=False)
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (50, 90, 3), np.uint8)).save("n.png")
    ours = {one.image: one.probabilities for one in classify(model, ["n.png", *write_kinds("d")])}
    assert not disagreements([sys.executable, "m-example/classify.py"], ours)
    if program := build_example(Path("m-example")):
        assert not disagreements([program, "m.onnx"], ours)


def test_an_example_refuses_a_file_that_it_was_not_written_for(examples):
    commands, shipped = examples
    model = save_model("m.safetensors", *MODELS["colour"])
    for cause, source, how in (
        ("another way", model, {"bgr": True}),
        ("no trained model", Model.load(model).architecture, {}),
    ):
        shutil.copy(export("onnx", source, measure=False, **how).path, shipped)
        for command in commands:
            assert cause in subprocess.run([*command, "a"], capture_output=True, text=True).stderr


def test_the_litert_example_takes_its_classes_from_the_file():
    pytest.importorskip("ai_edge_litert")
    for name in ("colour", "grey"):
        export("litert", save_model(f"{name}.safetensors", *MODELS[name]), measure=False)
    shutil.copy("grey.tflite", "colour.tflite")
    Image.fromarray(COLOUR).save("a.png")
    ours = {"a.png": classify("grey.safetensors", "a.png")[0].probabilities}
    assert not disagreements([sys.executable, "colour-example/classify_litert.py"], ours)


def write_deep(folder, top, strays=0):
    rng = np.random.default_rng(top)
    for name in ("a", "b"):
        Path(folder, name).mkdir(parents=True)
        for number in range(20):
            values = rng.integers(0, 65535 if number < strays else top, (12, 12))
            values[0, 0] = 65535 if strays else 0
            Path(folder, name, f"{folder}{number}.png").write_bytes(deep_png(values))


def test_images_far_outside_a_models_range_are_refused_but_strays_stop_nothing(examples):
    write_deep("twelve", 4095)
    write_deep("sixteen", 65535)
    write_deep("mixed", 4000, strays=1)
    tiny_space().architecture([]).save("net.json")
    cli("search", "train", "net.json", "--data", "twelve", "--steps", 2)
    cause, tuning = "takes 0 to 4095", ["search", "train", "--init", "run", "--steps", 2, "--data"]
    assert cause in refused("search", "eval", "--data", "sixteen")
    assert cause in refused(*tuning, "sixteen")
    assert cli("search", "eval", "--data", "mixed")["unreadable_images"] == 2
    cli(*tuning, "mixed")
    assert invoke(*tuning, "sixteen", "--pixel-range", "0:65535", "--out", "wide").exit_code == 0
    Path("fraction.tif").write_bytes(tiff(np.float32(GREY / 255)))
    paths, (commands, shipped) = ["sixteen/a/sixteen0.png", "fraction.tif"], examples
    assert all(cause in one.error for one in classify("run", [*paths, 257 * np.uint16(GREY)]))
    shutil.copy(export("onnx", "run", measure=False).path, shipped)
    for command in commands:
        assert all(cause in answer for answer in answers(command, paths).values())
    model = Model.load("run/model.safetensors")
    for window, is_taken in (((1000, 1400), True), ((29000, 31000), False)):
        narrow = replace(model, preprocessing=model.preprocessing.replace(pixel_range=window))
        assert bool(classify(narrow, "twelve/a/twelve0.png")[0].label) == is_taken


def test_a_large_image_is_never_held_in_floats_and_a_lack_of_memory_is_named(monkeypatch):
    Path("large.png").write_bytes(deep_png(np.zeros((6000, 500))))
    tracemalloc.start()
    decode(Path("large.png"), "large.png")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 6 * 6000 * 500

    def fail(image):
        raise MemoryError

    Image.fromarray(COLOUR).save("sound.png")
    monkeypatch.setattr(ImageFile.ImageFile, "load", fail)
    with pytest.raises(DensenasError, match=r"not enough memory to decode sound\.png"):
        classify(save_model("m.safetensors", *MODELS["colour"]), "sound.png")


def test_the_examples_time_themselves_at_a_pace_and_refuse_a_wrong_one(examples):
    Image.fromarray(COLOUR).save("a.png")
    commands = [[*map(str, command), "a.png", "--time"] for command in examples[0]]
    paced = [subprocess.Popen([*c, "20"], stdout=subprocess.PIPE, text=True) for c in commands]
    for command, process in zip(commands, paced, strict=True):
        assert subprocess.run([*command, "0"], capture_output=True).returncode
        times_ms = [*map(float, re.findall(r"(\S+) ms", process.communicate()[0]))]
        assert len(times_ms) == 3 and times_ms == sorted(times_ms) and times_ms[1] < 50
