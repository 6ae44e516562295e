"""Tables, verdicts and searches at 30 frames a second, inside MobileNetV3-Small. Run nothing else.

One short search on flowers serves both tables. Networks are exported with the weights that they
inherit, since training does not change a latency. A plain loop then times each file.
"""

import argparse
import time

import numpy as np
from harness import PHOTOS, RESULTS, WORK, Results, densenas, pick

from densenas.core import load_space
from densenas.export import export
from densenas.latency import BackendSettings, Table, build_table, measure_together, validate
from densenas.search import derive

FOLDER, FPS = WORK / "pace", 30
PARENT, SIZES_PX = "timm/mobilenetv3_small_100.lamb_in1k", (64, 128, 224, 352)
BUDGETS_MS = [round(float(ms), 2) for ms in np.geomspace(1, 10, 10)]


def plain_loop(path, frames=200):
    """With none of our timing code."""
    import onnxruntime  # After densenas, which turns its telemetry off.

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    inputs = {"images": np.random.default_rng(0).random(session.get_inputs()[0].shape, np.float32)}
    times_ms = []
    for _ in range(frames + 2):
        began_s = time.perf_counter()
        session.run(None, inputs)
        times_ms.append(1e3 * (time.perf_counter() - began_s))
        time.sleep(max(0, began_s + 1 / FPS - time.perf_counter()))
    median_ms, p90_ms = np.percentile(times_ms[2:], [50, 90])
    return {"plain_median_ms": median_ms, "plain_p90_ms": p90_ms}


def table_row(path, fps):
    space, began_s = load_space(PARENT).at_sizes(SIZES_PX).adapt(classes=5), time.perf_counter()
    table = build_table(space, path, BackendSettings(fps=fps), force=True)
    row = {
        "seconds": round(time.perf_counter() - began_s),
        "stated_percent": table.error.mean_percent,
    }
    if fps is None:
        return row
    scores = validate(table, 40).model_dump()
    row |= pick(scores, "mape_percent", "worst_percent", "repeatability_percent")
    rivals = {
        f"{k}_percent": scores[k]["mape_percent"]
        for k in ("uncorrected", "raw_sum", "mac_baseline")
    }
    return row | rivals | {"tail_ratio": table.pace.tail_ratio}


def budget_row(run, table, budget_ms):
    found, path = derive(run, budget_ms), FOLDER / f"{budget_ms}.onnx"
    exported = export("onnx", found.path, out=path, table=table, force=True).to_dict()
    keys = "target_ms", "budget", "predicted_ms", "paced_ms", "p90_ms", "assured_ms"
    return pick(exported, *keys) | plain_loop(path)


def rival_row(run, paced, plain, budget_ms):
    """The network that a search at the pace finds, against one of the same time back to back."""
    ours = derive(run, budget_ms, paced, measure=False, margin_percent=0)
    theirs = derive(run, plain.total_ms(ours.architecture), plain, measure=False, margin_percent=0)
    first, second = measure_together(
        [ours.path, theirs.path], settings=BackendSettings(fps=FPS), max_seconds=12
    ).models
    return {
        "same_network": ours.architecture == theirs.architecture,
        "paced_ms": [first.paced_ms, second.paced_ms],
        "back_to_back_ms": [plain.total_ms(one.architecture) for one in (ours, theirs)],
        "inherited_top1": [ours.inherited_top1, theirs.inherited_top1],
        "params": [ours.params, theirs.params],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="*", default=["budgets", "rivals"])
    parser.add_argument("--out", default=RESULTS / "pace.json")
    arguments, run = parser.parse_args(), FOLDER / "run"
    results, paths = Results(arguments.out), {n: FOLDER / f"{n}.json" for n in ("paced", "plain")}
    for name, path in paths.items():
        if f"{name} table" not in results:
            results.record(f"{name} table", table_row(path, FPS if name == "paced" else None))
    paced, plain = map(Table.load, paths.values())
    if arguments.parts and not (run / "search.json").exists():
        flags = ["--target-ms", f"{BUDGETS_MS[0]}:{BUDGETS_MS[-1]}", "--steps", 48, "--no-measure"]
        flags += ["--augment", "photo", "--lut", paths["paced"], "--out", run]
        densenas("search", "run", "--data", PHOTOS["flowers"], *flags)
    for budget_ms in BUDGETS_MS if "budgets" in arguments.parts else ():
        if (name := f"{budget_ms} ms") not in results:
            results.record(name, budget_row(run, paced, budget_ms))
    for budget_ms in (1, 2, 4) if "rivals" in arguments.parts else ():
        if (name := f"against back to back at {budget_ms} ms") not in results:
            results.record(name, rival_row(run, paced, plain, budget_ms))


if __name__ == "__main__":
    main()
