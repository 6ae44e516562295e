"""Networks from the literature, by name."""

import re

from densenas.core.spaces.architecture import Architecture

# Each block is width/stride and its ops; 73 is kernel 7, expansion 3. Last, the tail's width.
_DENSENAS = {
    "densenas-a": (
        "24/2 33, 48/2 76 73, 72/2 56 33 53, 128/1 33 33, 176/2 33 36 33 36, 384/1 56",
        1984,
    ),
    "densenas-b": (
        "24/2 36, 48/2 53 33 33, 72/2 36 33 53, 128/1 36 33, 160/2 36 33 56 53, "
        "176/1 33 36 36, 384/1 76",
        1984,
    ),
    "densenas-c": (
        "24/2 36, 48/2 76 33, 72/2 56 36 33, 128/1 36 33 33, 160/2 36 73 56 73, "
        "176/1 33 36 36 36, 384/1 76",
        1984,
    ),
    "densenas-v1-a": (
        "24/2 53 53 33 33, 48/2 56 33 33, 80/2 76 73 56 53, 112/1 36 33 33, 160/2 56 56 73, "
        "352/1 36 33, 416/1 36, 480/1 33",
        1728,
    ),
}
# Width, layers and stride of each stage (Sandler et al., 2018, table 2).
_MOBILENET_V2 = [(24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
PUBLISHED_NAMES = (*_DENSENAS, "mobilenet-v2", "mobilenet-v2-WIDTH")


def published(name: str) -> Architecture | None:
    """The ImageNet network of that name; `mobilenet-v2-0.75` is MobileNetV2 at width 0.75."""
    if match := re.fullmatch(r"mobilenet-?v2(?:-(\d{1,2}(?:\.\d+)?))?", name):
        return mobilenet_v2(float(match[1] or 1))
    if name not in _DENSENAS:
        return None
    text, tail_width = _DENSENAS[name]
    blocks = []
    for row in text.split(", "):
        width, stride, *codes = row.replace("/", " ").split()
        ops = [f"mbconv_k{kernel}_t{expansion}" for kernel, expansion in map(tuple, codes)]
        blocks.append({"width": int(width), "stride": int(stride), "ops": ops})
    return _imagenet_network(name, (16, 16), blocks, tail_width, norm_eps=1e-3)


def mobilenet_v2(width_multiplier: float = 1.0) -> Architecture:
    def scaled(width: int) -> int:
        exact = width * width_multiplier
        rounded = max(8, int(exact + 4) // 8 * 8)
        return rounded + 8 if rounded < 0.9 * exact else rounded

    blocks = [
        {"width": scaled(width), "stride": stride, "ops": ["mbconv_k3_t6"] * layers}
        for width, layers, stride in _MOBILENET_V2
    ]
    stem, tail_width = (scaled(32), scaled(16)), max(1280, scaled(1280))
    return _imagenet_network("MobileNetV2", stem, blocks, tail_width, norm_eps=1e-5)


def _imagenet_network(
    name: str, stem: tuple[int, int], blocks: object, tail_width: int, norm_eps: float
) -> Architecture:
    fixed = [
        {"op": "conv_k3", "width": stem[0], "stride": 2},
        {"op": "mbconv_k3_t1", "width": stem[1]},
    ]
    values = {"input_size": 224, "channels": 3, "classes": 1000, "norm_eps": norm_eps}
    return Architecture.parse(
        {**values, "fixed": fixed, "blocks": blocks, "tail_width": tail_width}, name
    )
