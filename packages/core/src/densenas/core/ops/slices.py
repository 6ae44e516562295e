"""The parts of a pretrained layer that can stand in for it."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product

from densenas.core.ops.families import Op
from densenas.core.ops.layers import Layer
from densenas.core.ops.names import parse_op

WHOLE = "whole"
_SHARES = (0.75, 0.5, 0.25)
_EDITS: dict[str, Callable[[Op], Op]] = {
    "no gate": lambda op: replace(op, gate="", squeezed_width=0),
    "3x3": lambda op: replace(op, start_kernel=min(op.start_kernel, 3), kernel=min(op.kernel, 3)),
    "relu": lambda op: replace(op, act="relu") if op.act in ("hswish", "silu") else op,
}
_CHANGES = ((), ("no gate",), ("no gate", "3x3"), ("no gate", "relu"), ("no gate", "3x3", "relu"))


def inner_width(layer: Layer) -> int | None:
    """That of the channels which begin and end inside the layer."""
    op, width = parse_op(layer.op), layer.out_channels
    return op.inner_width or {"basic_block": width, "bottle_neck": width // 4}.get(op.kind)


def narrowed(width: int, share: float) -> int:
    """Runtimes work on channels in blocks of 8 or 16, and pad a part of one."""
    block = 16 if width >= 64 else 8
    return min(width, max(block, block * round(share * width / block)))


def rectified(op: str) -> str:
    """With ReLU and no gate, as INT8 needs: it can then give every channel the whole grid."""
    parsed = _EDITS["no gate"](parse_op(op))
    return str(replace(parsed, act=parsed.act and "relu"))


def slices(layer: Layer) -> dict[str, str]:
    """Op names, by their changes to `layer` joined with +.

    A gate costs more than it gives, so it goes before the kernel or the activation changes.
    """
    width, found = inner_width(layer), {layer.op: WHOLE}
    for changes, share in product(_CHANGES, (1, *_SHARES)):
        op, made = parse_op(layer.op), []
        if width and narrowed(width, share) < width:
            op, made = replace(op, inner_width=narrowed(width, share)), [f"{share:.0%}"]
        for change in changes:
            if (changed := _EDITS[change](op)) != op:
                op, made = changed, [*made, change]
        found.setdefault(str(op), "+".join(made))
    return {changes: op for op, changes in found.items()}
