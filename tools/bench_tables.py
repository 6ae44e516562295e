"""Build tables, and score each on 100 fresh networks in another process. Run nothing else."""

import argparse
import subprocess
import sys

from harness import RESULTS, WORK, Results, densenas, pick

SMALL = ["--space", "small", "--data", "sample"]
MOBILE = ["--space", "mobile"]
PARENT = ["--space", "pretrained", "--input-size", 192, "--classes", 10]
# Name: flags, and how often it is repeated.
CASES = {
    "small onnxruntime": ([*SMALL, "--backend", "onnxruntime"], 3),
    "mobile onnxruntime": ([*MOBILE, "--backend", "onnxruntime"], 3),
    "small torch": ([*SMALL, "--backend", "torch"], 3),
    "mobile torch": ([*MOBILE, "--backend", "torch"], 3),
    "small onnxruntime, int8": ([*SMALL, "--precision", "int8"], 1),
    "small openvino": ([*SMALL, "--backend", "openvino"], 1),
    "small openvino, int8": ([*SMALL, "--backend", "openvino", "--precision", "int8"], 1),
    "parent onnxruntime": (PARENT, 3),
    "parent onnxruntime, int8": ([*PARENT, "--precision", "int8"], 3),
    "parent openvino": ([*PARENT, "--backend", "openvino"], 3),
    "parent openvino, int8": ([*PARENT, "--backend", "openvino", "--precision", "int8"], 3),
    "parent litert": ([*PARENT, "--backend", "litert"], 3),
    "parent litert, int8": ([*PARENT, "--backend", "litert", "--precision", "int8"], 3),
    "small onnxruntime, batch 32": ([*SMALL, "--batch-size", 32], 1),
    "small onnxruntime, 2 threads": ([*SMALL, "--threads", 2], 1),
    "mobile onnxruntime, 2 threads": ([*MOBILE, "--threads", 2], 1),
    "small onnxruntime, busy": (SMALL, 1),
    "mobile onnxruntime, busy": (MOBILE, 1),
}
# Loads every core and the memory bus, for the given seconds.
BUSY = """
import sys, time, torch
x, end = torch.rand(2000, 2000), time.time() + float(sys.argv[1])
while time.time() < end:
    x @ x
"""
SCORES = ("mape_percent", "worst_percent", "within_10_percent", "spearman")


def run_case(name, flags, seed, results):
    table = WORK / "tables" / f"{name.replace(',', '').replace(' ', '-')}.json"
    busy = None
    if name.endswith(", busy"):
        half_s = results[f"{name.removesuffix(', busy')} #1"]["build_seconds"] / 2
        busy = subprocess.Popen([sys.executable, "-c", BUSY, str(half_s)])
    built = densenas("latency", "build-lut", *flags, "--out", table, "--force")
    if busy:
        busy.wait()
    scored = densenas("latency", "validate", "--lut", table, "--seed", seed)
    return {
        **pick(scored, *SCORES, "repeatability_percent"),
        **{
            f"{rival}_mape_percent": scored[rival]["mape_percent"]
            for rival in ("uncorrected", "raw_sum", "mac_baseline")
        },
        "stated_percent": built["error"]["mean_percent"],
        "cache_term": built.get("cache_term"),
        "doubts": built["doubts"],
        "build_seconds": built["seconds"],
        "peak_mb": max(built["peak_mb"], scored["peak_mb"]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"of: {list(CASES)}")
    parser.add_argument("--repeats", type=int, default=3, help="at most")
    parser.add_argument("--out", default=RESULTS / "tables.json")
    arguments = parser.parse_args()
    results = Results(arguments.out)
    for repeat in range(1, arguments.repeats + 1):
        for name in arguments.cases:
            flags, repeats = CASES[name]
            if repeat <= repeats and f"{name} #{repeat}" not in results:
                results.record(f"{name} #{repeat}", run_case(name, flags, repeat, results))


if __name__ == "__main__":
    main()
