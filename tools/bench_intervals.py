"""How often the stated 95% interval holds the true accuracy, for simulated test sets.

Each group has an accuracy of its own, from a beta distribution with that correlation.
"""

import argparse
from itertools import product

import numpy as np
from harness import RESULTS, Results

from densenas.train.tasks.intervals import interval_percent, wilson_percent

TRUTHS, CORRELATIONS, SIZES = (0.6, 0.9, 0.98), (0.001, 0.05, 0.3, 0.8), (6, 60, None)
REPEATS = 1000


def one_case(groups, truth, correlation, size, rng):
    """The coverage, and the mean width over that of taking each group for one image."""
    weight, rows = 1 / correlation - 1, []
    for _ in range(REPEATS):
        sizes = np.full(groups, size) if size else np.ceil(rng.lognormal(2, 1, groups)).astype(int)
        members = np.repeat(np.arange(groups), sizes)
        own = rng.beta(truth * weight, (1 - truth) * weight, groups)
        right = rng.random(len(members)) < own[members]
        low, high = interval_percent(right, members)
        widest = wilson_percent(right.mean(), sizes.sum() ** 2 / np.square(sizes).sum())
        rows.append((low <= 100 * truth <= high, (high - low) / np.ptp(widest)))
    return np.mean(rows, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default=RESULTS / "intervals.json")
    results, rng = Results(parser.parse_args().out), np.random.default_rng(0)
    for groups in (5, 10, 30, 200):
        if (name := f"{groups} groups") not in results:
            cases = [*product(TRUTHS, CORRELATIONS, SIZES)]
            coverage, widths = np.transpose([one_case(groups, *case, rng) for case in cases])
            alike = [correlation <= 0.05 and size == 60 for _, correlation, size in cases]
            row = {"mean": coverage.mean(), "least": coverage.min(), "width": widths[alike].mean()}
            results.record(name, {key: round(float(value), 3) for key, value in row.items()})


if __name__ == "__main__":
    main()
