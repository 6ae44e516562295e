"""Write tests/stored/torchvision.json.gz: its networks' shapes, and logits for seeded weights.

Run it where torchvision is installed.
"""

import gzip
import json
import sys
from pathlib import Path

import torch
import torchvision

TESTS = Path(__file__).resolve().parent.parent / "tests"
sys.path.insert(0, str(TESTS))
import seeded  # noqa: E402

NAMES = "resnet18", "mobilenet_v2", "mobilenet_v3_small", "mobilenet_v3_large", "efficientnet_b0"
found = {}
for name in NAMES:
    network = torchvision.models.get_model(name, num_classes=7).eval()
    shapes = {k: list(t.shape) for k, t in network.state_dict().items() if t.dim()}
    network.load_state_dict(
        {k: torch.from_numpy(seeded.tensor(k, s)) for k, s in shapes.items()}, strict=False
    )
    with torch.no_grad():
        logits = network(torch.from_numpy(seeded.images(seeded.SIZES[1])))
    found[name] = {"shapes": shapes, "logits": logits.tolist()}
(TESTS / "stored/torchvision.json.gz").write_bytes(
    gzip.compress(json.dumps(found).encode(), mtime=0)
)
