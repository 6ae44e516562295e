"""The last two layers of a detector, and what its maps mean.

Each cell of the head's map has a logit for each class, and then four values for a box: how many
cells its centre lies to the right of the cell's and below it, and the logarithms of its width and
its height in cells.

A file goes on to pick its boxes. A cell counts if its logit is the highest around, or if its box is
centred in that very cell. The surest of those are taken, and lose any that overlap a surer one.
"""

from itertools import chain

import numpy as np
from numpy.typing import NDArray

from densenas.core.ops.families import Op
from densenas.core.ops.primitives import INPUT, Conv, Node, lateral_name

HEAD, BOX_VALUES = "boxes", 4
# These are added to the head's values, so that a new head finds little, and boxes of a few cells.
LOGIT_OFFSET, LOG_SIZE_OFFSET = -4.0, 1.0
# COCO's scores count this many boxes in an image.
MOST_BOXES = 100
# A row of a file's answer: left, top, right and bottom as shares of the frame, score and class.
ROW_VALUES = 6
NO_BOX_LOGIT = -1e4
# Two boxes of one class are one, from this intersection over union on.
NMS_OVERLAP = 0.55
# The names of a neck's nodes begin with this.
NECK = "neck"


def cell_centres(height: int, width: int) -> NDArray[np.float32]:
    """[cell, x or y], row by row."""
    return (np.indices((height, width))[::-1].reshape(2, -1).T + 0.5).astype(np.float32)


def _block(name: str, width: int, kernel: int) -> list[Node]:
    """A plain convolution, or without a kernel a depthwise-separable one."""
    if kernel:
        return [Node(f"{name}_conv", Conv(width, width, kernel)), Node(f"{name}_out", "relu")]
    return [
        Node(f"{name}_depthwise", Conv(width, width, 3, groups=width)),
        Node(f"{name}_act", "relu"),
        Node(f"{name}_pointwise", Conv(width, width)),
        Node(f"{name}_out", "relu"),
    ]


def neck(op: Op, cin: int, cout: int, stride: int) -> list[Node]:
    """The top-down path of a feature pyramid (Lin et al., 2017), of which only the end is used.

    Nodes are named after their strides, so that necks which end earlier have the same names.
    """
    sources = [INPUT, *map(lateral_name, range(len(op.lateral_widths)))]
    nodes: list[Node] = []
    for level, (source, width) in enumerate(zip(sources, (cin, *op.lateral_widths), strict=True)):
        name = f"{NECK}{op.finest_stride << len(op.lateral_widths) - level}"
        lateral = Node(f"{name}_lateral", Conv(width, cout), (source,))
        merged = [Node(f"{name}_sum", "merge", (lateral.name, n.name)) for n in nodes[-1:]]
        nodes += [lateral, *merged, *_block(name, cout, op.kernel)]
    more = (_block(f"{NECK}_{number}", cout, op.kernel) for number in range(1, op.depth))
    return [*nodes, *chain(*more)]


def head(op: Op, cin: int, cout: int, stride: int) -> list[Node]:
    return [Node("linear", Conv(cin, cout, norm=False, ends_network=True))]
