"""MobileNetV4-Conv (Qin et al., 2024)."""

import re

from densenas.core.sources.pretrained.layer_list import LayerList

NAMES = r"mobilenetv4_conv_(small|medium|large)(?:_0\d\d)?"
KINDS = tuple(f"mobilenetv4_conv_{size}" for size in ("small", "medium", "large"))
# A stage begins with a stride. Its layers are a convolution (c), a fused block (f), or an inverted
# bottleneck with a depthwise layer at its start (s), in its middle (m), at both (b) or neither (n).
_STAGES = {
    "small": ["cc", "cc", "bmmmms", "bbmmmm"],
    "medium": ["f", "bb", "bbbbbsns", "bbbbnsbbnns"],
    "large": ["f", "bb", "bbbbbbbbbbs", "bbbbsbssbbsss"],
}
_PARTS = {"start": "dw_start", "expand": "pw_exp", "depthwise": "dw_mid", "project": "pw_proj"}


def _add(layers: LayerList, at: str, kind: str, stride: int) -> None:
    if kind == "c":
        conv = f"{at}.conv"
        layers.add(f"conv_k{layers.kernel(conv)}_relu", conv, stride, {"conv": (conv, f"{at}.bn1")})
    elif kind == "f":
        first, last = f"{at}.conv_exp", f"{at}.conv_pwl"
        op = f"fused_k{layers.kernel(first)}_e{layers.width(first)}_relu"
        sources = {"expand": (first, f"{at}.bn1"), "project": (last, f"{at}.bn2")}
        layers.add(op, last, stride, sources)
    else:
        sources = {node: (f"{at}.{part}.conv", f"{at}.{part}.bn") for node, part in _PARTS.items()}
        start = layers.kernel(sources["start"][0]) if kind in "sb" else 0
        middle = layers.kernel(sources["depthwise"][0]) if kind in "mb" else 0
        op = f"uib_a{start}_k{middle}_e{layers.width(sources['expand'][0])}_relu"
        layers.add(op, sources["project"][0], stride, sources)


def read(name: re.Match[str], layers: LayerList) -> None:
    stages = _STAGES[name[1]]
    layers.add_stem("conv_stem", "bn1", "relu")
    for stage, kinds in enumerate(stages):
        for n, kind in enumerate(kinds):
            _add(layers, f"blocks.{stage}.{n}", kind, 1 if n else 2)
    layers.close_with_head(f"blocks.{len(stages)}.0", "relu", "norm_head")
