"""The search inside a pretrained network."""

from typing import Any

import numpy as np

from densenas.core.layout import Choice, Costs, Layout
from densenas.search.supernet.parent_model import ParentSupernet
from densenas.search.supernet.preparing import Prepared, routes_by_size, whole_choice
from densenas.search.supernet.trainer import Search


def routes_for(layout: Layout, costs: Costs, target: float) -> list[tuple[int, ...]]:
    """Those that can cost `target`, and the whole parent at the largest size that costs less."""
    cheapest = np.where(layout.allowed, costs.ops, np.inf).min(1) @ layout.incidence.T + costs.edges
    found, under = [], []
    for routes in routes_by_size(layout):
        for route in routes:
            low, high = (
                costs.fixed + cheapest[list(route)].sum(),
                costs.of(whole_choice(layout, route)),
            )
            if route == routes[0] and high <= target:
                under = [route]
            elif low <= target and high >= 0.95 * target:
                found.append(route)
    return under + found or [min(layout.routes(), key=lambda r: cheapest[list(r)].sum())]


class ParentSearch(Search):
    """A step draws a route by β, and then ops along it whose cost is near the target.

    Steering α and β together would give the cheapest routes all the probability before any data
    was seen, since α knows what narrowing a layer loses and β does not yet know what a size does.
    """

    def __init__(self, prepared: Prepared, *arguments: Any) -> None:
        self._prepared = prepared
        super().__init__(*arguments)

    def _start(self) -> ParentSupernet:
        supernet, layout = ParentSupernet(self.layout), self.layout
        supernet.load_state_dict(self._prepared.weights)
        self.arch_params.alpha[:] = self._prepared.alpha
        # Every route is as likely as any other.
        onward = layout.fold(np.zeros(len(layout.edges)), np.logaddexp.reduce)
        self.arch_params.beta[:] = onward[layout.targets]
        return supernet

    def _steer(self) -> None:
        """Each draw is steered instead."""

    def _draw(self, rng: np.random.Generator, count: int) -> list[Choice]:
        if self.target is None:
            return super()._draw(rng, count)
        distribution, (low, high) = self.arch_params.distribution(), self.target
        target = low * (high / low) ** rng.random()
        routes = routes_for(self.layout, self.costs, target)
        shares = np.array([distribution.p[list(route)].prod() for route in routes])
        drawn = rng.choice(len(routes), count, p=shares / shares.sum())
        return [
            whole
            if self.costs.of(whole := whole_choice(self.layout, routes[n])) <= target
            else distribution.along(routes[n]).sample_near(self.costs, target, rng)[0]
            for n in drawn
        ]
