"""Our reading of pretrained networks against real timm: the same logits, and no slower in ONNX."""

import argparse
import gzip
import json
import subprocess
import sys

import numpy as np
import safetensors.numpy
import torch
from harness import RESULTS, ROOT, WORK, Results

from densenas.core import load_model
from densenas.core.graphs.onnx_writer import build_graph
from densenas.core.networks.folding import folded_weights
from densenas.latency import BackendSettings
from densenas.latency.backends import open_backend
from densenas.latency.timer import Job, Timer

sys.path.append(str(ROOT / "tests"))
import seeded

NAMES = (
    "mobilenetv3_small_100.lamb_in1k",
    "mobilenetv4_conv_small.e2400_r224_in1k",
    "efficientnet_b0.ra_in1k",
    "resnet18.a1_in1k",
    "resnet50.a1_in1k",
    "mobilenetv2_100",
    "mobilenetv3_large_100",
    "efficientnet_lite0",
    "mobilenetv4_conv_medium",
)
FOLDER = WORK / "timm"


def graph_of(model, size, batch_size):
    whole = model.architecture.replace(input_size=size).whole
    return build_graph(whole, folded_weights(model.network), batch_size).SerializeToString()


def compare(name, seconds):
    model = load_model(f"timm/{name}" if "." in name else FOLDER / name)
    row = {"module_error": 0.0, "onnx_error": 0.0}
    for size, expected in zip(seeded.SIZES, np.load(FOLDER / name / "logits.npy"), strict=True):
        images = seeded.images(size)
        with open_backend(BackendSettings(backend="onnxruntime", batch_size=4)) as backend:
            runner = backend.load_graph(graph_of(model, size, 4))
        found = {
            "module_error": model.network(torch.from_numpy(images)).detach().numpy(),
            "onnx_error": runner.infer(images),
        }
        for key, logits in found.items():
            row[key] = max(row[key], float(np.abs(logits - expected).max() / expected.std()))
    graphs = {"ours_ms": graph_of(model, 160, 1), "timm_ms": FOLDER / name / "timm.onnx"}
    with open_backend(BackendSettings(backend="onnxruntime")) as backend:
        timer = Timer(backend)
        timer.time(
            [Job(k, lambda g=g: backend.load_graph(g)) for k, g in graphs.items()],
            seconds,
            at_least=1,
        )
        return row | {key: timing.ms for key, timing in timer.timings(graphs).items()}


def stored_for_tests(name):
    logits = np.load(FOLDER / name / "logits.npy")[:, :, :12]
    if "." in name:
        return {"logits": logits.tolist()}
    tensors = safetensors.numpy.load_file(FOLDER / name / "model.safetensors")
    return {
        "logits": logits.tolist(),
        "config": json.loads((FOLDER / name / "config.json").read_text()),
        "shapes": {key: values.shape for key, values in tensors.items() if values.ndim},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="that of an environment with timm and onnx")
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--seconds", type=float, default=4, help="of timing, for each network")
    parser.add_argument("--store", action="store_true", help="renew the logits that tests keep")
    parser.add_argument("--out", default=RESULTS / "timm.json")
    arguments = parser.parse_args()
    if missing := [n for n in arguments.names if not (FOLDER / n / "timm.onnx").exists()]:
        subprocess.run(
            [arguments.python, ROOT / "tools/timm_side.py", FOLDER, *missing], check=True
        )
    results = Results(arguments.out)
    for name in arguments.names:
        if name not in results:
            results.record(name, compare(name, arguments.seconds))
    if arguments.store:
        content = json.dumps({name: stored_for_tests(name) for name in arguments.names}).encode()
        (ROOT / "tests/stored/timm.json.gz").write_bytes(gzip.compress(content, mtime=0))


if __name__ == "__main__":
    main()
