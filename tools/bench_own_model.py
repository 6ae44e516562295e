"""Making a user's own ResNet-18 faster, in one command.

The user's model is fine-tuned on flowers at 224 px, and saved as torchvision would save it.
"""

import argparse
import json

import torch
from harness import PHOTOS, RESULTS, WORK, Results, densenas, pick, side_by_side_ms

from densenas.core import load_architecture, load_model
from densenas.core.sources.pretrained.kinds import open_pretrained
from densenas.latency import BackendSettings
from densenas.latency.backends import open_backend

FOLDER, RESNET = WORK / "own-model", "timm/resnet18.a1_in1k"
DATA = "--data", PHOTOS["flowers"]


def users_checkpoint():
    """timm and torchvision give a ResNet's tensors the same names."""
    if not (path := FOLDER / "resnet18.pth").exists():
        recipe = ["--epochs", 2, "--settings", '{"frozen_reduction": 16}', "--input-size", 224]
        densenas("search", "train", RESNET, *DATA, *recipe, "--out", FOLDER / "users")
        their_name = open_pretrained(RESNET).their_name
        tensors = load_model(FOLDER / "users").network.state_dict().items()
        torch.save({their_name(k): v for k, v in tensors if "num_batches" not in k}, path)
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target-ms", type=float, default=6.6, help="the budget of the run")
    parser.add_argument("--effort", default="normal")
    parser.add_argument("--train-only", action="store_true")
    parser.add_argument("--out", default=RESULTS / "own-model.json")
    arguments = parser.parse_args()
    path, run = users_checkpoint(), FOLDER / f"{arguments.target_ms:g}-{arguments.effort}"
    flags = ["--target-ms", arguments.target_ms, "--effort", arguments.effort]
    result = densenas("run", *DATA, "--space", path, "--rival", path, *flags, "--out", run)
    if arguments.train_only:
        return
    networks = {"users_ms": load_architecture(path), "ms": load_architecture(run)}
    with open_backend(BackendSettings()) as backend:
        timers = {key: backend.load(network.whole).time_ms for key, network in networks.items()}
        row = side_by_side_ms(timers, rounds=40) | pick(result, "top1", "input_size")
    row["users_top1"] = json.loads((run / "rival.json").read_text())["top1"]
    Results(arguments.out).record(f"{arguments.target_ms:g} ms, {arguments.effort}", row)


if __name__ == "__main__":
    main()
