"""Our FP32 networks in ONNX Runtime, against quantising them, and against searching in INT8.

The FP32 networks are those that `bench_parent.py --budgets 160` found, so run that first. Tables
are built, and all files timed, with nothing else running. Between the two, each core works alone.
"""

import argparse
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import bench_parent
from harness import PHOTOS, RESULTS, WORK, Results, densenas, pick, side_by_side_ms

from densenas.core import load_space
from densenas.latency import BackendSettings, build_table
from densenas.latency.backends import open_backend
from densenas.search import fit_space, load_data
from densenas.search.method import Sizing
from densenas.search.prune.parent_choice import choose_parent
from densenas.train.engine.distributed import Distributed

FOLDER = WORK / "int8"
# The FP32 budget over the INT8 one.
SPEED_UP = 1.6
INT8 = {"backend": "openvino", "precision": "int8"}
# Each file, and the runtimes that time it.
FILES = {
    "fp32": ("onnxruntime", "openvino"),
    "quantised for onnxruntime": ("onnxruntime",),
    "quantised for openvino": ("openvino",),
    "searched for openvino": ("openvino",),
}


def table_for(data, floats_ms):
    """At the sizes that `densenas run` would choose."""
    images, settings, ms = load_data(PHOTOS[data]), BackendSettings(**INT8), floats_ms / SPEED_UP
    space = fit_space(load_space("pretrained"), images)
    space = choose_parent(
        space, Sizing((), images, (ms, ms), None, settings, Distributed.join("cpu"))
    )
    table = build_table(space, FOLDER / f"{data}.json", settings, force=True)
    return {
        "budget_ms": round(ms, 3),
        "sizes": [height for height, _ in space.input_sizes],
        "table_error_percent": table.error.mean_percent,
    }


def path_of(data, seed, kind):
    return FOLDER / f"{data}-{seed}-{kind.replace(' ', '-')}.onnx"


def one_run(data, seed, budget_ms, kinds):
    parent_run, run = bench_parent.FOLDER / f"{data}-160-{seed}", FOLDER / f"{data}-{seed}"
    [floats] = parent_run.glob("compare/found-*")
    if not run.exists():  # It would be the same training. The search refuses one that is not.
        shutil.copytree(parent_run / "teacher", run / "teacher")
    flags = ["--data", PHOTOS[data], "--lut", FOLDER / f"{data}.json", "--target-ms", budget_ms]
    found = densenas("search", "run", *flags, "--seed", seed, "--out", run)
    trained = densenas("search", "train", run, "--seed", seed)
    row = {"data": data, "seed": seed}
    for kind in kinds:
        how = ["--backend", FILES[kind][0], "--precision", "int8"] * kind.startswith("quantised")
        source = run if kind.startswith("searched") else floats
        flags = ["--data", PHOTOS[data], "--out", path_of(data, seed, kind), *how]
        row[kind] = pick(densenas("export", "onnx", source, *flags), "exported_top1")
    row["searched for openvino"] |= pick(trained, "top1", "input_size")
    row["searched for openvino"] |= pick(found, "predicted_ms")
    return row


def add_times(rows):
    timers = {}
    for name, row in rows.items():
        for kind in FILES.keys() & row.keys():
            for backend in FILES[kind]:
                with open_backend(BackendSettings(backend=backend)) as opened:
                    path = path_of(row["data"], row["seed"], kind)
                    timers[name, kind, backend] = opened.load_graph(path).time_ms
    for (name, kind, backend), ms in side_by_side_ms(timers, calls=10).items():
        rows[name][kind][f"{backend}_ms"] = ms


def summarise(data, rows):
    for kind, backends in FILES.items():
        own = [row for row in rows if row["data"] == data and kind in row]
        top1, floats = (fmean(row[k]["exported_top1"] for row in own) for k in (kind, "fp32"))
        for backend in backends:
            ms = fmean(row[kind][f"{backend}_ms"] for row in own)
            ratio = fmean(row["fp32"]["onnxruntime_ms"] for row in own) / ms
            print(
                f"{data}, {kind}, in {backend}, {len(own)} seeds: {top1:.1f}% "
                f"({top1 - floats:+.1f}), {ms:.3f} ms, {ratio:.2f} times as fast."
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="*", default=list(PHOTOS))
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--parent", default=RESULTS / "parent.json", help="bench_parent's results")
    parser.add_argument("--out", default=RESULTS / "int8.json")
    arguments = parser.parse_args()
    results, parent = Results(arguments.out), Results(arguments.parent)
    for data in arguments.data:
        if not all((bench_parent.FOLDER / f"{data}-160-{s}").exists() for s in arguments.seeds):
            parser.error("Run bench_parent.py --budgets 160 --out FILE, and give --parent FILE.")
        if data not in results:
            results.record(data, table_for(data, parent[f"{data}, 160"]["budget_ms"]))
    os.environ["OMP_NUM_THREADS"] = "1"
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = {
            # Recovering the accuracy for ONNX Runtime takes minutes, so one seed shows it.
            name: pool.submit(
                one_run,
                data,
                seed,
                results[data]["budget_ms"],
                [kind for kind in FILES if seed == 0 or kind != "quantised for onnxruntime"],
            )
            for seed in arguments.seeds
            for data in arguments.data
            if (name := f"{data}, seed {seed}") not in results
        }
        for name, job in jobs.items():
            results.record(name, job.result())
    rows = {name: row for name, row in results.items() if "fp32" in row}
    if any("onnxruntime_ms" not in row["fp32"] for row in rows.values()):
        add_times(rows)
        for name, row in rows.items():
            results.record(name, row)
    for data in arguments.data:
        summarise(data, rows.values())


if __name__ == "__main__":
    main()
