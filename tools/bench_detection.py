"""Detectors from default runs: their accuracy, their time, and what their search gained.

A row takes all the cores that the script is given, so `taskset` can run two side by side.
With `--gain`, the found network, the supernet's own choice and six random networks of the same
latency each get one short training. A random one also has a random input size, stride and width.
"""

import argparse
import shutil
import subprocess
import sys
from itertools import product

import numpy as np
from bench_runs import watched_run
from harness import RESULTS, ROOT, SHARED, WORK, Results, densenas, pick, side_by_side_ms

from densenas.core import load_architecture, load_space
from densenas.core.spaces.distribution import Distribution
from densenas.core.spaces.encoding import Encoding
from densenas.core.spaces.sizes import shaped_like
from densenas.latency import BackendSettings
from densenas.latency.backends import open_backend
from densenas.search.finished import FinishedSearch
from densenas.train.engine.distributed import Distributed

FOLDER, STREET = WORK / "detection", WORK / "street"
FLAGS = {"screws": ["--group-pattern", r"_(\d{6}_\d{3})_crop"]}
CASES = "street-0.6", "blood-1.5", "blood-0.55", "screws-2.5", "aquarium-15"
GAIN_STEPS, RANDOMS = 1500, 6


def street():
    if not (STREET / "unlabelled").exists():
        script = SHARED.parent / "layouts" / "make_street.py"
        subprocess.run([sys.executable, script, STREET], check=True)
    return STREET


def data_flags(case):
    name = case.partition("-")[0]
    path = street() / "labelled" if name == "street" else SHARED / name
    return ["--data", path, *FLAGS.get(name, [])]


def run_row(flags, run):
    shutil.rmtree(run, ignore_errors=True)  # One that is continued would not show its time.
    result, network = watched_run([*flags, "--out", run], ROOT), load_architecture(run)
    row = pick(result, "map50", "map", "exported_map50", "measured_ms", "budget", "seconds")
    row |= pick(result, "parent", "input_size") | pick(result["train"], "map50_interval")
    return row | {"neck": f"{network.tail_op} {network.tail_width}", "blocks": str(network)}


def int8_row(run):
    files = {"int8_ms": run / "model-int8.onnx", "fp32_ms": run / "model.onnx"}
    result = densenas("export", "onnx", run, "--precision", "int8", "--out", files["int8_ms"])
    with open_backend(BackendSettings()) as backend:
        timers = {key: backend.load_graph(path).time_ms for key, path in files.items()}
        return pick(result, "exported_map50") | side_by_side_ms(timers)


def random_networks(found):
    """Drawn evenly from all shapes of the preset, and kept if they measure within 5% of it."""
    rng, kept = np.random.default_rng(0), []
    preset = load_space("boxes").adapt(classes=found.classes)
    shapes = [*product((0.5, 1, 2), (4, 8, 16), range(96, 449, 16))]
    with open_backend(BackendSettings()) as backend:
        ours = backend.load(found.shipped).time_ms
        while len(kept) < RANDOMS:
            factor, stride, side_px = shapes[rng.integers(len(shapes))]
            space = preset.widened(factor).at_stride(stride)
            encoding = Encoding(space.adapt(shaped_like(found.input_size, side_px)))
            network = encoding.architecture(Distribution(encoding).sample(rng))
            if 0.5 < network.macs / found.macs < 2:
                timers = {"ours": ours, "theirs": backend.load(network.shipped).time_ms}
                timed = side_by_side_ms(timers, rounds=10, calls=3)
                kept += [network] * (abs(timed["theirs"] / timed["ours"] - 1) < 0.05)
    return kept


def supernets_choice(run):
    """Its best candidate of the found one's cost, without the brief trainings."""
    finished = FinishedSearch(run, None, False)
    selection = finished.selection(finished.searched_data(None), Distributed.join("cpu"))
    selection.candidates.ranker.finalists = 1
    cost_ms = finished.cost_model.table.total_ms(load_architecture(run))
    return selection.select(1.02 * cost_ms).derived.architecture


def gain_rows(case, run, results):
    found = load_architecture(run)
    networks = {f"found, seed {seed}": (found, seed) for seed in (0, 1)}
    networks["supernet alone"] = supernets_choice(run), 0
    networks |= {f"random {n}": (each, n % 2) for n, each in enumerate(random_networks(found))}
    for label, (network, seed) in networks.items():
        if (name := f"{case} short: {label}") not in results:
            out = FOLDER / name.replace(" ", "-").replace(":", "")
            network.save(path := out.with_name(f"{out.name}.json"))
            flags = ["--steps", GAIN_STEPS, "--seed", seed, "--augment", "photo", "--out", out]
            row = densenas("search", "train", path, *data_flags(case), *flags)
            results.record(
                name, pick(row, "map50", "map", "input_size") | {"neck": network.tail_op}
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="*", default=CASES, help="A set, and a budget in ms.")
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1])
    parser.add_argument("--int8", action="store_true", help="For the first seed.")
    parser.add_argument("--gain", action="store_true", help="For the first seed.")
    parser.add_argument("--out", default=RESULTS / "detection.json")
    arguments = parser.parse_args()
    results = Results(arguments.out)
    for case in arguments.cases:
        for seed in arguments.seeds:
            if (name := f"{case}-{seed}") not in results:
                flags = [*data_flags(case), "--target-ms", case.partition("-")[2], "--seed", seed]
                results.record(name, run_row(flags, FOLDER / name))
        first = FOLDER / f"{case}-{arguments.seeds[0]}"
        if arguments.int8 and f"{case} int8" not in results:
            results.record(f"{case} int8", int8_row(first))
        if arguments.gain:
            gain_rows(case, first, results)


if __name__ == "__main__":
    main()
