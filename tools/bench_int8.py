"""What INT8 gains and costs in ONNX Runtime and in OpenVINO, with weights of 8 bits and of 7.

Each trained run that is named is exported in FP32 and in both forms. Every file is scored with
exact sums, and each runtime's three files are timed side by side.
"""

import argparse
from pathlib import Path

from harness import RESULTS, WORK, Results, densenas, side_by_side_ms

from densenas.latency import BackendSettings
from densenas.latency.backends import open_backend
from densenas.latency.timing.machine import sums_overflow

FORMS = {"onnxruntime": "unsigned", "openvino": "fused"}


def one_run(run, backend):
    row, timers = {"has_vnni": not sums_overflow()}, {}
    with open_backend(BackendSettings(backend=backend)) as opened:
        for form in (None, FORMS[backend], f"{FORMS[backend]}-7-bit"):
            name = form or "fp32"
            path = WORK / "int8" / f"{run.name}-{backend}-{name}.onnx"
            flags = ["--precision", "int8", "--int8-form", form] if form else []
            flags += ["--backend", backend, "--max-seconds", 1, "--out", path]
            row[name] = {"top1": densenas("export", "onnx", run, *flags)["exported_top1"]}
            timers[name] = opened.load_graph(path).time_ms
        for name, ms in side_by_side_ms(timers).items():
            row[name]["ms"] = ms
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--out", default=RESULTS / "int8.json")
    arguments = parser.parse_args()
    results = Results(arguments.out)
    for run in arguments.runs:
        for backend in FORMS:
            if (name := f"{run.name}, {backend}") not in results:
                results.record(name, one_run(run, backend))


if __name__ == "__main__":
    main()
