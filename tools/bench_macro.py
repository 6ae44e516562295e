"""Does the search find the best networks? NAS-Bench-Macro holds the answers for one small space.

Its authors trained every network three times on CIFAR-10. The table only judges: the search never
sees it. A search takes one core, so two rows may run side by side. Run again, it continues.
"""

import argparse
import json
import time
from itertools import product

import numpy as np
import torch
from harness import RESULTS, SHARED, WORK, Results
from scipy.stats import kendalltau

from densenas.core import load_space
from densenas.core.spaces.encoding import Choice, Encoding
from densenas.search import SearchSettings, load_data, search
from densenas.search.derivation import FinishedSearch
from densenas.search.select.viterbi import WINDOW, scores
from densenas.train.engine.distributed import Distributed

BUDGETS_MMACS, RANGE_MMACS = range(42, 83), (40, 82)
DIGITS = {"mbconv_k3_t3": "1", "mbconv_k5_t6": "2"}
SPACE = load_space(SHARED / "nas-bench-macro.toml")


def key_of(network):
    """The table's, with each stage's skips at its end."""
    stages = zip(network.blocks, SPACE.blocks, strict=True)
    return "".join(
        "".join(DIGITS[op] for op in block.ops).ljust(1 + own.stacking, "0")
        for block, own in stages
    )


class Answers:
    def __init__(self):
        table, encoding = json.loads((SHARED / "nas-bench-macro.json").read_text()), Encoding(SPACE)
        [route] = encoding.routes()
        layers = [layer for edge in route for layer in encoding.layers_of[edge]]
        columns = [np.flatnonzero(encoding.allowed[layer]).tolist() for layer in layers]
        choices = (Choice(route, tuple(zip(layers, ops, strict=True))) for ops in product(*columns))
        rows = {network: table[key_of(network)] for network in map(encoding.architecture, choices)}
        self.top1 = {network: row["mean_acc"] for network, row in rows.items()}
        self._mmacs = {network: network.macs / 1e6 for network in rows}
        self._trainings = {network: row["test_acc"] for network, row in rows.items()}

    def window(self, budget):
        return [n for n, mmacs in self._mmacs.items() if WINDOW * budget <= mmacs <= budget]

    def random(self, budget):
        return np.mean([self.top1[network] for network in self.window(budget)])

    def best(self, budget):
        return max(self.top1[n] for n, mmacs in self._mmacs.items() if mmacs <= budget)

    def closed_percent(self, top1):
        """`top1` has an accuracy for each budget."""
        random, best = (sum(map(score, BUDGETS_MMACS)) for score in (self.random, self.best))
        return round(float(100 * (sum(top1) - random) / (best - random)), 1)

    def trained_once(self):
        """The limit: one of the table's three trainings chooses, and the other two judge."""

        def top1(budget, seed):
            fitting = (self._trainings[n] for n, mmacs in self._mmacs.items() if mmacs <= budget)
            own = max(fitting, key=lambda each: each[seed])
            return (sum(own) - own[seed]) / 2

        return self.closed_percent(np.mean([top1(b, s) for s in range(3)]) for b in BUDGETS_MMACS)

    def judged(self, rankings):
        """For each budget, some networks with a score for each."""
        picks = [max(ranking, key=ranking.get) for ranking in rankings]
        taus = [kendalltau([*r.values()], [self.top1[n] for n in r])[0] for r in rankings]
        return {
            "closed_percent": self.closed_percent(map(self.top1.get, picks)),
            "tau": round(float(np.mean(np.nan_to_num(taus))), 2),
        }


def selection_of(folder, data):
    return FinishedSearch(folder, None, False).selection(data, Distributed.join("cpu"))


def judge_halving(folder, data, answers, finalists):
    """What brief trainings of the best few add. Each budget takes half as long as a search."""

    def top1(budget):
        (selection := selection_of(folder, data)).candidates.ranker.finalists = finalists
        return answers.top1[selection.select(budget).derived.architecture]

    return {"closed_percent": answers.closed_percent(map(top1, BUDGETS_MMACS))}


def judge_stages(folder, data, answers):
    """α and β, the best of their candidates, and what `search derive` ranks those by."""
    selection = selection_of(folder, data)
    candidates, cost_model = selection.candidates, selection.cost_model
    stages = {"alpha": [], "best_candidate": [], "loss": [], "found": []}
    for budget in BUDGETS_MMACS:
        choices = candidates.within(cost_model, budget, budget, ())[0]
        networks = [*map(cost_model.encoding.architecture, choices)]
        losses = candidates.ranker.losses(choices)
        values = (
            map(scores(candidates.distribution).of, choices),
            map(answers.top1.get, networks),
            -losses,
            candidates.ranker.scores(choices, losses),
        )
        for stage, each in zip(stages.values(), values, strict=True):
            stage.append(dict(zip(networks, each, strict=True)))
    return {name: answers.judged(rankings) for name, rankings in stages.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--paper-minutes", type=float, help="By default, as long as seed 0 took.")
    parser.add_argument("--finalists", type=int, help="Also train so many of the best briefly.")
    parser.add_argument("--no-paper", action="store_true")
    parser.add_argument("--out", default=RESULTS / "macro.json")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    results, answers, data = Results(arguments.out), Answers(), load_data(SHARED / "cifar10")
    results.record("training every network once", {"closed_percent": answers.trained_once()})
    counts = {
        "most MACs": lambda network: network.macs,
        "most parameters": lambda network: network.params,
        "most activations": lambda network: network.whole.activations,
    }
    for name, count in counts.items():
        rankings = [{n: count(n) for n in answers.window(budget)} for budget in BUDGETS_MMACS]
        results.record(name, answers.judged(rankings))

    def run(name, settings):
        if name not in results:
            folder, began_s = WORK / "macro" / name.replace(" ", "-"), time.process_time()
            search(SPACE, data, settings, folder, device="cpu")
            seconds = round(time.process_time() - began_s)
            results.record(name, {"seconds": seconds, **judge_stages(folder, data, answers)})

    for seed in arguments.seeds:
        run(f"seed {seed}", SearchSettings(target=RANGE_MMACS, seed=seed))
        if (count := arguments.finalists) and (name := f"seed {seed}, {count}") not in results:
            folder = WORK / "macro" / f"seed-{seed}"
            results.record(name, judge_halving(folder, data, answers, count))
    if not arguments.no_paper:
        minutes = arguments.paper_minutes or results["seed 0"]["seconds"] / 60
        run("paper", SearchSettings.preset("paper", target=RANGE_MMACS, max_minutes=minutes))


if __name__ == "__main__":
    main()
