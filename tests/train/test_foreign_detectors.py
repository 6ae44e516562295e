"""Other people's detectors: each convention on a file with known answers, and real files."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from box_sets import scenes, write_yolo
from helpers import AUTHORS, cli, needs_authors, refused
from onnx import helper, numpy_helper
from PIL import Image

from densenas.core import DensenasError, ModelFile
from densenas.search import detect
from densenas.train.teachers.conventions import COCO_NAMES

DETECTORS, SIDE, CELLS = AUTHORS / "detectors", 64, 8 * 8 + 4 * 4 + 2 * 2


def constant_detector(outputs, path="theirs.onnx", sized=False, **metadata):
    """It gives these outputs for any image."""
    nodes = [
        helper.make_node("Constant", [], [name], value=numpy_helper.from_array(values[None]))
        for name, values in outputs.items()
    ]
    declare = helper.make_tensor_value_info
    inputs = [declare("images", onnx.TensorProto.FLOAT, [1, 3, SIDE, SIDE])]
    inputs += [declare("orig_target_sizes", onnx.TensorProto.INT64, [1, 2])] * sized
    results = [
        declare(name, helper.np_dtype_to_tensor_dtype(values.dtype), [1, *values.shape])
        for name, values in outputs.items()
    ]
    graph = helper.make_graph(nodes, "theirs", inputs, results)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    helper.set_model_props(model, {"names": "{0: 'cat', 1: 'dog', 2: 'cow'}", **metadata})
    onnx.save(model, path)
    return path


def table(count, *rows, rest=0.0, at=0):
    found = np.full((count, len(rows[0])), rest, np.float32)
    found[at : at + len(rows)] = rows
    return found


# In a frame of 128 by 64, a dog from (48, 16) to (80, 48), with a score of 0.8. The letterbox
# halves it. The second row of a raw output is the same dog again.
SHARES, LOGIT = [0.5, 0.5, 0.25, 0.5], np.log(4)
LAYOUTS = {
    "YOLOv5": {
        "out": table(3 * CELLS, [32, 32, 16, 16, 1, 0, 0.8, 0], [33, 32, 16, 16, 0.7, 0, 1, 0])
    },
    "YOLOv8": {"out": table(CELLS, [32, 32, 16, 16, 0, 0.8, 0], [33, 32, 16, 16, 0, 0.7, 0]).T},
    "YOLO26": {"out": table(300, [24, 24, 40, 40, 0.8, 1])},
    # The second row of cells of 16 px, and the third cell in that.
    "YOLOX": {"out": table(CELLS, [0, 0, 0, 0, 1, 0, 0.8, 0], at=64 + 4 + 2)},
    "RT-DETR": {"out": table(300, [*SHARES, 0.8, 1])},
    "an earlier RT-DETR": {"out": table(300, [*SHARES, 0, 0.8, 0])},
    "D-FINE": {
        "labels": np.array([1, 0, 0]),
        "boxes": table(3, [24, 16, 40, 48]),
        "scores": np.float32([0.8, 0, 0]),
    },
    "DETR": {
        "logits": np.float32([[-20, LOGIT, -20, 0]] + [[-9, -9, -9, 5]] * 9),
        "pred_boxes": table(10, SHARES),
    },
    "RF-DETR": {"dets": table(10, SHARES), "labels": table(10, [-9, LOGIT, -9], rest=-9)},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_gives_the_box_that_was_put_there(name):
    path = constant_detector(LAYOUTS[name], sized=name == "D-FINE")
    [box] = detect(path, Image.new("RGB", (128, 64)))[0].boxes
    assert (box.label, box.score) == ("dog", pytest.approx(0.8))
    assert box.xyxy == pytest.approx((48, 16, 80, 48), abs=0.01)


def test_a_layout_of_several_families_is_refused_unless_one_reading_works():
    """Its box stays on the left when the frame is mirrored."""
    path = constant_detector({"out": table(CELLS, [16, 32, 8, 8, 1, 0, 0.8, 0])})
    with pytest.raises(DensenasError, match=r"may be any of 'YOLOv6', 'a decoded YOLOX'"):
        detect(path, Image.new("RGB", (64, 64)))


def test_masks_and_unknown_layouts_are_named():
    Image.new("RGB", (64, 64)).save("a.png")
    masks = constant_detector({"out": table(CELLS, [32, 32, 16, 16, *[0.1] * 35]).T})
    assert "35 outputs for classes, and 3 names" in refused("search", "predict", masks, "a.png")
    odd = constant_detector({"out": table(77, [500] * 9)})
    assert "unknown layout" in refused("search", "predict", odd, "a.png")


def test_classes_are_matched_by_name_and_can_be_given():
    write_yolo("set", scenes(12))
    path = constant_detector(LAYOUTS["YOLOv8"])
    assert "not trained on the classes" in refused("search", "eval", path, "--data", "set")
    scores = cli("search", "eval", path, "--data", "set", "--onnx-classes", "cat,Blue,red")
    assert scores["precision"]["red"] is None and scores["precision"]["blue"] is not None
    named = ModelFile(path=path, classes=("a", "b", "c"))
    assert detect(named, Image.new("RGB", (9, 9)))[0].boxes[0].label == "b"


@needs_authors
def test_cocos_names_are_those_of_its_list():
    listed = (DETECTORS / "coco.names").read_text().splitlines()
    assert sum(a == b for a, b in zip(COCO_NAMES[80], listed, strict=True)) >= 74  # Or old ones.
    assert (COCO_NAMES[91][1], COCO_NAMES[91][13], COCO_NAMES[91][90]) == (
        *("person", "stop sign", "toothbrush"),
    )


@pytest.fixture(scope="module")
def street(tmp_path_factory):
    """Six of its test frames, with their published boxes."""
    folder = tmp_path_factory.mktemp("street")
    subprocess.run([sys.executable, AUTHORS.parent / "layouts/make_street.py", folder], check=True)
    content = json.loads((path := folder / "labelled/test/_annotations.coco.json").read_text())
    content["images"] = content["images"][::16]
    kept = {image["id"] for image in content["images"]}
    content["annotations"] = [box for box in content["annotations"] if box["image_id"] in kept]
    path.write_text(json.dumps(content))
    return path


@needs_authors
@pytest.mark.parametrize("name", ["yolox_nano", "yolov5n", "yolo11n_int8", "yolo26n_int8"])
def test_real_files_find_the_people(name, street):
    scores = cli("search", "eval", DETECTORS / f"{name}.onnx", "--data", street)
    assert scores["map50"] > 80 and scores["scored_against"] == "labels"


@needs_authors
def test_nanodet_is_refused_by_its_layout():
    Image.new("RGB", (64, 64)).save(Path("a.png"))
    said = refused("search", "predict", DETECTORS / "nanodet_m_320.onnx", "a.png")
    assert "unknown layout" in said and "cls_pred_stride_8" in said
