"""ResNet (He et al., 2016), with a bottleneck's stride on its 3×3 convolution."""

import re

from densenas.core.errors import DensenasError
from densenas.core.sources.pretrained.layer_list import LayerList

NAMES = r"resnet(18|34|50|101|152)"
_LAYERS = {
    "18": (2, 2, 2, 2),
    "34": (3, 4, 6, 3),
    "50": (3, 4, 6, 3),
    "101": (3, 4, 23, 3),
    "152": (3, 8, 36, 3),
}
KINDS = tuple(f"resnet{depth}" for depth in _LAYERS)


def read(name: re.Match[str], layers: LayerList) -> None:
    basic = int(name[1]) < 50
    op = "basic_block" if basic else "bottle_neck"
    nodes = ("first", "second") if basic else ("reduce", "conv", "restore")
    layers.add_stem("conv1", "bn1", "relu")
    layers.fixed.append({"op": "maxpool", "width": layers.width("conv1"), "stride": 2})
    layers.sources.append({})
    for stage, count in enumerate(_LAYERS[name[1]], 1):
        for n in range(count):
            at = f"layer{stage}.{n}"
            sources = {node: (f"{at}.conv{i}", f"{at}.bn{i}") for i, node in enumerate(nodes, 1)}
            sources["shortcut"] = (f"{at}.downsample.0", f"{at}.downsample.1")
            layers.add(op, sources[nodes[-1]][0], 2 if stage > 1 and not n else 1, sources)
    layers.close("tail", None, {}, "fc")
    if (kernel := layers.kernel("conv1")) != 7:
        raise DensenasError(
            f"{layers.name} is a ResNet with a {kernel}×{kernel} stem. Such networks differ in "
            "their first stride and pooling, which weights do not show, so only the 7×7 stem is "
            "read. Export it to ONNX, and give that file to `search eval`, --teacher or --rival."
        )
