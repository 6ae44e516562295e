"""Choosing the input size at which a budget suits a space, before any table is built."""

from collections.abc import Iterator
from functools import cache, partial

import numpy as np

from densenas.core.errors import log
from densenas.core.spaces.dense import Space
from densenas.core.spaces.distribution import Distribution
from densenas.core.spaces.encoding import Encoding
from densenas.core.spaces.sizes import largest_that_fits, shaped_like, side_of
from densenas.latency.backends import open_backend
from densenas.latency.conditions import BackendSettings
from densenas.latency.pace import network_timer
from densenas.latency.timer import Timer

_SIDES_PX = (448, 384, 320, 256, 224, 192, 160, 128, 112, 96, 80, 64, 56, 48, 40, 32, 24, 16)
# How far up its range, by ratio, a budget should lie. Below that, there is little to choose from.
_WELL_INSIDE = 0.4
_TIMING_S = 0.3


def _range_ms(space: Space, timer: Timer) -> tuple[float, float]:
    """The times of the networks with the fewest and the most MACs."""
    encoding = Encoding(space)
    macs = encoding.costs(lambda part: part.macs)
    jobs = []
    for sign in (1, -1):
        # So steep a tilt leaves only the extreme network likely.
        extreme = Distribution(encoding).tilt(macs, sign * 1e4 / encoding.cost_range(macs)[1])
        jobs.append(
            timer.budgeted_job(
                encoding.architecture(extreme.sample(np.random.default_rng(0))).whole
            )
        )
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
    space: Space,
    target_ms: float,
    settings: BackendSettings,
    fallback: Space | None,
    keep: bool,
    least_side_px: float = 0,
) -> Space:
    """`space` at its own size, or at the nearest one with the budget well inside its range.

    With `keep`, its size is the images' own or the user's: that only shrinks, and only when no
    network would meet the budget. `fallback` is a lighter space, for when the smallest is too slow.
    It does not shrink under `least_side_px`.
    """
    with open_backend(settings) as backend:
        range_ms, chosen = cache(partial(_range_ms, timer=network_timer(backend))), space

        def least_budget_ms(one: Space) -> float:
            low, high = range_ms(one)
            return float(low * (high / low) ** _WELL_INSIDE)

        if target_ms > range_ms(space)[1] and not keep:
            larger = [
                _at_side(space, px) for px in _SIDES_PX[::-1] if px > side_of(space.input_size)
            ]
            # Each is worth taking if the budget is near the top of the one before it, or above.
            before = dict(zip(larger, [space, *larger], strict=False))
            found = largest_that_fits(larger, lambda s: 0.8 * range_ms(before[s])[1], target_ms)
            chosen = found or space
        elif target_ms < range_ms(space)[0] or not keep:
            smaller = (
                s for s in _smaller(space, fallback) if side_of(s.input_size) >= least_side_px
            )
            rising = [space, *smaller][::-1]
            chosen = largest_that_fits(rising, least_budget_ms, target_ms) or rising[0]
        low, high = range_ms(chosen)
    height, width = chosen.input_size
    if chosen != space or not keep:
        log.info(
            "The input size is %dx%d, where the networks of the space '%s' take about %.3g to "
            "%.3g ms, for a budget of %g ms. Give --input-size to choose another.",
            *(height, width, chosen.name, low, high, target_ms),
        )
    return chosen
