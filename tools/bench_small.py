"""On `small` with CIFAR-10 and a measured table: does the found network beat random ones?

This space has the widths and the places of downsampling that NAS-Bench-Macro lacks. Every network
is trained by the default recipe, on one thread. Run again, it continues where it stopped.
"""

import argparse
from statistics import fmean, stdev

import torch
from harness import RESULTS, SHARED, WORK, Results

from densenas.core import load_space
from densenas.core.spaces.distribution import Distribution
from densenas.core.spaces.encoding import Encoding
from densenas.latency import build_table, measure
from densenas.search import SearchSettings, TrainSettings, fit_space, load_data, search, train
from densenas.search.select.cost_model import CostModel
from densenas.search.select.viterbi import WINDOW
from densenas.search.supernet.baselines import random_networks

FOLDER, RANDOMS = WORK / "small", 6
# The budget, as a share of the latency of the space's average network.
SHARE = 0.7


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2, help="Trainings of the found network.")
    parser.add_argument("--out", default=RESULTS / "small.json")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    results, data = Results(arguments.out), load_data(SHARED / "cifar10")
    table = build_table(space := fit_space(load_space("small"), data), FOLDER / "lut.json")
    costs = CostModel(encoding := Encoding(space), table).near(None)
    target = float(f"{SHARE * Distribution(encoding).mean(costs):.2g}")
    settings = SearchSettings(target=target)
    found = search(table, data, settings, FOLDER / "search", measure=False, margin_percent=0)
    window = WINDOW * target, target
    randoms = random_networks(encoding, costs, window, RANDOMS, 0, [found.architecture])
    jobs = [(f"found, seed {n}", found.architecture, n) for n in range(arguments.seeds)]
    jobs[1:1] = [(f"random {n}", network, 0) for n, network in enumerate(randoms, 1)]
    for name, network, seed in jobs:
        if name not in results:
            recipe = TrainSettings(seed=seed, augment="light", mirror="left-right")
            top1 = train(network, data, recipe, FOLDER / name.replace(" ", "")).top1
            times = measure(network, table, max_seconds=2).model_dump()
            row = {key: round(times[key], 4) for key in ("predicted_ms", "measured_ms")}
            results.record(name, {"top1": round(top1, 2), **row, "blocks": str(network)})
    summary = {"target_ms": target}
    for kind in ("found", "random"):
        scores = [row["top1"] for name, row in results.items() if name.startswith(kind)]
        summary |= {kind: round(fmean(scores), 2), f"{kind}_stdev": round(stdev(scores), 2)}
    results.record("summary", summary)


if __name__ == "__main__":
    main()
