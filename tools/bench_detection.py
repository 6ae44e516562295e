"""Detectors from default runs: their accuracy, their time, and what their search gained.

Nothing else may run beside it. The rival is the same head on the whole parent, with the same
teacher and steps. It is trained at the smallest size at which it takes at least as long as our
network, and 1.5 times as long. That shows how much slower it is at the same mAP.
"""

import argparse
import json
import shutil

from bench_runs import watched_run
from harness import RESULTS, ROOT, SHARED, WORK, Results, densenas, pick, side_by_side_ms

from densenas.core import load_architecture
from densenas.core.spaces.sizes import shaped_like
from densenas.latency import BackendSettings
from densenas.latency.backends import open_backend

FOLDER = WORK / "detection"
FLAGS = {"screws": ["--group-pattern", r"_(\d{6}_\d{3})_crop"]}
CASES = "blood-3", "blood-1.5", "screws-5", "aquarium-15"
RIVALS_SLOWDOWNS = 1, 1.5


def our_row(case):
    (data, _, budget_ms), run = case.partition("-"), FOLDER / case
    flags = ["--data", SHARED / data, *FLAGS.get(data, []), "--target-ms", budget_ms, "--out", run]
    shutil.rmtree(run, ignore_errors=True)  # One that is continued would not show its time.
    result = watched_run(flags, ROOT)
    row = pick(result, "map50", "map", "exported_map50", "measured_ms", "budget", "seconds")
    row |= pick(result, "waiting_s", "parent", "input_size")
    row |= pick(result["train"], "map50_interval", "teacher_map50")
    network = load_architecture(run)
    return row | {"neck": f"{network.tail_op} {network.tail_width}", "blocks": str(network)}


def int8_row(case):
    flags = ["--precision", "int8", "--out", FOLDER / case / "model-int8.onnx"]
    return pick(densenas("export", "onnx", FOLDER / case, *flags), "exported_map50")


def rival_row(case, slowdown):
    run = FOLDER / case
    found, teacher = load_architecture(run), run / "teacher"
    with open_backend(BackendSettings()) as backend:

        def times_ms(size):
            networks = {"ms": load_architecture(teacher, size), "our_ms": found}
            timers = {key: backend.load(each.whole).time_ms for key, each in networks.items()}
            return side_by_side_ms(timers, rounds=20)

        for side in range(96, 641, 16):
            timed = times_ms(size := shaped_like(found.input_size, side))
            if timed["ms"] >= slowdown * timed["our_ms"]:
                break
    plan = json.loads((run / "train-settings.json").read_text())
    recipe = pick(plan["settings"], "batch_size", "teacher_weight")
    flags = ["--init", teacher, "--teacher", teacher, "--data", SHARED / case.partition("-")[0]]
    flags += [*FLAGS.get(case.partition("-")[0], []), "--input-size", "{}x{}".format(*size)]
    flags += ["--steps", plan["total_steps"], "--settings", json.dumps(recipe)]
    out = run / f"rival-{slowdown:g}"
    result = densenas("search", "train", *flags, "--out", out)
    return pick(result, "map50", "map50_interval", "map", "input_size") | timed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="*", default=CASES, help="A set, and a budget in ms.")
    parser.add_argument("--rivals", type=float, nargs="*", default=RIVALS_SLOWDOWNS)
    parser.add_argument("--no-int8", action="store_true")
    parser.add_argument("--out", default=RESULTS / "detection.json")
    arguments = parser.parse_args()
    results = Results(arguments.out)
    for case in arguments.cases:
        if case not in results:
            results.record(case, our_row(case))
        if not arguments.no_int8 and f"{case} int8" not in results:
            results.record(f"{case} int8", int8_row(case))
        for slowdown in arguments.rivals:
            if (name := f"{case} whole parent, {slowdown:g} times as slow") not in results:
                results.record(name, rival_row(case, slowdown))


if __name__ == "__main__":
    main()
