"""How the time and memory of `data check` and of an epoch grow with the number of images."""

import argparse
import os
import shutil

import numpy as np
from harness import RESULTS, WORK, Results, densenas, pick
from PIL import Image

from densenas.core import load_space


def make_folder(root, count, size):
    """Ten classes of JPEGs, all different."""
    rng = np.random.default_rng(0)
    for number in range(count):
        (folder := root / f"class{number % 10}").mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8))
        image.resize(size, Image.Resampling.BILINEAR).save(folder / f"{number}.jpg")
    return root


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default=RESULTS / "input.json")
    results, work = Results(parser.parse_args().out), WORK / "input"
    shutil.rmtree(work, ignore_errors=True)
    os.environ["DENSENAS_CACHE"] = str(work / "cache")
    for count in (20_000, 200_000):
        data = make_folder(work / f"small{count}", count, (32, 24))
        for visit in ("first", "again"):
            checked = densenas("data", "check", data)
            results.record(
                f"check {count}, {visit}", pick(checked, "seconds", "peak_mb", "duplicate_groups")
            )
    blocks = [(3, ["mbconv_k3_t2"]), (6, ["mbconv_k3_t2"])]
    load_space("small").adapt(72).architecture(blocks).save(work / "arch.json")
    for count in (2000, 20_000):
        data = make_folder(work / f"photos{count}", count, (500, 375))
        flags = ["--data", data, "--epochs", 1, "--out", work / f"run{count}"]
        trained = densenas("search", "train", work / "arch.json", *flags)
        row = pick(trained, "seconds", "peak_mb") | pick(trained["history"][-1], "data_wait")
        results.record(f"train {count}", row)
    shutil.rmtree(work)


if __name__ == "__main__":
    main()
