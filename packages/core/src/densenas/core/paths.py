"""A space's choices as flat arrays, and probability distributions over its architectures."""

import math
from bisect import bisect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from densenas.core.arch import Architecture
from densenas.core.layers import Segment
from densenas.core.ops import SKIP
from densenas.core.space import Space

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Choice:
    """A path's edges, and for each layer on it, in order, that layer and its op's column."""

    edges: tuple[int, ...]
    ops: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Costs:
    """Additive costs: the fixed layers, [layer, op], and [edge] for the tail and classifier."""

    fixed: float
    ops: Array
    edges: Array

    def of(self, choice: Choice) -> float:
        on_edges = sum(self.edges[edge] for edge in choice.edges)
        return float(self.fixed + on_edges + sum(self.ops[index] for index in choice.ops))


class Layout:
    """Numbers a space's edges and searched layers. Op columns end with skip."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.edges = space.edges
        self.tail = space.tail_index
        self.op_names = (*space.ops, SKIP)
        self.skip = len(space.ops)
        self.leaving: list[list[int]] = [[] for _ in range(self.tail)]
        self.candidates: list[list[Segment]] = []
        self.heads: dict[int, int] = {}
        for edge, (source, target) in enumerate(self.edges):
            self.leaving[source].append(edge)
            if target != self.tail:
                self.heads[edge] = len(self.candidates)
                self.candidates.append([space.head(source, target, op) for op in space.ops])
        self.stacks = [range(0)]
        for index, block in enumerate(space.blocks, 1):
            self.stacks.append(range(len(self.candidates), len(self.candidates) + block.stacking))
            self.candidates += [[space.stacking(index, op) for op in space.ops]] * block.stacking
        self.stacks.append(range(0))
        # The layers that taking an edge commits to: its head, then its target's stacking layers.
        self.layers_of = [
            [self.heads[edge], *self.stacks[target]] if edge in self.heads else []
            for edge, (_, target) in enumerate(self.edges)
        ]
        self.incidence = np.zeros((len(self.edges), len(self.candidates)))
        for edge, layers in enumerate(self.layers_of):
            self.incidence[edge, layers] = 1
        self.allowed = np.ones((len(self.candidates), self.skip + 1), bool)
        self.allowed[: len(self.heads), self.skip] = False
        self.sources = np.array([source for source, _ in self.edges])
        self.targets = np.array([target for _, target in self.edges])

    def costs(self, price: Callable[[Segment], float]) -> Costs:
        space = self.space
        ops = [[*map(price, row), 0.0] for row in self.candidates]
        edges = [
            sum(map(price, space.closing_segments(space.shape(source))))
            if target == self.tail
            else 0.0
            for source, target in self.edges
        ]
        return Costs(price(space.fixed_segment), np.array(ops, float), np.array(edges, float))

    def cost_range(self, costs: Costs) -> tuple[float, float]:
        """The cheapest and the dearest architecture's cost."""

        def extreme(sign: int) -> float:
            best_ops = np.where(self.allowed, sign * costs.ops, -np.inf).max(1)
            gains = sign * costs.edges + self.incidence @ best_ops
            return float(costs.fixed + sign * self.fold(gains, max)[0])

        return extreme(-1), extreme(1)

    def fold(self, gains: Array, combine: Callable[[list[float]], float]) -> Array:
        """From the tail backwards, combine each block's edge gains plus their targets' values."""
        values, gain = [0.0] * (self.tail + 1), gains.tolist()
        for block in reversed(range(self.tail)):
            leaving = self.leaving[block]
            values[block] = combine([gain[e] + values[self.edges[e][1]] for e in leaving])
        return np.array(values)

    def architecture(self, choice: Choice) -> Architecture:
        ops = dict(choice.ops)
        return self.space.architecture(
            (self.edges[edge][1], [self.op_names[ops[layer]] for layer in self.layers_of[edge]])
            for edge in choice.edges[:-1]
        )


def _log_sum_exp(values: list[float]) -> float:
    top = max(values)
    return top + math.log(sum(math.exp(value - top) for value in values))


class Distribution:
    """Architectures drawn with w = softmax(α) in each layer and p = softmax(β) from each block."""

    def __init__(self, layout: Layout, alpha: Array | None = None, beta: Array | None = None):
        self.layout = layout
        alpha = np.where(layout.allowed, 0.0 if alpha is None else alpha, -np.inf)
        beta = np.zeros(len(layout.edges)) if beta is None else beta
        self.log_w: Array = alpha - np.logaddexp.reduce(alpha, axis=1, keepdims=True)
        totals = np.logaddexp.reduceat(beta, [edges[0] for edges in layout.leaving])
        self.log_p: Array = beta - totals[layout.sources]
        self.w, self.p = np.exp(self.log_w), np.exp(self.log_p)

    def edge_usage(self) -> Array:
        """The probability that a path takes each edge."""
        reached = [1.0] + [0.0] * self.layout.tail
        for (source, target), p in zip(self.layout.edges, self.p.tolist(), strict=True):
            reached[target] += reached[source] * p
        usage: Array = np.array(reached)[self.layout.sources] * self.p
        return usage

    def mean(self, costs: Costs) -> float:
        per_edge = costs.edges + self.layout.incidence @ (self.w * costs.ops).sum(1)
        return float(costs.fixed + self.edge_usage() @ per_edge)

    def tilt(self, costs: Costs, strength: float) -> "Distribution":
        """Every architecture's probability times exp(−strength × its cost), renormalised."""
        layout = self.layout
        alpha = self.log_w - strength * costs.ops
        layer_totals = np.logaddexp.reduce(alpha, axis=1)
        gains = self.log_p - strength * costs.edges + layout.incidence @ layer_totals
        return Distribution(layout, alpha, gains + layout.fold(gains, _log_sum_exp)[layout.targets])

    def strength_for(self, costs: Costs, target: float) -> float:
        """The tilt that brings the mean cost to within 0.2% of `target`, or as near as it goes."""

        def excess(scaled: float) -> float:
            return math.log(self.tilt(costs, scaled / target).mean(costs) / target)

        near, near_excess = 0.0, math.log(self.mean(costs) / target)
        far, far_excess = near, near_excess
        step = 10 * near_excess
        for _ in range(40):
            if abs(far_excess) < 2e-3 or abs(far) > 2e3:
                break
            if near_excess * far_excess > 0:
                near, near_excess, far, step = far, far_excess, far + step, 2 * step
                far_excess = excess(far)
                continue
            middle = far - far_excess * (far - near) / (far_excess - near_excess)
            middle_excess = excess(middle)
            # The Illinois rule: an end that stays put counts for less each time.
            crossed = middle_excess * far_excess < 0
            near, near_excess = (far, far_excess) if crossed else (near, near_excess / 2)
            far, far_excess = middle, middle_excess
        return far / target

    @cached_property
    def _cumulative(self) -> tuple[list[list[float]], list[list[float]]]:
        edges = [list(accumulate(self.p[leaving].tolist())) for leaving in self.layout.leaving]
        return edges, self.w.cumsum(1).tolist()

    def sample(self, rng: np.random.Generator) -> Choice:
        def draw(cumulative: list[float]) -> int:
            return bisect(cumulative, rng.random() * cumulative[-1])

        layout, (of_edges, of_ops) = self.layout, self._cumulative
        block, edges, ops = 0, [], []
        while block != layout.tail:
            edge = layout.leaving[block][draw(of_edges[block])]
            edges.append(edge)
            ops += [(layer, draw(of_ops[layer])) for layer in layout.layers_of[edge]]
            block = layout.edges[edge][1]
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
    layout: Layout,
    costs: Costs,
    count: int,
    rng: np.random.Generator,
    exclude: Iterable[Architecture] = (),
) -> list[Architecture]:
    """Distinct random networks spread over the range of costs, evenly by ratio.

    A tiny space gives fewer.
    """
    low, high = layout.cost_range(costs)
    uniform, seen, found = Distribution(layout), set(exclude), []
    for index in range(count):
        for attempt in range(20):
            share = (index + rng.random()) / count if attempt < 3 else rng.random()
            [choice] = uniform.sample_near(costs, low * (high / low) ** share, rng)
            if (network := layout.architecture(choice)) not in seen:
                seen.add(network)
                found.append(network)
                break
    return found
