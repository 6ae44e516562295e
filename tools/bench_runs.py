"""Whole default runs: how long they take, and whether they beat a plain fine-tuning of that length.

Nothing else may run beside it. With `--release FOLDER`, it runs that checkout of another release
instead, and no rivals. A rival is `search train` on a ready-made network, with no teacher.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from harness import (
    PHOTOS,
    RESULTS,
    ROOT,
    SHARED,
    WORK,
    Results,
    commit,
    densenas,
    pick,
    side_by_side_ms,
)

from densenas.core import load_architecture
from densenas.latency import BackendSettings
from densenas.latency.backends import open_backend

FOLDER, TILES = WORK / "runs", SHARED / "tiles"
DATA = {name: [path] for name, path in PHOTOS.items()}
DATA["tiles"] = [TILES / "now.csv", "--group-column", "tile"]
SMALL = "timm/mobilenetv3_small_100.lamb_in1k"
LARGE = "timm/mobilenetv3_large_100.ra_in1k"
# Each case's images, its budget in milliseconds, and its rivals. Each of those has the largest
# input that fits, in multiples of 32 px.
CASES = {
    "flowers-0.5": ("flowers", 0.5, [(SMALL, "128x160")]),
    "grocery-3": ("grocery", 3, [(LARGE, "128")]),
    "grocery-10": ("grocery", 10, [(LARGE, "224")]),
    "tiles-10": ("tiles", 10, [(LARGE, "256x224")]),
}


def watched_run(arguments, release):
    """Its JSON, with its seconds. Some are until its plan, silent, or spent on a busy device."""
    sources = {"PYTHONPATH": os.pathsep.join(map(str, release.glob("packages/*/src")))}
    command = [sys.executable, "-m", "densenas", "run", *map(str, arguments), "--json"]
    began_s, lines = time.perf_counter(), [(0.0, "")]
    with tempfile.TemporaryFile() as out:
        pipes = {"stdout": out, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=os.environ | sources, **pipes) as process:
            for line in process.stderr:
                lines.append((time.perf_counter() - began_s, line))
                print(f"{lines[-1][0]:6.0f} {line}", end="", file=sys.stderr)
        if process.returncode:
            raise SystemExit(f"Failed: {' '.join(command)}")
        lines.append((time.perf_counter() - began_s, ""))
        news = [each for each in lines if not each[1].startswith("Still working")]
        waits_s = (b - a for (a, line), (b, _) in pairwise(news) if "device is busy" in line)
        times_s = {
            "seconds": lines[-1][0],
            "plan_s": next((at_s for at_s, line in lines if line.startswith("The plan")), None),
            "silence_s": max(b - a for (a, _), (b, _) in pairwise(lines)),
            "waiting_s": sum(waits_s),
        }
        out.seek(0)
        return json.load(out) | {key: value and round(value) for key, value in times_s.items()}


def scored(data, run):
    """Tiles are scored on other tiles. Today's rule on leakage holds for every release."""
    other = ["--data", TILES / "fresh"] if data == "tiles" else []
    row = pick(densenas("search", "eval", run, *other), "top1", "balanced_top1", "images")
    plan = json.loads((run / "train-settings.json").read_text())
    return row | {"steps": plan["total_steps"], "input_size": load_architecture(run).input_size}


def our_row(case, seed, name, release):
    (data, budget_ms, _), run = CASES[case], FOLDER / name
    flags = ["--target-ms", budget_ms, "--seed", seed, "--out", run]
    if not (kept := run / "benchmark.json").exists():
        shutil.rmtree(run, ignore_errors=True)  # One that is continued would not show its time.
        kept.write_text(json.dumps(watched_run(["--data", *DATA[data], *flags], release)))
    result = json.loads(kept.read_text())
    row = pick(result, "seconds", "plan_s", "silence_s", "waiting_s", "measured_ms", "budget")
    parent = json.loads((run / "search-settings.json").read_text())["space"]["name"]
    return row | scored(data, run) | {"parent": parent, "commit": commit(release)}


def rival_row(case, seed, name, network, size, ours, limit_s):
    data, run = CASES[case][0], FOLDER / name
    flags = ["--input-size", size, "--max-minutes", limit_s / 60, "--seed", seed]
    densenas("search", "train", network, "--data", *DATA[data], *flags, "--out", run)
    row = {"limit_s": limit_s} | scored(data, run)
    with open_backend(BackendSettings()) as backend:
        runs = {"ms": run, "our_ms": FOLDER / ours}
        timers = {key: backend.load(load_architecture(r).whole).time_ms for key, r in runs.items()}
        return row | side_by_side_ms(timers, rounds=50)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", type=int, nargs="*", default=[0])
    parser.add_argument("--release", type=Path)
    parser.add_argument("--no-rivals", action="store_true")
    parser.add_argument("--out", default=RESULTS / "runs.json")
    arguments = parser.parse_args()
    results, release = Results(arguments.out), arguments.release
    for case, seed in ((case, seed) for case in arguments.cases for seed in arguments.seeds):
        if (ours := f"{case}-{seed}-{commit(release) if release else 'ours'}") not in results:
            results.record(ours, our_row(case, seed, ours, release or ROOT))
        for network, size in [] if release or arguments.no_rivals else CASES[case][2]:
            if (name := f"{case}-{seed}-{Path(network).name}-{size}") not in results:
                row = rival_row(case, seed, name, network, size, ours, results[ours]["seconds"])
                results.record(name, row)


if __name__ == "__main__":
    main()
