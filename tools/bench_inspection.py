"""Whether the accuracy that `densenas run` reports holds on other parts, and on other frames.

Every run has the defaults, and one thread. The first seed of each case builds the table, and the
others share it. When all runs have ended, each is timed again and scored.
"""

import argparse
import os
from concurrent.futures import ThreadPoolExecutor

from harness import PHOTOS, RESULTS, SHARED, WORK, Results, densenas, pick
from made_up_sets import write_all

FOLDER, TILES = WORK / "inspection", SHARED / "tiles"
FRAMES = ("wide", "strip", "arrows")
# Each case's budget in milliseconds, and its data.
CASES = {
    "tiles": (2, [TILES / "now.csv", "--group-column", "tile"]),
    "tiles-ungrouped": (2, [TILES / "now"]),
    **{name: (0.5, [FOLDER / "frames" / name]) for name in FRAMES},
    **{name: (0.5, [path]) for name, path in PHOTOS.items()},
    "grocery-cropped": (0.5, [PHOTOS["grocery"], "--crop", 0.875]),
}
KEYS = "top1", "balanced_top1", "top1_interval", "images"


def one_run(case, seed):
    (target_ms, data), first = CASES[case], FOLDER / f"{case}-0"
    run = FOLDER / f"{case}-{seed}"
    flags = ["--seed", seed, "--lut", first / "lut.json", "--no-measure"] if seed else []
    return run, densenas("run", "--data", *data, "--target-ms", target_ms, "--out", run, *flags)


def row_for(case, run, result):
    row = pick(result, "input_size", "predicted_ms")
    row |= pick(densenas("latency", "measure", run), "measured_ms", "budget")
    row["reported"] = pick(result["train"], *KEYS)
    row["warns_of_twins"] = any("new parts" in said for said in result.get("warnings", ()))
    if case.startswith("tiles"):
        fresh = densenas("search", "eval", run, "--data", TILES / "fresh")
        row["fresh"] = pick(fresh, *KEYS, "recall")
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", default=RESULTS / "inspection.json")
    arguments = parser.parse_args()
    results = Results(arguments.out)
    if {*FRAMES} & {*arguments.cases} and not (FOLDER / "frames").exists():
        write_all(FOLDER / "frames")
    due = {
        name: (case, seed)
        for seed in range(arguments.seeds)
        for case in arguments.cases
        if (name := f"{case}, seed {seed}") not in results
    }
    os.environ["OMP_NUM_THREADS"] = "1"
    runs = {name: one_run(case, seed) for name, (case, seed) in due.items() if not seed}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = {name: pool.submit(one_run, *job) for name, job in due.items() if job[1]}
    runs |= {name: job.result() for name, job in jobs.items()}
    for name, (run, result) in runs.items():
        results.record(name, row_for(due[name][0], run, result))


if __name__ == "__main__":
    main()
