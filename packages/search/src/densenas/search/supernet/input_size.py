"""Choosing the input size at which a budget suits a space, before any table is built."""

from collections.abc import Iterator
from functools import cache, partial

import numpy as np

from densenas.core.spaces.dense import Space
from densenas.core.spaces.distribution import Distribution
from densenas.core.spaces.encoding import Encoding
from densenas.core.spaces.sizes import largest_that_fits, shaped_like, side_of
from densenas.search.outline import Brief

_SIDES_PX = (448, 384, 320, 256, 224, 192, 160, 128, 112, 96, 80, 64, 56, 48, 40, 32, 24, 16)
# How far up its range, by ratio, a budget should lie. Below that, there is little to choose from.
_WELL_INSIDE = 0.4


def _range_ms(space: Space, brief: Brief) -> tuple[float, float]:
    """The times of the networks with the fewest and the most MACs."""
    encoding, rng = Encoding(space), np.random.default_rng(0)
    macs = encoding.costs(lambda part: part.macs)
    # So steep a tilt leaves only the extreme network likely.
    steep = 1e4 / encoding.cost_range(macs)[1]
    extremes = (Distribution(encoding).tilt(macs, tilt).sample(rng) for tilt in (steep, -steep))
    low, high = sorted(brief.latency_ms(encoding.architecture(each)) for each in extremes)
    return low, high


def _at_side(space: Space, side_px: int) -> Space:
    return space.adapt(shaped_like(space.input_size, side_px))


def _smaller(space: Space, fallback: Space | None) -> Iterator[Space]:
    """Down to the size that leaves the last block a map of 2 pixels, and then in `fallback`."""
    top_px = side_of(space.input_size)
    for each in filter(None, (space, fallback)):
        least_px = 2 * each.blocks[-1].reduction
        yield from (_at_side(each, px) for px in _SIDES_PX if least_px <= px < top_px)
        top_px = min(top_px, least_px) + 1


def size_for_budget(space: Space, target_ms: float, brief: Brief) -> Space:
    """`space` at its own size, or at the nearest one with the budget well inside its range.

    A size that is the images' own or the user's only shrinks, and only when no network would meet
    the budget. A lighter space takes over where the smallest size is too slow.
    """
    images, range_ms = brief.run.data.train, cache(partial(_range_ms, brief=brief))
    own_size = {(each.height, each.width) for each in images.probe()} == {space.input_size}
    keep = own_size or not space.is_preset

    def least_budget_ms(one: Space) -> float:
        low, high = range_ms(one)
        return float(low * (high / low) ** _WELL_INSIDE)

    if keep and target_ms >= range_ms(space)[0]:
        return space
    if target_ms > range_ms(space)[1]:
        larger = [_at_side(space, px) for px in _SIDES_PX[::-1] if px > side_of(space.input_size)]
        # Each is worth taking if the budget is near the top of the one before it, or above.
        before = dict(zip(larger, [space, *larger], strict=False))
        return largest_that_fits(larger, lambda s: 0.8 * range_ms(before[s])[1], target_ms) or space
    lighter = next((space.preset_like(name) for name in brief.others if name != space.name), None)
    smaller = (s for s in _smaller(space, lighter) if side_of(s.input_size) >= images.least_side_px)
    rising = [space, *smaller][::-1]
    return largest_that_fits(rising, least_budget_ms, target_ms) or rising[0]
