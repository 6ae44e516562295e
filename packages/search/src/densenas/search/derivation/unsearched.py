"""A network for a budget when there is no time to search: the largest one that fits."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import nn

from densenas.core.spaces.distribution import Distribution
from densenas.core.spaces.encoding import Choice, Encoding

# A skipped layer counts as one with this share of its largest op.
_SKIPPED_SHARE = 0.05


def by_size(encoding: Encoding) -> Distribution:
    """An op is as likely as it is large, so no layer is cut further than it must be."""
    macs = np.where(encoding.allowed, encoding.costs(lambda part: part.macs).ops, 0)
    shares = (macs / macs.max(1, keepdims=True)).clip(_SKIPPED_SHARE)
    return Distribution(encoding, np.log(shares), np.zeros(len(encoding.edges)))


@dataclass
class SizeRanker:
    """Where the whole parent is among the candidates, it has the most parameters."""

    encoding: Encoding
    network_for: Callable[[Choice], nn.Sequential]

    def best(self, candidates: list[Choice]) -> Choice:
        return max(candidates, key=lambda choice: self.encoding.architecture(choice).params)

    def inherited(self, choice: Choice) -> tuple[nn.Sequential, None]:
        return self.network_for(choice), None
