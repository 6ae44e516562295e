"""What a found network must beat: random networks, and MobileNetV2, at the same cost."""

import math
from bisect import bisect
from collections.abc import Callable, Iterable

import numpy as np

from densenas.core.arch import Architecture, Stem
from densenas.core.distribution import Distribution
from densenas.core.layout import Choice, Costs, Layout
from densenas.core.published import mobilenet_v2
from densenas.latency.size_model import fit_to_sizes
from densenas.latency.table import Table
from densenas.search.supernet.parent_trainer import routes_for

_STRIDES = 5
_SMALLEST_MAP_PX = 4
# Beyond this multiple of its rival's MACs, a network is not worth timing.
_MOST_MACS = 8
_WIDTHS = np.geomspace(0.02, 4, 160)


def random_networks(
    layout: Layout,
    costs: Costs,
    window: tuple[float, float],
    count: int,
    seed: int,
    exclude: Iterable[Architecture] = (),
) -> list[Architecture]:
    """Distinct networks drawn at random, given a cost in `window`; fewer if it holds few."""
    (low, high), uniform = window, Distribution(layout)
    tilted = uniform.tilt(costs, uniform.strength_for(costs, (low + high) / 2))
    rng, seen, found = np.random.default_rng(seed), set(exclude), []
    for _ in range(500 * count):
        choice = tilted.sample(rng)
        if low <= costs.of(choice) <= high and (new := layout.architecture(choice)) not in seen:
            seen.add(new)
            found.append(new)
            if len(found) == count:
                break
    return found


def stride_patterns(input_size: tuple[int, int]) -> list[tuple[int, ...]]:
    """MobileNetV2's five strides, with enough of them dropped to leave a 4-pixel map.

    It is not known beforehand which are best dropped: the first, those after the stem, or the last.
    """
    kept = sum(
        math.ceil(min(input_size) / 2**n) >= _SMALLEST_MAP_PX for n in range(1, 1 + _STRIDES)
    )
    starts = (0, min(1, kept), kept)
    return list(
        dict.fromkeys((2,) * at + (1,) * (_STRIDES - kept) + (2,) * (kept - at) for at in starts)
    )


def mobilenet_for(stem: Stem, strides: tuple[int, ...], width: float) -> Architecture:
    """On a small input the tail narrows too, or it alone would take most of a budget."""
    network, remaining = mobilenet_v2(width), iter(strides)
    fixed, blocks = (
        [part.replace(stride=next(remaining)) if part.stride == 2 else part for part in parts]
        for parts in (network.fixed, network.blocks)
    )
    return network.replace(
        fixed=fixed,
        blocks=blocks,
        tail_width=4 * network.blocks[-1].width if 1 in strides else network.tail_width,
        input_size=stem.input_size,
        channels=stem.channels,
        classes=stem.classes,
    )


def widest_mobilenet(
    rival: Architecture,
    strides: tuple[int, ...],
    cost_of: Callable[[Architecture], float],
    most: float,
) -> tuple[Architecture, float] | None:
    """The widest that costs at most `most`, and its width multiplier."""
    widths = {mobilenet_for(rival, strides, width): float(width) for width in _WIDTHS}
    networks = [network for network in widths if network.macs <= _MOST_MACS * rival.macs]
    fitting = bisect(networks, most, key=cost_of)
    return (networks[fitting - 1], widths[networks[fitting - 1]]) if fitting else None


def estimator(table: Table) -> Callable[[Architecture], float]:
    """Rough milliseconds for ops that a table lacks, from a fit of its entries to their sizes."""
    parts = table.space.segments()
    estimate_ms = fit_to_sizes(parts, [*map(table.cost_ms, parts)])
    return lambda network: sum(map(estimate_ms, network.segments))


def random_parts(
    layout: Layout, costs: Costs, window: tuple[float, float], count: int, seed: int
) -> list[Choice]:
    """For a pretrained space: any route that can cost that much, and then any ops along it."""
    rng, middle, found = np.random.default_rng(seed), sum(window) / 2, []
    routes = routes_for(layout, costs, middle)
    for route in rng.integers(len(routes), size=30 * count):
        [choice] = Distribution(layout).along(routes[route]).sample_near(costs, middle, rng)
        if window[0] <= costs.of(choice) <= window[1] and choice not in found:
            found.append(choice)
            if len(found) == count:
                break
    return found
