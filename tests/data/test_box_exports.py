"""Exports as real tools write them. Each is read rightly, or refused with its cause."""

import json
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from box_sets import (
    HEIGHT,
    NAMES,
    WIDTH,
    scenes,
    write_coco,
    write_labelme,
    write_versions,
    write_voc,
    write_yolo,
)
from helpers import AUTHORS, refused
from PIL import Image

from densenas.core import DensenasError
from densenas.data.readers.boxes import base
from densenas.data.readers.boxes.export import Export
from densenas.search import ReadingSettings, load_data

SCRIPT = AUTHORS.parent / "layouts/make_exports.py"
SHARED = runpy.run_path(str(SCRIPT)) if SCRIPT.exists() else {"RIGHT": {}}


def painted(data, colours):
    """Checks that each box lies on its colour. Gives the number of boxes of each image."""
    counts = []
    for images in (data.train, data.test):
        for index, boxes in zip(images.indices, images.each, strict=True):
            pixels = np.asarray(images.store.open(index).convert("RGB")).astype(int)
            for label, *corners in boxes:
                near = np.abs(pixels - colours[data.class_names[int(label)]]).max(2) < 60
                left, top, right, bottom = np.multiply(corners, pixels.shape[1::-1] * 2).round()
                inside = near[int(top) : int(bottom), int(left) : int(right)]
                around = near[max(int(top) - 2, 0) : int(bottom) + 2, int(left) : int(right)]
                assert inside.mean() > 0.85 and around.sum() < 1.1 * inside.size
            counts.append(len(boxes))
    return counts


@pytest.mark.parametrize("name", SHARED["RIGHT"])
def test_the_shared_exports(name):
    right = SHARED["RIGHT"][name]
    SHARED["WRITERS"][name](Path("set"))
    try:
        data = load_data(Path("set", right.get("give", "")))
    except DensenasError as error:
        assert any(word in str(error) for word in right.get("or_refusal", ())), error
        return
    counts = painted(data, {"bolt": (255, 0, 0), "nut": (0, 0, 255)})
    assert (len(counts), counts.count(0)) == (right["images"], right.get("background", 0))
    boxes = data.train.class_counts(2) + data.test.class_counts(2)
    assert dict(zip(data.class_names, boxes, strict=True)) == right["boxes"]
    assert "test" not in right or (len(data.test), data.test_held_out) == (right["test"], False)
    assert "groups" not in right or not set.intersection(*photos(data, right["groups"]))


def photos(data, pattern):
    return [
        {re.search(pattern, side.store.title(n))[1] for n in side.indices}
        for side in (data.train, data.test)
    ]


def put(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        Image.fromarray(content).save(path)
    else:
        Path(path).write_text(content if isinstance(content, str) else json.dumps(content))


def yolo_text(boxes):
    return "".join(
        f"{NAMES.index(n)} {(x + r) / 2 / WIDTH} {(y + b) / 2 / HEIGHT} "
        f"{(r - x) / WIDTH} {(b - y) / HEIGHT}\n"
        for n, x, y, r, b in boxes
    )


def coco(listed):
    """From each file's name and its boxes."""
    rows = [(n, box) for n, boxes in enumerate(listed.values()) for box in boxes]
    return {
        "images": [{"id": n, "file_name": name} for n, name in enumerate(listed)],
        "categories": [{"id": n, "name": name} for n, name in enumerate(NAMES)],
        "annotations": [
            {"image_id": n, "category_id": NAMES.index(name), "bbox": [x, y, r - x, b - y]}
            for n, (name, x, y, r, b) in rows
        ],
    }


def read(path="set", **settings):
    data = load_data(path, ReadingSettings(**settings))
    return painted(data, {"red": (255, 0, 0), "blue": (0, 0, 255)})


def days():
    """Three folders that each count their frames from 0. Each day's first has no box."""
    return [(n // 6, n % 6, *scene) for n, scene in enumerate(scenes(18))]


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("images/{d}/{n}.png", "labels/{d}/{n}.txt"),
        ("{d}/JPEGImages/{n}.png", "{d}/YOLO_labels/{n}.txt"),
        ("day{d}_images/{n}.png", "day{d}_labels/{n}.txt"),
        ("{d}/{n}.png", "{d}/labels/{n}.txt"),
        ("{d}/pictures/{n}.PNG", "{d}/labels/{n}.png.txt"),
        ("{d}/images/kind{n}/x{n}.png", "{d}/labels/x{n}.txt"),
        ("labelled/1/{d}/{n}.png", "labelled/1/{d}/{n}.txt"),
    ],
)
def test_a_label_goes_to_the_image_at_its_own_path_or_to_none(image, label):
    put("set/classes.txt", "red\nblue\n")
    for d, n, pixels, boxes in days():
        put(f"set/{label.format(d=d, n=n)}", yolo_text(boxes))
        if (d, n) != (1, 2):
            put(f"set/{image.format(d=d, n=n)}", pixels)
    counts = read(labels="boxes")
    assert (len(counts), sum(counts)) == (17, 28)
    [said] = load_data("set", ReadingSettings(labels="boxes")).bad_labels
    assert said == f"{label.format(d=1, n=2)}: its image is missing."


@pytest.mark.parametrize(
    ("image", "file", "stated"),
    [
        ("images/day{d}/{n}.png", "labels.json", "day{d}/{n}.png"),
        ("images/day{d}/{n}.png", "annotations/all.json", "C:\\data\\images\\day{d}\\{n}.png"),
        ("day{d}/{n}.png", "annotations/day{d}.json", "{n}.png"),
        ("{d}/images/{n}.png", "{d}/annotations/instances.json", "{n}.png"),
        ("{d}/images/{n}.png", "{d}/result.json", "/srv/upload/7/{n}.jpg"),
        ("{d}/{n}.png", "{d}/_annotations.coco.json", "{n}.png"),
    ],
)
def test_a_listed_name_goes_to_the_image_in_its_own_folder_or_to_none(image, file, stated):
    files = {}
    for d, n, pixels, boxes in days():
        files.setdefault(file.format(d=d), {})[stated.format(d=d, n=n)] = boxes
        if (d, n) != (1, 2):
            put(f"set/{image.format(d=d, n=n)}", pixels)
    for name, listed in files.items():
        put(f"set/{name}", coco(listed))
    counts = read()
    assert (len(counts), sum(counts), len(load_data("set").bad_labels)) == (17, 28, 1)


def test_a_name_that_fits_several_images_is_refused_with_all_of_them():
    for d, n, pixels, _ in days():
        put(f"set/{'abc'[d]}/{n}.png", pixels)
    put("set/labels.json", coco({f"{n}.png": boxes for d, n, _, boxes in days() if d == 1}))
    assert "any of 'a/0.png', 'b/0.png', 'c/0.png'" in refused("data", "check", "set")


def test_two_sources_are_merged_where_they_agree_or_label_other_images():
    write_yolo("set", scenes())
    listed = {f"shot{n:03}.png": boxes for n, (_, boxes) in enumerate(scenes())}
    put("set/train/coco.json", coco(listed))
    assert sum(read()) == 20
    Path("set/train/labels/shot001.txt").unlink()
    assert sum(read()) == 20
    put("set/train/coco.json", coco(listed | {"shot002.png": listed["shot003.png"]}))
    said = refused("data", "check", "set")
    assert all(name in said for name in ("labels/shot002.txt", "coco.json", "different boxes"))
    assert sum(read("set/data.yaml")) == 18


@pytest.mark.parametrize(("folder", "images"), [("to-label", 12), ("good", 14)])
def test_a_folder_without_labels_is_background_only_if_its_name_says_so(folder, images, caplog):
    write_labelme("set", scenes(), "bad")
    for number in range(2):
        put(f"set/{folder}/{number}.png", next(scenes(1, seed=number + 7))[0])
    assert len(load_data("set", ReadingSettings(labels="boxes")).unsplit) == images
    assert ("2 images in 'to-label' have no labels" in caplog.text) == (images == 12)


def test_an_image_with_only_a_crowd_is_no_background_and_no_good_part():
    content = coco({f"{n}.png": boxes for n, (_, boxes) in enumerate(scenes())})
    content["annotations"].append({"image_id": 0, "category_id": 1, "bbox": [0, 0, 48, 36]})
    content["annotations"][-1]["iscrowd"] = 1
    put("set/labels.json", content)
    for number, (pixels, _) in enumerate(scenes()):
        put(f"set/{number}.png", pixels)
    images = load_data("set").with_classes_of(["blue"]).unsplit
    assert images.census(NAMES)["background_images"] == 1
    assert images.crowds[0].tolist() == [[0, 0, 0, 0.5, 0.5]]
    assert 0 in images.showing(np.array([0])).indices


def test_versions_of_a_photo_stay_together_also_across_the_exports_own_splits():
    write_versions("set", scenes(24))
    for path in [*Path("set/train").glob("*/*[13579bdf].*")][::1]:
        (target := Path("set/valid", path.parent.name)).mkdir(parents=True, exist_ok=True)
        path.rename(target / path.name)
    data = load_data("set")
    assert data.test_held_out and not set.intersection(*photos(data, r"(shot\d+)_"))
    assert data.train.group_count <= len(data.train) / 2


@pytest.mark.parametrize(
    ("header", "cells", "gap"),
    [
        ("image,label,x1,y1,x2,y2", lambda x, y, r, b: (x, y, r, b), ","),
        ("Datei;Class;XMin;YMin;XMax;YMax", lambda *box: [f"{v},0" for v in box], ";"),
        ("image_name,label_name,bbox_x,bbox_y,bbox_width,bbox_height", None, ","),
        (
            "file,class,x_center,y_center,w,h",
            lambda x, y, r, b: ((x + r) / 192, (y + b) / 144, (r - x) / 96, (b - y) / 72),
            ",",
        ),
    ],
)
def test_a_sheet_of_boxes_in_its_common_spellings(header, cells, gap):
    rows, cells = ["Boxes of line 3", header.replace("Datei", "File name")], cells
    cells = cells or (lambda x, y, r, b: (x, y, r - x, b - y))
    for d, n, pixels, boxes in days():
        put(f"set/camera{d}/{n}.png", pixels)
        own = [(name, *cells(*box)) for name, *box in boxes] or [("",) * 5]
        rows += [gap.join(map(str, (f"camera{d}/{n}.png", *row))) for row in own]
    Path("set/boxes.csv").write_text("\r\n".join(rows), "utf-8-sig")
    for path in ("set", "set/boxes.csv"):
        counts = read(path)
        assert (len(counts), sum(counts)) == (18, 30)


def test_cvats_shapes_become_the_boxes_around_them():
    shapes = (
        '<box label="a" xtl="30" ytl="10" xbr="50" ybr="50" rotation="90"/>'
        '<ellipse label="b" cx="40" cy="30" rx="10" ry="20" rotation="90"/>'
        '<mask label="c" rle="0, 800" left="20" top="20" width="40" height="20"/>'
        '<polygon label="d" points="20,40;40,20;60,40"/><tag label="e"/>'
    )
    images = [f'<image name="{n}.png" subset="{("Train", "Test")[n % 2]}">' for n in range(12)]
    put("set/annotations.xml", f"<annotations>{''.join(f'{i}{shapes}</image>' for i in images)}")
    for number, (pixels, _) in enumerate(scenes()):
        put(f"set/images/{number}.png", pixels)
    assert "annotations.xml is not valid XML" in refused("data", "check", "set")
    put("set/annotations.xml", Path("set/annotations.xml").read_text() + "</annotations>")
    data = load_data("set")
    assert (data.class_names, len(data.test)) == (("a", "b", "c", "d"), 6)
    pixels = data.test.all_boxes[:, 1:] * [WIDTH, HEIGHT, WIDTH, HEIGHT]
    assert pixels == pytest.approx(np.tile([20, 20, 60, 40], (24, 1)), abs=1e-3)


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("a/0.txt", "Car 0.0 0 -1.5 5.0 6.0 30.0 40.0 1 1 3 1 1 9 -1.5", "KITTI"),
        ("a/0.txt", "gsd:1\n5 5 30 5 30 40 5 40 plane 0", "DOTA"),
        ("x.txt", "a/0.png 5,5,30,40,0", "Keras"),
        ("x.json", [{"label": [{"x": 5, "rectanglelabels": ["a"]}]}], "Label Studio"),
        ("x.json", {"0.png": {"regions": [{"shape_attributes": {}}]}}, "VIA"),
        ("metadata.jsonl", {"file_name": "a/0.png", "objects": {"bbox": []}}, "its own"),
        ("x.xml", '<annotations><track id="0">\n<box frame="0"/>', "for video"),
        ("x.csv", "a/0.png,5,5,30,40,cat", "without headings"),
        ("x.csv", "image_id,bbox\na/0.png,[1 2 3 4]", "one cell"),
        ("x.csv", "file,class,x,y,w,h\na/0.png,cat,5,5,9,9", "corner or its centre"),
        ("x.json", '{"images": [{"file_name": "a/0.png"}', "cut off"),
    ],
)
def test_boxes_that_are_not_read_never_give_a_classifier_of_their_folders(file, content, words):
    for d, n, pixels, _ in days():
        put(f"set/{'abc'[d]}/{n}.png", pixels)
    put(f"set/{file}", content)
    assert words in refused("data", "check", "set")
    assert load_data("set", ReadingSettings(labels="classes")).class_names == ("a", "b", "c")


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        (lambda x, y: f" {x} {y} {x + 0.01} {y}", "kpt_shape"),
        (lambda x, y: f" {x} {y} 0.93 {x} {y} 0.71", "kpt_shape"),
        (lambda x, y: " -1.21", "an angle"),
    ],
)
def test_rows_that_may_mean_two_things_are_refused(ending, words):
    for path in Path(write_yolo("set", scenes())).glob("*/labels/*"):
        lines = path.read_text().splitlines()
        path.write_text("\n".join(row + ending(*map(float, row.split()[1:3])) for row in lines))
    assert words in refused("data", "check", "set")


def test_turned_boxes_by_their_corners_are_not_taken_for_key_points():
    write_yolo("set", scenes())
    for number, (_, boxes) in enumerate(scenes()):
        corners = [(NAMES.index(n), [x, y, r, y, r, b, x, b]) for n, x, y, r, b in boxes]
        rows = [[n, *np.divide(points, [WIDTH, HEIGHT] * 4)] for n, points in corners]
        put(f"set/train/labels/shot{number:03}.txt", "\n".join(" ".join(map(str, r)) for r in rows))
    assert sum(read()) == 20


def test_corners_in_the_place_of_cocos_width_and_height_are_refused():
    content = json.loads(
        (path := next(Path(write_coco("set", scenes())).glob("*/*.json"))).read_text()
    )
    for one in content["annotations"]:
        one["bbox"][2:] = np.add(one["bbox"][:2], one["bbox"][2:]).tolist()
    put(path, content)
    assert "as two corners" in refused("data", "check", "set")


@pytest.mark.parametrize(
    ("write", "pattern", "mark"),
    [
        (write_yolo, "*1.txt", "\n"),
        (write_voc, "*1.xml", "</object>"),
        (write_coco, "*.json", '"image_id"'),
    ],
)
def test_a_file_past_a_limit_is_refused_before_it_is_parsed(write, pattern, mark, monkeypatch):
    monkeypatch.setattr(base, "MOST_BOXES_IN_FILE", 5000)
    path = next(Path(write("set", scenes())).rglob(pattern))
    path.write_text(path.read_text() + mark * 5001)
    assert "limit of 5,000 boxes" in refused("data", "check", "set")
    with path.open("ab") as stream:
        stream.truncate(2**30)  # It takes no room on the disk.
    monkeypatch.setattr("densenas.data.readers.boxes.MAX_SET_BYTES", 2**16)
    assert re.search(r"over the limit of \d+ MB", refused("data", "check", "set"))


@pytest.mark.parametrize("in_one_file", [False, True])
def test_the_work_grows_linearly_where_folders_repeat_their_names(in_one_file, monkeypatch):
    """It is counted in lookups, since a clock would depend on the machine."""
    real, lookups = Export._called, []
    monkeypatch.setattr(Export, "_called", lambda *given: lookups.append(1) or real(*given))
    pixels, boxes = [*scenes(2)][1]
    put("frame.png", pixels)
    counts = []
    for folders in (10, 40):
        names = [f"{day}/{frame}.png" for day in range(folders) for frame in range(5)]
        for name in names:
            put(f"set{folders}/labels/{name[:-4]}.txt", "" if in_one_file else yolo_text(boxes))
            (
                put(f"set{folders}/images/{name}", ""),
                shutil.copy("frame.png", f"set{folders}/images/{name}"),
            )
        if in_one_file:
            put(f"set{folders}/all.json", coco(dict.fromkeys(names, boxes)))
        lookups.clear()
        with pytest.raises(DensenasError, match="too few different images"):
            load_data(f"set{folders}")
        counts.append(len(lookups))
    assert counts[1] <= 4 * counts[0]
