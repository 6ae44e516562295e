"""What `bench_timm.py` asks of real timm. It runs in timm's environment, without densenas."""

import sys
from pathlib import Path

import numpy as np
import timm
import torch
from timm.models._hub import save_for_hf

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
import seeded


def write(folder, *names):
    """Each network's logits and ONNX export. A name without a tag gets a random checkpoint."""
    for name in names:
        out = Path(folder, name)
        out.mkdir(parents=True, exist_ok=True)
        model = timm.create_model(name, pretrained="." in name).eval()
        if "." not in name:
            for key, values in model.state_dict().items():
                if values.is_floating_point():
                    values.copy_(torch.from_numpy(seeded.tensor(key, values.shape)))
            save_for_hf(model, str(out), safe_serialization=True)
        with torch.no_grad():
            logits = [model(torch.from_numpy(seeded.images(size))) for size in seeded.SIZES]
        np.save(out / "logits.npy", torch.stack(logits).numpy())
        example = (torch.zeros(1, 3, 160, 160),)
        torch.onnx.export(model, example, out / "timm.onnx", opset_version=17, dynamo=False)


if __name__ == "__main__":
    write(*sys.argv[1:])
