"""Non-maximum suppression as one matrix (Fast NMS, Bolya et al., 2019), for any kind of graph.

It has no loop, and no shape that depends on the image. So every runtime takes it, and it takes the
same time for every frame.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from densenas.core.ops.detector import NMS_OVERLAP

T = TypeVar("T")
# In these units, areas stay within the range of FP16, and below the square of `_APART`.
_UNITS, _APART = 100.0, 200.0


@dataclass(frozen=True)
class Algebra(Generic[T]):
    """On tensors [image, row, column]. `pairwise` broadcasts them."""

    constant: Callable[[ArrayLike], T]
    pairwise: Callable[[Literal["Sub", "Mul", "Min", "Max"], T, T], T]
    transposed: Callable[[T], T]
    row_maxima: Callable[[T], T]


def excess_overlap(graph: Algebra[T], corners: Sequence[T], labels: T | None, count: int) -> T:
    """Above 0 for each of so many boxes that overlaps an earlier one of its class too much.

    The four `corners`, the `labels` and the result are columns: [image, box, 1].
    """
    both, across = graph.pairwise, graph.transposed

    def times(x: T, factor: float) -> T:
        return both("Mul", x, graph.constant([[[factor]]]))

    def shared(low: T, high: T) -> T:
        return both("Sub", both("Min", high, across(high)), both("Max", low, across(low)))

    left, top, right, bottom = (times(each, _UNITS) for each in corners)
    # With one side kept from falling below 0, boxes that lie apart share no area.
    width = both("Max", shared(left, right), graph.constant([[[0]]]))
    # shared / (A + B - shared) > t is the same as shared > t / (1 + t) × (A + B).
    area = both("Mul", both("Sub", right, left), both("Sub", bottom, top))
    area = times(area, NMS_OVERLAP / (1 + NMS_OVERLAP))
    excess = both("Sub", both("Mul", width, shared(top, bottom)), across(area))
    excess = both("Sub", excess, graph.constant(_APART**2 * np.triu(np.ones((1, count, count)))))
    if labels is not None:
        apart = both("Sub", labels := times(labels, _APART), across(labels))
        excess = both("Sub", excess, both("Mul", apart, apart))
    return both("Sub", graph.row_maxima(excess), area)
