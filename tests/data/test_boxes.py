import json
from pathlib import Path

import numpy as np
import pytest
import torch
from box_sets import (
    HEIGHT,
    WIDTH,
    WRITERS,
    in_pixels,
    labelme_file,
    scenes,
    write_coco,
    write_labelme,
    write_voc,
    write_yolo,
)
from helpers import AUTHORS, cli, invoke, needs_authors, refused, write_folders
from PIL import Image, ImageOps

from densenas.core.ops.primitives import Shape
from densenas.core.sources.model_header import plain_preprocessing
from densenas.data.batches.augmentation import Augmentation
from densenas.data.batches.decoder import Shard
from densenas.data.batches.loader import Loader
from densenas.data.released_splits import load_recorded
from densenas.search import ReadingSettings, load_data


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_boxes_and_the_splits_that_were_written(name):
    train, test = [*scenes()], [*scenes(6, seed=1)]
    WRITERS[name]("set", train), WRITERS[name]("set", test, "valid")
    data = load_data("set")
    assert (name in data.layout[0], data.warnings, data.test_held_out) == (True, (), False)
    assert sorted(data.class_names) == ["blue", "red"]
    for images, written in ((data.train, train), (data.test, test)):
        assert in_pixels(images, data.class_names) == [boxes for _, boxes in written]


def test_a_file_that_describes_a_set_may_be_named_and_a_coco_field_gives_groups():
    write_yolo("yolo", scenes()), write_coco("coco", scenes(40))
    assert load_data("yolo/data.yaml").record().content_fingerprint == (
        load_data("yolo").record().content_fingerprint
    )
    file = "coco/annotations/instances_train2017.json"
    data = load_data(file, ReadingSettings(group_column="part"))
    assert len(data.train) + len(data.test) == 40
    assert not {*(data.train.indices // 2)} & {*(data.test.indices // 2)}
    assert "no field 'lot'" in refused("data", "check", file, "--group-column", "lot")


def test_yolo_as_people_save_it():
    """Beside the images, from Windows, with a polygon, a confidence and a class called no."""
    for number, (pixels, _) in enumerate(scenes()):
        Image.fromarray(pixels).save(f"a.{number}.png")
    Path("a.0.txt").write_bytes(b"\xef\xbb\xbf0 0.5 0.5 0.5 0.5\r\n\r\n1.0\t.25 .25 .5 .5 0.9\r\n")
    Path("a.1.txt").write_text("1 0.25 0.5 0.5 0.25 0.75 0.5 0.5 0.75")
    Path("classes.txt").write_text("yes\nno\n")
    expected = [[("yes", 24, 18, 72, 54), ("no", 0, 0, 48, 36)], [("no", 24, 18, 72, 54)]]
    for _ in range(2):
        data = load_data(".")
        assert [*filter(None, in_pixels(data.unsplit, data.class_names))] == expected
        Path("data.yaml").write_text("path: /of/another\nnames:\n  0: yes\n  1: no\n")


def test_bad_labels_are_named_with_their_lines_and_never_become_background():
    write_yolo("set", scenes())
    lines = ["0 .5 .5 .2 .2", "0 .5 .5 0 .2", "7 .5 .5 .2 .2", "0 0,5 0,5 0,2 0,2", "0 40 40 9 9"]
    Path("set/train/labels/shot001.txt").write_text("\n".join(lines))
    Path("set/train/labels/shot002.txt").write_text("0 nan .5 .2 .2")
    Path("set/train/labels/gone.txt").write_text(lines[0])
    found = cli("data", "check", "set")
    assert sorted(text.removeprefix("train/labels/") for text in found["bad_labels"]) == [
        "gone.txt: its image is missing.",
        "shot001.txt, line 2: it has no area.",
        "shot001.txt, line 3: there is no class number 7.",
        "shot001.txt, line 4: it is not a class number and coordinates, with spaces and decimal "
        "points.",
        "shot001.txt, line 5: its values are not shares of the image, from 0 to 1.",
        "shot002.txt, line 1: its coordinates are missing, or are not pairs of numbers.",
    ]
    assert (found["train_images"] + found["test_images"], found["background_images"]) == (11, 2)
    assert found["boxes"] == 17 == sum(small for small, _, _ in found["box_sizes"].values())
    assert "line 2: it has no area" in invoke("data", "check", "set").stdout


def test_the_other_formats_name_their_lines_too():
    write_voc("voc", scenes()), write_coco("coco", scenes()), write_labelme("me", scenes())
    (path := Path("voc/Annotations/train001.xml")).write_text(
        path.read_text().replace("<ymax>", "<ymax>x", 1)
    )
    Path("voc/Annotations/train002.xml").write_text("<annotation><object>")
    broken, wordy = load_data("voc").bad_labels
    assert wordy.startswith("Annotations/train001.xml, line 2 (its box 1): its coordinates")
    assert "train002.xml is not valid XML" in broken
    assert len(load_data("voc").unsplit) == 11

    content = json.loads((path := Path("coco/annotations/instances_train2017.json")).read_text())
    content["annotations"][3]["bbox"][0] = 500
    path.write_text(json.dumps(content, indent=1))
    [said] = load_data("coco").bad_labels
    line = int(said.split()[2])
    assert "(its box 4): it lies outside" in said
    assert "500" in path.read_text().splitlines()[line + 2]

    labelme_file(
        Path("me/train/shot001.png"), [{"label": "red", "points": [[5, 5], [9, 9]]}], (9, 30)
    )
    assert "is for an image of 9x30" in load_data("me").bad_labels[0]


@pytest.mark.parametrize("turn", range(1, 9))
@pytest.mark.parametrize("drawn_upright", [True, False])
def test_boxes_lie_on_their_objects_however_the_camera_was_held(turn, drawn_upright):
    write_labelme("set", scenes())
    stored = Image.new("RGB", (WIDTH, HEIGHT))
    stored.paste("white", (10, 5, 40, 25))
    (exif := Image.Exif())[0x0112] = turn
    stored.save(path := Path("set/train/a.png"), exif=exif)
    upright = ImageOps.exif_transpose(Image.open(path))
    # Only a size that is stated can tell that a tool ignored the orientation.
    shown = upright if drawn_upright or turn < 5 else stored
    points = np.reshape(shown.getbbox(), (2, 2)).tolist()
    labelme_file(path, [{"label": "red", "points": points}], shown.size)
    data = load_data("set")
    assert in_pixels(data.unsplit, data.class_names, upright.size)[0] == [
        ("red", *upright.getbbox())
    ]


def box_loader(found, size, kind="photo"):
    images, how = load_data(write_yolo("set", found)).train, plain_preprocessing(Shape(3, *size))
    return Loader(images, how, Shard(torch.device("cpu")), Augmentation(kind, "both", True))


@pytest.mark.parametrize("size", [(64, 80), (288, 384)])
@pytest.mark.parametrize("kind", ["none", "light", "photo", "paper"])
def test_boxes_follow_every_augmentation(kind, size):
    loader = box_loader(scenes(24, sides_px=(12, 20)), size, kind)
    pixels, labels = next(loader.shuffled(48, 0))
    (height, width), covered, blur = pixels.shape[2:], 0, 2 + size[1] // 96
    for image, boxes in zip(pixels, labels, strict=True):
        colour = (image[0] - image[2]) / 2  # Over 1 where it is red, and under -1 where it is blue.
        for label, *corners in (
            boxes[:, :5] * torch.tensor([1, width, height, width, height])
        ).tolist():
            left, top, right, bottom = map(round, corners)
            inner = colour[top + blur : max(bottom - blur, 0), left + blur : max(right - blur, 0)]
            assert label < 0 or (inner * (1 - 2 * label) > 1).all()
            covered += (right - left) * (bottom - top)
    painted = ((pixels[:, 0] - pixels[:, 2]).abs() > 1.6).sum()
    assert 0.8 < covered / painted < 1.05  # Slivers at an edge are no boxes.
    assert torch.equal(labels, next(loader.shuffled(48, 0))[1])


def test_crops_are_aimed_at_boxes_and_most_of_all_at_the_rare_ones():
    found = [
        (pixels, [("red" if number % 8 == 1 else "blue", *box[1:]) for box in boxes[:1]])
        for number, (pixels, boxes) in enumerate(scenes(48, sides_px=(8, 12)))
    ]
    loader = box_loader(found, (288, 384))
    pixels, labels = next(loader.shuffled(400, 0))
    assert pixels.shape[2:] == (96, 96)  # A twelfth of the frame.
    assert (labels[:, 0, 0] >= 0).float().mean() > 0.65
    shown = np.bincount(labels[..., 0][labels[..., 0] >= 0].long())
    red, blue = shown / loader.images.class_counts(2)
    assert red > 1.5 * blue


def test_boxes_that_fill_much_of_the_frame_are_not_cut_up():
    labels = next(box_loader(scenes(24, sides_px=(40, 47)), (288, 384)).shuffled(24, 0))[1]
    assert labels.shape[1] == 2


@pytest.mark.parametrize("start", [0, 9, 17, 19])
def test_a_training_ends_on_larger_crops_wherever_it_is_continued(start):
    loader = box_loader(scenes(24, sides_px=(8, 12)), (192, 192))
    whole, rest = ([y for _, y in loader.for_training(4, 0, 20, step)] for step in (0, start))
    sides = [x.shape[2] for x, _ in loader.for_training(4, 0, 20)]
    assert sides == [96] * 17 + [192] * 3
    assert all(torch.equal(a, b) for a, b in zip(whole[start:], rest, strict=True))


def test_class_folders_with_boxes_beside_their_images_are_two_readings():
    write_folders(Path("pets"), size=(HEIGHT, WIDTH))
    for path in Path("pets/cat").iterdir():
        labelme_file(path, [{"label": "ear", "points": [[5, 5], [30, 30]]}])
    assert "--labels boxes or --labels classes" in refused("data", "check", "pets")
    assert cli("data", "check", "pets", "--labels", "classes")["class_names"] == ["cat", "dog"]
    stored = load_data("pets", ReadingSettings(labels="classes")).record()
    earlier = stored.replace(reading=ReadingSettings(), readers=1)
    assert load_recorded(earlier).record() == earlier
    assert cli("data", "check", "pets", "--labels", "boxes")["boxes"] == 12
    assert "holds no boxes" in refused(
        "data", "check", write_folders(Path("b")), "--labels", "boxes"
    )


def test_a_moved_box_is_other_data():
    before = load_data(write_yolo("set", scenes())).record()
    (path := Path("set/train/labels/shot001.txt")).write_text(
        f"{path.read_text().strip()}1\n0 .5 .5 .1 .1"
    )
    assert "fingerprint" in before.changes(load_data("set").record())


@needs_authors
def test_real_sets_have_their_authors_counts():
    blood, screws = (load_data(AUTHORS / name) for name in ("blood", "screws"))
    assert (len(blood.train), len(blood.test), len(blood.bad_labels)) == (292, 72, 2)
    assert sum(map(bool, map(len, screws.unsplit.each))) == 162
    assert (blood.train.finest_stride, screws.train.finest_stride) == (8, 4)
