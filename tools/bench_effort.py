"""What `--effort` costs and gains. Each case is one whole `densenas run`.

For `normal` on grocery, see the rows of `bench_rivals.py` at the same budget.
"""

import argparse

import torch
from harness import PHOTOS, RESULTS, WORK, Results, densenas, pick

BUDGET_MS = 0.3
CASES = {"quick": "flowers", "normal": "flowers", "thorough": "grocery"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--efforts", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--flags", default="", help="more of them for `densenas run`")
    parser.add_argument("--out", default=RESULTS / "effort.json")
    arguments = parser.parse_args()
    results = Results(arguments.out)
    for seed, effort in ((s, effort) for s in arguments.seeds for effort in arguments.efforts):
        if (name := f"{CASES[effort]}, {effort}, seed {seed}") not in results:
            flags = ["--target-ms", BUDGET_MS, "--effort", effort, "--seed", seed]
            flags += [*arguments.flags.split(), "--out", WORK / "effort" / f"{effort}-{seed}"]
            result = densenas("run", "--data", PHOTOS[CASES[effort]], *flags)
            row = pick(result, "top1", "input_size", "predicted_ms", "measured_ms", "seconds")
            results.record(
                name, row | {"threads": torch.get_num_threads(), "flags": arguments.flags}
            )


if __name__ == "__main__":
    main()
