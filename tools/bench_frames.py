"""From a decoded frame to an answer, on one thread, for the runs of `bench_inspection.py`.

The Python examples of the float file and of the uint8 file are timed side by side. Then the C++
example's own clock is held against `frame_ms`. That needs `make cpp`. Run nothing else.
"""

import argparse
import json
import re
import runpy
import shutil
import subprocess
import time
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from harness import PHOTOS, RESULTS, ROOT, WORK, Results, densenas, pick, side_by_side_ms

from densenas.core import load_model

FOLDER = WORK / "frames"
FRAMES = (384, 512), (720, 1280)
BUDGET_MS = 0.8


def time_ms(function, frame):
    began_s = time.perf_counter()
    function(frame)
    return 1e3 * (time.perf_counter() - began_s)


def made_up_frame(size, how):
    noise = np.random.default_rng(0).integers(0, 256, (24, 32, how.frame_channels), np.uint8)
    return cv2.resize(noise, size[::-1], interpolation=cv2.INTER_CUBIC)


def cpp_ms(model, frame):
    example, photo = model.with_name(f"{model.stem}-example"), model.with_name("frame.png")
    cv2.imwrite(str(photo), frame)
    prefix, build = f"-DCMAKE_PREFIX_PATH={ROOT / '.venv/cpp'}", example / "build"
    for words in (["-S", example, "-B", build, prefix], ["--build", build]):
        subprocess.run(["cmake", *words], check=True, stdout=subprocess.DEVNULL)
    said = subprocess.check_output([build / "classify", model, photo, "--time"], text=True)
    return dict(
        zip(
            ("cpp_p10_ms", "cpp_median_ms"), map(float, re.findall(r"(\S+) ms", said)), strict=False
        )
    )


def one_frame(run, size):
    how = load_model(run).preprocessing
    flags = ["--bgr", "--frame-size", "{}x{}".format(*size), "--force"]
    exported, frame = densenas("export", "onnx", run, *flags), made_up_frame(size, how)
    pixels = Path(exported["path"])
    row = pick(exported, "frame_ms", "network_ms", "exported_top1") | cpp_ms(pixels, frame)
    floats, ours = (
        runpy.run_path(run / f"{stem}-example" / "classify.py") for stem in ("model", pixels.stem)
    )
    calls = {
        "float_ms": (floats["probabilities"], frame),
        "uint8_ms": (ours["probabilities"], frame),
        "resize_ms": (ours["resize"], frame),
    }
    timers = {name: partial(time_ms, *call) for name, call in calls.items()}
    return row | side_by_side_ms(timers) | {"input_size": how.input_size}


def within_a_budget():
    """A whole run whose budget covers the frame."""
    run, size = FOLDER / "budgeted", FRAMES[-1]
    flags = ["--target-ms", BUDGET_MS, "--frame-size", "{}x{}".format(*size), "--effort", "quick"]
    densenas("run", "--data", PHOTOS["flowers"], *flags, "--out", run)
    exported, how = densenas("export", "onnx", run, "--force"), load_model(run).preprocessing
    row = pick(exported, "target_ms", "budget", "frame_ms", "network_ms", "exported_top1")
    return row | cpp_ms(run / "model.onnx", made_up_frame(size, how))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", default=["flowers-0", "tiles-0"])
    parser.add_argument("--out", default=RESULTS / "frames.json")
    arguments = parser.parse_args()
    results = Results(arguments.out)
    cv2.setNumThreads(1)
    for name in arguments.runs:
        run = shutil.copytree(WORK / "inspection" / name, FOLDER / name, dirs_exist_ok=True)
        slips = json.loads((run / "train.json").read_text())["top1_with_slips"]
        for size in FRAMES:
            if (key := f"{name}, {size[1]}x{size[0]}") not in results:
                results.record(key, one_frame(run, size) | {"top1_with_slips": slips})
    if (key := "flowers, within a budget") not in results:
        results.record(key, within_a_budget())


if __name__ == "__main__":
    main()
