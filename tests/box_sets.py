"""Small sets of images with boxes, in each tool's format."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

NAMES = ("red", "blue")
HEIGHT, WIDTH = 72, 96


def scenes(count=12, seed=0, sides_px=(16, 30)):
    """Pixels, with boxes as (name, left, top, right, bottom). Every sixth has none."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        pixels = np.kron(rng.integers(0, 90, (HEIGHT // 4, WIDTH // 4, 1)), np.ones((4, 4, 3)))
        boxes = []
        for half in range(2 if number % 6 else 0):
            (width, height), label = rng.integers(*sides_px, 2).tolist(), int(rng.integers(2))
            left = int(half * WIDTH // 2 + rng.integers(WIDTH // 2 - width))
            top = int(rng.integers(HEIGHT - height))
            pixels[top : top + height, left : left + width] = (
                (255, 0, 0) if label == 0 else (0, 0, 255)
            )
            boxes.append((NAMES[label], left, top, left + width, top + height))
        yield pixels.astype(np.uint8), boxes


def _saved(folder, found, prefix="shot"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, (pixels, boxes) in enumerate(found):
        Image.fromarray(pixels).save(path := Path(folder, f"{prefix}{number:03}.png"))
        yield path, boxes


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def write_yolo(root, found, split="train"):
    """As Roboflow does."""
    description = f"train: ../train/images\nval: ../valid/images\nnames: {list(NAMES)}\n"
    _write(Path(root, "data.yaml"), description)
    for path, boxes in _saved(Path(root, split, "images"), found):
        lines = (
            f"{NAMES.index(name)} {(x0 + x1) / 2 / WIDTH} {(y0 + y1) / 2 / HEIGHT} "
            f"{(x1 - x0) / WIDTH} {(y1 - y0) / HEIGHT}\n"
            for name, x0, y0, x1, y1 in boxes
        )
        _write(Path(root, split, "labels", f"{path.stem}.txt"), "".join(lines))
    return root


def write_versions(root, found):
    """Each photo and its mirror image, named as Roboflow names them."""
    both = []
    for pixels, boxes in found:
        mirrored = [(name, WIDTH - x1, y0, WIDTH - x0, y1) for name, x0, y0, x1, y1 in boxes]
        both += [(pixels, boxes), (pixels[:, ::-1], mirrored)]
    for path in [*Path(write_yolo(root, both)).glob("train/*/*")]:
        number = int(path.stem.removeprefix("shot"))
        path.rename(path.with_stem(f"shot{number // 2}_png.rf.{number:032x}"))
    return root


def write_coco(root, found, split="train"):
    """As COCO itself is laid out, but with Roboflow's class that has no boxes."""
    images, annotations = [], []
    for number, (path, boxes) in enumerate(_saved(Path(root, f"{split}2017"), found)):
        size = {"width": WIDTH, "height": HEIGHT}
        images.append({"id": number, "file_name": path.name, **size, "part": number // 2})
        annotations += [
            {"image_id": number, "category_id": 1 + NAMES.index(name), "bbox": [x, y, r - x, b - y]}
            for name, x, y, r, b in boxes
        ]
    categories = [{"id": n, "name": name} for n, name in enumerate(("things", *NAMES))]
    content = {"images": images, "annotations": annotations, "categories": categories}
    _write(Path(root, "annotations", f"instances_{split}2017.json"), json.dumps(content, indent=1))
    return root


def write_voc(root, found, split="train"):
    stems = []
    for path, boxes in _saved(Path(root, "JPEGImages"), found, split):
        objects = "".join(
            f"<object><name>{name}</name><bndbox><xmin>{x0}</xmin><ymin>{y0}</ymin>"
            f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>\n"
            for name, x0, y0, x1, y1 in boxes
        )
        size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
        text = f"<annotation><filename>renamed.png</filename>{size}\n{objects}</annotation>"
        _write(Path(root, "Annotations", f"{path.stem}.xml"), text)
        stems.append(path.stem)
    _write(Path(root, "ImageSets/Main", f"{split.removesuffix('id')}.txt"), "\n".join(stems))
    return root


def labelme_file(path, shapes, size=(WIDTH, HEIGHT)):
    content = {"shapes": shapes, "imagePath": f"..\\elsewhere\\{path.name}"}
    content |= {"imageWidth": size[0], "imageHeight": size[1]}
    _write(path.with_suffix(".json"), json.dumps(content, indent=2))


def write_labelme(root, found, split="train"):
    """As triangles. An image without boxes has no file."""
    for path, boxes in _saved(Path(root, split), found):
        shapes = [
            {"label": name, "points": [[x0, y1], [(x0 + x1) / 2, y0], [x1, y1]]}
            for name, x0, y0, x1, y1 in boxes
        ]
        if shapes:
            labelme_file(path, shapes)
    return root


WRITERS = {
    "YOLO": write_yolo,
    "COCO": write_coco,
    "Pascal VOC": write_voc,
    "LabelMe": write_labelme,
}


def in_pixels(images, class_names, size=(WIDTH, HEIGHT)):
    return [
        [(class_names[int(box[0])], *(box[1:] * (size * 2)).round().tolist()) for box in own]
        for own in images.each
    ]
