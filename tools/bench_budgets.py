"""The verdicts on 24 budgets, inside the default parent on flowers. Run nothing else.

One run searches the whole range. A network is derived for each budget, and exported with
random weights, since training does not change a latency. A plain loop then times each file.
"""

import argparse
import time
from collections import Counter

import numpy as np
from harness import PHOTOS, RESULTS, WORK, Results, densenas, pick

from densenas.export import export
from densenas.latency import Table
from densenas.search import derive

FOLDER = WORK / "budgets"
BUDGETS_MS = [round(float(ms), 3) for ms in np.geomspace(0.2, 1.0, 24)]


def plain_ms(path, seconds=1.5):
    """The median and the 10th percentile, with none of our timing code."""
    import onnxruntime  # After densenas, which turns its telemetry off.

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    inputs = {"images": np.random.default_rng(0).random(session.get_inputs()[0].shape, np.float32)}
    times_ms, end_s = [], time.perf_counter() + seconds
    while (began_s := time.perf_counter()) < end_s:
        session.run(None, inputs)
        times_ms.append(1e3 * (time.perf_counter() - began_s))
    return dict(
        zip(("plain_median_ms", "plain_p10_ms"), np.percentile(times_ms, [50, 10]), strict=True)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default=RESULTS / "budgets.json")
    results, run = Results(parser.parse_args().out), FOLDER / "run"
    if not (run / "search.json").exists():
        flags = ["--target-ms", f"{BUDGETS_MS[0]}:{BUDGETS_MS[-1]}", "--effort", "quick"]
        densenas("run", "--data", PHOTOS["flowers"], *flags, "--out", run)
    table = Table.load(run / "lut.json")
    for budget_ms in BUDGETS_MS:
        if (name := f"{budget_ms} ms") not in results:
            found, path = derive(run, budget_ms), FOLDER / f"{budget_ms}.onnx"
            exported = export("onnx", found.path, out=path, table=table, force=True).to_dict()
            keys = "target_ms", "budget", "predicted_ms", "measured_ms", "median_ms"
            results.record(name, pick(exported, *keys) | plain_ms(path))
    met = [row for row in results.values() if row["budget"] == "met"]
    print(Counter(row["budget"] for row in results.values()))
    print(
        "Met, but over in the plain loop:", sum(r["plain_median_ms"] > r["target_ms"] for r in met)
    )


if __name__ == "__main__":
    main()
