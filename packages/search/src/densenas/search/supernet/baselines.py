"""What a found network must beat: random networks, and MobileNetV2, at the same cost."""

import math
from collections.abc import Callable, Iterable
from functools import cache, partial

import numpy as np

from densenas.core.errors import log
from densenas.core.spaces.architecture import Architecture, FixedParts
from densenas.core.spaces.distribution import Distribution
from densenas.core.spaces.encoding import Costs, Encoding
from densenas.core.spaces.published import mobilenet_v2
from densenas.core.spaces.sizes import largest_that_fits
from densenas.core.storage.run_folder import RunFolder
from densenas.latency.tables.calibration import fit_to_sizes
from densenas.latency.tables.table import Table
from densenas.latency.timer import Timer
from densenas.search.method import TOLERANCE, measured_alone_ms
from densenas.search.records import Contender, Kind
from densenas.search.select.cost_model import CostModel

_STRIDES = 5
_SMALLEST_MAP_PX = 4
# Beyond this multiple of its rival's MACs, a network is not worth timing.
_MOST_MACS = 8
_WIDTHS = np.geomspace(0.02, 4, 160)


def random_networks(
    encoding: Encoding,
    costs: Costs,
    window: tuple[float, float],
    count: int,
    seed: int,
    exclude: Iterable[Architecture] = (),
) -> list[Architecture]:
    """Distinct networks drawn at random, given a cost in `window`; fewer if it holds few."""
    (low, high), uniform = window, Distribution(encoding)
    tilted = uniform.tilt(costs, uniform.strength_for(costs, (low + high) / 2))
    rng, seen, found = np.random.default_rng(seed), set(exclude), []
    for _ in range(500 * count):
        choice = tilted.sample(rng)
        if low <= costs.of(choice) <= high and (new := encoding.architecture(choice)) not in seen:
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


def mobilenet_for(stem: FixedParts, strides: tuple[int, ...], width: float) -> Architecture:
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
    widest = largest_that_fits(networks, cost_of, most)
    return (widest, widths[widest]) if widest else None


def estimator(table: Table) -> Callable[[Architecture], float]:
    """Rough milliseconds for ops that a table lacks, from a fit of its entries to their sizes."""
    parts = table.space.segments()
    estimate_ms = fit_to_sizes(parts, [*map(table.cost_ms, parts)])
    return lambda network: sum(map(estimate_ms, network.segments))


def choose_contenders(
    run: RunFolder,
    found: Architecture,
    cost_model: CostModel,
    randoms: int,
    seed: int,
    timer: Timer | None,
) -> list[Contender]:
    """With a `timer` on the table's device, MobileNetV2 is fitted by measurement."""
    table = cost_model.table
    estimate = estimator(table) if table else lambda network: network.macs / 1e6

    measured_ms = cache(partial(measured_alone_ms, timer))

    def contender(name: str, kind: Kind, network: Architecture) -> Contender:
        predicted_ms = None
        if table and kind != "mobilenet-v2":
            predicted_ms = table.total_ms(network)
        elif table and timer is None:
            predicted_ms = estimate(network)
        return Contender(
            name=name,
            kind=kind,
            architecture=network,
            macs=network.macs,
            params=network.params,
            predicted_ms=predicted_ms,
            measured_ms=measured_ms(network),
        )

    cost = table.total_ms(found) if table else found.macs / 1e6
    window = (1 - TOLERANCE) * cost, (1 + TOLERANCE) * cost
    drawn = random_networks(
        cost_model.encoding, cost_model.near(cost), window, randoms, seed, [found]
    )
    chosen = [contender("found", "found", found)]
    chosen += [contender(f"random {n}", "random", network) for n, network in enumerate(drawn, 1)]
    most = (1 + 2 * TOLERANCE) * (measured_ms(found) or cost)

    def cost_of(network: Architecture) -> float:
        return measured_ms(network) or estimate(network)

    patterns = stride_patterns(found.input_size)
    fitting = {s: widest for s in patterns if (widest := widest_mobilenet(found, s, cost_of, most))}
    if not fitting:
        log.info("No MobileNetV2 is as fast as the found network, so the fastest is compared.")
        fitting = {patterns[-1]: (mobilenet_for(found, patterns[-1], 0.02), 0.02)}
    for strides, (network, width) in fitting.items():
        name = f"MobileNetV2 {width:.2f}, strides {''.join(map(str, strides))}"
        chosen.append(contender(name, "mobilenet-v2", network))
    return chosen
