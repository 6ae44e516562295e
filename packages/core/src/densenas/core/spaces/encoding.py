"""A space's choices as flat arrays: the encoding of α and β, and additive costs on it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from densenas.core.ops.layers import Segment
from densenas.core.ops.names import SKIP
from densenas.core.spaces.architecture import Architecture
from densenas.core.spaces.kinds import AnySpace

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Choice:
    """A path's edges, and for each layer on it, in order, that layer and its op's column."""

    edges: tuple[int, ...]
    ops: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Costs:
    """Additive costs: the fixed layers, [layer, op], and [edge] for what else it runs."""

    fixed: float
    ops: Array
    edges: Array

    def of(self, choice: Choice) -> float:
        on_edges = sum(self.edges[edge] for edge in choice.edges)
        return float(self.fixed + on_edges + sum(self.ops[index] for index in choice.ops))


class Encoding:
    """Numbers a space's edges and searched layers. Op columns end with skip."""

    def __init__(self, space: AnySpace) -> None:
        self.space, self.tail, self.connections = space, space.tail_index, space.connections
        self.edges = tuple((c.source, c.target) for c in self.connections)
        self.leaving: list[list[int]] = [[] for _ in range(self.tail)]
        self.heads: dict[int, int] = {}
        rows: list[Mapping[str, Segment]] = []
        for edge, connection in enumerate(self.connections):
            self.leaving[connection.source].append(edge)
            if connection.head:
                self.heads[edge] = len(rows)
                rows.append(connection.head)
        self.stacks = []
        for stack in (*map(space.stack, range(self.tail)), []):
            self.stacks.append(range(len(rows), len(rows) + len(stack)))
            rows += stack
        names = list(dict.fromkeys(name for row in rows for name in row))
        self.op_names, self.skip = (*names, SKIP), len(names)
        # An op that a layer lacks is never allowed, and the layer's first fills that column.
        self.candidates = [[row.get(n, next(iter(row.values()))) for n in names] for row in rows]
        self.allowed = np.array([[*(name in row for name in names), True] for row in rows])
        self.allowed[: len(self.heads), self.skip] = False
        # The layers that taking an edge commits to: its head, then its target's stacking layers.
        self.layers_of = [
            [self.heads[edge], *self.stacks[target]] if edge in self.heads else []
            for edge, (_, target) in enumerate(self.edges)
        ]
        self.incidence = np.zeros((len(self.edges), len(rows)))
        for edge, layers in enumerate(self.layers_of):
            self.incidence[edge, layers] = 1
        self.sources = np.array([source for source, _ in self.edges])
        self.targets = np.array([target for _, target in self.edges])

    def routes(self, block: int = 0) -> list[tuple[int, ...]]:
        """Every path's edges. Only a pretrained space has few enough to list."""
        if block == self.tail:
            return [()]
        return [(e, *rest) for e in self.leaving[block] for rest in self.routes(self.edges[e][1])]

    def costs(self, price: Callable[[Segment], float]) -> Costs:
        ops = [[*map(price, row), 0.0] for row in self.candidates]
        edges = [sum(map(price, connection.parts)) for connection in self.connections]
        fixed = sum(map(price, self.space.constant_parts))
        return Costs(fixed, np.array(ops, float), np.array(edges, float))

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
        ops = {n: self.candidates[n][op].layers[0].op for n, op in choice.ops if op != self.skip}
        path = [
            (self.connections[e], [ops[n] for n in self.layers_of[e] if n in ops])
            for e in choice.edges
        ]
        return self.space.assemble(path)
