"""The routes through a pretrained space. Each has an input size, an exit and a tail."""

from collections.abc import Sequence

import numpy as np

from densenas.core.spaces.encoding import Choice, Costs, Encoding


def whole_choice(encoding: Encoding, route: Sequence[int]) -> Choice:
    """Nothing along the route is changed: a layer's first column is the parent's own op."""
    return Choice(tuple(route), tuple((n, 0) for edge in route for n in encoding.layers_of[edge]))


def routes_by_size(encoding: Encoding) -> list[list[tuple[int, ...]]]:
    """For each input size. The first of each ends in the parent's own tail."""
    return [
        [route for route in encoding.routes() if route[0] == edge] for edge in encoding.leaving[0]
    ]


def routes_for(encoding: Encoding, costs: Costs, target: float) -> list[tuple[int, ...]]:
    """Those that can cost `target`, and the whole parent at the largest size that costs less."""
    cheapest = (
        np.where(encoding.allowed, costs.ops, np.inf).min(1) @ encoding.incidence.T + costs.edges
    )
    found, under = [], []
    for routes in routes_by_size(encoding):
        for route in routes:
            low, high = (
                costs.fixed + cheapest[list(route)].sum(),
                costs.of(whole_choice(encoding, route)),
            )
            if route == routes[0] and high <= target:
                under = [route]
            elif low <= target and high >= 0.95 * target:
                found.append(route)
    return under + found or [min(encoding.routes(), key=lambda r: cheapest[list(r)].sum())]
