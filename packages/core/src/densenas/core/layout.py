"""A space's choices as flat arrays: the layout of α and β, and additive costs on it."""

from collections.abc import Callable
from dataclasses import dataclass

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
        ops = (*dict.fromkeys(op for n in range(1, self.tail) for op in space.ops_of(n)),)
        self.op_names, self.skip = (*ops, SKIP), len(ops)
        owners: list[int] = []  # Each layer's block.

        def columns(block: int) -> list[str]:
            """An op that the block lacks is never allowed, and its first fills the column."""
            own = space.ops_of(block)
            return [op if op in own else own[0] for op in ops]

        self.leaving: list[list[int]] = [[] for _ in range(self.tail)]
        self.candidates: list[list[Segment]] = []
        self.heads: dict[int, int] = {}
        for edge, (source, target) in enumerate(self.edges):
            self.leaving[source].append(edge)
            if target != self.tail:
                self.heads[edge] = len(self.candidates)
                self.candidates.append([space.head(source, target, op) for op in columns(target)])
                owners.append(target)
        self.stacks = [range(0)]
        for index, block in enumerate(space.blocks, 1):
            self.stacks.append(range(len(self.candidates), len(self.candidates) + block.stacking))
            self.candidates += [
                [space.stacking(index, op) for op in columns(index)]
            ] * block.stacking
            owners += [index] * block.stacking
        self.stacks.append(range(0))
        # The layers that taking an edge commits to: its head, then its target's stacking layers.
        self.layers_of = [
            [self.heads[edge], *self.stacks[target]] if edge in self.heads else []
            for edge, (_, target) in enumerate(self.edges)
        ]
        self.incidence = np.zeros((len(self.edges), len(self.candidates)))
        for edge, layers in enumerate(self.layers_of):
            self.incidence[edge, layers] = 1
        self.allowed = np.array([[*(op in space.ops_of(n) for op in ops), True] for n in owners])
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
