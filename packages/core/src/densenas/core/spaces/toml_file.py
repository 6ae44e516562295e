"""A space as a commented TOML file, for the user to edit."""

import json

from densenas.core.errors import DensenasError
from densenas.core.ops.names import SPELLINGS
from densenas.core.spaces.kinds import AnySpace
from densenas.core.storage.records import Record
from densenas.core.storage.writing import StrPath, write_new

# Every key that is written, in order.
_COMMENTS = {
    "input_size": "Height and width. --data and the flags of the same names override these three.",
    "channels": None,
    "classes": None,
    "norm_eps": "The batch norms' epsilon.",
    "max_jump": "A block connects to the next max_jump blocks, if the reduction stays or doubles.",
    "tail_width": "The 1x1 convolution before pooling. Remove the line to pool straight away.",
    "other_tail_widths": "The search may choose one of these in its place.",
    "tail_op": (
        "tail, tail_ACT, or tail_eE[_norm]_ACT for a head after the pooling. For boxes, it is\n"
        "# neck[_k3]_sS_dD, with D blocks at the finest stride S, and tail_width is the neck's.\n"
        "# With _k3 its blocks are plain convolutions, and otherwise depthwise-separable ones."
    ),
    "ops": f"The candidates, with kernel K and expansion T. Skip is implied.\n# {SPELLINGS}",
    "fixed": "The first layers, which are not searched.",
    "blocks": (
        "In order. `reduction` is how many times smaller than the input a block's maps are, and\n"
        "# `stacking` how many layers may follow its head. With `stage` on every block, a\n"
        "# connection spans one stage at most. A block's own `ops` replace those above."
    ),
}


def _toml(value: object) -> str:
    if isinstance(value, Record):
        pairs = (f"{key} = {json.dumps(item)}" for key, item in value if item is not None)
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, tuple) and not all(isinstance(item, int) for item in value):
        return "[\n" + "".join(f"    {_toml(item)},\n" for item in value) + "]"
    return json.dumps(value)


def write_space(space: AnySpace, out: StrPath, *, force: bool = False) -> None:
    """Write a space as commented TOML, for editing.

    Raises `DensenasError` if `out` holds something else and `force` is not set.
    """
    if space.parent_name:
        raise DensenasError(
            "A pretrained network's space follows from its layers, and cannot be edited. "
            "Give its name to --space."
        )
    lines = []
    for key, comment in _COMMENTS.items():
        if comment:
            lines.append(f"\n# {comment}")
        value = getattr(space, key)
        lines.append(f"# {key} = 1024" if value is None else f"{key} = {_toml(value)}")
    write_new(out, ("\n".join(lines).lstrip() + "\n").encode(), force)
