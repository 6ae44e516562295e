"""MobileNetV3 (Howard et al., 2019)."""

import re

from densenas.core.sources.pretrained.layer_list import LayerList

NAMES = r"mobilenetv3_(small|large)_\d{3}"
KINDS = "mobilenetv3_small_100", "mobilenetv3_large_100"
# Each stage's layers, stride, activation and gate.
_STAGES = {
    "small": [
        (1, 2, "relu", "hse"),
        (2, 2, "relu", ""),
        (3, 2, "hswish", "hse"),
        (2, 1, "hswish", "hse"),
        (3, 2, "hswish", "hse"),
    ],
    "large": [
        (1, 1, "relu", ""),
        (2, 2, "relu", ""),
        (3, 2, "relu", "hse"),
        (4, 2, "hswish", ""),
        (2, 1, "hswish", "hse"),
        (3, 2, "hswish", "hse"),
    ],
}


def read(name: re.Match[str], layers: LayerList) -> None:
    stages = _STAGES[name[1]]
    layers.add_stem("conv_stem", "bn1", "hswish")
    for stage, (count, stride, act, gate) in enumerate(stages):
        for n in range(count):
            layers.add_inverted(f"blocks.{stage}.{n}", 1 if n else stride, act, gate, stage > 0)
    layers.close_with_head(f"blocks.{len(stages)}.0", "hswish", None)
