import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from box_sets import scenes, write_coco, write_yolo
from helpers import build_example, cli, invoke, made_up_table, refused, small_parent, write_folders
from PIL import Image

from densenas.core import DensenasError, load_model, load_space
from densenas.data.sets.boxes import overlaps
from densenas.search import SearchSettings, TrainSettings, classify, detect, fit_space, load_data
from densenas.search.outline import Length
from densenas.train.tasks.detection.task import Detection

SPACE = """
input_size = [48, 64]
channels = 3
classes = 2
max_jump = 1
tail_op = "neck_s8_d1"
tail_width = 16
ops = ["mbconv_k3_t2", "mbconv_k5_t2"]
fixed = [{ op = "conv_k3", width = 8, stride = 2 }]
blocks = [
    { width = 8, reduction = 4, stacking = 0 },
    { width = 16, reduction = 8, stacking = 1 },
    { width = 16, reduction = 16, stacking = 0 },
]
"""


@pytest.fixture(scope="module")
def searched_from_scratch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr("densenas.latency.tables.work._NEW_NETWORKS", (4, 4))
        torch.set_num_threads(1)
        write_yolo("set", scenes(96)), write_yolo("set", scenes(24, seed=1), "valid")
        Path("space.toml").write_text(SPACE)
        flags = "--space space.toml --input-size 48x64 --max-seconds 1 --train-batch-size 8"
        result = cli("run", "--data", "set", *flags.split(), "--search-epochs", 2, "--epochs", 30)
    return folder, result


@pytest.fixture
def result(searched_from_scratch, tmp_path):
    shutil.copytree(searched_from_scratch[0], tmp_path, dirs_exist_ok=True)
    return searched_from_scratch[1]


def test_a_run_finds_the_boxes_and_so_do_its_files(result):
    assert result["map50"] > 85
    assert result["exported_map50"] == pytest.approx(result["map50"], abs=0.5)
    assert result["train"]["threshold"] == load_model("run").threshold
    assert cli("search", "eval", "run/model.onnx")["map"] == pytest.approx(result["map"], abs=0.5)
    for flags, points in ((["--bgr"], 0.5), (["--precision", "int8", "--out", "run/8.onnx"], 5)):
        exported = cli("export", "onnx", *flags)
        assert exported["exported_map50"] == pytest.approx(result["map50"], abs=points)
    page = Path("run/report.html").read_text()
    assert all(
        text in page for text in ("has an mAP50 of", "<th>Precision</th>", "def examine(frame)")
    )
    assert "Precision" in invoke("search", "eval").stdout


def test_predict_and_the_examples_give_the_same_boxes_in_the_frames_own_pixels(result):
    pixels, boxes = [*scenes(2, seed=5)][1]
    Image.fromarray(pixels.repeat(5, 0).repeat(4, 1)).save("large.png")
    [answer] = cli("search", "predict", "run", "large.png", "--draw", "drawn")["predictions"]
    ours = np.array([box["xyxy"] for box in answer["boxes"]])
    assert (overlaps(np.array([b[1:] for b in boxes]) * [4, 5, 4, 5], ours).max(0) > 0.5).all()
    assert Image.open("drawn/large.png.boxes.jpg").size == (384, 360)
    cli("export", "litert", "--input", "uint8")
    commands = [[sys.executable, path] for path in Path("run").glob("*-example/detect*.py")]
    assert len(commands) == 2
    if program := build_example(Path("run/model-example"), "detect"):
        commands.append([program, "run/model.onnx"])
    for command in commands:
        said = subprocess.check_output([*command, "large.png"], text=True)
        rows = [line.split("\t") for line in said.splitlines() if not line.endswith("unknown")]
        assert said.endswith("unknown\n") == answer["unknown"]
        assert [row[1] for row in rows] == [box["label"] for box in answer["boxes"]]
        assert np.float32([row[3:] for row in rows]) == pytest.approx(ours, abs=0.2)


def test_other_images_are_scored_by_their_class_names_and_mistakes_are_listed(result):
    """Here red and blue have other numbers, and one box has no label."""
    write_coco("other", scenes(24, seed=2))
    content = json.loads((path := next(Path("other").glob("*/*.json"))).read_text())
    content["categories"].reverse(), content["annotations"].pop()
    path.write_text(json.dumps(content))
    scores = cli("search", "eval", "--data", "other", "--csv", "found.csv")
    assert scores["map50"] > 80
    rows = [*csv.DictReader(Path("found.csv").read_text("utf-8-sig").splitlines())]
    assert sum(row["outcome"] != "false" for row in rows) == sum(scores["boxes"].values()) == 39
    assert any(row["image"].endswith("023.png") and row["outcome"] == "false" for row in rows)
    assert "Too few are left" in refused("search", "eval", "--data", write_yolo("seen", scenes(30)))


def test_a_detector_goes_on_learning_and_the_report_draws_what_it_gets_wrong(result):
    write_yolo("more", scenes(30, seed=3)), write_yolo("more", scenes(24, seed=4), "valid")
    Path("more/valid/labels/shot001.txt").write_text("0 .5 .05 .1 .1")
    tuned = cli("search", "train", "--init", "run", "--data", "more", "--steps", 3, "--lr", 1e-4)
    assert tuned["map50"] > 70
    wrong = json.loads(Path("fine-tuned/mistakes.json").read_text())
    for kind in ("misses", "false_finds"):
        assert "valid/images/shot001.png" in [one["image"] for one in wrong[kind]]
    assert "The worst misses" in Path(cli("report", "fine-tuned")["path"]).read_text()


def test_classes_and_boxes_are_never_mixed_up(result):
    write_folders(Path("pets"), ("red", "blue"))
    assert "is a detector" in refused("search", "eval", "--data", "pets")
    assert "finds boxes" in refused("search", "train", "--init", "run", "--data", "pets")
    made_up_table(load_space("small")).save("plain.json")
    assert "is for classifiers" in refused(
        "search", "run", "--lut", "plain.json", "--data", "set", "--out", "b"
    )
    assert "Remove --crop" in refused(
        "search", "train", "--crop", 0.8, "--augment", "none", "--out", "c"
    )
    with pytest.raises(DensenasError, match="Call `detect`"):
        classify("run", "set")
    assert detect("run", "missing.png")[0].error


@pytest.mark.parametrize("share", [0.4, 1.5])
def test_a_classifier_becomes_a_detector_whether_it_is_pruned_or_fits_whole(share):
    write_yolo("set", scenes(60)), write_yolo("set", scenes(8, seed=1), "valid")
    space = fit_space(load_space(small_parent()), load_data("set")).at_sizes([(48, 64)])
    (table := made_up_table(space)).save("lut.json")
    whole_ms, length = table.total_ms(space.parent()), ["--search-epochs", 1, "--epochs", 1]
    flags = ["--lut", "lut.json", "--target-ms", share * whole_ms, "--augment", "photo", *length]
    found = cli("run", "--data", "set", *flags)
    assert found["predicted_ms"] <= share * whole_ms
    assert (
        (found["train"]["teacher_map50"] is None)
        == (found["supernet_map50"] is None)
        == (share > 1)
    )
    assert load_model("run").architecture.tail_op.startswith("neck")
    assert (
        cli("search", "derive", "--target-ms", 0.32 * whole_ms)["predicted_ms"] <= 0.32 * whole_ms
    )
    if share < 1:
        compared = cli("search", "compare", "--randoms", 0, "--steps", 2)["contenders"]
        assert [len(one["map50"]) for one in compared] == [1, 1, 1]


def test_a_pretrained_network_learns_boxes_without_a_search_and_its_run_finds_it_again():
    write_yolo("set", scenes(18)), write_yolo("set", scenes(6, seed=1), "valid")
    flags = ["--steps", 2, "--augment", "photo"]
    first = cli("search", "train", small_parent(), "--data", "set", "--input-size", 64, *flags)
    assert cli("search", "train", "run", *flags) == first
    assert load_model("run").architecture.finds_boxes


def test_on_a_cpu_the_parent_and_the_winner_take_smaller_batches():
    def seen(preset, settings, on_one_cpu):
        recipe = settings.resolved(None, None, preset, True, on_one_cpu, Detection.RECIPES)
        return recipe.batch_size, recipe.batch_size * Length.of(recipe, 800, 0).steps

    assert seen("distil", TrainSettings(), True) == (16, 38400)
    assert seen("pretrained", SearchSettings(), True) == (16, 38400)
    assert seen("distil", TrainSettings(), False) == (32, 76800)


def small_boxes():
    """Of 8 px, in frames of 400."""
    for number in range(12):
        pixels = np.random.default_rng(number).integers(0, 255, (400, 400, 3), np.uint8)
        Image.fromarray(pixels).save(f"{number}.bmp")
        Path(f"{number}.txt").write_text("0 .5 .5 .02 .02")
    return load_data(".")


def test_no_input_is_offered_in_which_the_small_boxes_vanish():
    space = fit_space(load_space(small_parent()), small_boxes())
    assert (space.sizes, space.finest_stride) == ([(256, 256), (320, 320), (384, 384)], 4)


def test_an_image_without_boxes_is_good_and_a_blank_one_never_passes(result):
    decided = cli("search", "train", "--epochs", 30, "--batch-size", 8, "--max-missed", 30)
    point = decided["inspection"]["operating_point"]
    assert point["defects"] > 0 and load_model("run").threshold == point["reject_from"]
    empty = sum(not boxes for _, boxes in scenes(24, seed=1))
    assert decided["inspection"]["good_images"] == empty > 0
    parts = decided["inspection"]["defective_images"]
    assert (decided["inspection"]["defects"], parts) == (2 * (24 - empty), 24 - empty)
    found = sum(decided["recall"][name] * count for name, count in decided["boxes"].items())
    assert decided["missed_percent"] == pytest.approx(100 - found / (2 * parts))
    page = Path(cli("report")["path"]).read_text()
    assert page.count("<h1") == 2 and "The limit of 30% missed is" in page
    Image.new("RGB", (96, 72), "white").save("blank.png")
    [blank, *others] = detect("run", ["blank.png", "set/valid/images"])
    assert blank.unknown and not blank.passes
    assert [one.passes for one in others] == [not (one.boxes or one.unknown) for one in others]
    cli("export", "onnx", "--force")
    command = [sys.executable, "run/model-example/detect.py", "blank.png"]
    assert subprocess.check_output(command, text=True).endswith("blank.png\tunknown\treject\n")
