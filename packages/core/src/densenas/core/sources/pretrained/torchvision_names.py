"""timm's names for the tensors of torchvision's MobileNets and EfficientNets.

Their ResNets have the same names already.
"""

import re
from collections.abc import Mapping
from itertools import groupby

# By the number of blocks, which MobileNets list without stages: the blocks in each stage.
_STAGES = {11: (1, 2, 3, 2, 3), 15: (1, 2, 3, 4, 2, 3), 17: (1, 2, 3, 4, 3, 3, 1)}
_BLOCK = re.compile(r"features\.(\d+)\.(?:(\d+)\.)?(?:block|conv)\.")
_HEAD_WIDTHS = 1024, 1280
_V3_NORM_EPS, _B5_BLOCKS = 1e-3, 39


def _place(module: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", module)))


def _block_of(module: str) -> str:
    return found[0] if (found := _BLOCK.match(module)) else ""


def _inside(modules: list[str]) -> dict[str, str]:
    """Convolutions and their norms take turns."""
    gate = [module for module in modules if re.search(r"fc[12]$", module)]
    plain = [module for module in modules if module not in gate]
    convs = ("conv_pw", "conv_dw", "conv_pwl") if plain[4:] else ("conv_dw", "conv_pw")
    names = [name for n, conv in enumerate(convs, 1) for name in (conv, f"bn{n}")]
    gate_names = ["se.conv_reduce", "se.conv_expand"][: len(gate)]
    return dict(zip(gate + plain, gate_names + names, strict=False))


def timm_modules(shapes: Mapping[str, list[int]]) -> tuple[dict[str, str], float]:
    """Each module's other name, and the ε of the norms."""
    features = {n.rpartition(".")[0] for n in shapes if n.startswith("features.")}
    modules = sorted(features, key=_place)
    blocks = {block: list(each) for block, each in groupby(modules, _block_of) if block}
    flat = all(len(_place(block)) == 1 for block in blocks)
    counts = _STAGES.get(len(blocks), ()) if flat else ()
    places = [(stage, n) for stage, count in enumerate(counts) for n in range(count)]
    places = places if flat else [(_place(b)[0] - 1, _place(b)[-1]) for b in blocks]
    names = dict(zip(modules, ("conv_stem", "bn1"), strict=False))
    for (stage, n), inner in zip(places, blocks.values(), strict=False):
        names |= {old: f"blocks.{stage}.{n}.{new}" for old, new in _inside(inner).items()}
    is_v3 = flat and any(".block." in block for block in blocks)
    last = f"blocks.{len(counts)}.0"
    tail = (f"{last}.conv", f"{last}.bn1") if is_v3 else ("conv_head", "bn2")
    names |= zip(modules[-2:], tail, strict=False)
    if is_v3 and shapes.get("classifier.0.weight", [0])[0] in _HEAD_WIDTHS:
        names["classifier.0"] = "conv_head"
    return names, _V3_NORM_EPS if is_v3 or len(blocks) >= _B5_BLOCKS else 1e-5
