"""Our networks, against the best of several ready-made ones, each at several input sizes.

A rival learns from our teacher with our recipe, for as many steps as our whole run takes: the
parent's fine-tuning and the winner's training. Our own parent starts from that teacher, and so has
the first of those behind it.

Training uses one thread. To use several cores, start one process for each `--data` with
`--train-only`. Then run it once more with nothing beside it, to time those sets' networks together.
"""

import argparse
import hashlib
import math
import os
import shutil
from collections import defaultdict
from statistics import fmean, geometric_mean
from unittest.mock import patch

import numpy as np
import torch
from harness import PHOTOS, RESULTS, SHARED, WORK, Results, densenas, side_by_side_ms
from matplotlib.figure import Figure

from densenas.core import Architecture
from densenas.core.spaces.sizes import shaped_like
from densenas.core.storage.run_folder import RunFolder
from densenas.data.sets.images import usual_size
from densenas.latency import BackendSettings
from densenas.latency.backends import open_backend
from densenas.search import TrainResult, evaluate, train
from densenas.search.records import SearchPlan
from densenas.train.engine.plans import data_for
from densenas.train.records import TrainPlan
from densenas.train.teachers.distillation import Teacher

FOLDER, TILES = WORK / "rivals", SHARED / "tiles"
DATA = {name: [path] for name, path in PHOTOS.items()}
DATA["tiles"] = [TILES / "now.csv", "--group-column", "tile"]
OTHER_TESTS = {"tiles": TILES / "fresh"}
MODELS = {
    "small_050": "timm/mobilenetv3_small_050.lamb_in1k",
    "small_075": "timm/mobilenetv3_small_075.lamb_in1k",
    "small_100": "timm/mobilenetv3_small_100.lamb_in1k",
    "v4_small": "timm/mobilenetv4_conv_small.e2400_r224_in1k",
    "large_100": "timm/mobilenetv3_large_100.ra_in1k",
}
# Each budget in milliseconds, and the rivals' sides that learn from its teacher.
RIVALS = {
    0.15: {"small_050": [64]},
    0.3: {"small_050": [96, 128], "small_075": [96], "small_100": [64]},
    0.7: {"small_050": [160], "small_100": [96, 128, 160], "v4_small": [64]},
    3.0: {"small_100": [224], "large_100": [128]},
}
# On both photo sets, these lie points under the curve of the others. There they get only seed 0.
OUTCLASSED = {("small_075", 96), ("small_100", 64), ("small_100", 96), ("v4_small", 64)}
# Up to this budget, runs share the first one's teacher: the smallest parent at 160 px.
SAME_TEACHER_MS = 0.7
# By the digests of the teacher's file and of the batch.
ANSWERS = {}


def remembering_answers(model_file):
    """All rivals see the same batches, so the teacher need answer each only once."""
    identity, ask = hashlib.sha256(model_file.read_bytes()).digest(), Teacher.answers

    def remembered(teacher, images):
        sample = images[:, :, ::4, ::4].numpy().tobytes()
        key = identity, hashlib.sha256(sample).digest()
        if key not in ANSWERS:
            ANSWERS[key] = ask(teacher, images)
        return ANSWERS[key]

    return patch.object(Teacher, "answers", remembered)


def row_for(data, seed, network, run, top1):
    plan = TrainPlan.load(run.train_settings)
    if data in OTHER_TESTS:
        top1 = evaluate(run.path, OTHER_TESTS[data]).top1
    row = {"data": data, "seed": seed, "network": network, "steps": plan.total_steps}
    return row | {"top1": round(top1, 2), "architecture": plan.architecture.to_dict()}


def our_run(data, seed, budget_ms):
    run, first = (RunFolder(FOLDER / f"{data}-{seed}-{ms}") for ms in (budget_ms, min(RIVALS)))
    if budget_ms <= SAME_TEACHER_MS and first.model.exists() and not run.teacher.exists():
        shutil.copytree(first.teacher, run.teacher)
    if not run.report.exists():
        flags = ["--target-ms", budget_ms, "--seed", seed, "--no-measure", "--margin", 0]
        flags += ["--effort", "normal"]  # So that all sets and budgets have the same schedule.
        densenas("run", "--data", *DATA[data], *flags, "--max-seconds", 15, "--out", run.path)
    return run


def rivals_size(frame, side_px):
    """Two sides can round to one size. The smaller then fills the gap below it, if there is one."""
    below, between, size, above = (shaped_like(frame, side_px + px) for px in (-32, -16, 0, 32))
    return between if size == above and between != below else size


def train_rival(ours, model, side_px):
    teacher, images = RunFolder(ours.teacher), data_for(ours, None)
    search, training = SearchPlan.load(ours.search_settings), TrainPlan.load(ours.train_settings)
    is_parent = search.space.name == MODELS[model]
    steps = training.total_steps
    steps += 0 if is_parent else TrainPlan.load(teacher.train_settings).total_steps
    run = RunFolder(f"{ours.path}-{model}-{side_px}")
    size = rivals_size(usual_size(images.train), side_px)
    with remembering_answers(teacher.model):
        trained = train(
            data=images,
            settings=training.settings.replace(steps=steps),
            out=run.path,
            init=teacher.model if is_parent else MODELS[model],
            teacher=teacher.model,
            input_size=size,
        )
    return run, trained.top1


def train_all(data, seed, budgets_ms, results):
    for budget_ms in budgets_ms:
        if (name := f"{data}, seed {seed}, ours at {budget_ms} ms") not in results:
            run = our_run(data, seed, budget_ms)
            row = row_for(data, seed, "ours", run, TrainResult.load(run.train_result).top1)
            parent = SearchPlan.load(run.search_settings).space.name
            results.record(name, row | {"case": budget_ms, "parent": parent})
    for budget_ms in budgets_ms:
        for model, sides_px in RIVALS[budget_ms].items():
            for side_px in sides_px:
                if seed and data in PHOTOS and (model, side_px) in OUTCLASSED:
                    continue
                if (name := f"{data}, seed {seed}, {model} at {side_px} px") not in results:
                    trained = train_rival(our_run(data, seed, budget_ms), model, side_px)
                    results.record(name, row_for(data, seed, model, *trained) | {"case": side_px})


def add_times(results, sets):
    """In one interleaved run: each network alone, and from a frame of 512×384."""
    wholes = {
        name: Architecture.from_dict(row["architecture"], name).whole
        for name, row in results.items()
        if row["data"] in sets
    }
    with open_backend(BackendSettings(frame_size=(384, 512))) as backend:
        loads = {"ms": backend.load, "frame_ms": backend.load_budgeted}
        timers = {
            (w, key): load(w).time_ms for w in {*wholes.values()} for key, load in loads.items()
        }
        times_ms = side_by_side_ms(timers)
    for name, whole in wholes.items():
        results.record(name, results[name] | {key: times_ms[whole, key] for key in loads})


def points(rows, time):
    """Each case's mean latency over its timed seeds and accuracy over all, the fastest first."""
    cases = defaultdict(list)
    for row in rows:
        cases[row["network"], row["case"]].append(row)
    return sorted(
        (fmean(r[time] for r in each if time in r), fmean(r["top1"] for r in each), *case)
        for case, each in cases.items()
    )


def front(found):
    """Those that are more accurate than all faster ones."""
    return [p for n, p in enumerate(found) if all(p[1] > other[1] for other in found[:n])]


def best_of(found):
    """The front, without those under a line between two others: they would flatter us."""

    def lies_under(point, left, right):
        log_ms = np.log([left[0], right[0]])
        return point[1] < np.interp(math.log(point[0]), log_ms, [left[1], right[1]])

    each = front(found)
    return [
        point
        for n, point in enumerate(each)
        if not any(lies_under(point, left, right) for left in each[:n] for right in each[n + 1 :])
    ]


def against_rivals(rows, time):
    """For each of the best rivals: our speed-up at its accuracy, and our lead.

    Our curve is straight in log latency between its points, and is never extended. So a rival
    below its first point counts as level with that one, and one above its last has no speed-up.
    """
    found = points(rows, time)
    ours = front([p for p in found if p[2] == "ours"])
    log_ms, top1s = np.log([p[0] for p in ours]), [p[1] for p in ours]
    for ms, top1, *case in best_of([p for p in found if p[2] != "ours"]):
        speed_up = ms / math.exp(np.interp(top1, top1s, log_ms, right=math.nan))
        yield case, speed_up, np.interp(math.log(ms), log_ms, top1s) - top1


def plot(by_data, out):
    figure = Figure(figsize=(3.8 * len(by_data), 3.3), layout="constrained")
    panels = figure.subplots(1, len(by_data), squeeze=False)[0]
    for axes, (data, rows) in zip(panels, by_data.items(), strict=True):
        for network in ("ours", *MODELS):
            each = [p[:2] for p in points(rows, "ms") if p[2] == network]
            axes.plot(*np.reshape(each, (-1, 2)).T, "o-", label=network, markersize=4)
        axes.set(title=data, xlabel="Latency (ms)", ylabel="Test top-1 (%)", xscale="log")
        axes.minorticks_off()
        axes.set_xticks([*RIVALS], [*map(str, RIVALS)])
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].legend(frameon=False, fontsize=8, loc="lower right")
    figure.savefig(out, dpi=110)


def summarise(results):
    by_data = {d: rows for d in DATA if (rows := [r for r in results.values() if r["data"] == d])}
    plot(by_data, results.path.with_suffix(".png"))
    for time in ("ms", "frame_ms"):
        for data, rows in by_data.items():
            known = []
            for case, speed_up, lead in against_rivals(rows, time):
                print(f"{time}, {data}, {case}: {speed_up:.2f} times as fast, {lead:+.1f} points")
                known += [] if math.isnan(speed_up) else [speed_up]
            mean = geometric_mean(known)
            print(f"{time}, {data}: the geometric mean of {len(known)} is {mean:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="*", choices=DATA, default=list(DATA))
    parser.add_argument("--budgets", nargs="*", type=float, choices=RIVALS, default=list(RIVALS))
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--train-only", action="store_true")
    parser.add_argument("--out", default=RESULTS / "rivals.json")
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    results = Results(arguments.out)
    for seed in arguments.seeds:
        for data in arguments.data:
            train_all(data, seed, arguments.budgets, results)
    if not arguments.train_only:
        add_times(results, arguments.data)
        summarise(results)


if __name__ == "__main__":
    main()
