"""The best INT8 network against our FP32 one in ONNX Runtime, and against quantising that one.

Run nothing else meanwhile.
"""

import argparse
from functools import partial

from harness import PHOTOS, RESULTS, WORK, Results, densenas, pick

from densenas.latency import BackendSettings
from densenas.latency.backends import open_backend

FOLDER = WORK / "int8"
ROUNDS, CALLS = 150, 10


def side_by_side(files):
    """The 10th percentile of short bursts, in alternating rounds. Keys are (name, backend)."""
    runners = {}
    for (name, backend), path in files.items():
        with open_backend(BackendSettings(backend=backend)) as opened:
            runners[f"{name}, {backend}"] = opened.load_onnx(path)
    times_ms = {key: [] for key in runners}
    for _ in range(ROUNDS):
        for key, runner in runners.items():
            times_ms[key].append(min(runner.time_ms() for _ in range(CALLS)))
    return {key: round(sorted(each)[ROUNDS // 10], 4) for key, each in times_ms.items()}


def one_set(data, target_ms, backend):
    floats, integers = FOLDER / f"{data}-fp32", FOLDER / f"{data}-int8"
    run = partial(
        densenas, "run", "--data", PHOTOS[data], "--space", "timm/mobilenetv3_small_100.lamb_in1k"
    )
    int8 = ["--backend", backend, "--precision", "int8"]
    after = floats / "int8.onnx"
    done = {
        "fp32": run("--target-ms", target_ms, "--out", floats),
        "int8": run("--target-ms", round(target_ms / 1.5, 3), *int8, "--out", integers),
        "quantised afterwards": densenas("export", "onnx", floats, *int8, "--out", after),
    }
    paths = dict(zip(done, (floats / "model.onnx", integers / "model.onnx", after), strict=True))
    return {
        "exported_top1": {name: result["exported_top1"] for name, result in done.items()},
        "int8": pick(done["int8"], "top1", "input_size", "predicted_ms", "measured_ms", "budget"),
        "ms": side_by_side(
            {(n, b): p for n, p in paths.items() for b in ("onnxruntime", "openvino")}
        ),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="*", default=list(PHOTOS))
    parser.add_argument("--target-ms", type=float, default=0.6, help="in FP32; INT8 gets 2/3 of it")
    parser.add_argument("--backend", default="openvino", help="for INT8")
    parser.add_argument("--out", default=RESULTS / "int8.json")
    arguments = parser.parse_args()
    results = Results(arguments.out)
    for data in arguments.data:
        if data not in results:
            results.record(data, one_set(data, arguments.target_ms, arguments.backend))


if __name__ == "__main__":
    main()
