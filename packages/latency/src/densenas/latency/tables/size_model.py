"""A rough model of a graph's time from its size alone."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.optimize import nnls

from densenas.core.ops.layers import Segment


def _sizes(graph: Segment) -> list[int]:
    return [1, len(graph.layers), graph.macs, graph.activations, graph.params]


def fit_to_sizes(
    graphs: Sequence[Segment], times_ms: Sequence[float]
) -> Callable[[Segment], float]:
    """Least squares on relative error. A negative weight would make a large graph free."""
    design = np.array([*map(_sizes, graphs)]) / np.maximum(times_ms, 1e-9)[:, None]
    units = design.mean(axis=0)
    weights = nnls(design / units, np.ones(len(graphs)))[0] / units
    return lambda graph: float(weights @ _sizes(graph))
