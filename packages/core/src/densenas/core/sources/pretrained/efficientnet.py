"""EfficientNet (Tan and Le, 2019), its Lite form, and MobileNetV2, which has the same stages."""

import math
import re

from densenas.core.sources.pretrained.layer_list import LayerList

NAMES = r"efficientnet_(b|lite)([0-5])|mobilenetv2_\d{3}"
KINDS = ("mobilenetv2_100", *(f"efficientnet_{k}{n}" for k in ("b", "lite") for n in range(6)))
_STRIDES = (1, 2, 2, 2, 1, 2, 1)
_LAYERS, _MOBILENET_LAYERS = (1, 2, 2, 3, 3, 4, 1), (1, 2, 3, 4, 3, 3, 1)
_DEPTHS = (1.0, 1.1, 1.2, 1.4, 1.8, 2.2)


def read(name: re.Match[str], layers: LayerList) -> None:
    act, gate = ("silu", "se") if name[1] == "b" else ("relu6", "")
    counts = list(_MOBILENET_LAYERS)
    if name[1]:
        counts = [math.ceil(count * _DEPTHS[int(name[2])]) for count in _LAYERS]
    if name[1] == "lite":
        counts[0] = counts[-1] = 1
    layers.add_stem("conv_stem", "bn1", act)
    for stage, (count, stride) in enumerate(zip(counts, _STRIDES, strict=True)):
        for n in range(count):
            layers.add_inverted(f"blocks.{stage}.{n}", 1 if n else stride, act, gate, stage > 0)
    sources = {"conv": ("conv_head", "bn2")}
    layers.close(f"tail_{act}", layers.width("conv_head"), sources, "classifier")
