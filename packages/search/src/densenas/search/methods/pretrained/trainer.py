"""The search inside a pretrained network."""

from typing import Any

import numpy as np

from densenas.core.spaces.encoding import Choice
from densenas.search.methods.pretrained.preparing import Prepared
from densenas.search.methods.pretrained.routes import routes_for, whole_choice
from densenas.search.methods.pretrained.supernet import ParentSupernet
from densenas.search.supernet.trainer import SupernetTrainer


class ParentTrainer(SupernetTrainer):
    """A step draws a route by β, and then ops along it whose cost is near the target.

    Steering α and β together would give the cheapest routes all the probability before any data
    was seen, since α knows what narrowing a layer loses and β does not yet know what a size does.
    """

    STARTS_UNDECIDED = False

    def __init__(self, prepared: Prepared, *arguments: Any) -> None:
        self._prepared, self.channel_order = prepared, prepared.channel_order
        super().__init__(*arguments)

    def _start(self) -> ParentSupernet:
        supernet, encoding = ParentSupernet(self.encoding), self.encoding
        supernet.load_state_dict(self._prepared.weights)
        self.arch_params.alpha[:] = self._prepared.alpha
        # Every route is as likely as any other.
        onward = encoding.fold(np.zeros(len(encoding.edges)), np.logaddexp.reduce)
        self.arch_params.beta[:] = onward[encoding.targets]
        return supernet

    def _steer(self) -> None:
        """Each draw is steered instead."""

    def _draw(self, rng: np.random.Generator, count: int) -> list[Choice]:
        if self.target is None:
            return super()._draw(rng, count)
        distribution, (low, high) = self.arch_params.distribution(), self.target
        target = low * (high / low) ** rng.random()
        routes = routes_for(self.encoding, self.costs, target)
        shares = np.array([distribution.p[list(route)].prod() for route in routes])
        drawn = rng.choice(len(routes), count, p=shares / shares.sum())
        return [
            whole
            if self.costs.of(whole := whole_choice(self.encoding, routes[n])) <= target
            else distribution.along(routes[n]).sample_near(self.costs, target, rng)[0]
            for n in drawn
        ]
