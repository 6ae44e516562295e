"""Does a derived network meet its target? 10 targets across `small`, for 3 search seeds."""

import argparse
import time

import numpy as np
from harness import RESULTS, WORK, Results, densenas

from densenas.core.spaces.distribution import Distribution
from densenas.core.spaces.encoding import Encoding
from densenas.latency import Table, import_table
from densenas.search import derive
from densenas.search.select.viterbi import WINDOW, best_within


def on_small(results):
    work = WORK / "targets"
    table = work / "lut.json"
    built = densenas("latency", "build-lut", "--space", "small", "--data", "sample", "--out", table)
    low, high = built["range_ms"]
    targets = [float(f"{ms:.3g}") for ms in np.geomspace(1.1 * low, 0.98 * high, 10)]
    for seed in range(3):
        run = work / f"seed{seed}"
        flags = ["--lut", table, "--data", "sample", "--epochs", 2, "--seed", seed, "--out", run]
        densenas("search", "run", *flags, "--target-ms", f"{targets[0]}:{targets[-1]}")
        for target in targets:
            if (name := f"small, seed {seed}, {target} ms") not in results:
                found = derive(run, target)
                afresh = densenas("latency", "measure", found.path, "--lut", table)
                top_ms = target * (1 - found.margin_percent / 100)
                row = {
                    "margin_percent": found.margin_percent,
                    "in_window": WINDOW * top_ms <= found.predicted_ms <= top_ms,
                    "measured_share": afresh["measured_ms"] / target,
                }
                results.record(name, row)
    rows = [row for name, row in results.items() if name.startswith("small")]
    met = sum(0.9 <= row["measured_share"] <= 1.02 for row in rows)
    print(f"{sum(row['in_window'] for row in rows)} predicted in the window, {met} measured in it")


def on_imported(results, table: Table):
    encoding, rng = Encoding(table.space), np.random.default_rng(0)
    costs = encoding.costs(table.cost_ms)
    logits = rng.normal(size=encoding.allowed.shape), rng.normal(size=len(encoding.edges))
    for target in (13.6, 15.4, 17.9):
        began = time.perf_counter()
        found = best_within(Distribution(encoding, *logits), costs, WINDOW * target, target, 100)
        seconds, times = time.perf_counter() - began, [costs.of(choice) for choice in found]
        row = {"networks": len(found), "range_ms": [min(times), max(times)], "seconds": seconds}
        results.record(f"mobile, TITAN Xp, random logits, {target} ms", row)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--authors-table", help="their lat_list_densenas_mbv2_xp32")
    parser.add_argument("--out", default=RESULTS / "targets.json")
    arguments = parser.parse_args()
    results = Results(arguments.out)
    if arguments.authors_table:
        on_imported(results, import_table(arguments.authors_table, WORK / "titan-xp.json"))
    on_small(results)


if __name__ == "__main__":
    main()
