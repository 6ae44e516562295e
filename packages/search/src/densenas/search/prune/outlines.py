"""Choosing the input size and the parent, and whether that has to be pruned."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from densenas.core.sources.spaces import load_space
from densenas.core.spaces.architecture import WIDE_NECK_WIDTH
from densenas.core.spaces.parent import ParentSpace
from densenas.core.spaces.sizes import largest_that_fits, rising_sizes, shaped_like
from densenas.data.sets.images import usual_size
from densenas.data.sets.validation import usual_fraction
from densenas.search.outline import Brief, Length, Outline, Scout
from densenas.search.prune.teacher import least_side_px, teachers_recipe, teachers_size

# A size is known by its side: that of a square with as many pixels.
_SIDES_PX = (32, 48, 64, 80, 96, 112, 128, 144, 160, 192, 224, 256, 288, 320, 384, 448, 512, 640)
# Up to this cut in its latency, a thinner network on a larger input can still be the more accurate.
_DEEPEST_CUT = 4.5
_LARGER_SIZES, _MOST_SIZES = 3, 12
# From this side on, a size has at most so many times the pixels of the one before it.
_LEAST_USEFUL_PX, _WIDEST_GAP = 64, 3
# A size with about half of the pixels serves smaller budgets, unless it would be under this side.
_HALVING, _LEAST_HALVED_PX = 0.75, 96
# Of the time of a whole step: one whose first layers are frozen, and the teacher's answer.
_WITH_FROZEN, _ANSWERING = 0.65, 0.15
# Sorting, refitting and ranking take about as long as training the parent on so many images.
_PRUNING_IMAGES = 3000


@dataclass(frozen=True)
class _Sizer:
    """Every input has the proportions of the images."""

    brief: Brief

    @cached_property
    def frame(self) -> tuple[int, int]:
        return usual_size(self.brief.run.data.train)

    @cached_property
    def sides_px(self) -> list[int]:
        """From the least in which the labels can be seen, to the one that the images need."""
        images = self.brief.run.data.train
        needed_px = images.needed_side_px(self.brief.inspects)
        sides = [side for side in _SIDES_PX if side <= needed_px]
        return [side for side in sides if side >= images.least_side_px] or sides[-1:]

    def whole_ms(self, space: ParentSpace, size: tuple[int, int]) -> float:
        return self.brief.latency_ms(space.for_int8(self.brief.int8_form).parent(size))

    def fits_whole(self, space: ParentSpace) -> bool:
        """At its largest size, and under the low end of a range."""
        target, share = self.brief.searching.target, self.brief.sure_share
        return bool(target and self.whole_ms(space, space.input_size) <= share * target[0])

    def _fitting_px(self, space: ParentSpace, most_ms: float) -> int:
        """The largest side at which the whole parent takes no longer, or else the smallest."""
        found = largest_that_fits(
            self.sides_px, lambda px: self.whole_ms(space, shaped_like(self.frame, px)), most_ms
        )
        return found or self.sides_px[0]

    def _halved(self, side_px: int) -> list[int]:
        # Networks halve their maps five times, so multiples of 32 waste nothing on padding.
        even = [side for side in self.sides_px if side % 32 == 0]
        return [side for side in even if _LEAST_HALVED_PX <= side <= _HALVING * side_px][-1:]

    def as_needed(self, space: ParentSpace) -> ParentSpace:
        """At the size that the images need, and at two smaller ones for other budgets."""
        if self.brief.input_size:
            return space.adapt(self.brief.input_size)
        sides = self.sides_px[-1:]
        for _ in range(2):
            sides[:0] = self._halved(sides[0])
        return space.at_sizes(rising_sizes(self.frame, sides))

    def for_pruning(self, space: ParentSpace, target: tuple[float, float]) -> ParentSpace:
        """The whole parent's size, larger ones for thinner networks, and one for less time."""
        if self.brief.input_size:
            return space.adapt(self.brief.input_size)
        frame = self.frame
        low, high = sorted(self._fitting_px(space, ms) for ms in target)
        # A small input's time is mostly overhead, so twice its side may be far from the limit.
        most = max(2 * high, self._fitting_px(space, _DEEPEST_CUT * target[1]), 96)
        larger = [side for side in self.sides_px if side % 32 == 0 and low < side <= most]
        beyond = [side for side in larger if side > high][_LARGER_SIZES:]
        sides = sorted({*self._halved(low), low, high, *larger} - {*beyond})
        # Rounding to the frame's proportions can leave a wide gap, as from 48×64 to 96×128.
        between = [
            (a + b) // 2
            for a, b in pairwise(sides)
            if a >= _LEAST_USEFUL_PX
            and math.prod(shaped_like(frame, b)) > _WIDEST_GAP * math.prod(shaped_like(frame, a))
        ]
        sizes = rising_sizes(frame, sorted(sides + between))
        return space.at_sizes(sizes[: _MOST_SIZES - 1] + sizes[_MOST_SIZES - 1 :][-1:])

    def with_widest_neck(self, space: ParentSpace) -> ParentSpace:
        """Time that the input leaves over goes to the neck, unless the parent brings one."""
        if space.tail_op == load_space(space.name).tail_op:
            return space
        wide = space.with_neck(space.finest_stride, WIDE_NECK_WIDTH)
        return wide if self.fits_whole(wide) else space


def _training(brief: Brief, preset: str, image_s: float) -> Length:
    run, count = brief.run, len(brief.run.data.train)
    effort = {"effort": brief.searching.effort}
    recipe = brief.training.resolved(
        None, effort, preset, brief.has_photos, run.ranks.is_one_cpu, run.task.RECIPES
    )
    return Length.of(recipe, (1 - usual_fraction(count)) * count, image_s)


def _pruned(space: ParentSpace, brief: Brief) -> Outline:
    """The winner is taken to train like the whole parent at the size at which that fits."""
    run, timed, target = brief.run, space.for_int8(brief.int8_form), brief.searching.target
    searching = brief.searching.resolved(
        None, None, "pretrained", brief.has_photos, run.ranks.is_one_cpu, run.task.RECIPES
    )
    wholes = [*map(timed.parent, space.sizes)]
    winner = largest_that_fits(wholes, brief.latency_ms, target[1]) if target else wholes[-1]
    teacher = space.parent(teachers_size(wholes, brief.latency_ms, target, least_side_px(run)))
    image_s = brief.training_s(teacher)
    pixels = math.prod((winner or wholes[0]).input_size) / math.prod(teacher.input_size)
    tuned_on = (1 - searching.validation_fraction) * len(run.data.train)
    return Outline(
        space,
        Length.of(teachers_recipe(searching), tuned_on, _WITH_FROZEN * image_s),
        _training(brief, "distil", (_ANSWERING + pixels) * image_s),
        image_s * _PRUNING_IMAGES / run.task.DETAIL,
    )


def _whole(space: ParentSpace, brief: Brief) -> Outline:
    """A parent whose layers must change for INT8 has to be refitted, as a subnet is."""
    if space.for_int8(brief.int8_form) != space:
        return _pruned(space, brief)
    training = _training(brief, "pretrained", _WITH_FROZEN * brief.training_s(space.parent()))
    measured = space if brief.has_table else space.replace(whole_layers=True)
    return Outline(measured, None, training, subnets=space)


def parent_scouts(space: ParentSpace, brief: Brief) -> list[Scout]:
    """The whole parent at the largest size that fits, unless the boxes vanish in that."""
    sizer, most_ms = _Sizer(brief), brief.searching.target[1] if brief.searching.target else 0
    sizes = space.sizes if brief.input_size else rising_sizes(sizer.frame, sizer.sides_px)
    size = largest_that_fits(sizes, lambda size: sizer.whole_ms(space, size), most_ms)
    return [Scout(space, space.parent(size))] if size else []


def outlines(first: ParentSpace, brief: Brief) -> Iterator[Outline]:
    """One for each parent that fits whole at the input that the images need, lightest first.

    If not even the first does, it is pruned.
    """
    sizer, target = _Sizer(brief), brief.searching.target
    if brief.has_table or not target:
        yield (_whole if sizer.fits_whole(first) else _pruned)(first, brief)
    elif not sizer.fits_whole(space := sizer.as_needed(first)):
        yield _pruned(sizer.for_pruning(first, target), brief)
    else:
        yield _whole(sizer.with_widest_neck(space), brief)
        for name in brief.others:
            other = brief.run.data.train.fitted(load_space(name)).adapt(classes=first.classes)
            assert isinstance(other, ParentSpace)
            if not sizer.fits_whole(space := sizer.as_needed(other)):
                return
            yield _whole(sizer.with_widest_neck(space), brief)
