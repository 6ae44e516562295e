"""Searching inside a pretrained network, against fine-tuning it whole at a smaller input.

The budgets are the latencies of the whole parent at some sizes, and half the least of them, which
carries our curve down to that parent's accuracy. Tables are built, and all networks timed, with
nothing else running. Between the two, each core searches and trains by itself.
"""

import argparse
import math
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from statistics import fmean, geometric_mean

import numpy as np
from harness import PHOTOS, RESULTS, WORK, Results, densenas, pick, side_by_side_ms
from matplotlib.figure import Figure

from densenas.core import Architecture, load_space
from densenas.core.spaces.sizes import shaped_like
from densenas.data.images import usual_size
from densenas.latency import BackendSettings, build_table, measure
from densenas.latency.backends import open_backend
from densenas.latency.timer import Timer
from densenas.search import Comparison, fit_space, load_data
from densenas.search.method import Sizing
from densenas.search.prune.parent_choice import choose_parent
from densenas.train.engine.distributed import Distributed

FOLDER = WORK / "parent"
FRAME_SIZE = 384, 512
# A budget's name: the size of the whole parent, and the share of its latency.
BUDGETS = {"160": (160, 1), "96": (96, 1), "64": (64, 1), "half-64": (64, 0.5)}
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


def table_for(data, case):
    """At the sizes that `densenas run` would choose. A full share just holds the whole parent."""
    images, (side, share) = load_data(PHOTOS[data]), BUDGETS[case]
    space = fit_space(load_space("pretrained"), images)
    whole = space.parent(shaped_like(usual_size(images.train), side))
    roughly_ms = 1.08 * share * times_ms([whole], 3)[0]
    how = None, BackendSettings(), Distributed.join("cpu")
    space = choose_parent(space, Sizing((), images, (roughly_ms, roughly_ms), *how))
    # A slow spell can leave out the baseline's own size.
    space = space.at_sizes(sorted({*space.input_sizes, *[whole.input_size] * (share == 1)}))
    table = build_table(space, FOLDER / f"{data}-{case}.json", force=True)
    return {
        "budget_ms": round(1.02 * share * measure(whole, table).measured_ms, 3),
        "sizes": [height for height, _ in space.input_sizes],
        "table_error_percent": table.error.mean_percent,
        "cache_term": table.cache_term is not None,
    }


def one_run(data, case, seed, budget_ms, randoms):
    run, row = FOLDER / f"{data}-{case}-{seed}", {"data": data, "case": case, "seed": seed}
    flags = ["--data", PHOTOS[data], "--lut", FOLDER / f"{data}-{case}.json", "--out", run]
    densenas("search", "run", *flags, "--target-ms", budget_ms, "--seed", seed)
    if BUDGETS[case][1] < 1:  # This budget only extends our curve.
        trained = densenas("search", "train", run, "--seed", seed)
        return row | {"found": {"px": trained["input_size"], "top1": trained["top1"]}}
    # Timed beside the other core's work, the baseline could get a smaller size than it is due.
    flags = ["--randoms", randoms, "--seed", seed, "--no-measure"]
    for one in densenas("search", "compare", run, *flags)["contenders"]:
        row[one["kind"]] = {"px": one["architecture"]["input_size"], "top1": one["top1"][0]}
    return row


def networks_in(run):
    if not (path := run / "comparison.json").exists():
        return {"found": Architecture.load(run / "arch.json")}
    return {one.kind: one.architecture for one in Comparison.load(path).contenders}


def add_times(rows, results):
    runs = {name: FOLDER / "{data}-{case}-{seed}".format(**row) for name, row in rows.items()}
    networks = {
        (name, kind): network
        for name, run in runs.items()
        for kind, network in networks_in(run).items()
    }
    for (name, kind), ms in zip(networks, times_ms(networks.values(), 30), strict=True):
        rows[name][kind]["ms"] = round(ms, 4)
    for name, run in runs.items():
        timed = densenas("latency", "measure", run, "--max-seconds", 4)
        results.record(
            name, rows[name] | pick(timed, "budget", "measured_ms", "median_ms", "target_ms")
        )


def add_frame_times(rows, results):
    """What the way from a frame adds at each input size, in units of the whole parent's time.

    So it can be added to rows from another processor too, where it is an estimate.
    """
    space, timers = load_space("pretrained").adapt(classes=5), {}
    ones = [row[kind] for row in rows.values() for kind in LABELS if kind in row]
    sizes = [tuple(np.broadcast_to(one["px"], 2).tolist()) for one in ones]
    with open_backend(BackendSettings(frame_size=FRAME_SIZE)) as backend:
        for size in {*sizes}:
            whole = space.parent(size).whole
            timers[size, "network"] = backend.load(whole).time_ms
            timers[size, "path"] = backend.load_budgeted(whole).time_ms
        ms = side_by_side_ms(timers)
    parents = [id(row["parent"]) for row in rows.values() if "parent" in row]
    pairs = list(zip(ones, sizes, strict=True))
    scale = fmean(one["ms"] / ms[size, "network"] for one, size in pairs if id(one) in parents)
    for one, size in pairs:
        one["frame_ms"] = round(one["ms"] + scale * (ms[size, "path"] - ms[size, "network"]), 4)
    for name, row in rows.items():
        results.record(name, row)


def curve(rows, kind, time="ms"):
    """Mean latency and accuracy at each budget, the least first."""
    groups = [
        [row[kind] for row in rows if row["case"] == case and kind in row]
        for case in reversed(BUDGETS)
    ]
    return [[fmean(one[key] for one in g) for g in groups if g] for key in (time, "top1")]


def ms_at(top1, of):
    """Straight in log latency between points. Below the first point it is that point's."""
    return math.exp(np.interp(top1, np.maximum.accumulate(of[1]), np.log(of[0]), right=math.inf))


def speed_ups(rows, kind, time):
    """At the accuracy of each of their points, and then of each of ours within their range."""
    ours, theirs = curve(rows, "found", time), curve(rows, kind, time)
    within = [top1 for top1 in ours[1] if theirs[1][0] <= top1 <= max(theirs[1])]
    return [[ms_at(a, theirs) / ms_at(a, ours) for a in each] for each in (theirs[1], within)]


def plot(by_data, out):
    figure = Figure(figsize=(4.4 * len(by_data), 3.3), layout="constrained")
    panels = figure.subplots(1, len(by_data), squeeze=False)[0]
    for axes, (data, rows) in zip(panels, by_data.items(), strict=True):
        for kind, label in LABELS.items():
            [line] = axes.plot(*curve(rows, kind), "o-", label=label)
            each = [[row[kind][key] for row in rows if kind in row] for key in ("ms", "top1")]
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
    for data, each in by_data.items():
        for kind in (*LABELS, "random"):
            print(data, kind, np.round(curve(each, kind), 3).tolist())
        for kind in LABELS:
            print(data, kind, "from a frame", np.round(curve(each, kind, "frame_ms")[0], 3))
    for kind, time in product(("parent", "distilled-parent"), ("ms", "frame_ms")):
        both = zip(*(speed_ups(each, kind, time) for each in by_data.values()), strict=True)
        for whose, lists in zip(("its", "our"), both, strict=True):
            ratios = np.concatenate(lists)
            mean = geometric_mean(ratios) if ratios.any() and ratios.all() else math.nan
            print(
                f"{time}: {mean:.2f} times as fast as {kind}, at {whose} points:", ratios.round(2)
            )
    leads = [row["found"]["top1"] - row["random"]["top1"] for row in rows if "random" in row]
    if leads:
        print("Lead over random parts:", np.round(leads, 1), np.mean(leads).round(2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="*", default=list(PHOTOS))
    parser.add_argument("--budgets", nargs="*", choices=BUDGETS, default=list(BUDGETS))
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--random-seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--out", default=RESULTS / "parent.json")
    arguments = parser.parse_args()
    results = Results(arguments.out)
    cases = [(data, case) for case in arguments.budgets for data in arguments.data]
    for data, case in cases:
        if (name := f"{data}, {case}") not in results:
            results.record(name, table_for(data, case))
    os.environ["OMP_NUM_THREADS"] = "1"
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = {
            name: pool.submit(
                one_run,
                data,
                case,
                seed,
                results[f"{data}, {case}"]["budget_ms"],
                int(seed in arguments.random_seeds),
            )
            for seed in arguments.seeds
            for data, case in cases
            if (name := f"{data}, {case}, seed {seed}") not in results
        }
        for name, job in jobs.items():
            results.record(name, job.result())
    rows = {name: row for name, row in results.items() if "found" in row}
    if any("budget" not in row for row in rows.values()):
        add_times(rows, results)
    rows = {name: results[name] for name in rows}
    if any("frame_ms" not in row["found"] for row in rows.values()):
        add_frame_times(rows, results)
    summarise([results[name] for name in rows], results.path.with_suffix(".png"))


if __name__ == "__main__":
    main()
