"""How long `data check` takes on sets of boxes, and how soon it refuses too large a file."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time

import numpy as np
from harness import RESULTS, SHARED, WORK, Results, densenas, pick
from PIL import Image


def write_days(root, count):
    """In YOLO's format. Each folder counts its ten frames from 0."""
    rng = np.random.default_rng(0)
    names = [f"{number // 10}/{number % 10}" for number in range(count)]
    for name in names:
        for kind in ("images", "labels"):
            (root / kind / name).parent.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8))
        image.resize((64, 48)).save(root / f"images/{name}.jpg")
        (root / f"labels/{name}.txt").write_text("0 .5 .5 .2 .2")
    return names


def write_coco(path, names, boxes, more=""):
    """Every second box has no width."""
    images = [{"id": number, "file_name": f"{name}.jpg"} for number, name in enumerate(names)]
    head = json.dumps({"images": images, "categories": [{"id": 1, "name": "part"}]})[:-1]
    rows = (
        f'{{{more}"image_id": {n // 2 % len(names)}, "category_id": 1, '
        f'"bbox": [{40 * n / boxes:.3f}, 5, {9 * (n % 2)}, 9]}}'
        for n in range(boxes)
    )
    path.write_text(head + ', "annotations": [' + ",\n".join(rows) + "]}")
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default=RESULTS / "labels.json")
    results, work = Results(parser.parse_args().out), WORK / "labels"
    shutil.rmtree(work, ignore_errors=True)

    def check(name, data):
        os.environ["DENSENAS_CACHE"] = str(work / "cache" / name)
        results.record(name, pick(densenas("data", "check", data), "seconds", "peak_mb", "boxes"))

    script = SHARED.parent / "layouts/make_street.py"
    subprocess.run([sys.executable, script, work / "street"], check=True)
    check("street", work / "street/labelled")
    for count in (16_000, 4000, 1000):
        names = write_days(root := work / str(count), count)
        check(f"yolo {count}", root)
        check(f"coco {count}", write_coco(root / "coco.json", names, 8 * count))
    outline = f'"segmentation": [{[123.45] * 56}], '
    check("coco's size", write_coco(root / "coco.json", names, 860_000, outline))
    path, began_s = write_coco(root / "coco.json", names, 5_000_000), time.perf_counter()
    refused = subprocess.run([sys.executable, "-m", "densenas", "data", "check", path])
    assert refused.returncode
    row = {"seconds": round(time.perf_counter() - began_s, 1), "mb": path.stat().st_size >> 20}
    results.record("too many boxes", row)
    shutil.rmtree(work)


if __name__ == "__main__":
    main()
