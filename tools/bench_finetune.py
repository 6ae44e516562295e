"""Fine-tuning MobileNetV3-Small on the photo sets: by itself, and beside a plain timm script."""

import argparse
import json
import subprocess
import time

from harness import PHOTOS, RESULTS, ROOT, WORK, Results, densenas, pick

NAME = "mobilenetv3_small_100.lamb_in1k"


def ours(data, out, *flags):
    flags = ["--data", PHOTOS[data], "--out", WORK / "finetune" / out, "--force", *flags]
    result = densenas("search", "train", f"timm/{NAME}", *flags)
    return {
        **pick(result, "top1", "seconds", "peak_mb"),
        **pick(result["history"][-1], "step", "data_wait"),
    }


def theirs(python, data, side, epochs, seed, lr):
    command = [
        python,
        ROOT / "tools/timm_side.py",
        "fine_tune",
        NAME,
        PHOTOS[data],
        side,
        epochs,
        seed,
        lr,
    ]
    began = time.perf_counter()
    printed = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE).stdout
    return {**json.loads(printed), "seconds": round(time.perf_counter() - began, 1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", help="that of an environment with timm, to run beside it")
    parser.add_argument("--data", nargs="*", default=list(PHOTOS))
    parser.add_argument("--side", type=int, default=96, help="in pixels, beside timm")
    parser.add_argument("--epochs", type=int, default=4, help="beside timm")
    parser.add_argument("--lr", type=float, default=4e-4, help="for timm's script")
    parser.add_argument("--out", default=RESULTS / "finetune.json")
    arguments = parser.parse_args()
    results, side, epochs = Results(arguments.out), arguments.side, arguments.epochs
    for data in arguments.data:
        if (name := f"{data}, 160 px") not in results:
            results.record(name, ours(data, name, "--input-size", 160))
        for seed in range(3 if arguments.python else 0):
            if (name := f"{data}, {side} px, {epochs} epochs, seed {seed}") not in results:
                row = {
                    "ours": ours(
                        data, name, "--input-size", side, "--epochs", epochs, "--seed", seed
                    ),
                    "timm": theirs(arguments.python, data, side, epochs, seed, arguments.lr),
                }
                results.record(name, row)


if __name__ == "__main__":
    main()
