"""What the benchmarks ask of real timm. It runs in timm's own environment, without densenas."""

import csv
import json
import sys
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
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


class Photos(torch.utils.data.Dataset):
    def __init__(self, data, split, transform):
        if data.is_dir():
            self.items = [(p, p.parent.name) for p in sorted(data.glob(f"{split}/*/*.jpg"))]
        else:
            rows = csv.DictReader(data.read_text().splitlines())
            self.items = [
                (data.parent / r["path"], r["label"]) for r in rows if r["split"] == split
            ]
        self.names, self.transform = sorted({label for _, label in self.items}), transform

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        path, label = self.items[index]
        return self.transform(Image.open(path).convert("RGB")), self.names.index(label)


def fine_tune(name, data, side, epochs, seed, lr):
    """The usual script: timm's transforms, AdamW, a cosine, label smoothing, channels-last."""
    torch.manual_seed(int(seed))
    config = timm.data.resolve_data_config(
        {"input_size": (3, int(side), int(side))}, timm.get_pretrained_cfg(name).to_dict()
    )
    train = Photos(Path(data), "train", timm.data.create_transform(**config, is_training=True))
    test = Photos(Path(data), "test", timm.data.create_transform(**config))
    model = timm.create_model(name, pretrained=True, num_classes=len(train.names))
    model.to(memory_format=torch.channels_last)
    batches = torch.utils.data.DataLoader(
        train, 32, True, num_workers=1, drop_last=True, persistent_workers=True
    )
    optimizer = torch.optim.AdamW(model.parameters(), float(lr))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, int(epochs) * len(batches))
    for _ in range(int(epochs)):
        for images, labels in batches:
            logits = model(images.contiguous(memory_format=torch.channels_last))
            torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.1).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    model.eval()
    with torch.no_grad():
        batches = torch.utils.data.DataLoader(test, 64, num_workers=1)
        hits = sum(int((model(images).argmax(1) == labels).sum()) for images, labels in batches)
    print(json.dumps({"top1": 100 * hits / len(test)}))


if __name__ == "__main__":
    {"write": write, "fine_tune": fine_tune}[sys.argv[1]](*sys.argv[2:])
