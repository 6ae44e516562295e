"""The parts of a pretrained layer that can stand in for it."""

import re
from itertools import product

from densenas.core.layers import Layer

WHOLE = "whole"
_SHARES = (0.75, 0.5, 0.25)


def inner_width(layer: Layer) -> int | None:
    """That of the channels which begin and end inside the layer."""
    if match := re.search(r"_e(\d+)", layer.op):
        return int(match[1])
    return {"basic_block": layer.out_channels, "bottle_neck": layer.out_channels // 4}.get(layer.op)


def narrowed(width: int, share: float) -> int:
    """Runtimes work on channels in blocks of 8 or 16, and pad a part of one."""
    block = 16 if width >= 64 else 8
    return min(width, max(block, block * round(share * width / block)))


def slices(layer: Layer) -> dict[str, str]:
    """Op names, by their changes to `layer` joined with +. Each single change is among them."""
    width, found = inner_width(layer), {layer.op: WHOLE}
    for small, gateless, share in product((False, True), (False, True), (1, *_SHARES)):
        op, changes = layer.op, []
        if width and narrowed(width, share) < width:
            kept = f"_e{narrowed(width, share)}"
            op = re.sub(r"_e\d+", kept, op) if re.search(r"_e\d", op) else op + kept
            changes.append(f"{share:.0%}")
        if gateless:
            op = re.sub(r"_h?se\d+", "", op)
            changes.append("no gate")
        if small:
            op = re.sub(r"_([ak])[579]", r"_\g<1>3", op)
            changes.append("3x3")
        found.setdefault(op, "+".join(changes))
    return {changes: op for op, changes in found.items()}
