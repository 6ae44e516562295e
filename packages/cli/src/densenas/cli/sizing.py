"""Choosing the input size at which a budget suits a space, before any table is built."""

from collections.abc import Iterator

import numpy as np

from densenas.core.distribution import Distribution
from densenas.core.layout import Layout
from densenas.core.progress import log
from densenas.core.space import Space
from densenas.latency.backends import open_backend
from densenas.latency.conditions import BackendSettings
from densenas.latency.timer import Timer
from densenas.search.data.proportions import shaped_like, side_of

_SIDES_PX = (448, 384, 320, 256, 224, 192, 160, 128, 112, 96, 80, 64, 56, 48, 40, 32, 24, 16)
# How far up its range, by ratio, a budget should lie. Below that, there is little to choose from.
_WELL_INSIDE = 0.4
_TIMING_S = 0.3


def _range_ms(space: Space, timer: Timer) -> tuple[float, float]:
    """The times of the networks with the fewest and the most MACs."""
    layout = Layout(space)
    macs = layout.costs(lambda part: part.macs)
    jobs = []
    for sign in (1, -1):
        # So steep a tilt leaves only the extreme network likely.
        extreme = Distribution(layout).tilt(macs, sign * 1e4 / layout.cost_range(macs)[1])
        jobs.append(timer.job(layout.architecture(extreme.sample(np.random.default_rng(0))).whole))
    timer.time(jobs, _TIMING_S)
    low, high = (timer.timings([job.key])[job.key].ms for job in jobs)
    return min(low, high), max(low, high)


def _at_side(space: Space, side_px: int) -> Space:
    return space.adapt(shaped_like(space.input_size, side_px))


def _smaller(space: Space, fallback: Space | None) -> Iterator[Space]:
    """Down to the size that leaves the last block a map of 2 pixels, and then in `fallback`."""
    top_px = side_of(space.input_size)
    for each in filter(None, (space, fallback)):
        least_px = 2 * each.blocks[-1].reduction
        yield from (_at_side(each, px) for px in _SIDES_PX if least_px <= px < top_px)
        top_px = min(top_px, least_px) + 1


def size_for_budget(
    space: Space, target_ms: float, settings: BackendSettings, fallback: Space | None, keep: bool
) -> Space:
    """`space` at its own size, or at the nearest one with the budget well inside its range.

    With `keep`, its size is the images' own or the user's: that only shrinks, and only when no
    network would meet the budget. `fallback` is a lighter space, for when the smallest is too slow.
    """
    with open_backend(settings) as backend:
        timer, chosen = Timer(backend), space
        low, high = _range_ms(space, timer)
        if target_ms > high and not keep:
            for side_px in (px for px in reversed(_SIDES_PX) if px > side_of(space.input_size)):
                low, high = _range_ms(chosen := _at_side(space, side_px), timer)
                if target_ms < 0.8 * high:
                    break
        elif target_ms < low or not keep:
            for smaller in _smaller(space, fallback):
                if target_ms >= low * (high / low) ** _WELL_INSIDE:
                    break
                low, high = _range_ms(chosen := smaller, timer)
    height, width = chosen.input_size
    if chosen != space or not keep:
        log.info(
            "The input size is %dx%d, where the networks of the space '%s' take about %.3g to "
            "%.3g ms, for a budget of %g ms. Give --input-size to choose another.",
            *(height, width, chosen.name, low, high, target_ms),
        )
    return chosen
