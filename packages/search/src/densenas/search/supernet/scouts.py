"""The shapes of a space for boxes that suit a budget: its widths, its input and its finest stride.

One table and one supernet serve one shape, so the shape is chosen first.
"""

import math
from collections.abc import Iterator

from densenas.core.spaces.architecture import Architecture
from densenas.core.spaces.dense import Space
from densenas.core.spaces.sizes import largest_that_fits, rising_sizes, side_of
from densenas.data.sets.boxes import BoxedImages
from densenas.data.sets.images import usual_size
from densenas.search.outline import Brief, Scout

_WIDTH_FACTORS, _STRIDES, _SIDES_PX = (0.5, 1, 2, 4), (4, 8, 16), range(64, 641, 16)
# A small box should be about so many cells long.
_BOX_CELLS = 1.4, 5.0
_MOST_SCOUTS = 4


def _typical(space: Space) -> Architecture:
    """It takes the last block of each size of map, and two fewer stacking layers than it may."""
    last = {block.reduction: number for number, block in enumerate(space.blocks, 1)}
    return space.architecture(
        (number, space.ops_of(number)[:1] * max(1, space.blocks[number - 1].stacking - 1))
        for number in last.values()
    )


def _filling(space: Space, sizes: list[tuple[int, int]], brief: Brief, most_ms: float) -> Space:
    """At the largest size that fits, or else the smallest. Time goes about with the pixels."""
    size = sizes[len(sizes) // 2]
    for _ in range(2):
        pixel_ms = brief.latency_ms(_typical(space.adapt(size))) / math.prod(size)
        size = largest_that_fits(sizes, math.prod, most_ms / pixel_ms) or sizes[0]
    return space.adapt(size)


def _shapes(space: Space, brief: Brief, most_ms: float) -> Iterator[tuple[float, Space]]:
    """Each with how far it is from using the budget, and from suiting the boxes, by ratio."""
    images = brief.run.data.train
    assert isinstance(images, BoxedImages)
    sides = [side for side in _SIDES_PX if side <= images.needed_side_px(brief.inspects)]
    sides = [side for side in sides if side >= images.least_side_px] or sides[-1:]
    sizes = space.sizes if brief.input_size else rising_sizes(usual_size(images), sides)
    box_share, (fewest, most) = images.small_box_share, _BOX_CELLS

    def unfit(stride: int, size: tuple[int, int]) -> float:
        cells = box_share * side_of(size) / stride
        return max(fewest / cells, cells / most, 1)

    for stride in _STRIDES:
        for factor in _WIDTH_FACTORS:
            shape = _filling(space.at_stride(stride).widened(factor), sizes, brief, most_ms)
            share = brief.latency_ms(_typical(shape)) / most_ms
            yield max(share**4, 0.7 / share, 1) * unfit(stride, shape.input_size), shape
            if shape.input_size == sizes[0] and share > 0.5:
                break  # A wider one would not fit.


def box_scouts(space: Space, brief: Brief) -> list[Scout]:
    """Of those that suit both about as well as any does, the ones with the most pixels."""
    shapes = [*_shapes(space, brief, (brief.searching.target or (0, 0))[1])]
    least = min(misfit for misfit, _ in shapes)
    good = [shape for misfit, shape in shapes if misfit <= 1.2 * least]
    good.sort(key=lambda shape: -math.prod(shape.input_size))
    return [Scout(shape, _typical(shape)) for shape in good[:_MOST_SCOUTS]]
