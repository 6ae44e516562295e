"""The parts of a pretrained layer that can stand in for it."""

import re
from itertools import product

from densenas.core.layers import Layer

WHOLE = "whole"
_SHARES = (0.75, 0.5, 0.25)
_EDITS = {
    "no gate": (r"_h?se\d+", ""),
    "3x3": (r"_([ak])[579]", r"_\g<1>3"),
    "relu": ("_(hswish|silu)$", "_relu"),
}
_CHANGES = ((), ("no gate",), ("no gate", "3x3"), ("no gate", "relu"), ("no gate", "3x3", "relu"))


def inner_width(layer: Layer) -> int | None:
    """That of the channels which begin and end inside the layer."""
    if match := re.search(r"_e(\d+)", layer.op):
        return int(match[1])
    return {"basic_block": layer.out_channels, "bottle_neck": layer.out_channels // 4}.get(layer.op)


def narrowed(width: int, share: float) -> int:
    """Runtimes work on channels in blocks of 8 or 16, and pad a part of one."""
    block = 16 if width >= 64 else 8
    return min(width, max(block, block * round(share * width / block)))


def rectified(op: str) -> str:
    """With ReLU and no gate, as INT8 needs: it can then give every channel the whole grid."""
    return re.sub("_(hswish|silu|relu6)$", "_relu", re.sub(*_EDITS["no gate"], op))


def slices(layer: Layer) -> dict[str, str]:
    """Op names, by their changes to `layer` joined with +.

    A gate costs more than it gives, so it goes before the kernel or the activation changes.
    """
    width, found = inner_width(layer), {layer.op: WHOLE}
    for changes, share in product(_CHANGES, (1, *_SHARES)):
        op, made = layer.op, []
        if width and narrowed(width, share) < width:
            kept = f"_e{narrowed(width, share)}"
            op = re.sub(r"_e\d+", kept, op) if re.search(r"_e\d", op) else op + kept
            made.append(f"{share:.0%}")
        for change in changes:
            if (changed := re.sub(*_EDITS[change], op)) != op:
                op, made = changed, [*made, change]
        found.setdefault(op, "+".join(made))
    return {changes: op for op, changes in found.items()}
