"""The dense space as a column of blocks, with an arc for each connection."""

from dataclasses import dataclass
from itertools import pairwise

from densenas.core.spaces.distribution import Distribution

_ROW_PX, _SPINE_PX, _REACH_PX = 34, 170, 150


@dataclass(frozen=True)
class Dot:
    y: int
    label: str
    chosen: bool


@dataclass(frozen=True)
class Arc:
    path: str
    label: str
    p: float
    usage: float
    chosen: bool


@dataclass(frozen=True)
class Diagram:
    x: int
    height: int
    dots: list[Dot]
    arcs: list[Arc]


def draw_space(distribution: Distribution, blocks: tuple[int, ...]) -> Diagram:
    """`blocks` are those on the chosen path, if there is one yet."""
    encoding = distribution.encoding
    path = (*blocks, encoding.tail) if blocks else ()
    ys = [_ROW_PX // 2 + _ROW_PX * index for index in range(encoding.tail + 1)]
    shapes = map(encoding.space.shape, range(encoding.tail))
    labels = [f"{n}: {s.channels} at {s.height}×{s.width}" for n, s in enumerate(shapes)]
    dots = [Dot(ys[n], label, n in path) for n, label in enumerate([*labels, "tail"])]
    longest = max(target - source for source, target in encoding.edges)
    arcs = []
    for i, j in dict.fromkeys(encoding.edges):
        # A pretrained space has an edge for each kind of tail.
        same = (encoding.sources == i) & (encoding.targets == j)
        p, usage = distribution.p[same].sum(), distribution.edge_usage()[same].sum()
        radii = f"{_REACH_PX * (j - i) / max(longest, 4):.0f} {(ys[j] - ys[i]) / 2}"
        curve = f"M {_SPINE_PX} {ys[i]} A {radii} 0 0 0 {_SPINE_PX} {ys[j]}"
        label = f"{i} → {'tail' if j == encoding.tail else j}"
        arcs.append(Arc(curve, label, float(p), float(usage), (i, j) in pairwise(path)))
    return Diagram(_SPINE_PX, _ROW_PX * len(dots), dots, sorted(arcs, key=lambda arc: arc.chosen))
