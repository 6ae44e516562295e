"""Searching inside a pretrained network, against fine-tuning it whole at a smaller input.

The budgets are the latencies of the whole parent at some sizes. Tables are built, and all networks
timed, with nothing else running. Between the two, each core searches and trains by itself.
"""

import argparse
import math
import os
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean, geometric_mean

import numpy as np
from harness import PHOTOS, RESULTS, WORK, Results, densenas, pick
from matplotlib.figure import Figure

from densenas.cli.parents import choose_parent
from densenas.core import load_space
from densenas.latency import BackendSettings, build_table, measure
from densenas.latency.backends import open_backend
from densenas.latency.timer import Timer
from densenas.search import Comparison, fit_space, load_data
from densenas.search.engine.distributed import Distributed

FOLDER = WORK / "parent"
LABELS = {
    "found": "Found by densenas",
    "distilled-parent": "Whole parent, distilled",
    "parent": "Whole parent",
}


def times_ms(networks, seconds):
    """In one interleaved run."""
    with open_backend(BackendSettings()) as backend:
        timer = Timer(backend)
        timer.time([timer.job(graph) for graph in {n.whole for n in networks}], seconds, at_least=1)
        timings = timer.timings(network.whole.key for network in networks)
    return [timings[network.whole.key].ms for network in networks]


def table_for(data, side):
    """At the sizes that `densenas run` would choose. The budget just holds the whole parent."""
    images = load_data(PHOTOS[data])
    space = fit_space(load_space("pretrained"), images)
    [ms] = times_ms([space.parent(side)], 3)
    how = None, BackendSettings(), Distributed.join("cpu")
    space = choose_parent(space, (), images, (1.08 * ms, 1.08 * ms), *how)
    table = build_table(space, FOLDER / f"{data}-{side}.json", force=True)
    return {
        "budget_ms": round(1.02 * measure(space.parent(side), table).measured_ms, 3),
        "sizes": [height for height, _ in space.input_sizes],
        "table_error_percent": table.error.mean_percent,
        "cache_term": table.cache_term is not None,
    }


def one_run(data, side, seed, budget_ms, randoms):
    run = FOLDER / f"{data}-{side}-{seed}"
    flags = ["--data", PHOTOS[data], "--lut", FOLDER / f"{data}-{side}.json", "--out", run]
    densenas("search", "run", *flags, "--target-ms", budget_ms, "--seed", seed)
    # Timed beside the other core's work, the baseline could get a smaller size than it is due.
    flags = ["--randoms", randoms, "--seed", seed, "--no-measure"]
    compared = densenas("search", "compare", run, *flags)
    row = {"data": data, "side": side, "seed": seed}
    for one in compared["contenders"]:
        row[one["kind"]] = {"px": one["architecture"]["input_size"][0], "top1": one["top1"][0]}
    return row


def add_times(rows, results):
    runs = {name: FOLDER / "{data}-{side}-{seed}".format(**row) for name, row in rows.items()}
    pairs = [
        (name, one)
        for name, run in runs.items()
        for one in Comparison.load(run / "comparison.json").contenders
    ]
    for (name, one), ms in zip(
        pairs, times_ms([one.architecture for _, one in pairs], 20), strict=True
    ):
        rows[name][one.kind]["ms"] = round(ms, 4)
    for name, run in runs.items():
        timed = densenas("latency", "measure", run, "--max-seconds", 8)
        results.record(
            name, rows[name] | pick(timed, "budget", "measured_ms", "median_ms", "target_ms")
        )


def curve(rows, kind):
    """Mean latency and accuracy at each budget."""
    sides = sorted({row["side"] for row in rows})
    groups = [[row[kind] for row in rows if row["side"] == side] for side in sides]
    return [[fmean(one[key] for one in group) for group in groups] for key in ("ms", "top1")]


def speed_ups(rows, kind):
    """At each point of either curve whose accuracy lies within the other's."""
    ours, theirs = curve(rows, "found"), curve(rows, kind)

    def ms_at(top1, of):
        return math.exp(np.interp(top1, np.maximum.accumulate(of[1]), np.log(of[0])))

    low, high = max(ours[1][0], theirs[1][0]), min(max(ours[1]), max(theirs[1]))
    return [ms_at(a, theirs) / ms_at(a, ours) for a in ours[1] + theirs[1] if low <= a <= high]


def plot(by_data, out):
    figure = Figure(figsize=(4.4 * len(by_data), 3.3), layout="constrained")
    panels = figure.subplots(1, len(by_data), squeeze=False)[0]
    for axes, (data, rows) in zip(panels, by_data.items(), strict=True):
        for kind, label in LABELS.items():
            [line] = axes.plot(*curve(rows, kind), "o-", label=label)
            each = [[row[kind][key] for row in rows] for key in ("ms", "top1")]
            axes.plot(*each, ".", color=line.get_color(), alpha=0.35)
        axes.set(title=data, xlabel="Measured latency (ms)", ylabel="Test top-1 (%)", xlim=0)
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=9, loc="lower right")
    figure.savefig(out, dpi=110)


def summarise(rows, out):
    by_data = {
        d: [row for row in rows if row["data"] == d] for d in sorted({r["data"] for r in rows})
    }
    plot(by_data, out)
    for kind in LABELS:
        for data, each in by_data.items():
            print(
                data,
                kind,
                np.round(curve(each, kind), 3).tolist(),
                np.round(speed_ups(each, kind), 2),
            )
        ratios = [ratio for each in by_data.values() for ratio in speed_ups(each, kind)]
        if ratios and kind != "found":
            print(f"{geometric_mean(ratios):.2f} times as fast as {kind}, at {len(ratios)} points")
    leads = [row["found"]["top1"] - row["random"]["top1"] for row in rows if "random" in row]
    print("Lead over random parts:", np.round(leads, 1), np.mean(leads).round(2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="*", default=list(PHOTOS))
    parser.add_argument("--sides", type=int, nargs="*", default=[160, 96, 64])
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--randoms", type=int, choices=(0, 1), default=1)
    parser.add_argument("--out", default=RESULTS / "parent.json")
    arguments = parser.parse_args()
    results = Results(arguments.out)
    cases = [(data, side) for side in arguments.sides for data in arguments.data]
    for data, side in cases:
        if (name := f"{data}, {side} px") not in results:
            results.record(name, table_for(data, side))
    os.environ["OMP_NUM_THREADS"] = "1"
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = {
            name: pool.submit(
                one_run,
                data,
                side,
                seed,
                results[f"{data}, {side} px"]["budget_ms"],
                arguments.randoms,
            )
            for seed in arguments.seeds
            for data, side in cases
            if (name := f"{data}, {side} px, seed {seed}") not in results
        }
        for name, job in jobs.items():
            results.record(name, job.result())
    rows = {name: row for name, row in results.items() if "found" in row}
    if any("budget" not in row for row in rows.values()):
        add_times(rows, results)
    summarise([results[name] for name in rows], results.path.with_suffix(".png"))


if __name__ == "__main__":
    main()
