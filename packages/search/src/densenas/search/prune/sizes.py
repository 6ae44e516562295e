"""The input sizes at which a parent is measured and searched, for a budget."""

import math
import time
from dataclasses import dataclass, field
from itertools import pairwise

from densenas.core.errors import log
from densenas.core.progress import duration
from densenas.core.spaces.architecture import Architecture
from densenas.core.spaces.parent import ParentSpace
from densenas.core.spaces.sizes import largest_that_fits, rising_sizes, shaped_like, side_of
from densenas.core.time_limits import LOADING_SHARE
from densenas.latency.tables.work import layers_to_load
from densenas.latency.timer import Timer
from densenas.search.method import Sizing

# A size is known by its side: that of a square with as many pixels.
_SIDES_PX = (32, 48, 64, 80, 96, 112, 128, 144, 160, 192, 224, 256, 288, 320, 384, 448, 512, 640)
# Parents were trained at this size, and gain from it even where images must be enlarged.
_PRETRAINED_PX = 224
# Up to this cut in its latency, a thinner network on a larger input can still be the more accurate.
_DEEPEST_CUT = 4.5
_LARGER_SIZES, _MOST_SIZES = 3, 12
# From this side on, a size has at most so many times the pixels of the one before it.
_LEAST_USEFUL_PX, _WIDEST_GAP = 64, 3
# A size with about half of the pixels serves smaller budgets, unless it would be under this side.
_HALVING, _LEAST_HALVED_PX = 0.75, 96
_TIMING_S = 0.3
# A parent that takes under this share of the budget will meet it, whatever the table says. Its
# parts then only serve other budgets, which is not worth a longer wait for their graphs.
_SURELY_FITS, _SPARE_LOADING_S = 0.8, 60.0


@dataclass
class Sizer:
    """`frame` is the images' usual size, whose proportions every input has.

    Under `least_side_px`, what is labelled in them would vanish.
    """

    timer: Timer
    frame: tuple[int, int]
    sizing: Sizing
    least_side_px: float = 0
    _times_ms: dict[Architecture, float] = field(default_factory=dict)

    def latency_ms(self, network: Architecture) -> float:
        if network not in self._times_ms:
            self._times_ms[network] = self.timer.time_ms(network.shipped, _TIMING_S, at_least=1)
        return self._times_ms[network]

    def as_timed(self, space: ParentSpace) -> ParentSpace:
        return space.for_int8(self.timer.backend.int8_form)

    def whole_ms(self, space: ParentSpace, size: tuple[int, int]) -> float:
        return self.latency_ms(self.as_timed(space).parent(size))

    @property
    def _sides_px(self) -> list[int]:
        sides = [side for side in _SIDES_PX if side <= max(_PRETRAINED_PX, side_of(self.frame))]
        return [side for side in sides if side >= self.least_side_px] or sides[-1:]

    def fitting_px(self, space: ParentSpace, most_ms: float) -> int:
        """The largest side at which the whole parent takes no longer, or else the smallest."""
        sides = self._sides_px
        found = largest_that_fits(
            sides, lambda px: self.whole_ms(space, shaped_like(self.frame, px)), most_ms
        )
        return found or sides[0]

    def with_sizes(self, space: ParentSpace) -> ParentSpace:
        """The whole parent's size, larger ones for thinner networks, and one for less time."""
        if self.sizing.input_size:
            return space.adapt(self.sizing.input_size)
        frame, target = self.frame, self.sizing.target_ms
        low, high = sorted(self.fitting_px(space, ms) for ms in target)
        # A small input's time is mostly overhead, so twice its side can still be far from the
        # limit.
        most = max(2 * high, self.fitting_px(space, _DEEPEST_CUT * target[1]), 96)
        # Networks halve their maps five times, so multiples of 32 waste nothing on padding.
        even = [side for side in self._sides_px if side % 32 == 0]
        smaller = [side for side in even if _LEAST_HALVED_PX <= side <= _HALVING * low][-1:]
        larger = [side for side in even if low < side <= most]
        beyond = [side for side in larger if side > high][_LARGER_SIZES:]
        sides = sorted({*smaller, low, high, *larger} - {*beyond})
        # Rounding to the frame's proportions can leave a wide gap, as from 48×64 to 96×128.
        between = [
            (a + b) // 2
            for a, b in pairwise(sides)
            if a >= _LEAST_USEFUL_PX
            and math.prod(shaped_like(frame, b)) > _WIDEST_GAP * math.prod(shaped_like(frame, a))
        ]
        sizes = rising_sizes(frame, sorted(sides + between))
        return space.at_sizes(sizes[: _MOST_SIZES - 1] + sizes[_MOST_SIZES - 1 :][-1:])

    def worth_measuring(self, space: ParentSpace, deadline_s: float | None) -> ParentSpace:
        """Without the candidates whose graphs there is no time to load."""
        least_ms, sizes = self.sizing.target_ms[0], space.sizes
        allowed_s = LOADING_SHARE * (deadline_s - time.monotonic()) if deadline_s else math.inf
        if surely_fits := self.whole_ms(space, sizes[-1]) <= _SURELY_FITS * least_ms:
            allowed_s = min(allowed_s, _SPARE_LOADING_S)
        fitting = largest_that_fits(sizes, lambda size: self.whole_ms(space, size), least_ms)
        first = sizes.index(fitting) if fitting else 0
        rising = [space.at_sizes(sizes[first:end]) for end in range(first + 1, len(sizes) + 1)]
        if fitting:
            wholes = [sizes[first : first + 1]] * bool(deadline_s) + [sizes[: first + 1]]
            rising[:0] = [space.at_sizes(each).replace(whole_layers=True) for each in wholes]

        def loading_s(one: ParentSpace) -> float:
            return layers_to_load(one) * self.timer.loading_s_per_layer

        found = largest_that_fits([*rising, space], loading_s, allowed_s) or rising[0]
        if found != space and surely_fits:
            log.info("The whole parent fits the budget, so few of its parts are measured, or none.")
        elif found != space:
            log.warning(
                "Loading the whole table's graphs would take about %s, which is too much of "
                "--max-minutes. It gets fewer candidates, and about %s.",
                *(duration(loading_s(one)) for one in (space, found)),
            )
        return found
