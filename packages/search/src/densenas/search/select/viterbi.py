"""From probabilities to architectures: plain Viterbi, and the K best within a window of cost.

An architecture's score is Σ ln p(edge) + Σ ln(w / max w).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from densenas.core.spaces.distribution import Distribution
from densenas.core.spaces.encoding import Array, Choice, Costs, Encoding

WINDOW = 0.95
_BINS = 4096
_MAX_WIDTH = 8192
_TIE = 1e-9
# Other additive costs, and the most that an architecture may have of each.
Limits = Sequence[tuple[Costs, float]]


def viterbi(distribution: Distribution) -> Choice:
    """The path with the largest product of p, and the likeliest op in each layer on it."""
    encoding = distribution.encoding
    totals = distribution.log_p + encoding.fold(distribution.log_p, max)[encoding.targets]
    block, edges = 0, []
    while block != encoding.tail:
        edges.append(max(encoding.leaving[block], key=lambda edge: totals[edge]))
        block = encoding.edges[edges[-1]][1]
    best = distribution.log_w.argmax(1).tolist()
    ops = tuple((layer, best[layer]) for edge in edges for layer in encoding.layers_of[edge])
    return Choice(tuple(edges), ops)


def scores(distribution: Distribution) -> Costs:
    relative = distribution.log_w - distribution.log_w.max(1, keepdims=True)
    return Costs(0.0, relative, distribution.log_p)


def best_within(
    distribution: Distribution,
    costs: Costs,
    low: float,
    high: float,
    count: int,
    limits: Limits = (),
) -> list[Choice]:
    """The `count` best distinct architectures that cost from `low` to `high`, best first."""
    return _Programme(distribution.encoding, scores(distribution), costs, low, high, limits).best(
        count
    )


def likeliest(distribution: Distribution, costs: Costs, target: float | None) -> Choice:
    """The best architecture just under `target`, or else plain Viterbi's."""
    found = best_within(distribution, costs, WINDOW * target, target, 1) if target else []
    return found[0] if found else viterbi(distribution)


def dearest_below(
    encoding: Encoding, costs: Costs, high: float, limits: Limits = ()
) -> float | None:
    """The highest cost of any architecture that is at most `high`."""
    found = _Programme(encoding, costs, costs, 0.0, high, limits).best(1)
    return costs.of(found[0]) if found else None


@dataclass(frozen=True)
class _Move:
    """One decision: an edge with its head's op, or a stacking layer's op."""

    source: int
    target: int
    edge: int | None
    op: tuple[int, int] | None
    token: int  # Names what it adds to the network; 0 for a skip.

    def amount(self, costs: Costs) -> float:
        on_edge = 0.0 if self.edge is None else costs.edges[self.edge]
        return float(on_edge + (costs.ops[self.op] if self.op else 0.0))


def _moves(encoding: Encoding) -> list[_Move]:
    """Over positions numbered in running order: before each stacking layer, and after the last."""
    first = np.cumsum([0, *(len(stack) + 1 for stack in encoding.stacks)]).tolist()
    tokens: dict[object, int] = {}
    placed = encoding.space.PLACES_MATTER  # Then an edge may be all that differs, too.

    def token(layer: int, op: int) -> int:
        part = (
            (layer if placed else layer < len(encoding.heads), encoding.candidates[layer][op])
            if op < encoding.skip
            else None
        )
        return tokens.setdefault(part, len(tokens) + 1) if part else 0

    moves = []
    for block in range(encoding.tail):
        for at, layer in enumerate(encoding.stacks[block], first[block]):
            moves += [
                _Move(at, at + 1, None, (layer, op), token(layer, op))
                for op in np.flatnonzero(encoding.allowed[layer]).tolist()
            ]
        for edge in encoding.leaving[block]:
            ends = first[block + 1] - 1, first[encoding.edges[edge][1]]
            if (head := encoding.heads.get(edge)) is None:
                runs = edge if placed else encoding.connections[edge].parts
                moves.append(_Move(*ends, edge, None, tokens.setdefault(runs, len(tokens) + 1)))
            else:
                moves += [
                    _Move(*ends, edge, (head, op), token(head, op))
                    for op in np.flatnonzero(encoding.allowed[head]).tolist()
                ]
    return moves


class _Programme:
    """Dynamic programming over position and binned cost bounds what any prefix can still gain.

    Prefixes, with their exact costs, then advance in order of that bound. The result is exact once
    no dropped prefix's bound beats the last architecture kept; until then the beam widens.
    """

    def __init__(
        self,
        encoding: Encoding,
        gains: Costs,
        costs: Costs,
        low: float,
        high: float,
        limits: Limits,
    ) -> None:
        # A table's cache term can make the constant negative, and bins begin at zero.
        lift = max(0.0, -costs.fixed)
        costs, low, high = replace(costs, fixed=costs.fixed + lift), low + lift, high + lift
        self.moves = _moves(encoding)
        self.end = max(move.target for move in self.moves)
        self.low, self.high = low, min(high, encoding.cost_range(costs)[1] * (1 + _TIE))
        self.bin_size = self.high / (_BINS - 1)
        # Columns: the gain, the cost, and each limited cost.
        columns = [gains, costs, *(limited for limited, _ in limits)]
        self.start = np.array([column.fixed for column in columns])
        self.amounts = np.array([[move.amount(c) for c in columns] for move in self.moves])
        self.most = [most for _, most in limits]
        self.bounds = self._bounds(self.amounts[:, 0])
        self.savings = [self._bounds(-amounts) for amounts in self.amounts.T[2:]]

    def _bounds(self, gains: Array) -> Array:
        """[position, bin of the cost so far]: the most that the rest can gain within the window."""
        bounds = np.full((self.end + 1, _BINS + 1), -np.inf)
        bounds[self.end, int(self.low / self.bin_size) : _BINS] = 0
        for index in reversed(range(len(self.moves))):
            move, cost = self.moves[index], self.amounts[index, 1]
            if (shift := int(cost / self.bin_size)) < _BINS:
                after = bounds[move.target, shift:]
                # From anywhere in a bin, a cost leads into one of two.
                reach = np.maximum(after[:-1], after[1:]) if cost else after[:-1]
                here = bounds[move.source, : len(reach)]
                np.maximum(here, gains[index] + reach, out=here)
        return bounds

    def best(self, count: int) -> list[Choice]:
        width = max(64, 8 * count)
        while True:
            found, exact = self._advance(count, width)
            if exact or width >= _MAX_WIDTH:
                return found
            width = min(4 * width, _MAX_WIDTH)

    def _advance(self, count: int, width: int) -> tuple[list[Choice], bool]:
        totals, names = {0: self.start[None]}, {0: np.ones(1, np.uint64)}
        # For each prefix kept at a position: its last move, and its row at that move's source.
        trail: dict[int, NDArray[np.int64]] = {}
        best_dropped = -np.inf
        for position in range(1, self.end + 1):
            arriving = [(i, move) for i, move in enumerate(self.moves) if move.target == position]
            total = np.concatenate([totals[m.source] + self.amounts[i] for i, m in arriving])
            name = np.concatenate([_extend(names[m.source], m.token) for _, m in arriving])
            sizes = [len(totals[move.source]) for _, move in arriving]
            origin = np.stack(
                [
                    np.repeat([i for i, _ in arriving], sizes),
                    np.concatenate(list(map(np.arange, sizes))),
                ],
                axis=1,
            )
            promise = self._promise(position, total)
            order = np.flatnonzero(promise > -np.inf)
            order = order[np.argsort(-promise[order], kind="stable")]
            # Prefixes that differ only in where their skips are count once, at their best.
            order = order[np.sort(np.unique(name[order], return_index=True)[1])]
            keep = count if position == self.end else width
            if len(order) > keep and position != self.end:
                best_dropped = max(best_dropped, promise[order[keep]])
            kept = order[:keep]
            totals[position], names[position], trail[position] = (
                total[kept],
                name[kept],
                origin[kept],
            )
        final = totals[self.end][:, 0]
        exact = best_dropped <= (final[-1] + _TIE if len(final) == count else -np.inf)
        return [self._trace(trail, row) for row in range(len(final))], bool(exact)

    def _promise(self, position: int, total: Array) -> Array:
        cost = total[:, 1]
        bins = np.minimum(cost / self.bin_size, _BINS).astype(np.int64)
        possible = (cost <= self.high) & ((cost >= self.low) | (position != self.end))
        for used, savings, most in zip(total.T[2:], self.savings, self.most, strict=True):
            possible &= used - savings[position, bins] <= most
        return np.where(possible, total[:, 0] + self.bounds[position, bins], -np.inf)

    def _trace(self, trail: dict[int, NDArray[np.int64]], row: int) -> Choice:
        position, taken = self.end, []
        while position:
            index, row = trail[position][row]
            taken.append(self.moves[index])
            position = taken[-1].source
        taken.reverse()
        edges = tuple(move.edge for move in taken if move.edge is not None)
        return Choice(edges, tuple(move.op for move in taken if move.op))


def _extend(names: NDArray[np.uint64], token: int) -> NDArray[np.uint64]:
    """A 64-bit hash of the layers so far."""
    if not token:
        return names
    mixed: NDArray[np.uint64] = (names + np.uint64(token)) * np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> np.uint64(29)
    return mixed
