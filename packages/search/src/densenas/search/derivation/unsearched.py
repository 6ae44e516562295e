"""A network for a budget when there is no time to search: the largest one that fits."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import nn

from densenas.core.distribution import Distribution
from densenas.core.layout import Choice, Layout

# A skipped layer counts as one with this share of its largest op.
_SKIPPED_SHARE = 0.05


def by_size(layout: Layout) -> Distribution:
    """An op is as likely as it is large, so no layer is cut further than it must be."""
    macs = np.where(layout.allowed, layout.costs(lambda part: part.macs).ops, 0)
    shares = (macs / macs.max(1, keepdims=True)).clip(_SKIPPED_SHARE)
    return Distribution(layout, np.log(shares), np.zeros(len(layout.edges)))


@dataclass
class SizeRanker:
    """Where the whole parent is among the candidates, it has the most parameters."""

    layout: Layout
    network_for: Callable[[Choice], nn.Sequential]

    def best(self, candidates: list[Choice]) -> Choice:
        return max(candidates, key=lambda choice: self.layout.architecture(choice).params)

    def inherited(self, choice: Choice) -> tuple[nn.Sequential, None]:
        return self.network_for(choice), None
