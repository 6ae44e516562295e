"""Probability distributions over the architectures of a space."""

import math
from bisect import bisect
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from itertools import accumulate

import numpy as np
from scipy.optimize import brentq

from densenas.core.spaces.architecture import Architecture
from densenas.core.spaces.encoding import Array, Choice, Costs, Encoding

_MAX_TILT = 2e3


def _log_sum_exp(values: list[float]) -> float:
    top = max(values)
    return top + math.log(sum(math.exp(value - top) for value in values))


class Distribution:
    """Architectures drawn with w = softmax(α) in each layer and p = softmax(β) from each block."""

    def __init__(self, encoding: Encoding, alpha: Array | None = None, beta: Array | None = None):
        self.encoding = encoding
        alpha = np.where(encoding.allowed, 0.0 if alpha is None else alpha, -np.inf)
        beta = np.zeros(len(encoding.edges)) if beta is None else beta
        self.log_w: Array = alpha - np.logaddexp.reduce(alpha, axis=1, keepdims=True)
        totals = np.logaddexp.reduceat(beta, [edges[0] for edges in encoding.leaving])
        self.log_p: Array = beta - totals[encoding.sources]
        self.w, self.p = np.exp(self.log_w), np.exp(self.log_p)

    def edge_usage(self) -> Array:
        """The probability that a path takes each edge."""
        reached = [1.0] + [0.0] * self.encoding.tail
        for (source, target), p in zip(self.encoding.edges, self.p.tolist(), strict=True):
            reached[target] += reached[source] * p
        usage: Array = np.array(reached)[self.encoding.sources] * self.p
        return usage

    def mean(self, costs: Costs) -> float:
        per_edge = costs.edges + self.encoding.incidence @ (self.w * costs.ops).sum(1)
        return float(costs.fixed + self.edge_usage() @ per_edge)

    def along(self, route: Sequence[int]) -> "Distribution":
        """Given that these are the edges."""
        sources = self.encoding.sources
        beta = np.where(np.isin(sources, sources[list(route)]), -np.inf, 0)
        beta[list(route)] = 0
        return Distribution(self.encoding, self.log_w, beta)

    def tilt(self, costs: Costs, strength: float) -> "Distribution":
        """Every architecture's probability times exp(−strength × its cost), renormalised."""
        encoding = self.encoding
        alpha = self.log_w - strength * costs.ops
        layer_totals = np.logaddexp.reduce(alpha, axis=1)
        gains = self.log_p - strength * costs.edges + encoding.incidence @ layer_totals
        beta = gains + encoding.fold(gains, _log_sum_exp)[encoding.targets]
        return Distribution(encoding, alpha, beta)

    def strength_for(self, costs: Costs, target: float) -> float:
        """The tilt that brings the mean cost to within 0.2% of `target`, or as near as it goes."""

        @cache
        def excess(scaled: float) -> float:
            tilted = self.tilt(costs, scaled / target) if scaled else self
            miss = math.log(max(tilted.mean(costs) / target, 1e-9))
            return miss if abs(miss) > 2e-3 else 0.0

        near, far = 0.0, 10 * excess(0.0)
        while excess(near) * excess(far) > 0:
            if abs(far) > _MAX_TILT:
                return far / target
            near, far = far, 3 * far
        return float(brentq(excess, near, far)) / target

    @cached_property
    def _cumulative(self) -> tuple[list[list[float]], list[list[float]]]:
        edges = [list(accumulate(self.p[leaving].tolist())) for leaving in self.encoding.leaving]
        return edges, self.w.cumsum(1).tolist()

    def sample(self, rng: np.random.Generator) -> Choice:
        def draw(cumulative: list[float]) -> int:
            return bisect(cumulative, rng.random() * cumulative[-1])

        encoding, (of_edges, of_ops) = self.encoding, self._cumulative
        block, edges, ops = 0, [], []
        while block != encoding.tail:
            edge = encoding.leaving[block][draw(of_edges[block])]
            edges.append(edge)
            ops += [(layer, draw(of_ops[layer])) for layer in encoding.layers_of[edge]]
            block = encoding.edges[edge][1]
        return Choice(tuple(edges), tuple(ops))

    def sample_near(
        self, costs: Costs, target: float, rng: np.random.Generator, count: int = 1
    ) -> list[Choice]:
        """Draws that cost within 5% of `target`, or the nearest in 32 tries each."""
        tilted = self.tilt(costs, self.strength_for(costs, target))

        def draw() -> Choice:
            tries = []
            for _ in range(32):
                choice = tilted.sample(rng)
                tries.append((abs(costs.of(choice) / target - 1), choice))
                if tries[-1][0] < 0.05:
                    break
            return min(tries, key=lambda item: item[0])[1]

        return [draw() for _ in range(count)]


def spread_networks(
    encoding: Encoding,
    costs: Costs,
    count: int,
    rng: np.random.Generator,
    exclude: Iterable[Architecture] = (),
) -> list[Architecture]:
    """Distinct random networks spread over the range of costs, evenly by ratio.

    A tiny space gives fewer.
    """
    low, high = encoding.cost_range(costs)
    uniform, seen, found = Distribution(encoding), set(exclude), []
    for index in range(count):
        for attempt in range(20):
            share = (index + rng.random()) / count if attempt < 3 else rng.random()
            [choice] = uniform.sample_near(costs, low * (high / low) ** share, rng)
            if (network := encoding.architecture(choice)) not in seen:
                seen.add(network)
                found.append(network)
                break
    return found
