"""From a teacher and images or videos without labels to labels, and to a run."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from box_sets import scenes
from helpers import cli, invoke, made_up_table, refused, tiny_space, write_folders
from onnx import TensorProto, helper, numpy_helper, save
from PIL import Image

from densenas.core.ops.primitives import Shape
from densenas.core.sources.model_header import plain_preprocessing
from densenas.data.batches.augmentation import Augmentation
from densenas.data.batches.box_decoder import BoxDecoder
from densenas.label import frames, label, teaching, with_unlabelled
from densenas.label.files import Found, LabelledFrame
from densenas.search import load_data

SIDE = 96


def red_finder(path="red.onnx", score=0.9):
    """A YOLOv8 that gives a box of 16 px wherever a cell of 8 px is red, and a cow of 0.4."""
    cells = [(x, y, s) for s in (8, 16, 32) for y in range(SIDE // s) for x in range(SIDE // s)]
    boxes = np.float32([[(x + 0.5) * s, (y + 0.5) * s, 16, 16] for x, y, s in cells]).T[None]
    cows = np.zeros((1, 1, len(cells)), np.float32)
    cows[..., 3 * 12 + 1] = 0.4
    constants = {
        "boxes": boxes,
        "cows": cows,
        "redness": np.float32([1, -1, 0]).reshape(1, 3, 1, 1) * np.ones((8, 8), np.float32) / 64,
        "row": np.array([1, 1, -1]),
        "coarse": np.zeros((1, 1, len(cells) - 144), np.float32),
        "most": np.float32(0.8),
        "score": np.float32(score),
    }
    node = helper.make_node
    nodes = [
        node("Conv", ["images", "redness"], ["red"], strides=[8, 8]),
        node("Greater", ["red", "most"], ["is_red"]),
        node("Cast", ["is_red"], ["ones"], to=TensorProto.FLOAT),
        node("Mul", ["ones", "score"], ["scores"]),
        node("Reshape", ["scores", "row"], ["fine"]),
        node("Concat", ["fine", "coarse"], ["reds"], axis=2),
        node("Concat", ["boxes", "reds", "cows"], ["out"], axis=1),
    ]
    ends = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)]
        for name, shape in (("images", [1, 3, SIDE, SIDE]), ("out", [1, 6, len(cells)]))
    )
    tensors = [numpy_helper.from_array(np.asarray(v), k) for k, v in constants.items()]
    graph = helper.make_graph(nodes, "red", *ends, tensors)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    helper.set_model_props(model, {"names": "{0: 'dot', 1: 'cow'}", "license": "<i>MIT</i>"})
    save(model, path)
    return path


def dotted(number):
    """The dot is in another cell of 8 px in each frame, and the background changes too."""
    rng = np.random.default_rng(number)
    pixels = np.kron(rng.integers(0, 90, (12, 12, 1)), np.ones((8, 8, 3))).astype(np.uint8)
    left, top = 8 * rng.integers(2, 11, 2)
    pixels[top - 2 : top + 10, left - 2 : left + 10] = 255, 0, 0
    return pixels, (left - 4, top - 4, left + 12, top + 12)


def write_video(path, pictures, fps=10):
    video = None
    for pixels in pictures:
        size, codec = pixels.shape[1::-1], cv2.VideoWriter_fourcc(*"MJPG")
        video = video or cv2.VideoWriter(str(path), codec, fps, size)
        video.write(np.ascontiguousarray(pixels[..., ::-1]))
    video.release()
    return path


@pytest.fixture
def video():
    return write_video("camera.avi", (dotted(n)[0] for n in range(80)))


def coco(split):
    return json.loads(Path(f"labels/annotations/instances_{split}.json").read_text())


def test_a_video_gives_the_teachers_boxes_split_by_time_with_a_gap(video):
    result = cli("label", video, "--teacher", red_finder(), "--keep", "Dot")
    assert result["counts"] == {"dot": result["images"]} and result["test_images"] == 12
    numbers = {}
    for split in ("train", "test"):
        content = coco(split)
        numbers[split] = [int(image["file_name"][-11:-4]) for image in content["images"]]
        for number, box in zip(numbers[split], content["annotations"], strict=True):
            assert (box["bbox"], box["score"]) == ([*dotted(number)[1][:2], 16, 16], 0.9)
    assert numbers["test"] == [*range(68, 80)] and numbers["train"] == [*range(65)]
    data = load_data("labels")
    assert (len(data.train), len(data.test), data.scored_against) == (65, 12, "teacher")
    assert not data.warnings and data.train.rows_of(0)[0, 5] == pytest.approx(0.9)


def test_corrected_labels_are_a_persons_and_a_doubted_box_counts_neither_way(video):
    label(video, teacher := red_finder())
    scores = cli("search", "eval", teacher, "--data", "labels")
    assert scores["boxes"] == {"dot": 12, "cow": 0} and scores["map50"] == 100
    assert "Agreement" in invoke("search", "eval", teacher, "--data", "labels").stdout
    content = coco("test")
    for box in content["annotations"]:
        del box["score"]
    Path("labels/annotations/instances_test.json").write_text(json.dumps(content))
    assert cli("search", "eval", teacher, "--data", "labels")["scored_against"] == "labels"


def test_labelling_continues_after_a_kill_and_never_loses_other_labels(video, monkeypatch):
    real, seen = teaching._labelled, []

    def counted(*arguments):
        seen.append(arguments[1])
        if len(seen) == 30:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(teaching, "_labelled", counted)
    with pytest.raises(KeyboardInterrupt):
        label(video, red_finder())
    with Path("labels/.answers.jsonl").open("a") as answers:
        answers.write('{"frame": {"pa')
    first = label(video, "red.onnx")
    assert label(video, "red.onnx") == first and len(seen) == 80 + 1
    written = coco("train")
    assert label(video, "red.onnx", "whole").counts == first.counts
    assert "or use --force" in refused("label", video, "--teacher", red_finder(score=0.8))
    label(video, "red.onnx", force=True)
    [kept] = Path("labels").glob(".earlier-*/annotations/instances_train.json")
    assert json.loads(kept.read_text()) == written != coco("train")
    assert "holds other files" in refused("label", video, "--teacher", "red.onnx", "--out", ".")


def test_the_test_frames_are_the_last_that_show_something():
    empty = [np.where(dotted(n)[0] == (255, 0, 0), 0, dotted(n)[0]) for n in range(100, 140)]
    pictures = [*(dotted(n)[0] for n in range(60)), *(each.astype(np.uint8) for each in empty)]
    label(write_video("camera.avi", pictures), red_finder(), keep=["dot"])
    train, test = (
        [int(image["file_name"][-11:-4]) for image in coco(split)["images"]]
        for split in ("train", "test")
    )
    assert len(test) == 15 and len(coco("test")["annotations"]) >= 4
    assert min(abs(a - b) for a in train for b in test) == 5 and max(train) == 99
    assert len([*Path("labels").rglob("*.jpg")]) == len(train) + len(test)


def test_classes_are_merged_and_their_boxes_with_them():
    boxes = [("car", 0.6, 0), ("bus", 0.9, 1), ("car", 0.7, 50), ("dog", 0.8, 0), ("cat", 0.9, 80)]
    found = [Found(label=name, score=score, xyxy=(x, 0, x + 20, 20)) for name, score, x in boxes]
    one = LabelledFrame(frame=frames.Frame(path="a.png"), found=found)
    model = SimpleNamespace(class_names=("car", "bus", "dog", "cat"))
    classes = teaching._kept_classes("it", model, ["vehicle = Car + bus", "dog"])
    kept = [(each.label, each.score) for each in teaching._kept(one, classes).found]
    assert kept == [("vehicle", 0.9), ("vehicle", 0.7), ("dog", 0.8)]


def test_mistakes_are_named(video):
    flags = ["--teacher", red_finder()]
    assert "--keep cow=cow+dot" in refused("run", "--data", video, *flags, "--keep", "cow")
    assert "no class 'cat'. It knows 'dot'" in refused("label", video, *flags, "--keep", "cat")
    Image.new("RGB", (9, 9)).save("black.png")
    assert "finds too little" in refused("label", "black.png", *flags, "--keep", "dot")
    assert "a video without labels" in refused("run", "--data", video)
    assert "cannot be promised" in refused("run", "--data", video, *flags, "--max-missed", 5)
    Path("empty.mp4").write_bytes(b"")
    assert "damaged" in refused("label", "empty.mp4", *flags, "--out", "other")


@pytest.mark.parametrize("seed", range(3))
def test_few_frames_are_kept_of_a_still_scene_and_a_rare_event_among_them(seed):
    rng, chooser, held = np.random.default_rng(seed), frames.DiverseFrames(10), {}
    scene, rare = rng.integers(60, 120, (72, 96, 3)), int(rng.integers(300))
    for number in range(300):
        # The light drifts, the sensor is noisy, and one corner flickers.
        pixels = scene + number / 5 + rng.normal(0, 2, scene.shape)
        pixels[:6, :6] += rng.integers(0, 40, 3)
        pixels[40:46, 50:56] += 70 * (number == rare)
        place, freed = chooser.offer(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)))
        held |= {} if place is None else {place: number}
        held.pop(freed, None)
        assert len(held) <= 10
    assert rare in held.values()


@pytest.mark.parametrize("keep", ["dot", "spot=dot"])
def test_a_run_on_a_video_never_calls_its_agreement_accuracy(video, keep):
    space = tiny_space(channels=3, input_size=48).for_boxes(2).adapt(classes=1)
    made_up_table(space).save("lut.json")
    flags = ["--teacher", red_finder(), "--keep", keep, "--lut", "lut.json", "--augment", "photo"]
    flags += ["--search-epochs", 1, "--epochs", 1]
    result = cli("run", "--data", video, *flags)
    assert result["scored_against"] == "teacher" and "no accuracy" in "".join(result["warnings"])
    printed = invoke("run", "--data", video, *flags).stdout
    assert "Agreement" in printed and "Accuracy" not in printed
    page = Path("run/report.html").read_text()
    assert "Its accuracy is unknown" in page and "licence is &lt;i&gt;MIT" in page
    assert f"--keep {keep}" in page and ">Accuracy<" not in page
    assert cli("search", "eval")["scored_against"] == "teacher"
    Image.fromarray(next(scenes())[0]).save("a.png")
    ours, theirs = (cli("search", "predict", model, "a.png") for model in ("run", "run/model.onnx"))
    assert ours["predictions"][0]["unknown"] == theirs["predictions"][0]["unknown"]


def test_a_classifier_gives_a_sheet_whose_names_stay_text():
    write_folders(Path("pets"), ("=cat", "dog"), each=20)
    tiny_space(channels=3).architecture([(2, ["mbconv_k3_t1"])]).save("arch.json")
    cli("search", "train", "arch.json", "--data", "pets", "--steps", 40, "--augment", "none")
    write_folders(Path("new"), ("=cat", "dog"), seed=1)
    shutil.copy("arch.json", "new/dog/broken.png")
    result = cli("label", "new", "--teacher", "run")
    assert result["counts"] == {"=cat": 12, "dog": 12}
    assert '"\'=cat"' in Path("labels/labels.csv").read_text("utf-8-sig")
    data = load_data("labels")
    assert (data.class_names, data.scored_against, data.warnings) == (
        ("=cat", "dog"),
        "teacher",
        (),
    )
    answers = cli("search", "predict", "run", "new/dog/00.png")["predictions"]
    path = cli("export", "onnx", "--input", "uint8")["path"]
    [exported] = cli("search", "predict", path, "new/dog/00.png")["predictions"]
    assert exported["probabilities"] == pytest.approx(answers[0]["probabilities"], abs=1e-3)


def test_a_teacher_adds_boxes_of_the_users_classes_from_a_video(video):
    for split, numbers in (("train", range(100, 110)), ("test", range(25))):
        Path("own", split).mkdir(parents=True)
        for number in numbers:
            pixels, (left, top, *_) = dotted(number)
            Image.fromarray(pixels).save(f"own/{split}/{number}.png")
            row = f"0 {(left + 8) / SIDE} {(top + 8) / SIDE} {16 / SIDE} {16 / SIDE}"
            Path(f"own/{split}/{number}.txt").write_text(row)
    Path("own/classes.txt").write_text("Dot")
    data = with_unlabelled("own", video, teacher=red_finder())
    # The video's first 25 frames are the test images.
    assert (len(data.train), len(data.test), data.class_names) == (10 + 55, 25, ("Dot",))
    assert data.scored_against == "labels" and len(data.train.all_boxes) == 65


def test_a_teachers_doubt_is_taught_more_strongly_than_it_is_scored(video):
    label(video, red_finder())
    images = load_data("labels").train
    how = plain_preprocessing(Shape(3, SIDE, SIDE))
    decoder = BoxDecoder(images, how, Augmentation("none", "none"), False)
    taught, scored = (
        decoder._example(0, rng, False)[1] for rng in (np.random.default_rng(0), None)
    )
    assert sorted(scored[:, 5]) == pytest.approx([0.4, 0.9])
    assert sorted(taught[:, 5]) == pytest.approx([(0.4 / 0.6) ** 3, 1])
