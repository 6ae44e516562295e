"""The three commands on a real card and a small space, in under 8 minutes. Writes one JSON file.

Each step is a command in a process of its own. It passes, fails or is skipped with a reason. On a
card, the script only succeeds if an engine was built. TensorRT runs in the Python that
densenas.toml names, as it does for the commands, or in that of --python.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.metadata import distributions
from pathlib import Path

from harness import machine

from densenas.cli.config import CONFIG
from densenas.core import load_architecture
from densenas.core.cards import has_fast_fp16, has_fast_int8, list_cards
from densenas.core.networks.devices import torch_problem
from densenas.core.storage.files import read_toml

LIMIT_S = 460
# 18 networks of 10 ops: few engines to build, and still enough for the table to state its error.
SPACE = """
input_size = 96
channels = 3
classes = 10
max_jump = 1
tail_width = 256
ops = ["mbconv_k3_t3", "mbconv_k3_t6", "mbconv_k5_t6"]
fixed = [{ op = "conv_k3", width = 16, stride = 2 }]
blocks = [
    { width = 32, reduction = 4, stacking = 1, ops = ["fused_k3_t2", "mbconv_k5_t6"] },
    { width = 96, reduction = 8, stacking = 0 },
]
"""
KEPT = {
    *("backends", "conditions", "environment", "error", "doubts", "supernet_top1", "top1"),
    *("exported_top1", "paced_ms", "p90_ms", "layers"),
    *("parity_error", "predicted_ms", "measured_ms", "median_ms", "error_percent", "budget"),
}
LIBRARIES = ("densenas", "torch", "tensorrt", "onnx", "pycuda", "nvidia-cudnn", "nvidia-ml-py")


class Check:
    def __init__(self, folder, out, header):
        self.folder, self.out, self.header = folder, out, header
        self.steps, self.deadline = {}, time.monotonic() + LIMIT_S

    def note(self, name, status, **details):
        self.steps[name] = {"status": status, **details}
        self.out.write_text(json.dumps({**self.header, "steps": self.steps}, indent=1) + "\n")
        print(f"{status:8}{name}. {details.get('reason', '')}", flush=True)
        return details if status == "passed" else None

    def lacks(self, name):
        """Why a step that needs that one cannot run."""
        step = self.steps[name]
        if step["status"] == "skipped":
            return step["reason"]
        return f"The step '{name}' failed." if step["status"] == "failed" else None

    def run(self, name, limit_s, *arguments, skip=None):
        began = time.monotonic()
        if skip or self.deadline - began < 15:
            return self.note(name, "skipped", reason=skip or "The 8 minutes are used up.")
        process = subprocess.Popen(
            [sys.executable, "-m", "densenas", *map(str, arguments), "--json"],
            cwd=self.folder,
            # Earlier engines would hide how long building takes.
            env={**os.environ, "DENSENAS_CACHE": str(self.folder / "cache")},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        try:
            out, errors = process.communicate(timeout=min(limit_s, self.deadline - began))
        except subprocess.TimeoutExpired:
            process.kill()
            return self.note(name, "failed", reason="It ran out of time.")
        if process.returncode:
            return self.note(name, "failed", reason=errors[-1500:])
        kept = {key: value for key, value in json.loads(out).items() if key in KEPT}
        warnings = [line for line in errors.splitlines() if line.startswith("Warning")]
        seconds = round(time.monotonic() - began, 1)
        return self.note(name, "passed", seconds=seconds, **kept, warnings=warnings)


def check_all(check, card, python=None):
    """Without a card, the same steps on the CPU: that tries the script itself."""
    problem = torch_problem(card.index) if card else None
    device = f"cuda:{card.index}" if card and not problem else "cpu"
    (check.folder / "space.toml").write_text(SPACE)
    # Only TensorRT lives in the other Python. The other backends are those of this one.
    there = ["--python", python] if python else []
    rows = (check.run("doctor", 70, "doctor") or {}).get("backends", [])
    if python:
        found = check.run("doctor, in TensorRT's Python", 70, "doctor", *there) or {}
        rows = [row for row in rows if row["backend"] != "tensorrt"]
        rows += [row for row in found.get("backends", []) if row["backend"] == "tensorrt"]
    problems = {"tensorrt": None if card else "TensorRT needs a GPU."}
    problems |= {r["backend"]: r["problem"] for r in rows if (r["gpu"] is None) == (card is None)}

    def table(backend, limit_s, int8=False, skip=None):
        flags = ["--space", "space.toml", "--backend", backend]
        flags += (
            ["--precision", "int8", "--out", "int8.json"] if int8 else ["--out", f"{backend}.json"]
        )
        flags += ["--max-seconds", 8, *(["--gpu", card.index, "--batch-size", 32] if card else [])]
        flags += there * (backend == "tensorrt")
        name, skip = f"build-lut, {backend}" + ", INT8" * int8, problems.get(backend) or skip
        return check.run(name, limit_s, "latency", "build-lut", *flags, skip=skip)

    # The three commands come first, with the best table that builds.
    backends = {"tensorrt": 210, "onnxruntime": 60, "torch": 50}
    best = next((name for name, limit_s in backends.items() if table(name, limit_s)), None)
    short = ["--data", "sample", "--steps", 20 if device == "cpu" else 200, "--device", device]
    searched = f"search run, on {device}"
    flags = ["--lut", f"{best}.json", "--no-measure", "--margin", 0, *short]
    check.run(searched, 70, "search", "run", *flags, skip=None if best else "No table was built.")
    check.run(
        f"search train, on {device}", 50, "search", "train", *short, skip=check.lacks(searched)
    )
    # An export needs no search: without one, it takes random weights of a published network.
    export = [
        "mobilenet-v2-0.35" if check.lacks(searched) else "run",
        "--max-seconds",
        3,
        "--force",
    ]
    engine = ["export", "trt", *export, "--gpu", card.index if card else 0, *there]
    no_engine = problems["tensorrt"]
    check.run("export trt", 60, *engine, skip=no_engine)

    detector = load_architecture("mobilenet-v2-0.35").with_neck(8).replace(classes=3)
    detector.save(check.folder / "detector.json")
    picking = ["export", "trt", "detector.json", *engine[3:]]
    check.run("export trt, a detector", 60, *picking, skip=no_engine)

    paced = ["latency", "measure", export[0], "--max-seconds", 3, "--fps", 30, "--layers"]
    on_card = ["--backend", "tensorrt", "--gpu", card.index, *there] if card else []
    check.run("measure, paced and by layer", 50, *paced, *on_card, skip=card and no_engine)

    for name, limit_s in backends.items():
        if f"build-lut, {name}" not in check.steps:
            table(name, limit_s)
    skip = check.lacks("build-lut, onnxruntime") or check.lacks(searched)
    check.run("export onnx", 40, "export", "onnx", *export, "--lut", "onnxruntime.json", skip=skip)
    no_graphs = no_engine or problem or (python and "pycuda has no CUDA graphs.")
    check.run("export trt, CUDA graphs", 40, *engine, "--cuda-graphs", skip=no_graphs)
    slow = None if card and has_fast_fp16(card) else "The card has no fast FP16."
    check.run("export trt, FP16", 60, *engine, "--precision", "fp16", skip=no_engine or slow)
    slow = None if card and has_fast_int8(card) else "The card has no fast INT8."
    check.run("export trt, INT8", 90, *engine, "--precision", "int8", skip=no_engine or slow)
    table("tensorrt", 150, int8=True, skip=slow)
    if card and (cause := check.lacks("build-lut, tensorrt") or check.lacks("export trt")):
        check.note("the three commands reach TensorRT", "failed", reason=cause)


def tensorrt_python(given):
    """The steps run in another folder, where neither densenas.toml nor a relative path is found."""
    python = given or (read_toml(CONFIG).get("python") if CONFIG.exists() else None)
    return str(Path(python).expanduser().absolute()) if python and os.sep in python else python


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", type=int, default=0)
    parser.add_argument("--cpu", action="store_true", help="try the script without a card")
    parser.add_argument("--python", help="TensorRT's interpreter; by default that of densenas.toml")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    arguments = parser.parse_args()
    cards = {} if arguments.cpu else {card.index: card for card in list_cards()}
    card = cards.get(arguments.gpu)
    versions = {d.name: d.version for d in distributions() if d.name.lower().startswith(LIBRARIES)}
    python = tensorrt_python(arguments.python)
    header = {"machine": machine(), "card": card and vars(card), "versions": versions}
    header["tensorrt_python"] = python
    with tempfile.TemporaryDirectory() as folder:
        check = Check(Path(folder), arguments.out, header)
        if card or arguments.cpu:
            check_all(check, card, python)
        else:
            check.note("card", "failed", reason=f"There is no GPU {arguments.gpu}.")
    sys.exit(any(step["status"] == "failed" for step in check.steps.values()))


if __name__ == "__main__":
    main()
