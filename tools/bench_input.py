"""How an epoch's time and memory, and opening a folder, grow with the number of images."""

import argparse
import io
import os
import shutil
import time

import numpy as np
from harness import RESULTS, WORK, Results, densenas
from PIL import Image

from densenas.core import load_space
from densenas.search import load_data


def make_folder(root, classes, each):
    """Hard links to one photograph-sized JPEG for each class."""
    rng = np.random.default_rng(0)
    for label in range(classes):
        folder, buffer = root / f"class{label}", io.BytesIO()
        folder.mkdir(parents=True)
        image = Image.fromarray(rng.integers(0, 256, (24, 32, 3), np.uint8))
        image.resize((500, 375), Image.Resampling.BICUBIC).save(buffer, "JPEG")
        (folder / "0.jpg").write_bytes(buffer.getvalue())
        for number in range(1, each):
            os.link(folder / "0.jpg", folder / f"{number}.jpg")
    return root


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default=RESULTS / "input.json")
    results, work = Results(parser.parse_args().out), WORK / "input"
    shutil.rmtree(work, ignore_errors=True)
    # Over 64 px, so that images are decoded as they are due, not kept.
    network = (
        load_space("small").adapt(72).architecture([(3, ["mbconv_k3_t2"]), (6, ["mbconv_k3_t2"])])
    )
    network.save(work / "arch.json")
    for each in (200, 2000):
        data = make_folder(work / f"images{each}", 10, each)
        flags = ["--data", data, "--epochs", 1, "--out", work / f"run{each}"]
        trained = densenas("search", "train", work / "arch.json", *flags)
        row = {key: trained[key] for key in ("seconds", "peak_mb")}
        results.record(
            f"{10 * each} images", {**row, "data_wait": trained["history"][-1]["data_wait"]}
        )
    data, began = make_folder(work / "index", 1000, 1300), time.perf_counter()
    load_data(data).record()
    results.record("index of 1300000 files", {"seconds": time.perf_counter() - began})
    shutil.rmtree(work)


if __name__ == "__main__":
    main()
