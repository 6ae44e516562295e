"""Everything that needs a real card, in under 8 minutes. Writes one JSON result.

Each step is a command in a process of its own, so that one failure does not hide the rest.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import machine

from densenas.core.devices import torch_problem
from densenas.latency.gpu.cards import has_fast_fp16, list_cards

LIMIT_S = 465
# Few ops and networks, since each is an engine to build.
SPACE = """
input_size = 64
channels = 3
classes = 10
max_jump = 2
tail_width = 256
ops = ["mbconv_k3_t3", "mbconv_k5_t6"]
fixed = [{ op = "conv_k3", width = 16, stride = 2 }]
blocks = [
    { width = 32, reduction = 4, stacking = 1 },
    { width = 48, reduction = 4, stacking = 0 },
    { width = 96, reduction = 8, stacking = 0 },
]
"""
KEPT = (
    "error",
    "doubts",
    "supernet_top1",
    "top1",
    "parity_error",
    "predicted_ms",
    "measured_ms",
    "backends",
)


class Check:
    def __init__(self, folder):
        self.folder, self.steps, self.deadline = folder, {}, time.monotonic() + LIMIT_S

    def note(self, name, status, **details):
        self.steps[name] = {"status": status, **details}
        print(f"{status:8}{name} {details.get('reason', '')}", flush=True)
        return details if status == "passed" else None

    def run(self, name, limit_s, *arguments, read=None):
        began = time.monotonic()
        try:
            done = subprocess.run(
                [sys.executable, *map(str, arguments)],
                cwd=self.folder,
                capture_output=True,
                text=True,
                timeout=max(1, min(limit_s, self.deadline - began)),
            )
        except subprocess.TimeoutExpired:
            return self.note(name, "failed", reason="it ran out of time")
        if done.returncode:
            return self.note(name, "failed", reason=done.stderr[-1500:])
        values = json.loads((self.folder / read).read_text() if read else done.stdout)
        kept = {key: value for key, value in values.items() if read or key in KEPT}
        return self.note(name, "passed", seconds=round(time.monotonic() - began, 1), **kept)

    def command(self, name, limit_s, *arguments):
        return self.run(name, limit_s, "-m", "densenas", *arguments, "--json")


def check_all(check, card):
    """Without a card, the same steps on the CPU: that tries the script itself."""
    gpu, on = (card.index, ["--gpu", card.index]) if card else (None, [])
    problem = torch_problem(gpu) if card else None
    device = f"cuda:{gpu}" if card and not problem else "cpu"
    (check.folder / "space.toml").write_text(SPACE)
    doctor = check.command("doctor", 60, "doctor") or {"backends": []}
    tables = []
    for backend in (row for row in doctor["backends"] if (row["gpu"] is None) == (card is None)):
        name = backend["backend"]
        if not backend["works"]:
            check.note(f"table, {name}", "skipped", reason=backend["problem"])
            continue
        flags = ["--space", "space.toml", "--backend", name, *on, "--batch-size", 32 if card else 1]
        flags += ["--optimization-level", 1, "--max-seconds", 8, "--out", f"{name}.json"]
        limit_s = 170 if name == "tensorrt" else 50
        if check.command(f"table, {name}", limit_s, "latency", "build-lut", *flags):
            tables.append(f"{name}.json")
    if not tables:
        return
    short = ["--data", "sample", "--steps", 40 if device == "cpu" else 300, "--device", device]
    check.command(f"search, {device}", 60, "search", "run", "--lut", tables[-1], *short)
    check.command(f"training, {device}", 45, "search", "train", *short)
    variants = {"": []}
    if card:
        variants[", CUDA graphs"] = ["--cuda-graphs"] if not problem else None
        variants[", FP16"] = ["--precision", "fp16"] if has_fast_fp16(card) else None
    for table in tables:
        kind = "trt" if table == "tensorrt.json" else "onnx"
        for label, flags in variants.items():
            name = f"export {kind}, {table.removesuffix('.json')}{label}"
            if flags is None:
                check.note(name, "skipped", reason="the card, or torch on it, lacks this")
            else:
                check.command(
                    name, 30, "export", kind, "--lut", table, "--max-seconds", 2, "--force", *flags
                )
    if device == "cpu":
        check.note("throughput and memory", "skipped", reason=problem or "no card")
        return
    flags = ["--device", device, "--steps", 12, 90, 60, "--out", "speed.json"]
    script = Path(__file__).resolve().with_name("bench_speed.py")
    check.run("throughput and memory", 120, script, *flags, read="speed.json")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", type=int, default=0)
    parser.add_argument("--cpu", action="store_true", help="try the script without a card")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    arguments = parser.parse_args()
    cards = {} if arguments.cpu else {card.index: card for card in list_cards()}
    card = cards.get(arguments.gpu)
    with tempfile.TemporaryDirectory() as folder:
        check = Check(Path(folder))
        if card or arguments.cpu:
            check_all(check, card)
        else:
            check.note("card", "failed", reason=f"There is no GPU {arguments.gpu}.")
    result = {"machine": machine(), "card": card and vars(card), "steps": check.steps}
    arguments.out.write_text(json.dumps(result, indent=1) + "\n")
    sys.exit(any(step["status"] == "failed" for step in check.steps.values()))


if __name__ == "__main__":
    main()
