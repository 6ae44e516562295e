"""A card's figures at batch 1 and 32: table error, targets met, and search images a second."""

import argparse
import json

import numpy as np
from harness import RESULTS, WORK, Results, densenas, pick


def at_batch(batch_size, arguments, results):
    work = WORK / "gpu" / f"{arguments.space}-{arguments.backend or 'default'}-{batch_size}"
    table, run, name = work / "lut.json", work / "run", f"{arguments.space}, batch {batch_size}"
    flags = ["--space", arguments.space, "--classes", 10, "--batch-size", batch_size]
    flags += [] if arguments.cpu else ["--gpu", arguments.gpu]
    flags += ["--backend", arguments.backend] if arguments.backend else []
    built = densenas("latency", "build-lut", *flags, "--out", table)
    if f"{name}, table" not in results:
        scored = densenas("latency", "validate", "--lut", table, "--nets", arguments.nets)
        row = pick(built, "conditions", "environment", "error", "doubts", "seconds")
        results.record(
            f"{name}, table", row | pick(scored, "mape_percent", "worst_percent", "spearman")
        )
    low, high = built["range_ms"]
    targets = [float(f"{ms:.3g}") for ms in np.geomspace(1.15 * low, 0.95 * high, 5)]
    flags = ["--lut", table, "--data", "sample", "--steps", arguments.steps, "--out", run]
    flags += ["--device", "cpu" if arguments.cpu else f"cuda:{arguments.gpu}"]
    flags += ["--target-ms", f"{targets[0]}:{targets[-1]}", "--no-measure", "--margin", 0]
    if f"{name}, search" not in results:
        seconds = densenas("search", "run", *flags, "--force")["seconds"]
        batch = json.loads((run / "search-settings.json").read_text())["settings"]["batch_size"]
        # Of the whole command, with its start and its ranking of candidates.
        results.record(f"{name}, search", {"images_per_s": arguments.steps * batch / seconds})
    for target in targets:
        if f"{name}, {target} ms" not in results:
            found = densenas("search", "derive", run, "--target-ms", target)
            afresh = densenas("latency", "measure", found["path"])
            row = pick(afresh, "predicted_ms", "measured_ms", "median_ms", "budget")
            results.record(f"{name}, {target} ms", row)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", type=int, default=0)
    parser.add_argument("--cpu", action="store_true", help="try the script without a card")
    parser.add_argument("--space", default="mobile")
    parser.add_argument("--backend")
    parser.add_argument("--nets", type=int, default=40, help="to score the table on")
    parser.add_argument("--steps", type=int, default=1000, help="of the search")
    parser.add_argument("--out", default=RESULTS / "gpu.json")
    arguments = parser.parse_args()
    results = Results(arguments.out)
    for batch_size in (1, 32):
        at_batch(batch_size, arguments, results)


if __name__ == "__main__":
    main()
