"""Our FP32 networks in ONNX Runtime, against the same in LiteRT, and an INT8 search for LiteRT.

The FP32 networks are those of `bench_rivals.py`. The INT8 search has their parent, their teacher
and half their budget. All files are timed side by side at the end, so run nothing else then.
"""

import argparse
import shutil
from pathlib import Path

from bench_rivals import our_run
from harness import PHOTOS, RESULTS, WORK, Results, densenas, pick, side_by_side_ms

from densenas.latency import BackendSettings
from densenas.latency.backends import open_backend
from densenas.search.records import SearchPlan

FOLDER = WORK / "litert"
FP32_BUDGET_MS = 0.7


def files_for(data, seed):
    """The result of each export, by the name of its row."""
    floats, run = our_run(data, seed, FP32_BUDGET_MS), FOLDER / f"{data}-{seed}"
    if not run.exists():
        shutil.copytree(floats.teacher, run / "teacher")
    flags = ["--backend", "litert", "--precision", "int8", "--target-ms", FP32_BUDGET_MS / 2]
    flags += ["--space", SearchPlan.load(floats.search_settings).space.name]
    flags += ["--seed", seed, "--no-measure", "--margin", 0]
    searched = densenas("run", "--data", PHOTOS[data], *flags, "--out", run)
    copy = ["--max-seconds", 2, "--out"]
    return {
        "onnxruntime, fp32": densenas("export", "onnx", floats.path, *copy, run / "fp32.onnx"),
        "litert, fp32": densenas("export", "litert", floats.path, *copy, run / "fp32.tflite"),
        "litert, int8": searched["export"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="*", default=list(PHOTOS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--train-only", action="store_true")
    parser.add_argument("--out", default=RESULTS / "litert.json")
    arguments = parser.parse_args()
    results, rows, timers = Results(arguments.out), {}, {}
    for data, seed in ((data, seed) for data in arguments.data for seed in range(arguments.seeds)):
        for kind, export in files_for(data, seed).items():
            name = f"{data}, seed {seed}, {kind}"
            rows[name] = pick(export, "exported_top1", "parity_error")
            with open_backend(BackendSettings(backend=kind.partition(",")[0])) as backend:
                timers[name] = backend.load_graph(Path(export["path"])).time_ms
    if arguments.train_only:
        return
    for name, ms in side_by_side_ms(timers, rounds=400).items():
        results.record(name, rows[name] | {"ms": ms})


if __name__ == "__main__":
    main()
