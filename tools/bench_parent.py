"""Searching inside a pretrained network, against fine-tuning it whole at a smaller input.

The budgets are the latencies of the whole parent at some sizes. Run nothing else meanwhile.
"""

import argparse
import math
from statistics import fmean, geometric_mean

import numpy as np
from harness import PHOTOS, RESULTS, WORK, Results, densenas, pick
from matplotlib.figure import Figure

PARENT = "timm/mobilenetv3_small_100.lamb_in1k"
LABELS = {
    "found": "Found",
    "distilled-parent": "Whole parent, distilled",
    "parent": "Whole parent",
    "random": "Random parts",
}


def one_run(data, side, seed, results):
    if (name := f"budget at {side} px") not in results:
        timed = densenas("latency", "measure", PARENT, "--input-size", side, "--max-seconds", 10)
        results.record(name, float(f"{1.02 * timed['measured_ms']:.3g}"))
    run = WORK / "parent" / f"{data}-{side}-{seed}"
    flags = ["--data", PHOTOS[data], "--space", PARENT, "--seed", seed, "--out", run]
    done = densenas("run", *flags, "--target-ms", results[name])
    compared = densenas("search", "compare", run, "--randoms", 1, "--seed", seed)
    row = {"data": data, "side": side, **pick(done, "budget", "input_size")}
    row["table_error_percent"] = densenas("latency", "show", run / "lut.json")["error"][
        "mean_percent"
    ]
    for one in compared["contenders"]:
        row[one["kind"]] = {"ms": one["measured_ms"], "top1": one["top1"][0]}
    return row


def curve(rows, kind):
    """Mean latency and accuracy at each budget."""
    sides = sorted({row["side"] for row in rows if kind in row})
    groups = [[row[kind] for row in rows if row["side"] == side and kind in row] for side in sides]
    return [[fmean(one[key] for one in group) for group in groups] for key in ("ms", "top1")]


def speed_ups(rows, kind):
    """At each accuracy of ours that lies within the rival's curve."""
    times_ms, top1 = curve(rows, kind)
    top1 = np.maximum.accumulate(top1)
    return [
        math.exp(np.interp(ours, top1, np.log(times_ms))) / ms
        for ms, ours in zip(*curve(rows, "found"), strict=True)
        if top1[0] <= ours <= top1[-1]
    ]


def plot(by_data, out):
    figure = Figure(figsize=(4.4 * len(by_data), 3.3), layout="constrained")
    for axes, (data, rows) in zip(
        figure.subplots(1, len(by_data), squeeze=False)[0], by_data.items(), strict=True
    ):
        for kind, label in LABELS.items():
            axes.plot(*curve(rows, kind), "o-", label=label)
        axes.set(title=data, xlabel="Measured latency (ms)", ylabel="Test top-1 (%)")
    axes.legend(frameon=False, fontsize=8)
    figure.savefig(out, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="*", default=list(PHOTOS))
    parser.add_argument("--sides", type=int, nargs="*", default=[64, 96, 160])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", default=RESULTS / "parent.json")
    arguments = parser.parse_args()
    results = Results(arguments.out)
    for seed in range(arguments.seeds):
        for side in arguments.sides:
            for data in arguments.data:
                if (name := f"{data}, {side} px, seed {seed}") not in results:
                    results.record(name, one_run(data, side, seed, results))
    rows = [row for row in results.values() if isinstance(row, dict) and "found" in row]
    by_data = {
        data: [row for row in rows if row["data"] == data] for data in {r["data"]: 0 for r in rows}
    }
    plot(by_data, results.path.with_suffix(".png"))
    for kind in ("parent", "distilled-parent"):
        if found := [ratio for each in by_data.values() for ratio in speed_ups(each, kind)]:
            print(f"{geometric_mean(found):.2f} times as fast as {kind}, at {len(found)} points")


if __name__ == "__main__":
    main()
