"""For a production line: what is turned away as unknown, and what an operating point costs.

The two whole runs need the machine to themselves. Run again, it continues where it stopped.
"""

import argparse
import csv

import numpy as np
from harness import RESULTS, SHARED, WORK, Results, densenas, pick, side_by_side_ms
from PIL import Image, ImageFilter

from densenas.core import load_architecture, load_model
from densenas.latency import BackendSettings
from densenas.latency.backends import open_backend
from densenas.search import classify

FOLDER, TILES, PHOTOS_OF_EACH = WORK / "line", SHARED / "tiles", 200
PARENT, GOAL = "timm/mobilenetv3_small_100.lamb_in1k", ["--max-missed", 10]
RUNS = {
    "flowers": [SHARED / "flowers", "--target-ms", 0.5],
    "tiles": [
        TILES / "now.csv",
        "--group-column",
        "tile",
        "--target-ms",
        2,
        "--good",
        "free",
        *GOAL,
    ],
}
TESTS = {"flowers": SHARED / "flowers/test", "tiles": TILES / "fresh"}
SETS = "flowers", "tiles", "grocery", "blood", "aquarium", "screws"
RATES = "unknown_percent", "missed_percent", "false_alarm_percent"


def photos(folder, count=PHOTOS_OF_EACH):
    paths = sorted(folder.rglob("*.jpg"))
    return [paths[n] for n in np.random.default_rng(0).permutation(len(paths))[:count]]


def junk(own):
    rng, shapes = np.random.default_rng(0), [(h, h * 4 // 3, c) for h in (96, 480) for c in (1, 3)]
    colours = [*((level,) * 3 for level in range(0, 256, 5)), *rng.integers(0, 256, (48, 3))]
    noise = [rng.integers(0, 256, shape) for shape in shapes for _ in range(4)]
    noise += [rng.normal(m, d, s) for s in shapes for m in (10, 60, 128, 200) for d in (3, 10, 30)]
    sharp = map(Image.open, photos(own, 100))
    return {
        "flat": [np.full((192, 256, 3), colour, np.uint8) for colour in colours],
        "noise": [frame.clip(0, 255).astype(np.uint8) for frame in noise],
        "blurred": [each.filter(ImageFilter.GaussianBlur(max(each.size) / 25)) for each in sharp],
    }


def added_percent(network):
    with open_backend(BackendSettings()) as backend:
        timers = {key: backend.load(getattr(network, key)).time_ms for key in ("whole", "shipped")}
        times_ms = side_by_side_ms(timers, rounds=400)
    return {
        "ms": times_ms["whole"],
        "added_percent": round(100 * (times_ms["shipped"] / times_ms["whole"] - 1), 1),
    }


def run_row(case):
    result = densenas("run", "--data", *RUNS[case], "--out", run := FOLDER / case)
    test = densenas("search", "eval", run, *["--data", TESTS[case]] * (case == "tiles"))
    others = {name: photos(SHARED / name) for name in SETS if name != case}
    model, row = load_model(run), pick(result, "measured_ms", "budget", "input_size", "seconds")
    row["rejected_percent"] = {
        name: round(100 * np.mean([one.unknown for one in classify(model, frames)]), 1)
        for name, frames in (junk(TESTS[case]) | others).items()
    }
    row |= pick(test, "top1", "balanced_top1", *RATES) | added_percent(model.architecture)
    return row | {
        "lift": result["train"].get("rare_class_lift"),
        "inspection": test.get("inspection"),
    }


def screws_row(seed):
    """An image with a file of polygons is pitted."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    pitted = {path.stem for path in (SHARED / "screws").rglob("*.json")}
    rows = [
        (p, "pitted" if p.stem in pitted else "good")
        for p in sorted((SHARED / "screws").rglob("*.jpg"))
    ]
    with (sheet := FOLDER / f"screws-{seed}.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *rows])
    flags = ["--data", sheet, "--group-pattern", r"_(\d{6}_\d{3})_crop", "--good", "good", *GOAL]
    result = densenas(
        "search", "train", PARENT, *flags, "--seed", seed, "--out", FOLDER / f"screws-{seed}"
    )
    row = pick(result["inspection"], "operating_point", "defects", "good_images", "shipped")
    return pick(result, "top1", "groups", "input_size", *RATES) | row


def main():
    cases = {
        **{case: (run_row, case) for case in RUNS},
        **{f"screws-{seed}": (screws_row, seed) for seed in range(3)},
        **{
            f"parent-{px}": (
                lambda px: added_percent(load_architecture(PARENT, px).replace(classes=5)),
                px,
            )
            for px in (32, 64, 128, 224)
        },
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="*", choices=cases, default=[*cases])
    parser.add_argument("--out", default=RESULTS / "line.json")
    arguments = parser.parse_args()
    results = Results(arguments.out)
    for name in arguments.cases:
        if name not in results:
            row_for, argument = cases[name]
            results.record(name, row_for(argument))


if __name__ == "__main__":
    main()
